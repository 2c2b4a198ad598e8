"""The ranges that a quantised model was trained or calibrated with, and their JSON table."""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..errors import InputError, unknown_name
from ..files import atomic
from ..irgraph import facts

VERSION = 2  # Version 1 has ranges alone, and is still written where that is all.
_KEYS = ("version", "ranges", "floats", "gains", "checksum")


@dataclass(frozen=True)
class Range:
    """A tensor was stored as integers q of type `dtype`, meaning (q - zero_point) * scale."""

    low: float
    high: float
    scale: float
    zero_point: int
    dtype: str


Ranges = dict[str, Range]  # By tensor name.


@dataclass(frozen=True)
class Table:
    """All that a range table holds."""

    ranges: Ranges = field(default_factory=dict)
    floats: list[str] | None = None  # The layers that stay in floats, by their results.
    # What equalisation multiplied each channel of a tensor by. The ranges are of the products.
    gains: dict[str, list[float]] = field(default_factory=dict)


def _tensors(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *(value for node in graph for value in node.outputs)]


def attach_ranges(graph: ir.Graph, ranges: Ranges) -> None:
    """Put each range on its tensor, so that it follows the tensor through rewrites."""
    for value in _tensors(graph) if ranges else ():
        if value.name in ranges:
            facts.TRAINED_RANGE[value] = ranges[value.name]


def collect_ranges(graph: ir.Graph) -> Ranges:
    """The ranges of the tensors that the graph has now."""
    known = facts.TRAINED_RANGE
    return {str(value.name): known[value] for value in _tensors(graph) if value in known}


def write_ranges(ranges: Ranges, path: str | Path) -> None:
    """Write a range table."""
    write_table(Table(ranges), Path(path))


def write_table(table: Table, path: Path, *, sealed: bool = False) -> None:
    """Write a table, with a line for each tensor so that it is easy to edit.

    A run seals its own tables with a checksum, so that the next can tell whether one was edited.
    """

    def text(data: object) -> str:
        return json.dumps(data, ensure_ascii=False)

    def lines(entries: Mapping[str, object]) -> str:
        return "{" + ",".join(f"\n  {text(k)}: {text(v)}" for k, v in entries.items()) + "\n }"

    parts = {"version": "1", "ranges": lines({k: asdict(r) for k, r in table.ranges.items()})}
    if table.floats is not None:
        parts |= {
            "version": str(VERSION),
            "floats": text(table.floats),
            "gains": lines(table.gains),
        }
    if sealed:
        parts["checksum"] = text(_checksum({key: json.loads(x) for key, x in parts.items()}))
    body = ",\n".join(f" {text(key)}: {part}" for key, part in parts.items())
    with atomic(path) as staged:
        staged.write_text(f"{{\n{body}\n}}\n", encoding="utf-8")


def _checksum(data: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def is_untouched(path: Path) -> bool:
    """Whether the file is a table that a run wrote, and nobody has changed since."""
    try:
        data = json.loads(path.read_bytes())
        return bool(data.pop("checksum") == _checksum(data))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def read_ranges(path: str | Path) -> Ranges:
    """Read the ranges of a table of this or any earlier release."""
    return read_table(Path(path)).ranges


def read_table(path: Path) -> Table:
    """Read a table of this or any earlier release."""
    try:
        return _table(json.loads(path.read_bytes(), object_pairs_hook=_each_key_once))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except json.JSONDecodeError as error:
        where = f"line {error.lineno} is not JSON ({error.msg})"
        raise InputError(f"{path} is not a range table: {where}. Correct it.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise InputError(
            f"{path} is not a range table. Write one with --quantize int8 or --dequantize."
        ) from None


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InputError(f"{key!r} is there twice. Remove one.")
    return dict(pairs)


def _require_known(keys: Iterable[str], known: Iterable[str], where: str = "") -> None:
    for key in keys:
        if key not in known:
            raise InputError(f"{where}{unknown_name('key', key, known)}")


def _table(data: dict[str, Any]) -> Table:
    if data["version"] not in range(1, VERSION + 1):
        raise InputError(
            f"it is a range table of version {data['version']!r}, and this npuopt reads up to"
            f" version {VERSION}. Upgrade, or write it again."
        )
    _require_known(data, _KEYS)
    ranges = {name: _range(name, entry) for name, entry in data["ranges"].items()}
    gains = {name: list(map(float, each)) for name, each in data.get("gains", {}).items()}
    if not all(0 < gain < math.inf for each in gains.values() for gain in each):
        raise InputError("its `gains` must be above 0. Leave them as npuopt wrote them.")
    floats = data.get("floats")
    if not isinstance(floats, list | None):
        raise InputError('its `floats` must be a list, such as ["boxes"]. Correct it.')
    return Table(ranges, floats and list(map(str, floats)), gains)


def _range(name: str, entry: dict[str, Any]) -> Range:
    keys = [each.name for each in fields(Range)]
    _require_known(entry, keys, f"in the range of {name!r}: ")
    for key in keys:
        kind, what = (str, "a type's name") if key == "dtype" else (int | float, "a number")
        if not isinstance(entry.get(key), kind):
            raise InputError(f"{name!r} needs {what} as its `{key}`. Correct it.")
    found = Range(**entry)
    if not (-math.inf < found.low <= found.high < math.inf and 0 < found.scale < math.inf):
        raise InputError(f"{name!r} needs finite low <= high and a scale above 0. Correct it.")
    return found
