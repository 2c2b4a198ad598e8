"""What comes with a model about its use: how its pictures are prepared, and its classes' names."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from . import hub, tflite, ultralytics
from .record import Usage

__all__ = ["Usage", "complete_metadata", "files_beside", "read_usage"]

files_beside = hub.candidates


def complete_metadata(model: ir.Model, file: Path) -> list[str]:
    """Add what lies beside the user's file, or was packed into it. Returns notes."""
    packed, had_names = tflite.metadata(file), "names" in model.metadata_props
    for key, value in (packed or hub.metadata(model, file)).items():
        model.metadata_props.setdefault(key, value)
    if had_names or "names" not in model.metadata_props:
        return []
    return [f"Taken from {tflite.SOURCE if packed else hub.CONFIG}: the classes' names."]


def read_usage(model: ir.Model, file: Path | None) -> Usage | None:
    """`file` is what the user gave."""
    found = file and (tflite.usage(file) or hub.usage(model, file))
    return found or ultralytics.usage(model)
