"""constants.c: a manifest as the C runner's tables. It is the only C that is generated."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError

Entry = Mapping[str, Any]

_MOST_AXES = 8
_LEVEL_FIELDS = ("box", "box_end", "scores", "objectness", "class", "points", "angle", "mask")
_PLAIN = frozenset(b" !#$%&'()*+,-./:;<=>@[]^_{|}~")


class _Code(str):
    """C as it is, where any other string becomes a literal."""


def _named(name: str) -> _Code:
    return _Code("NPU_" + name.upper().replace("-", "_"))


def _literal(value: Any) -> str:
    if isinstance(value, _Code):
        return value
    if isinstance(value, str):  # Octal escapes keep a name text, whatever it holds.
        data = value.encode(errors="replace")
        is_plain = [bytes([x]).isalnum() or x in _PLAIN for x in data]
        return '"' + "".join(chr(x) if ok else f"\\{x:03o}" for x, ok in zip(data, is_plain)) + '"'
    if isinstance(value, Mapping):
        given = (f".{key} = {_literal(x)}" for key, x in value.items() if x not in (None, [], ()))
        return "{" + ", ".join(given) + "}"
    if isinstance(value, Sequence):
        return "{" + ", ".join(map(_literal, value)) + "}"
    return repr(value) if isinstance(value, float) else str(int(value))


class _Tables:
    """The arrays of the file, each before those that point to it."""

    def __init__(self) -> None:
        self.texts: list[str] = []

    def add(self, kind: str, rows: Sequence[Any] | None) -> _Code | None:
        if not rows:
            return None
        name = f"table_{len(self.texts)}"
        lines = "".join(f"    {_literal(row)},\n" for row in rows)
        self.texts.append(f"static {kind} const {name}[] = {{\n{lines}}};\n")
        return _Code(name)


def takes_input_itself(size: Entry, part: Entry, name: str) -> Entry | None:
    """The model's input of this name, if the part takes it with no host part before."""
    is_taken = any(tensor["name"] == name for tensor in part["inputs"])
    return next((x for x in size["inputs"] if x["name"] == name and is_taken), None)


def output_index(part: Entry, name: str) -> int | None:
    """Which of the compiled file's outputs holds this tensor."""
    names = [tensor["name"] for tensor in part["outputs"]]
    source = part.get("copies", {}).get(name, name)
    return names.index(source) if source in names else None


def decodes_natively(size: Entry, part: Entry) -> bool:
    """Whether all that the decoders read comes straight out of this part."""
    read = [name for spec in size["decoders"] for name in spec["outputs"]]
    return bool(read) and all(output_index(part, name) is not None for name in read)


def _port(tensor: Entry) -> dict[str, Any]:
    shape = list(tensor["shape"])
    if len(shape) > _MOST_AXES:
        raise InputError(f"{tensor['name']!r} has over {_MOST_AXES} axes, which no runtime takes.")
    if is_transposed := tensor["layout"] == "NHWC":
        shape = [shape[axis] for axis in (0, 3, 1, 2)]
    return {
        "tensor": {
            "name": tensor["name"],
            "rank": len(shape),
            "shape": shape,
            "count": math.prod(shape),
        },
        "stored_name": tensor["stored"]["name"],
        "is_transposed": is_transposed,
        "gives_integers": "own_zero_point" in tensor,
        "own_zero_point": tensor.get("own_zero_point"),
        "step": float(tensor["stored"]["scale"] or 0),
    }


def _statistics(tables: _Tables, tensor: Entry, run: int) -> dict[str, Any]:
    mean, std = (np.array(tensor[key], float).ravel().tolist() for key in ("mean", "std"))
    lists = {"mean": tables.add("float", mean), "std": tables.add("float", std)}
    return {**lists, "means": len(mean), "run": run}


def _input(tables: _Tables, manifest: Entry, size: Entry, part: Entry, tensor: Entry) -> Entry:
    port, name = _port(tensor), tensor["name"]
    if part["runtime_normalizes"]:
        run = math.prod(port["tensor"]["shape"][2:]) if port["is_transposed"] else 1
        port |= _statistics(tables, tensor, run) | {"runtime_normalizes": 1}
    original = takes_input_itself(size, part, name)
    if original is None:
        return port
    if name in size["test"]["prepared"]:
        port |= {"is_picture": 1, "channel_axis": original["channel_axis"]}
        port["prepared_crc"] = _Code(f"{size['test']['prepared'][name]:#010x}")
    if original["mean"] is not None and not tensor["mean"]:
        axis = int(np.argmax(np.shape(original["mean"]) or [0]))
        port |= _statistics(tables, original, math.prod(original["shape"][axis + 1 :]))
    for pair in manifest["state"]:
        if pair["input"] == name and (source := output_index(part, pair["output"])) is not None:
            port |= {"is_state": 1, "source": source, "most": pair.get("most", 0)}
    return port


