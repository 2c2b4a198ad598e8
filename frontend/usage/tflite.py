"""A .tflite file's metadata: a flatbuffer in one of its buffers, and a zip archive at its end."""

from __future__ import annotations

import json
import math
import struct
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from ..sniff import ZIP_ERRORS
from .record import Usage

SOURCE = "its TFLite metadata"
_MOST_BYTES = 16 << 20
_MALFORMED = (struct.error, ValueError, TypeError, LookupError, AttributeError, RecursionError)
# The places of fields in their tables, by schema.fbs and metadata_schema.fbs.
_BUFFERS, _ENTRIES, _ENTRY_NAME, _ENTRY_BUFFER, _BUFFER_DATA = 4, 6, 0, 1, 0
_SUBGRAPHS, _INPUTS, _OUTPUTS = 3, 2, 3
_UNITS, _UNIT_KIND, _UNIT_OPTIONS, _NORMALIZATION, _MEAN, _STD = 4, 0, 1, 1, 0, 1
_FILES, _FILE_NAME, _FILE_KIND, _LABELS = 6, 0, 2, (2, 3)


class _Fields:
    """A flatbuffer's table, read by the places of its fields."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._table = Table(data, Table(data, 0).Indirect(pointer))

    def _offset(self, place: int) -> int:
        return int(self._table.Offset(4 + 2 * place))

    def number(self, place: int, kind: Any = number_types.Uint8Flags) -> int:
        return int(self._table.GetSlot(4 + 2 * place, 0, kind))

    def text(self, place: int) -> bytes:
        offset = self._offset(place)
        return bytes(self._table.String(self._table.Pos + offset)) if offset else b""

    def floats(self, place: int) -> tuple[float, ...]:
        offset, kind = self._offset(place), number_types.Float32Flags
        numbers = self._table.GetVectorAsNumpy(kind, offset) if offset else ()
        return tuple(float(str(number)) for number in numbers)

    def table(self, place: int) -> _Fields:
        return _Fields(self._table.Bytes, self._table.Pos + self._offset(place))

    def tables(self, place: int) -> list[_Fields]:
        if not (offset := self._offset(place)):
            return []
        first, count = self._table.Vector(offset), self._table.VectorLen(offset)
        return [_Fields(self._table.Bytes, first + 4 * index) for index in range(count)]


def _is_tflite(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(8)[4:] == b"TFL3"


def _ports(file: Path, side: int) -> list[_Fields]:
    model = _Fields(file.read_bytes(), 0)
    for entry in model.tables(_ENTRIES):
        if entry.text(_ENTRY_NAME) == b"TFLITE_METADATA":
            buffer = model.tables(_BUFFERS)[entry.number(_ENTRY_BUFFER, number_types.Uint32Flags)]
            subgraphs = _Fields(buffer.text(_BUFFER_DATA), 0).tables(_SUBGRAPHS)
            return subgraphs[0].tables(side) if subgraphs else []
    return []


def usage(file: Path) -> Usage | None:
    """The mean and std of the input."""
    if not _is_tflite(file) or "stride" in metadata(file):  # Ultralytics says more.
        return None
    try:
        units = [unit for port in _ports(file, _INPUTS) for unit in port.tables(_UNITS)]
        options = [x.table(_UNIT_OPTIONS) for x in units if x.number(_UNIT_KIND) == _NORMALIZATION]
        found = {(each.floats(_MEAN), each.floats(_STD)) for each in options}
    except _MALFORMED:
        return Usage(SOURCE, doubt="It is damaged. Give --mean and --std.")
    if len(found) != 1:
        return None
    mean, std = found.pop()
    if not all(map(math.isfinite, mean + std)) or min(std, default=1) <= 0:
        return Usage(SOURCE, doubt="Its mean or std is out of range. Give --mean and --std.")
    return Usage(SOURCE, mean, std, is_of_this_graph=True)


def metadata(file: Path) -> dict[str, str]:
    """What Ultralytics has packed into it, or else the names in the outputs' one file of labels."""
    if _is_tflite(file):
        with suppress(*_MALFORMED, *ZIP_ERRORS), zipfile.ZipFile(file) as archive:
            if "metadata.json" in archive.namelist():
                packed = json.loads(_member(archive, "metadata.json"))
                return {key: str(value) for key, value in packed.items()}
            files = [port.tables(_FILES) for port in _ports(file, _OUTPUTS)]
            labels = [[x for x in each if x.number(_FILE_KIND) in _LABELS] for each in files]
            (name,) = {each[0].text(_FILE_NAME).decode() for each in labels if each}
            return {"names": repr(_member(archive, name).splitlines())}
    return {}


def _member(archive: zipfile.ZipFile, name: str) -> str:
    if archive.getinfo(name).file_size > _MOST_BYTES:
        raise ValueError(f"{name} is too big")
    return archive.read(name).decode("utf-8-sig")
