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
# What more there is to say of the runtime, by the file's format.
_FORMATS = {
    # From reports of "Invalid RKNN model version" on the vendor's tracker.
    6: "Those before 1.5.2 cannot read its format, 6",
    # The small chips'. An input of rank 4 may be NHWC, NC1HWC2 or NCHW there.
    4100: "It converts only a picture's bytes. Other inputs go in the layout that rknn_query gives",
}


def read_artifact(data: bytes, shapes: Sequence[Sequence[int]]) -> tuple[list[Stored], str] | None:
    """The inputs and then the outputs, and the runtime that loads it.

    None for another format, or if they do not have these shapes, as after some vendor options.
    """
    form, length = (int.from_bytes(data[start : start + 8], "little") for start in (8, 16))
    found = _ATTRIBUTES.search(data)
    if form not in _FORMATS or found is None:
        return None
    try:
        summary = json.loads(data[_HEADER + length + 8 :])
        tables = ast.literal_eval(found[0].decode())
        stored = [_stored(tensor, tables) for tensor in summary["norm_tensor"]]
        sizes = [tensor["size"] for tensor in summary["norm_tensor"]]
    except (ValueError, SyntaxError, LookupError):
        return None
    if list(map(_long_axes, sizes)) != list(map(_long_axes, shapes)):
        return None
    return stored, f"RKNN's runtime {summary['version']}, like the toolkit. {_FORMATS[form]}"


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _stored(tensor: Mapping[str, Any], tables: Mapping[str, Any]) -> Stored:
    name, kind = tensor["url"], tensor["dtype"]["vx_type"]
    entry = tables["quant_tab"].get(name)
    if entry is None:  # Whole numbers and booleans have no range.
        return Stored(name, kind or tables["attrs"][name]["dtype"])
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
