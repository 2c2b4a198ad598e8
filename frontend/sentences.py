"""Lines of text as a model's token inputs, by its own tokenizer.json."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..errors import InputError
from . import sample_files
from .extras import from_extra
from .normalization import Array, InputSpec

MOST_LINES = 100_000
_LONGEST = 512  # Tokens, for an open length whose tokenizer states no limit. It is BERT's.
_ROUND_TO = 8
_TABLES = (".csv", ".tsv", ".json", ".jsonl")
_PADS = ("[PAD]", "<pad>", "<|endoftext|>")
_ROLES = {"mask": "mask", "types": "type|segment", "positions": "position"}
Tokens = list[int]


def tokenizer_file(given: Path) -> Path:
    """--tokenizer names the file, or the folder that an exporter wrote."""
    return given / "tokenizer.json" if given.is_dir() else given


def lines_of(file: Path) -> list[str]:
    """The lines that hold any text."""
    if file.suffix.lower() in _TABLES:
        raise InputError(
            f"{file} is a table, and only its text is wanted. Save that column as a .txt file,"
            " with one sample on each line."
        )
    text = sample_files.text_of(file)
    if text is None:
        raise InputError(f"{file} is not text that npuopt can read. Save it as UTF-8.")
    stripped = (line.strip().strip("\ufeff\x1a").strip() for line in re.split(r"\r\n?|\n", text))
    lines = [line for line in stripped if line]
    if not lines:
        raise InputError(f"{file} has no text. Put one sample on each line.")
    if len(lines) > MOST_LINES:
        raise InputError(f"{file} has over {MOST_LINES:,} lines. Give a few hundred typical ones.")
    return lines


class Sentences:
    """A tokenizer, and the model's inputs that it makes of text."""

    def __init__(self, given: Path) -> None:
        with from_extra("text", "--tokenizer"):
            from tokenizers import Tokenizer

        file = tokenizer_file(given)
        try:
            self._tokenizer = Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}. Check --tokenizer.") from None
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(
                f"{file} is no tokenizer.json ({str(error)[:100]}). Give the one that was saved"
                " with the model."
            ) from None
        padding = self._tokenizer.padding or {}
        known = (self._tokenizer.token_to_id(token) for token in _PADS)
        self._pad = padding.get("pad_id", next((x for x in known if x is not None), 0))
        self._pads_left = padding.get("direction") == "left"
        self._longest = (self._tokenizer.truncation or {}).get("max_length", _LONGEST)
        self._tokenizer.no_padding()

    def _encode(self, lines: Sequence[str], most: int | None) -> list[Tokens]:
        self._tokenizer.no_truncation()
        if most is not None:
            self._tokenizer.enable_truncation(most)
        # One at a time: a batch would start threads, which the library warns of at every fork.
        return [self._tokenizer.encode(line).ids[:most] for line in lines]

    def fitting_length(self, files: Sequence[Path]) -> int:
        """A length for an open axis: that of the longest line, rounded up."""
        lines = [line for file in files for line in lines_of(file)]
        longest = max(map(len, self._encode(lines, self._longest)))
        return int(min(_ROUND_TO * math.ceil(max(longest, 1) / _ROUND_TO), self._longest))

    def _tokens(self, file: Path, most: int | None, notes: list[str]) -> list[Tokens]:
        lines = lines_of(file)
        rows = self._encode(lines, None)
        first = json.dumps(lines[0][:60], ensure_ascii=False)
        notes.append(f"Each of the {len(lines)} lines of {file} is a sample, the first {first}.")
        if cut := sum(most is not None and len(row) > most for row in rows):
            notes.append(f"{cut} lines of {file} were cut to the model's {most} tokens.")
            rows = self._encode(lines, most)
        if not all(rows):
            raise InputError(
                f"The tokenizer finds no token in the line {lines[rows.index([])][:60]!r} of"
                f" {file}. Remove it."
            )
        return rows

    def samples(
        self, file: Path, inputs: Sequence[InputSpec], notes: list[str]
    ) -> Iterator[dict[str, Array]]:
        """A line to each row of the batch. A last batch that is short takes the first lines."""
        batch, length = _rows_and_length(inputs)
        rows = self._tokens(file, length, notes)
        for start in range(0, len(rows), batch):
            chosen = [rows[index % len(rows)] for index in range(start, start + batch)]
            yield self._sample(chosen, inputs, length)

    def sequences(
        self, file: Path, inputs: Sequence[InputSpec], most: int | None, notes: list[str]
    ) -> Iterator[list[dict[str, Array]]]:
        """For a model with state: the steps in which it reads each line, of `most` tokens."""
        batch, length = _rows_and_length(inputs)
        for row in self._tokens(file, most, notes):
            yield [
                self._sample([row[start : start + length]] * batch, inputs, length, start)
                for start in range(0, len(row), length)
            ]

    def _sample(
        self, rows: Sequence[Tokens], inputs: Sequence[InputSpec], length: int, start: int = 0
    ) -> dict[str, Array]:
        ids = np.full((len(rows), length), self._pad)
        mask = np.zeros_like(ids)
        for index, row in enumerate(rows):
            place = slice(length - len(row), None) if self._pads_left else slice(len(row))
            ids[index, place], mask[index, place] = row, 1
        positions = start + np.maximum(mask.cumsum(axis=1) - 1, 0)
        made = {"ids": ids, "mask": mask, "types": np.zeros_like(ids), "positions": positions}
        return {x.name: made[_role(x)].reshape(x.shape).astype(x.dtype) for x in inputs}


def _role(spec: InputSpec) -> str:
    named = (role for role, words in _ROLES.items() if re.search(words, spec.name, re.IGNORECASE))
    return next(named, "ids")


def _rows_and_length(inputs: Sequence[InputSpec]) -> tuple[int, int]:
    """The size of the token ids, which every other input must share."""
    unnamed = [spec for spec in inputs if _role(spec) == "ids"]
    ids = next((x for x in unnamed if x.dtype.kind in "iu" and len(x.shape) in (1, 2)), None)
    if ids is None:
        raise InputError(
            "Text needs an input of token ids, and the model has"
            f" {', '.join(map(str, inputs))}. Leave --tokenizer out."
        )
    for spec in inputs:
        if spec is not ids and (spec in unnamed or spec.shape != ids.shape):
            raise InputError(
                f"Text gives the token ids {ids}, with a mask, types and positions of that shape,"
                f" but not {spec}. Bind it with --input-value, or give .npz files."
            )
    return math.prod(ids.shape[:-1]), ids.shape[-1]
