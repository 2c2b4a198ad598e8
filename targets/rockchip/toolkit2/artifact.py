"""Reading a .rknn file's own account of its inputs and outputs. Measured on release 2.5.0's."""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ....report.compilation import Stored

_HEADER = 64  # Its third 8 bytes hold the length of the graph, after which come 8 more, then JSON.
_ATTRIBUTES = re.compile(rb"\{'attrs': [^\0]*")
# By the file's format. From reports of "Invalid RKNN model version" on the vendor's tracker.
_OLDEST_RUNTIME = {6: "1.5.2"}


def read_artifact(data: bytes, shapes: Sequence[Sequence[int]]) -> tuple[list[Stored], str] | None:
    """The inputs and then the outputs, and the runtime that loads it.

    None for another format, or if they do not have these shapes, as after some vendor options.
    """
    form, length = (int.from_bytes(data[start : start + 8], "little") for start in (8, 16))
    found = _ATTRIBUTES.search(data)
    if form not in _OLDEST_RUNTIME or found is None:
        return None
    try:
        summary = json.loads(data[_HEADER + length + 8 :])
        ranges = ast.literal_eval(found[0].decode())["quant_tab"]
        stored = [_stored(tensor, ranges[tensor["url"]]) for tensor in summary["norm_tensor"]]
        sizes = [tensor["size"] for tensor in summary["norm_tensor"]]
    except (ValueError, SyntaxError, LookupError):
        return None
    if list(map(_long_axes, sizes)) != list(map(_long_axes, shapes)):
        return None
    runtime = (
        f"RKNN's runtime {summary['version']}, like the toolkit. Those before"
        f" {_OLDEST_RUNTIME[form]} cannot read its format, {form}"
    )
    return stored, runtime


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _stored(tensor: Mapping[str, Any], entry: Mapping[str, Any]) -> Stored:
    name, kind = tensor["url"], tensor["dtype"]["vx_type"]
    if entry["scale"]:
        return Stored(name, kind or entry["dtype"], entry["scale"][0], int(entry["zero_point"][0]))
    if not (kind and entry["min"]):
        is_float = entry["dtype"].startswith("float")
        return Stored(name, kind or ("float16" if is_float else entry["dtype"]))
    # The file gives the range, of which the compiler makes the scale in this way.
    low, high = min(entry["min"][0], 0.0), max(entry["max"][0], 0.0)
    if kind == "int16":
        steps = 2 ** (15 - math.ceil(math.log2(max(-low, high) or 1))) - 1
        return Stored(name, kind, 1 / steps, 0) if steps > 1 else Stored(name, kind)
    scale = (high - low) / 255 or 1.0
    return Stored(name, kind, scale, round(-128 - low / scale))
