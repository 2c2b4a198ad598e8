"""The build folder: a model, its samples and a script, which need nothing of npuopt."""

from __future__ import annotations

import json
import shutil
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from ..files import staging
from ..irgraph.kinds import QUANTISERS
from ..irgraph.store import INLINE_LIMIT, to_proto_as_read, weight_bytes
from ..rewrite.target import Target
from .backend import Backend
from .earlier import publish_folder, require_replaceable
from .request import (
    INTEGERS,
    Request,
    choose_precision,
    has_only_integer_weights,
    require_possible,
)
from .staging import Staged, stage

ModelSource = Path | str | onnx.ModelProto
Proto = TypeVar("Proto", bound=Any)

_FORMAT_VERSION = 1


def write_build_folder(
    model: ModelSource,
    folder: Path,
    target: Target,
    backend: Backend,
    request: Request | None = None,
) -> list[str]:
    """Write a folder in which `python build.py` repeats a build, and return notes for the user.

    Writing it needs no toolchain.
    """
    require_replaceable(folder)
    with staging(folder) as drafts:
        draft = drafts / folder.name
        staged = fill(model, draft, target, request or Request(), backend)
        return [*staged.notes, *publish_folder(draft, folder)]


def _load(source: ModelSource) -> ir.Model:
    """The model as it is written, with its shapes, since those reach the vendor too."""
    proto = (
        deepcopy(source) if isinstance(source, onnx.ModelProto) else onnx.load(source, "protobuf")
    )
    model = ir.serde.deserialize_model(proto)
    for node in model.graph.all_nodes():
        node.version = model.opset_imports.get(node.domain, 1)
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)
    model.ir_version = max(4, model.ir_version)
    return model


def without_remarks(message: Proto) -> Proto:
    """Clear the documentation and metadata at every depth. Exporters leave source paths there."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type:
            value = getattr(message, field.name)
            if hasattr(value, "DESCRIPTOR"):
                value = [value] if message.HasField(field.name) else []
            for inner in value:
                without_remarks(inner)
    return message


def fill(
    source: ModelSource, folder: Path, target: Target, request: Request, backend: Backend
) -> Staged:
    model = _load(source)
    op_types = {node.op_type for node in model.graph}
    quantized = not QUANTISERS.isdisjoint(op_types)
    have_data = len(request.calibration) > 0
    facts = {"have_data": have_data, "have_ranges": bool(request.ranges), "quantized": quantized}
    facts["weights_only"] = has_only_integer_weights(model.graph)
    precision = choose_precision(target, backend, request.precision, op_types=op_types, **facts)
    request = replace(request, precision=precision)
    require_possible(target, backend, request)
    staged = stage(model, backend, request, calibrates=precision in INTEGERS and not quantized)
    if facts["weights_only"]:
        staged.notes.append(
            f"Only the weights are quantised, so the chip computes in {precision.upper()}. For"
            " INT8, add --dequantize --quantize int8, and give samples with --data."
        )

    folder.mkdir()
    settings = {
        "version": _FORMAT_VERSION,
        "chip": backend.platform(target),
        "precision": precision,
        "inputs": [value.name for value in model.graph.inputs],
        "outputs": [value.name for value in model.graph.outputs],
        "calibration_samples": len(staged.calibration),
        "test_samples": len(request.simulated),
        "artifact": "model" + backend.suffix_for(target),
        "cores": request.cores,
        "integer_io": request.integer_io,
        "options": dict(request.vendor_options),
        **backend.stage(staged, folder),
    }
    large = weight_bytes(model.graph) > INLINE_LIMIT
    onnx.save(
        without_remarks(to_proto_as_read(model)),
        folder / "model.onnx",
        save_as_external_data=large,
        location="model.data",
    )
    shutil.copyfile(backend.folder / "build.py", folder / "build.py")
    _write_tests(folder, staged, request)
    (folder / "build.json").write_text(json.dumps(settings, indent=1) + "\n")
    return staged


def write_dataset(
    staged: Staged, folder: Path, separator: str, *, channels_last: bool = False
) -> None:
    """Write the samples to calibrate on, and dataset.txt with a line of files for each."""
    for number, sample in enumerate(staged.calibration):
        (folder / "calibration").mkdir(exist_ok=True)
        paths = []
        for index, array in enumerate(staged.feed(sample)):
            if channels_last and array.ndim == 4:
                array = np.ascontiguousarray(array.transpose(0, 2, 3, 1))
            paths.append(f"calibration/{number}-input-{index}.npy")
            np.save(folder / paths[-1], array)
        with (folder / "dataset.txt").open("a") as listing:
            listing.write(separator.join(paths) + "\n")


def _write_tests(folder: Path, staged: Staged, request: Request) -> None:
    for number, sample in enumerate(request.simulated):
        (folder / "test").mkdir(exist_ok=True)
        for index, array in enumerate(staged.feed(sample)):
            np.save(folder / "test" / f"{number}-input-{index}.npy", array)
    for number, outputs in enumerate(request.expected[: len(request.feeds)]):
        for index, port in enumerate(staged.outputs):
            array = np.asarray(outputs[port.name])
            is_foreign = array.dtype.kind == "V"  # Such as bfloat16, which .npy cannot name.
            path = folder / "test" / f"{number}-expected-{index}.npy"
            np.save(path, array.astype(np.float32) if is_foreign else array)
