"""YOLOv5 and Ultralytics models, set up as their own exporters do. Neither is imported here."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ...errors import InputError
from . import subject
from .job import ExportJob
from .subject import Subject

_TASKS = ("classify", "semantic", "segment", "pose", "obb", "depth")  # A head's name has its own.


def _inherits(module: Any, package: str) -> bool:
    return any(f"{cls.__module__}.".startswith(package) for cls in type(module).__mro__)


def is_yolo(model: Any) -> bool:
    ours = _inherits(model, "ultralytics.nn.tasks.") or _inherits(model, "models.yolo.")
    return ours and hasattr(model, "stride")


def prepare(model: Any, saved: Any, job: ExportJob) -> Subject:
    stride = int(torch.as_tensor(model.stride).max())
    shapes = [(name or "images", shape) for name, shape in job.options.input_shapes]
    shapes = shapes or [("images", _trained_shape(model, saved, stride, job))]
    size = shapes[0][1][2:]
    if any(side % stride for side in size):
        nearest = "x".join(str(math.ceil(side / stride) * stride) for side in size)
        raise InputError(
            f"This YOLO model needs a height and width that are multiples of {stride}. "
            f"Give --input-shape such a size, as {nearest} is."
        )
    for module in model.modules():
        if _inherits(module, "ultralytics."):
            _switch_ultralytics(module, size, job)
        elif hasattr(module, "anchor_grid"):
            _switch_yolov5_head(module)
    prepared = subject.of_module(model, shapes, job, _predictions)
    return replace(prepared, metadata=_metadata(model, stride))


def _metadata(model: Any, stride: int) -> dict[str, str]:
    """The entries of their own exports that say how the model is used."""
    found = {"stride": stride, "names": getattr(model, "names", None) or {}}
    if _inherits(model, "ultralytics."):
        head = type([*model.model][-1]).__name__
        found |= {"head": head, "task": next((x for x in _TASKS if x in head.lower()), "detect")}
    if keypoints := getattr(model, "kpt_shape", None):
        found["kpt_shape"] = list(keypoints)
    return {key: str(value) for key, value in found.items()}


def _predictions(result: Any) -> Any:
    """Drop the lists of raw feature maps, which only the training loss reads."""
    if isinstance(result, tuple):
        return [item for item in result if torch.is_tensor(item)] or result
    return result


def _trained_shape(model: Any, saved: Any, stride: int, job: ExportJob) -> tuple[int, ...]:
    places = [saved.get(key) for key in ("train_args", "opt")] if isinstance(saved, Mapping) else []
    settings = [
        place if isinstance(place, Mapping) else getattr(place, "__dict__", {})
        for place in (*places, getattr(model, "args", None))
    ]
    size = next((s[key] for s in settings for key in ("imgsz", "img_size") if s.get(key)), None)
    sides = list(size) if isinstance(size, list | tuple) else [size or 640]
    height, width = (math.ceil(int(side) / stride) * stride for side in (sides[0], sides[-1]))
    first = next(m for m in model.modules() if isinstance(m, torch.nn.Conv2d))
    described = getattr(model, "yaml", None) or {}
    channels = described.get("channels") or described.get("ch") or min(first.in_channels, 3)
    why = "the size it was trained at" if size else "YOLO's usual size"
    job.notes.append(f"The input is 1x{channels}x{height}x{width}, {why}; see --input-shape.")
    return 1, channels, height, width


def _switch_ultralytics(module: Any, size: tuple[int, ...], job: ExportJob) -> None:
    if hasattr(module, "forward_split"):
        module.forward = module.forward_split  # One Split, where chunk() gives shape arithmetic.
    if not hasattr(type(module), "export"):
        return
    module.export, module.format, module.dynamic = True, "onnx", False
    if hasattr(module, "shape"):
        module.shape = None  # Drops anchors that were cached for another size or precision.
    switchable = isinstance(getattr(type(module), "end2end", None), property)
    if switchable and module.end2end and getattr(module, "cv2", None) is not None:
        module.end2end = False
        job.notes.append("Took the head that needs NMS: the NMS-free one ends in TopK.")
    if hasattr(module, "max_det") and torch.is_tensor(getattr(module, "stride", None)):
        anchors = sum(math.prod(side // int(s) for side in size) for s in module.stride if s)
        module.max_det = min(module.max_det, anchors or module.max_det)


def _switch_yolov5_head(head: Any) -> None:
    # `export` stays off: before release 6.1 it means "skip the decoding".
    head.export = head.inplace = head.dynamic = head.onnx_dynamic = False
    head.grid = [torch.zeros(1) for _ in range(head.nl)]
    if "i" in inspect.signature(head._make_grid).parameters:
        # Newer code computes these with the grid, where older checkpoints hold a buffer.
        del head.anchor_grid
        head.anchor_grid = [torch.zeros(1) for _ in range(head.nl)]
