"""Samples in .npy and .npz files, in whichever layout fits the model."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from ..errors import InputError
from . import images
from .normalization import Array, InputSpec
from .sniff import ZIP_ERRORS

Reader = Callable[[], Array]
Load = Callable[[Path, str | None], Array]

MOST_STACKED = 1_000_000
MOST_UNPACKED = 8 << 30  # Bytes of one array of a .npz file, which is read whole.
ARCHIVE, ARRAY = b"PK", b"\x93NUMPY"


def magic_of(file: Path) -> bytes:
    """The bytes that tell a file's kind."""
    with file.open("rb") as stream:
        return stream.read(len(ARRAY))


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (*ZIP_ERRORS, TokenError, SyntaxError):
        raise InputError(f"{file} is truncated or damaged. Save it again with NumPy.") from None
    except MemoryError:
        raise InputError(f"{file} does not fit in memory. Give fewer samples.") from None


@contextmanager
def _stream(file: Path, member: str | None) -> Iterator[tuple[IO[bytes], int]]:
    """An array's bytes, and how many there are."""
    with _reading(file):
        if member is None:
            with file.open("rb") as stream:
                yield stream, file.stat().st_size
        else:
            with zipfile.ZipFile(file) as archive, archive.open(member) as packed:
                yield packed, archive.getinfo(member).file_size


def keys_of(file: Path) -> list[str]:
    """The names of a .npz file's arrays."""
    with _reading(file), zipfile.ZipFile(file) as archive:
        return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]


def _chosen(keys: Sequence[str], names: Sequence[str]) -> list[str]:
    """The array for each input: by name, or by position where the arrays have no names."""
    positional = [f"arr_{index}" for index in range(len(names))]
    if set(names) <= set(keys):
        chosen = names
    elif set(positional) == set(keys):
        chosen = positional
    else:
        chosen = keys if len(keys) == len(names) == 1 else []
    return [f"{key}.npy" for key in chosen]


def members(file: Path, specs: Sequence[InputSpec]) -> list[str]:
    """The member of a .npz file for each input."""
    keys = keys_of(file)
    if not keys:
        raise InputError(f"{file} is a zip archive with no arrays. Unpack it, and give the folder.")
    if chosen := _chosen(keys, [spec.name for spec in specs]):
        return chosen
    raise InputError(
        f"{file} holds the arrays {', '.join(map(repr, keys[:20]))}, but the model's inputs are "
        f"{', '.join(map(str, specs))}. Name each array after its input."
    )


def has_arrays_for(file: Path, names: Sequence[str]) -> bool:
    """Whether it is a .npz file that feeds all of these inputs."""
    is_archive = file.is_file() and magic_of(file).startswith(ARCHIVE)
    return is_archive and bool(_chosen(keys_of(file), names))


def stored_shape(file: Path, name: str, names: Sequence[str]) -> tuple[int, ...] | None:
    """Of the array for one of the inputs that the file feeds. None if it has none."""
    magic = magic_of(file)
    if magic.startswith(ARCHIVE):
        chosen = _chosen(keys_of(file), names)
        return _header(file, chosen[names.index(name)])[0] if chosen else None
    return _header(file, None)[0] if magic == ARRAY and len(names) == 1 else None


def _header(file: Path, member: str | None) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """An array's shape and type. A header may claim any size, so it is held to the file's."""
    with _stream(file, member) as (stream, room):
        formats = np.lib.format
        old = formats.read_magic(stream) == (1, 0)
        read_header = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        size = math.prod(shape) * dtype.itemsize
        if stream.tell() + size > room and not dtype.hasobject:
            raise EOFError
    if member is not None and size > MOST_UNPACKED:
        raise InputError(
            f"{file} unpacks to over {MOST_UNPACKED >> 30} GB. Give a few hundred typical samples."
        )
    return shape, dtype


def load_array(file: Path, member: str | None) -> Array:
    with _stream(file, member) as (stream, _):
        if member is None:
            return np.asarray(np.load(file, mmap_mode="r", allow_pickle=False))
        return np.asarray(np.lib.format.read_array(stream, allow_pickle=False))


def array_readers(file: Path, member: str | None, spec: InputSpec, load: Load) -> list[Reader]:
    shape, dtype = _header(file, member)
    if dtype.kind not in "biuf":
        held = "pickled Python objects, which are never loaded" if dtype.hasobject else dtype
        raise InputError(f"{file} holds {held}. Save a plain array of numbers.")
    layout = _layout(shape, spec.shape)
    if layout is None:
        raise InputError(
            f"{file} holds an array of shape {list(shape)}, which does not fit the input {spec}. "
            "Give that shape, or samples of it stacked along a first axis."
        )
    item, axes = layout
    total = math.prod(shape) // math.prod(item)
    batch = math.prod(spec.shape) // math.prod(item)
    if total > MOST_STACKED:
        raise InputError(
            f"{file} stacks {total:,} samples, and the most is {MOST_STACKED:,}. Give a few"
            " hundred typical ones."
        )

    def read(start: int) -> Array:
        # A last batch that is short is filled from the first samples.
        chosen = np.arange(start, start + batch) % total
        items = load(file, member).reshape(total, *item)[chosen]
        return cast(items.transpose(0, *(a + 1 for a in axes)).reshape(spec.shape), spec, file)

    return [partial(read, start) for start in range(0, total, batch)]


def _layout(
    stored: tuple[int, ...], wanted: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The shape of one stored item, and the order in which the model wants its axes."""
    if 0 in stored or 0 in wanted:
        return None
    choices = [(shape, tuple(range(len(shape)))) for shape in (wanted, wanted[1:])]
    axis = images.channel_axis(wanted) if len(wanted) == 4 else None
    if axis == 1:
        choices.append(((*wanted[2:], wanted[1]), (2, 0, 1)))
    elif axis == 3:
        choices.append(((wanted[3], *wanted[1:3]), (1, 2, 0)))
    if axis is not None and wanted[axis] == 1:
        choices.append((wanted[2:] if axis == 1 else wanted[1:3], (0, 1)))
    for item, axes in choices:
        stacking = len(stored) - len(item)
        if not item and math.prod(wanted) > 1:
            continue  # A vector of the wrong length is no stack of scalars.
        if (
            stacking >= 0
            and stored[stacking:] == item
            and sum(n > 1 for n in stored[:stacking]) < 2
        ):
            return item, axes
    return None


def cast(array: Array, spec: InputSpec, file: Path) -> Array:
    with np.errstate(all="ignore"):
        result = array.astype(spec.dtype, order="C")
    if result.dtype.kind in "biu":
        if not np.array_equal(result, array):
            raise InputError(
                f"{file} has values that the input {spec} cannot hold. Save it in that type."
            )
    elif np.isnan(result).any() or (np.isinf(result) != np.isinf(array)).any():
        raise InputError(f"{file} has NaN, or values too big for the input {spec}. Remove them.")
    return result
