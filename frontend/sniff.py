"""Tell what a file is by its content, without torch, unpickling or reading all of it."""

from __future__ import annotations

import enum
import json
import os
import stat
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ..errors import InputError
from . import foreign, pickles

__all__ = ["FileInfo", "Kind", "identify"]

# What zipfile raises for a damaged archive.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, OSError)

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_VARINT, _BYTES = 0, 2  # Protobuf wire types.
_MODEL_FIELDS = {1: _VARINT, 5: _VARINT} | dict.fromkeys((2, 3, 4, 6, 7, 8, 14, 20, 25, 26), _BYTES)
_GRAPH = 7


class Kind(enum.Enum):
    ONNX = "an ONNX model"
    TFLITE = "a TFLite model"
    TORCHSCRIPT = "a TorchScript model"
    EXPORTED_PROGRAM = "a torch.export program"
    CHECKPOINT = "a PyTorch checkpoint that holds a pickled model"
    STATE_DICT = "a PyTorch file of weights alone"
    SAFETENSORS = "a safetensors file of weights alone"


@dataclass(frozen=True)
class FileInfo:
    kind: Kind
    # What a checkpoint's pickle imports beyond tensors and plain containers.
    classes: tuple[str, ...] = ()
    # How a checkpoint is stored: "zip", "legacy" (torch.save before 1.6) or "pickle".
    container: str = ""

    @property
    def origin(self) -> str | None:
        """The well-known project whose code the pickle needs."""
        if any(name.startswith("ultralytics.") for name in self.classes):
            return "Ultralytics"
        if any(name.startswith("models.yolo.") for name in self.classes):
            return "YOLOv5"
        return None


class _UnusableError(Exception):
    """Carries the words that follow "FILE is"."""


def identify(path: str | os.PathLike[str]) -> FileInfo:
    """Say what kind of model a file holds, or raise InputError with the cause and the cure."""
    path = Path(path)
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise _UnusableError(_folder(path))
        if not stat.S_ISREG(status.st_mode):
            raise _UnusableError("a pipe or a device. Save the model to a file, and give that.")
        if status.st_size == 0:
            raise _UnusableError(f"empty (0 bytes). {foreign.AGAIN}")
        with path.open("rb") as file:
            return _identify(file, status.st_size)
    except _UnusableError as error:
        raise InputError(f"{path} is {error}") from None
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(_missing(path)) from None
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"Cannot read {path}: {cause}. Check the path and its rights.") from None


def _missing(path: Path) -> str:
    if path.is_symlink():
        return f"{path} is a link to {path.readlink()}, which does not exist. Restore that file."
    if path.parts[0] in ("http:", "https:"):
        return "The model is given as a web address. Download it, and give the file's path."
    return f"{path} does not exist. Check the path."


def _folder(path: Path) -> str:
    if (path / "saved_model.pb").exists():
        return foreign.SAVED_MODEL
    if (path / "data.pkl").exists():
        return "an unpacked PyTorch file. Give the file as it was downloaded, without unzipping it."
    suffixes = (".onnx", ".tflite", ".pt", ".pth", ".pt2", ".safetensors")
    models = sorted(entry for entry in path.iterdir() if entry.suffix.lower() in suffixes)
    example = f", such as {models[0]}" if models else ""
    return f"a folder. Give the model file{example}. Only Whisper's export is built as a folder."


def _identify(file: IO[bytes], size: int) -> FileInfo:
    head = file.read(4096)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _zip(file)
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return _safetensors(file, int.from_bytes(head[:8], "little"), size)
    if head[0] == 0x80 and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return _pickle(file, legacy=_LEGACY_MAGIC in head[:32])
    # Before the magic numbers, some of which an ONNX model's own strings could spell.
    fields = list(_fields(file, size))
    if _is_onnx(fields, size):
        return FileInfo(Kind.ONNX)
    if head[4:8] == b"TFL3":
        return FileInfo(Kind.TFLITE)
    raise _UnusableError(
        foreign.by_signature(head)
        or foreign.by_text(head)
        or _other_protobuf(fields, head)
        or f"not a model that npuopt knows: it starts with the bytes {head[:8].hex(' ')}. "
        f"{foreign.ACCEPTED} If it should be one, it is damaged or encrypted."
    )


def _checkpoint(contents: pickles.Contents, container: str) -> FileInfo:
    # A plain pickle holds its tensors inline, so its structure may lie beyond what was read.
    is_model = contents.has_module or (container == "pickle" and pickles.TOO_LONG in contents.names)
    kind = Kind.CHECKPOINT if is_model and contents.code else Kind.STATE_DICT
    return FileInfo(kind, contents.code, container)