def _field(part: Entry, table: Entry | None) -> Entry | None:
    return table and {**table, "output": output_index(part, table["output"])}


def _count(part: Entry, name: str) -> int:
    return math.prod(part["outputs"][output_index(part, name)]["shape"])


def _level(part: Entry, spec: Entry, level: Entry) -> Entry:
    fields = {key: _field(part, level.get(key)) for key in _LEVEL_FIELDS}
    activation = _named(level.get("activation", spec["activation"]))
    fields["class_index"] = fields.pop("class")
    count = level["count"] or _count(part, level["box"]["output"]) // level["box"]["row"]
    return {
        "count": count,
        "activation": activation,
        "unit": level["unit"],
        **(level["grid"] or {}),
        **fields,
    }


def _decoder(tables: _Tables, part: Entry, spec: Entry) -> Entry:
    task, output = spec["task"], spec["outputs"][0]
    entry = {
        "task": _named("points" if task == "heatmaps" else task),
        "output": output,
        "names": tables.add("const char *", spec.get("names")),
        "name_count": len(spec.get("names") or ()),
        "activation": _named(spec.get("activation", "none")),
        **{key: spec.get(key) for key in ("count", "columns", "most", "blank", "unit")},
        **{key: _field(part, spec.get(key)) for key in ("x", "y")},
        "scores": _field(part, spec.get("scores") or spec.get("score") or spec.get("maps")),
    }
    for key in ("threshold", "iou", "background"):
        entry |= {f"has_{key}": 1, key: spec[key]} if spec.get(key) is not None else {}
    if task in ("classes", "embeddings"):
        whole = {"output": output, "column": 1, "width": _count(part, output)}
        entry["scores"] = _field(part, whole)
    elif task == "masks":
        entry["count"] = spec["rows"] * spec["columns"]
    elif task == "text":
        entry["count"] = spec["steps"]
    elif task == "boxes":
        entry |= {key: spec[key] for key in ("bins", "root", "point_size", "input")} | {
            "every_class": spec.get("every_class"),
            "coding": _named(spec["coding"]),
            "prototypes": spec["prototypes"] and output_index(part, spec["prototypes"]),
            "levels": tables.add("npu_level", [_level(part, spec, x) for x in spec["levels"]]),
            "level_count": len(spec["levels"]),
        }
    return entry


def _part(tables: _Tables, folder: Path, manifest: Entry, size: Entry, part: Entry) -> Entry:
    inputs = [_input(tables, manifest, size, part, tensor) for tensor in part["inputs"]]
    specs = size["decoders"] if decodes_natively(size, part) else []
    files = [x["file"] for each in manifest["sizes"] for x in each["parts"]]
    why = "The answers come from a later part, and the C runner does not run the host's."
    return {
        "file": part["file"],
        "crc": _Code(f"{zlib.crc32((folder / part['file']).read_bytes()):#010x}"),
        "bytes": (folder / part["file"]).stat().st_size,
        "has_several_sizes": files.count(part["file"]) > 1,
        "inputs": tables.add("npu_port", inputs),
        "input_count": len(inputs),
        "outputs": tables.add("npu_port", [_port(tensor) for tensor in part["outputs"]]),
        "output_count": len(part["outputs"]),
        "decoders": tables.add("npu_decoder", [_decoder(tables, part, x) for x in specs]),
        "decoder_count": len(specs),
        "why_no_answers": why if size["decoders"] else size["why_no_answers"],
        "estimate_ms": part.get("estimate_ms"),
        "sample": next(iter(part["samples"]), None),
        "reference": part["reference"],
        "tolerance": part["tolerance"],
        "answers": size["test"].get("answers") if specs else None,
        "test_threshold": size["test"].get("threshold"),
    }


def constants_text(folder: Path, manifest: Entry) -> str:
    """The file, for a bundle whose compiled files are in `folder`."""
    tables, sizes = _Tables(), []
    for size in manifest["sizes"]:
        parts = [_part(tables, folder, manifest, size, x) for x in size["parts"] if x["on_npu"]]
        rows = tables.add("npu_part", parts)
        sizes.append({"name": size["name"], "parts": rows, "part_count": len(parts)})
    how = {key: _named(manifest[key]) for key in ("channel_order", "resize", "interpolation")}
    bundle = {
        **{
            key: manifest[key] for key in ("chip", "library", "test_picture", "chip_cores", "cores")
        },
        "preparation": how | {key: manifest[key] for key in ("pad_value", "crop_from")},
        "sizes": tables.add("npu_size", sizes),
        "size_count": len(sizes),
    }
    head = '/* Written by npuopt, from manifest.json. */\n#include "constants.h"\n'
    return "\n".join([head, *tables.texts, f"const npu_bundle NPU_BUNDLE = {_literal(bundle)};\n"])
