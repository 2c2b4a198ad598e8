"""The metadata of Ultralytics' exports. It names the task, and each task has its preparation."""

from __future__ import annotations

import re
from dataclasses import replace

import onnx_ir as ir

from .record import Usage


def usage(model: ir.Model) -> Usage | None:
    """YOLOv5 writes only `stride` and `names`, for its classifiers too, whose mean differs."""
    props = model.metadata_props
    if not {"stride", "names"} <= props.keys():
        return None
    has_anchors = any(x.shape is not None and len(x.shape) > 2 for x in model.graph.outputs)
    task = props.get("task") or ("detect" if has_anchors else None)
    if task is None:
        return None
    sides = re.fullmatch(r"[\[(]([1-9]\d{0,4}), ?([1-9]\d{0,4})[])]", props.get("imgsz", ""))
    size = (int(sides[1]), int(sides[2])) if sides else None
    found = Usage("Ultralytics' metadata", std=(255,), size=size)
    network = props.get("head", "") + props.get("description", "")
    if task == "depth" or re.search("rt-?detr", network, re.IGNORECASE):
        return replace(found, resize="stretch", interpolation="opencv")
    if task == "classify":
        return replace(found, resize="stretch" if size and size[0] != size[1] else "crop")
    return replace(found, resize="letterbox")