def _zip(file: IO[bytes]) -> FileInfo:
    try:
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            # PyTorch puts everything in one folder, named after the file as it was first saved.
            inside = {name.partition("/")[2]: name for name in names}
            if "archive_format" in inside or "serialized_exported_program.json" in names:
                return FileInfo(Kind.EXPORTED_PROGRAM, container="zip")
            if "data.pkl" not in inside:
                raise _UnusableError(foreign.by_members(names))
            if "constants.pkl" in inside:
                return FileInfo(Kind.TORCHSCRIPT, container="zip")
            with archive.open(inside["data.pkl"]) as member:
                return _checkpoint(pickles.scan(member), "zip")
    except ZIP_ERRORS:
        raise _UnusableError(
            f"a truncated or damaged zip archive, the format that PyTorch saves. {foreign.AGAIN}"
        ) from None


def _pickle(file: IO[bytes], *, legacy: bool) -> FileInfo:
    file.seek(0)
    try:
        # The old format starts with three small pickles: its magic number, version and platform.
        parts = [pickles.scan(file) for _ in range(4 if legacy else 1)]
    except ValueError:
        raise _UnusableError(f"a truncated or damaged Python pickle. {foreign.AGAIN}") from None
    names = tuple(name for part in parts for name in part.names)
    if not legacy and not any(name.startswith("torch.") for name in names):
        of = f" (of {names[0]!r})" if names else ""
        raise _UnusableError(f"a Python pickle{of} with no PyTorch model in it. {foreign.ACCEPTED}")
    contents = pickles.Contents(names, parts[-1].has_module)
    return _checkpoint(contents, "legacy" if legacy else "pickle")


def _safetensors(file: IO[bytes], header_size: int, size: int) -> FileInfo:
    file.seek(8)
    try:
        header = json.loads(file.read(min(header_size, pickles.MAX_BYTES)))
        ends = [entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"]
        whole = 8 + header_size + max(ends, default=0) <= size
    except (ValueError, LookupError, TypeError, RecursionError):
        whole = False
    if not whole:
        raise _UnusableError(f"a truncated or damaged safetensors file. {foreign.AGAIN}")
    return FileInfo(Kind.SAFETENSORS)


@dataclass(frozen=True)
class _Field:
    number: int
    wire_type: int
    value: int  # A varint's value, or a length.
    end: int


def _varint(file: IO[bytes]) -> int | None:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            return None
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    return None


def _fields(file: IO[bytes], size: int) -> Iterator[_Field]:
    """The first top-level protobuf fields, as far as they parse. Their contents are skipped."""
    end = 0
    for _ in range(64):
        if end >= size:
            return
        file.seek(end)
        tag, value = _varint(file), _varint(file)
        if not tag or value is None or tag & 7 not in (_VARINT, _BYTES):
            return
        end = file.tell() + (value if tag & 7 == _BYTES else 0)
        yield _Field(tag >> 3, tag & 7, value, end)


def _is_onnx(fields: list[_Field], size: int) -> bool:
    """True also for a model that is cut short or lacks its graph: the reader says which."""
    versioned = bool(fields) and (fields[0].number, fields[0].wire_type) == (1, _VARINT)
    for field in fields:
        if _MODEL_FIELDS.get(field.number) != field.wire_type:
            return False
        if field.number == _GRAPH:
            # Text can parse as a few fields by chance, but does not end on an opset.
            return versioned or (fields[-1].end == size and any(f.number == 8 for f in fields))
        if field.number == 2 and field.value > 255:
            return False  # No producer's name, but a SavedModel's graph.
    return versioned and size < 4096 and fields[-1].end + 2 >= size


def _other_protobuf(fields: list[_Field], head: bytes) -> str | None:
    kinds = {(field.number, field.wire_type) for field in fields}
    if (100, _BYTES) in kinds or b"\x12\x0bConvolution" in head:
        return foreign.CAFFE
    if (1, _BYTES) in kinds and b"\x12\x0bPlaceholder" in head:
        return foreign.GRAPH_DEF
    if (1, _BYTES) in kinds and b"\x08\x00\x10\xff\xff\xff\xff" in head[:24]:
        return foreign.PADDLE
    if (1, _BYTES) in kinds and b"\x12\x05Const" in head:
        return foreign.GRAPH_DEF
    if (1, _VARINT) in kinds and any(number in (303, 403, 500, 502) for number, _ in kinds):
        return foreign.CORE_ML
    if kinds == {(1, _VARINT), (2, _BYTES)} and fields[0].value == 1:
        return foreign.SAVED_MODEL
    if {(1, _VARINT), (2, _VARINT), (9, _BYTES)} <= kinds:
        return foreign.TENSOR
    return None
