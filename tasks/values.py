"""Whole numbers, booleans and strings: an answer is the same, or it is lost."""

from __future__ import annotations

import numpy as np

from ..irgraph.query import Array
from .base import Tallies, Task, wilson
from .clues import Clues, Outputs

_MOST_VALUES = 256  # Of one output, which are told apart.


class Values(Task):
    """The share of answers that changed. A value that most places hold is the background."""

    name, measure = "values", "the answers"

    def __init__(self, output: str, clues: Clues) -> None:
        super().__init__([output], "no task")
        values = np.concatenate([sample[output].ravel() for sample in clues.samples])
        kinds, counts = np.unique(values, return_counts=True)
        has_many = values.size > len(clues.samples) and 1 < len(kinds) <= _MOST_VALUES
        is_sparse = has_many and counts.max() > values.size / 2 and not clues.made_up
        self.background = kinds[counts.argmax()] if is_sparse else None

    def tally(self, reference: Outputs, other: Outputs) -> Array:
        """How many answers changed, and how many there are."""
        want, got = reference[self.outputs[0]], other[self.outputs[0]]
        if want.shape != got.shape:
            return np.full(2, max(want.size, got.size))
        if got.dtype.kind == "f":  # A simulator gives every output as floats.
            got = got.round()
        counted = np.ones(want.shape, bool)
        if self.background is not None:
            counted = (want != self.background) | (got != self.background)
        return np.array([np.sum(want != got), counted.sum()])

    def loss(self, tallies: Tallies) -> float:
        changed, count = np.sum(tallies, axis=0)
        return float(100 * changed / max(count, 1))

    def unseen(self, tallies: Tallies) -> float:
        part = self.loss(tallies) / 100
        return 100 * (wilson(part, max(np.sum(tallies, axis=0)[1], len(tallies)))[1] - part)

    def divergence(self, reference: Outputs, other: Outputs) -> float:
        return self.loss([self.tally(reference, other)]) / 500
