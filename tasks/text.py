"""Text: a recogniser trained with CTC gives a letter or a blank at each step."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..irgraph.query import Array
from ..report.losses import Figure
from .base import ASKED, SURE, Tallies, Task, share, wilson
from .clues import Clues, Outputs, long_axes, sums_to_one
from .shipping import Answer, Spec, _decode_field, _decode_scores, field, ships

_CLEAR_LEAD = 1.0  # In logits. A letter with less may fall either way.
_FLOOR = 1e-3  # Of a probability. What happens below it changes no letter.
_FEWEST_LETTERS = 10


@ships
def _decode_letters(classes: Array, blank: int) -> Array:
    """The steps at which a letter begins."""
    begins = np.concatenate([[True], classes[1:] != classes[:-1]])
    return np.flatnonzero(begins & (classes != blank))


@ships
def decode_text(spec: Spec, outputs: Outputs) -> list[Answer]:
    """One line, by greedy CTC."""
    scores = _decode_field(outputs, spec["scores"], spec["steps"])
    classes = scores.argmax(axis=1)
    steps = _decode_letters(classes, spec["blank"])
    chances = _decode_scores(scores[steps], spec["activation"]).max(axis=1)
    answer = {"classes": classes[steps].tolist(), "score": float(min(chances, default=0))}
    if spec["names"]:
        answer["text"] = "".join(spec["names"][index] for index in classes[steps])
    return [answer]


@dataclass(frozen=True)
class _Line:
    is_clear: bool  # Whether the float model is sure of every letter.
    is_same: bool
    errors: Array  # How each lead changed.


class Text(Task):
    """The share of whole lines that change, of those that the float model reads clearly.

    Sixteen lines are too few to count. So the errors that they show are held against the lead of
    every letter of all the samples, which gives each line a chance of changing.
    """

    name, measure = "text", "the lines"

    def __init__(self, spec: Spec, by: str | None) -> None:
        super().__init__(spec["outputs"], by, spec)
        self.spec = spec
        self.spaces = [index for index, name in enumerate(spec["names"] or ()) if name.isspace()]
        self.leads: list[Array] = []  # Of each clear line.

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        for name, stack in clues.stacks():
            if len(sizes := long_axes(stack)) != 2 or clues.takes_tokens:
                continue
            table = stack.reshape(len(stack), *sizes)
            layouts = [(table, field(name, sizes[1], row=sizes[1]))]
            layouts.append((table.swapaxes(1, 2), field(name, sizes[0], row=1, column=sizes[1])))
            for scores, place in layouts:
                if found := _read_as_text(clues, scores, place):
                    yield cls(*found)
                    break

    def _chances(self, outputs: Outputs) -> Array:
        scores = _decode_field(outputs, self.spec["scores"], self.spec["steps"])
        return _decode_scores(scores, self.spec["activation"])

    def _letters(self, classes: Array) -> list[int]:
        """Recognisers are unsure of spaces, and those do not count."""
        letters = classes[_decode_letters(classes, self.spec["blank"])].tolist()
        return [letter for letter in letters if letter not in self.spaces]

    def _leads(self, chances: Array, classes: Array) -> Array:
        """In logits: how far each letter of `classes` is ahead, and last how far intruders trail.

        A letter may come a step early or late, which changes no text.
        """
        logits = np.log(chances.clip(0) + _FLOOR)
        is_letter = ~np.isin(classes, [self.spec["blank"], *self.spaces])
        steps, leads = np.arange(len(classes)), []
        for run in np.split(steps, np.flatnonzero(np.diff(classes)) + 1):
            if is_letter[run[0]]:
                near, letter = logits[max(run[0] - 1, 0) : run[-1] + 2], classes[run[0]]
                leads.append(np.max(near[:, letter] - np.delete(near, letter, 1).max(axis=1)))
        is_expected = np.zeros(logits.shape, bool)
        is_expected[:, [self.spec["blank"], *self.spaces]] = True
        for shift in (-1, 0, 1):
            is_expected[steps, classes[(steps + shift).clip(0, len(steps) - 1)]] = True
        own, other = (np.where(x, logits, -99).max(axis=1) for x in (is_expected, ~is_expected))
        return np.array([*leads, np.min(own - other)])

    def see(self, reference: Outputs) -> None:
        chances = self._chances(reference)
        if _is_clear(leads := self._leads(chances, chances.argmax(axis=1))):
            self.leads.append(leads)

    def tally(self, reference: Outputs, other: Outputs) -> _Line:
        want, got = self._chances(reference), self._chances(other)
        classes = want.argmax(axis=1)
        before, after = self._leads(want, classes), self._leads(got, classes)
        is_same = self._letters(classes) == self._letters(got.argmax(axis=1))
        return _Line(_is_clear(before), is_same, after - before)

    def _changes(self, tallies: Tallies) -> Array:
        """The chance that each clear line changes."""
        errors = np.sort(np.concatenate([line.errors for line in tallies]))
        flips = (np.searchsorted(errors, -x, "right") / len(errors) for x in self.leads)
        return np.array([1 - np.prod(1 - each) for each in flips] or [0])

    def loss(self, tallies: Tallies) -> float:
        changed = [not line.is_same for line in tallies if line.is_clear]
        proven = wilson(float(np.mean(changed)), len(changed))[0] if sum(changed) > 1 else 0
        return 100 * max(float(self._changes(tallies).mean()), proven)

    def unseen(self, tallies: Tallies) -> float:
        changes, errors = self._changes(tallies), np.concatenate([x.errors for x in tallies])
        one = min(1, float(np.abs(errors).mean())) / len(changes)
        return 100 * max(SURE * float(changes.std()) / math.sqrt(len(changes)), one)

    def lack(self, tallies: Tallies) -> str:
        has_text = self.leads and any(len(line.errors) > 1 for line in tallies)
        return "" if has_text else "the float model reads no line clearly in these samples"

    def divergence(self, reference: Outputs, other: Outputs) -> float:
        errors = self.tally(reference, other).errors
        return float(np.mean(errors**2)) / 50

    def figures(self, tallies: Tallies) -> list[Figure]:
        return [share("the same line", np.array([line.is_same for line in tallies]))]


def _is_clear(leads: Array) -> bool:
    return len(leads) > 1 and bool(leads.min() > _CLEAR_LEAD)


def _read_as_text(clues: Clues, scores: Array, place: Spec) -> tuple[Spec, str | None] | None:
    """`scores` is [samples, steps, classes]."""
    _, steps, width = scores.shape
    are_probabilities = sums_to_one(scores, 2)
    chances = scores if are_probabilities else _decode_scores(scores, "softmax")
    shares = np.bincount(scores.argmax(axis=2).ravel(), minlength=width) / scores[..., 0].size
    blank = 0 if shares[0] >= shares[-1] else width - 1
    # PaddleOCR puts the blank before its list of letters, and may put a space after it.
    names = ["", *clues.all_names, " "][:width] if 0 < width - len(clues.all_names) <= 2 else None
    has_blanks = shares[blank] == shares.max() > 0.2 and chances.max(axis=2).mean() > 0.7
    is_line = clues.picture is None or steps <= clues.picture[0] // 2 >= clues.picture[1] / 2
    if clues.all_names and names:
        by, blank = "its metadata", 0
    elif has_blanks and is_line and width > _FEWEST_LETTERS and not _is_dense(clues, steps):
        by, names = "its blanks between letters", None
    elif clues.asked and (has_blanks or place["column"] == 1):
        by, names = ASKED, None
    else:
        return None
    spec = {"task": "text", "outputs": [place["output"]], "scores": place, "steps": steps}
    activation = "none" if are_probabilities else "softmax"
    return spec | {"activation": activation, "blank": blank, "names": names}, by


def _is_dense(clues: Clues, steps: int) -> bool:
    """Whether another output has a box for each step, as a detector's has."""
    return any(sorted(long_axes(stack)) == sorted((4, steps)) for _, stack in clues.stacks())
