"""--labels: the class of each sample."""

from __future__ import annotations

import json
import operator
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import InputError
from . import sample_files

# numpy.savetxt writes 12 as 1.200000000000000000e+01.
_CLASS = r"""["']?(?P<label>\d{1,9}(?:\.0*)?|\d(?:\.\d+)?[eE]\+0\d)["']?"""
_NAME, _GAP = r"""["']?(?P<name>.+?)["']?""", r"[\s,;|:]+"
_ROW_NUMBER = r"(?:\d+[,;\t] *(?=.+[,;\t]))?"  # As pandas writes before the other columns.
_LINES = (
    re.compile(f"{_ROW_NUMBER}(?:{_NAME}{_GAP})??{_CLASS}"),
    re.compile(f"{_CLASS}{_GAP}{_NAME}"),
    re.compile(rf"{_NAME}[,;\t] *{_CLASS}[,;\t]\D+"),  # The class's name may follow.
)
_MOST_HEADINGS = 5
_FORM = "Write [FILE NAME] NUMBER on each line."
_Row = tuple[str | None, int]


def read_labels(
    given: str | os.PathLike[str] | Sequence[int], files: Sequence[Path], count: int, classes: int
) -> list[int]:
    """A class for each of the `count` samples, which come from `files` unless they are arrays.

    A file has a number for each sample, in the samples' order or after the sample's file name.
    """
    if isinstance(given, str | os.PathLike):
        labels = _paired(_rows(Path(given)), Path(given), files)
    else:
        try:
            labels = [operator.index(label) for label in given]
        except TypeError:
            raise InputError("`labels` takes a whole number for each sample.") from None
    if len(labels) != count:
        raise InputError(f"--labels has {len(labels)} classes for {count} samples. Give one each.")
    if wrong := [label for label in labels if not 0 <= label < classes]:
        raise InputError(f"--labels has the class {wrong[0]}. Count from 0 to {classes - 1}.")
    return labels


def _rows(path: Path) -> list[_Row]:
    suffix = path.suffix.lower()
    try:
        if suffix == ".npy":
            return _in_data(np.load(path, mmap_mode="r", allow_pickle=False).squeeze().tolist())
        if suffix == ".json":
            return _in_data(json.loads(path.read_bytes()))
        return _in_text(sample_files.text_of(path) or "", path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --labels.") from None
    except (ValueError, TypeError, EOFError, OverflowError, AttributeError, RecursionError):
        raise InputError(
            f"{path} does not hold one class number for each sample. Check --labels."
        ) from None


def _in_data(data: list[float] | dict[str, float]) -> list[_Row]:
    rows = data.items() if isinstance(data, dict) else [(None, label) for label in data]
    return [(name, _whole(label)) for name, label in rows]


def _whole(label: str | float) -> int:
    if not float(label).is_integer():
        raise ValueError(label)
    return int(float(label))


def _in_text(text: str, path: Path) -> list[_Row]:
    lines = [line.strip().strip(",;|\t `\x1a") for line in text.replace("\ufeff", "").splitlines()]
    lines = [line for line in lines if line.strip(",;|\t \"'") and not line.startswith("#")]
    if len(lines) == 1 and re.fullmatch(r"\[?\d+([\s,;]+\d+){2,}\]?", lines[0]):
        lines = re.findall(r"\d+", lines[0])
    rows: list[_Row] = []
    for number, line in enumerate(lines):
        if match := next(filter(None, (form.fullmatch(line) for form in _LINES)), None):
            rows.append((match["name"], _whole(match["label"])))
        elif rows or number >= _MOST_HEADINGS:
            raise InputError(f"{path}: cannot read {line[:60]!r}. {_FORM}")
    if not rows:
        raise InputError(f"{path} has no line with a class. {_FORM}")
    return rows


def _paired(rows: Sequence[_Row], path: Path, files: Sequence[Path]) -> list[int]:
    names, in_order = [name for name, _ in rows], [label for _, label in rows]
    if not any(names):
        _require_one_order(path, files)
        return in_order
    by_name: dict[tuple[str, ...], int] = {}
    for name, label in rows:
        if by_name.setdefault(_parts(name or ""), label) != label:
            raise InputError(f"{path} has two classes for {name!r}. {_FORM}")
    keys = [_key(file, by_name) for file in files]
    if files and all(keys):
        return [by_name[key] for key in keys]
    if any(names == [str(start + row) for row in range(len(rows))] for start in (0, 1)):
        _require_one_order(path, files)
        return in_order
    if not files:
        raise InputError(f"{path} names files, but `data` is not a path. Give numbers alone.")
    raise InputError(f"{path} has no class for {files[keys.index(())]}. Add a line for it.")


def _parts(name: str) -> tuple[str, ...]:
    # macOS stores accents apart.
    return Path(unicodedata.normalize("NFC", name).replace("\\", "/")).parts


def _key(file: Path, by_name: dict[tuple[str, ...], int]) -> tuple[str, ...]:
    """The longest ending of the file's path that has a class, or else its stem. Empty if none."""
    parts = _parts(str(file))
    endings = [parts[start:] for start in range(len(parts))]
    return next((each for each in (*endings, _parts(file.stem)) if each in by_name), ())


def _require_one_order(path: Path, files: Sequence[Path]) -> None:
    """Names such as hashes are no numbered series, so their labels may follow either sorting."""
    series = {re.sub(r"[0-9]+", "", file.name) for file in files}
    is_counted = list(files) == sorted(files, key=sample_files.natural_order)
    if 2 * len(series) > len(files) and is_counted and list(files) != sorted(files):
        raise InputError(
            f"The labels in {path} have no file names, and the samples' names sort in two ways."
            " Write FILE NAME NUMBER on each line."
        )
