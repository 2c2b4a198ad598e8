"""Which files --data names: one file, those in a folder, or those in a list."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from ..errors import InputError
from ..report.record import warning
from . import images, recordings

_PREPARED = images.SUFFIXES | {".npy", ".npz"}
_SUFFIXES = _PREPARED | recordings.SUFFIXES
_UNREAD_PICTURES = frozenset(".heic .heif .avif .jxl .jp2 .dng .cr2 .cr3 .nef .arw .raw".split())
_LITTER = frozenset(["thumbs.db", "desktop.ini", "__macosx"])
_MAX_LIST_BYTES = 256 << 20
_MOST_HEADINGS = 5
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "gb18030", "cp1252"]  # A short list fits too many.
_TEXT = " If its lines are the samples, give the model's tokenizer.json with --tokenizer."
Row = tuple[Path, ...]


def find(
    path: Path, input_names: Sequence[str], notes: list[str], has_text: bool = False
) -> list[Row]:
    """Rows of files: each is one file, or one for each input. Notes what it leaves out.

    With `has_text`, a text file that lists no samples is a row itself.
    """
    if path.is_dir():
        folders = [path / name for name in input_names]
        if len(folders) > 1 and all(f.parent == path and f.is_dir() for f in folders):
            others = [x for x in sorted(path.iterdir()) if x not in folders and _is_shown(x)]
            notes += _left_out(path, others)
            return _paired(folders, notes)
        return [(file,) for file in _in_folder(path, notes, has_text)]
    if not path.exists():
        raise InputError(f"--data {path} does not exist. Check the path.")
    if not path.is_file():
        raise InputError(f"--data {path} is a pipe or a device. Give a file or a folder.")
    if path.stat().st_size == 0:
        raise InputError(f"--data {path} is empty. Give samples, or a list with one on each line.")
    text = text_of(path)
    if text is None or (has_text and is_prose(path)):
        return [(path,)]
    return _rows(text, path, len(input_names), notes)


def is_prose(path: Path) -> bool:
    """Whether the file is neither a sample nor a list of them."""
    if path.suffix.lower() in _SUFFIXES or not path.is_file():
        return False
    if (text := text_of(path)) is None:
        return path.suffix.lower() == ".txt"
    lines = filter(None, map(str.strip, text.splitlines()))
    listed = (_cells(line, path.parent)[0] for line in islice(lines, _MOST_HEADINGS + 1))
    return not any(file.suffix.lower() in _SUFFIXES for files in listed for file in files)


def _is_shown(path: Path) -> bool:
    return not path.name.startswith(".") and path.name.lower() not in _LITTER


def natural_order(path: Path) -> tuple[list[str | int], str]:
    """A key that sorts 2.npy before 10.npy, as people count and file managers list."""
    pieces = re.split(r"([0-9]+)", path.name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.name


def walk(folder: Path, entered: set[Path]) -> Iterator[Path]:
    """Every file below, and the folders that are not entered: hidden ones, and those seen."""
    entered.add(folder.resolve())
    for path in sorted(folder.iterdir(), key=natural_order):
        if path.is_dir() and _is_shown(path) and path.resolve() not in entered:
            yield from walk(path, entered)
        elif path.is_dir() or _is_shown(path):
            yield path


def _in_folder(folder: Path, notes: list[str], has_text: bool = False) -> list[Path]:
    """Samples of one kind: arrays beside recordings or text were most likely made from them."""
    paths = list(walk(folder, set()))
    kinds = (_PREPARED, recordings.SUFFIXES, {".txt"} if has_text else set())
    groups = ([x for x in paths if x.suffix.lower() in kind and not x.is_dir()] for kind in kinds)
    found = next(filter(None, groups), [])
    taken = set(found)
    said = _left_out(folder, [path for path in paths if path not in taken])
    if not found:
        why = "".join(f" {note.removeprefix('Warning: ')}" for note in said)
        raise InputError(
            f"{folder} holds no images, recordings, .npy or .npz files.{why} Check --data."
        )
    notes += said
    return found


def _left_out(folder: Path, paths: Sequence[Path]) -> list[str]:
    if not paths:
        return []
    kinds = Counter("folder" if x.is_dir() else x.suffix.lower() or "unnamed kind" for x in paths)
    counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common(6))
    note = f"Not read in {folder}: {counts}, such as {paths[0].relative_to(folder)}."
    if _UNREAD_PICTURES.isdisjoint(kinds):
        return [note]
    return [warning(f"{note} Convert such pictures to JPEG or PNG.")]


def _paired(folders: list[Path], notes: list[str]) -> list[Row]:
    columns = [_in_folder(folder, notes) for folder in folders]
    if len({len(column) for column in columns}) > 1:
        counts = ", ".join(f"{len(c)} in {folder}" for folder, c in zip(folders, columns))
        raise InputError(f"Each input needs as many samples, but there are {counts}.")
    return list(zip(*columns))


def text_of(path: Path) -> str | None:
    """The text of a list. None for a file that is a sample itself."""
    from charset_normalizer import from_path

    with path.open("rb") as file:
        is_sample = re.match(
            rb"\x93NUMPY|PK\x03\x04|\x89PNG|\xff\xd8|P[1-6]\s+[#\d]|RIFF(?s:....)WAVE",
            file.read(12),
        )
    if is_sample or path.suffix.lower() in _SUFFIXES | _UNREAD_PICTURES:
        return None
    if path.stat().st_size > _MAX_LIST_BYTES:
        raise InputError(f"{path} is too big for a list of samples. Check --data.")
    reading = from_path(path, cp_isolation=_ENCODINGS).best()
    return None if reading is None else str(reading)


def _rows(text: str, path: Path, inputs: int, notes: list[str]) -> list[Row]:
    rows: list[Row] = []
    headings: list[str] = []
    labels: list[str] = []
    for number, raw in enumerate(re.split(r"\r\n?|\n", text), start=1):
        line, where = raw.replace("\ufeff", "").strip().rstrip("\x1a"), f"{path}, line {number}"
        if not line.strip(",;|\t \"'`"):
            continue
        files, others = _cells(line, path.parent)
        if not files and line.startswith("#"):
            continue
        missing = next((cell for cell in others if _names_a_sample(cell)), None)
        if not (files or rows or missing) and len(headings) < _MOST_HEADINGS:
            headings.append(line)
        elif missing or not files:
            raise InputError(
                f"{where}: there is no file {(missing or line)[:200]!r}, beside the list or in the"
                " current folder. Correct the line, or remove it."
                + ("" if rows or missing else _TEXT)
                + ("" if line.isascii() else " If the name looks garbled, save the list as UTF-8.")
            )
        elif len(files) not in (1, inputs):
            raise InputError(
                f"{where}: it names {len(files)} files, but the model has {inputs} "
                f"input{'s' * (inputs != 1)}. Put one sample on each line."
            )
        else:
            rows.append(tuple(files))
            labels += others
    if not rows:
        first = f": there is no file {headings[0][:200]!r}" if headings else ""
        raise InputError(
            f"{path} lists no files{first}. Put one sample's path on each line.{_TEXT}"
        )
    if headings:
        notes.append(f"In {path}, {' / '.join(headings)[:200]!r} was taken for a heading.")
    if labels:
        notes.append(f"In {path}, only paths are read, not labels such as {labels[0][:80]!r}.")
    return rows


def _names_a_sample(cell: str) -> bool:
    return Path(cell.strip("\"'")[-255:]).suffix.lower() in _SUFFIXES | _UNREAD_PICTURES


def _cells(line: str, folder: Path) -> tuple[list[Path], list[str]]:
    """The files that a line names and its other cells, by the separator that finds most files."""
    if file := _locate(line, folder):
        return [file], []
    splits = []
    for delimiter in "\t,;| ":
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            splits.append([cell.strip() for cell in cells if cell.strip()])
    # An unquoted path may hold separators itself, so also try parting just after its suffix.
    if path_first := re.match(r"(.*?\.[A-Za-z]{3,4})[\s,;|]+(.+)", line):
        splits.append(list(path_first.groups()))
    readings = []
    for cells in splits:
        located = [_locate(cell, folder) for cell in cells]
        others = [cell for cell, file in zip(cells, located) if file is None]
        readings.append(([file for file in located if file], others))
    return max(
        readings, key=lambda x: (len(x[0]), any(map(_names_a_sample, x[1]))), default=([], [])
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
