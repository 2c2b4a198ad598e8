"""Which files --data names: one file, those in a folder, or those in a list."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from unicodedata import normalize

from ..errors import InputError
from . import images

_SUFFIXES = images.SUFFIXES | {".npy", ".npz"}
_MAX_LIST_BYTES = 256 << 20
_BOMS = (
    (b"\xff\xfe\0\0", "utf-32"),
    (b"\xff\xfe", "utf-16"),
    (b"\xfe\xff", "utf-16"),
    (b"\xef\xbb\xbf", "utf-8-sig"),
)


def find(path: Path, input_names: Sequence[str]) -> list[tuple[Path, ...]]:
    """Rows of files: each row is one file, or one file for each input."""
    if path.is_dir():
        folders = [path / name for name in input_names]
        if len(folders) > 1 and all(f.parent == path and f.is_dir() for f in folders):
            return _paired(folders)
        return [(file,) for file in _in_folder(path)]
    if not path.exists():
        raise InputError(f"--data {path} does not exist. Check the path.")
    if not path.is_file():
        raise InputError(f"--data {path} is a pipe or a device. Give a file or a folder.")
    if path.stat().st_size == 0:
        raise InputError(f"--data {path} is empty. Give samples, or a list with one on each line.")
    return _in_list(path, len(input_names)) if _is_list(path) else [(path,)]


def _in_folder(folder: Path) -> list[Path]:
    files = sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in _SUFFIXES
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
        and not file.is_dir()
    )
    if not files:
        raise InputError(f"{folder} holds no images, .npy or .npz files. Check --data.")
    return files


def _paired(folders: list[Path]) -> list[tuple[Path, ...]]:
    columns = [_in_folder(folder) for folder in folders]
    if len({len(column) for column in columns}) > 1:
        counts = ", ".join(f"{len(c)} in {folder}" for folder, c in zip(folders, columns))
        raise InputError(f"Each input needs as many samples, but there are {counts}.")
    return list(zip(*columns))


def _is_list(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(1024)
    if head.startswith(tuple(bom for bom, _ in _BOMS)):
        return True
    if re.match(rb"\x93NUMPY|PK\x03\x04|\x89PNG|\xff\xd8|P[1-6]\s", head):
        return False
    return path.suffix.lower() not in _SUFFIXES and not re.search(rb"[\0-\x08]", head)


def _readings(path: Path) -> list[str]:
    """The list's text. Without a mark of its encoding, each likely reading of it."""
    if path.stat().st_size > _MAX_LIST_BYTES:
        raise InputError(f"{path} is too big for a list of samples. Check --data.")
    raw = path.read_bytes()
    for bom, encoding in _BOMS:
        if raw.startswith(bom):
            return [raw.decode(encoding, errors="replace")]
    texts = []
    for encoding in ("utf-8", "gb18030", "cp1252"):
        with suppress(UnicodeDecodeError):
            texts.append(raw.decode(encoding))
    return list(dict.fromkeys([*texts, raw.decode(errors="surrogateescape")]))


def _in_list(path: Path, inputs: int) -> list[tuple[Path, ...]]:
    errors = []
    for text in _readings(path):  # The right encoding is the one whose files exist.
        try:
            return _rows(text, path, inputs)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _rows(text: str, path: Path, inputs: int) -> list[tuple[Path, ...]]:
    rows: list[tuple[Path, ...]] = []
    for number, raw in enumerate(re.split(r"\r\n?|\n", text), start=1):
        line = raw.replace("\ufeff", "").strip().rstrip("\x1a")
        if not line.strip(",;"):
            continue
        if file := _locate(line, path.parent):
            rows.append((file,))
        elif not line.startswith("#"):
            rows.append(_several(line, path, number, inputs))
    if not rows:
        raise InputError(f"{path} lists no files. Put one sample's path on each line.")
    return rows


def _several(line: str, path: Path, number: int, inputs: int) -> tuple[Path, ...]:
    """One file for each input. A class label may follow, as in ImageNet's lists."""
    splits = []
    for delimiter in "\t,; ":
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            splits.append([cell.strip() for cell in cells if cell.strip()])
    splits.append(line.rsplit(maxsplit=1))
    missing = line
    for names in splits:
        if len(names) > 1 and names[-1].isdigit() and not _locate(names[-1], path.parent):
            names = names[:-1]
        located = [_locate(name, path.parent) for name in names]
        files = tuple(file for file in located if file)
        if files and len(files) < len(names):
            missing = names[located.index(None)]
        elif len(files) in (1, inputs):
            return files
        elif files:
            raise InputError(
                f"{path}, line {number}: it names {len(files)} files, but the model has {inputs} "
                f"input{'s' * (inputs != 1)}. Put one sample on each line."
            )
    raise InputError(
        f"{path}, line {number}: there is no file {missing[:200]!r}, beside the list or in the "
        "current folder. Correct the line, or remove it."
    )


def _locate(name: str, folder: Path) -> Path | None:
    bare = name[1:-1] if name[0] + name[-1] in ('""', "''", "\u201c\u201d") else name
    spellings = [name, bare, bare.replace("\\", "/")]
    # macOS stores an accent as a character of its own, and other systems do not.
    spellings += [normalize("NFC", spellings[-1]), normalize("NFD", spellings[-1])]
    for spelling in dict.fromkeys(spellings):
        for base in (folder, Path()):
            # A line that is no path at all can be too long, or name an unknown user's home.
            with suppress(OSError, RuntimeError):
                if (file := base / Path(spelling).expanduser()).is_file():
                    return file
    return None
