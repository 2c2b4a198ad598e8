"""Multi-label scores: each says yes or no by itself, as tags and a detector's raw logits do."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..irgraph.query import Array
from .base import ASKED, SATURATED, Tallies, Task
from .clues import Clues, Outputs, is_fraction
from .shipping import _decode_scores

_DOUBT = 0.1  # A probability this near to a half may fall either way.
_RARE = 0.1


class MultiLabel(Task):
    """F1 of the scores that say yes. They are so few that no average error would show them."""

    name, measure = "multilabel", "F1"

    def __init__(self, output: str, by: str | None, activation: str) -> None:
        super().__init__([output], by)
        self.activation = activation
        if activation == "sigmoid":
            self.needed = {output: (-SATURATED, SATURATED)}

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        for name, stack in clues.stacks():
            if clues.asked:
                yield cls(name, ASKED, "none" if is_fraction(stack) else "sigmoid")
            elif not clues.made_up and seldom_say_yes(stack):
                yield cls(name, None, "sigmoid")

    def _chances(self, outputs: Outputs) -> Array:
        return _decode_scores(outputs[self.outputs[0]], self.activation)

    def tally(self, reference: Outputs, other: Outputs) -> Array:
        """How many clear scores are found, missed, and made up."""
        want, says_yes = self._chances(reference), self._chances(other) > 0.5
        is_yes, is_no = want > 0.5 + _DOUBT, want < 0.5 - _DOUBT
        return np.array(
            [x.sum() for x in (is_yes & says_yes, is_yes & ~says_yes, is_no & says_yes)]
        )

    def loss(self, tallies: Tallies) -> float:
        found, missed, extra = np.sum(tallies, axis=0)
        return float(100 * (missed + extra) / (2 * found + missed + extra or 1))

    def lack(self, tallies: Tallies) -> str:
        is_empty = self.by and not np.sum(tallies, axis=0)[:2].any()
        return "the float model says yes to nothing in these samples" if is_empty else ""

    def divergence(self, reference: Outputs, other: Outputs) -> float:
        want, got = self._chances(reference), self._chances(other)
        return float(np.sum((got - want) ** 2) / (1 + np.sum(want**2)))


def seldom_say_yes(logits: Array) -> bool:
    """Whether most lie far below zero, and a few above it."""
    return bool(0 < np.mean(logits > 0) < _RARE and np.median(logits) < -SATURATED / 2)
