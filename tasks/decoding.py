"""Decoding: a step of a decoder that turns an encoder's output into a transcript or translation."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from .base import SURE, Tallies, Task
from .clues import Clues, Outputs
from .tokens import Tokens

TOKEN_ERRORS = 3.0  # The limit of a transcript, in 100 tokens.
_ERRORS_PER_CHANGE = 4  # Later steps read a changed token. On whisper-tiny, 3 to 6 errors follow.
_CLOSEST = 0.25  # The share of the steps whose leads show how common a close call is.


class Decoding(Tokens):
    """The token errors of whole texts, estimated from single steps.

    Only one text is right, so a close call counts too. Those are too rare to be among a few dozen
    steps, so their rate comes from how the leads of the best tokens crowd towards zero.
    """

    name, measure = "decoding", "the text"

    def __init__(self, output: str, by: str | None, width: int, are_probabilities: bool) -> None:
        super().__init__(output, by, width, are_probabilities)
        self.limit = TOKEN_ERRORS

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        if clues.asked or (clues.takes_tokens and clues.takes("cross|encoder")):
            yield from super().find(clues)

    @cached_property
    def _close_calls(self) -> float:
        """The share of steps for each unit of lead."""
        leads = self.scores[:, 0] - self.scores[:, 1]
        return _CLOSEST / max(float(np.quantile(leads, _CLOSEST)), 1e-6)

    def _expected(self, tallies: Tallies) -> float:
        """Of two normal errors, the rival's exceeds the other by sigma over root pi on average."""
        sigma = float(np.concatenate(tallies)[:, 1].std(axis=1).mean())
        return 100 * _ERRORS_PER_CHANGE * self._close_calls * sigma / math.sqrt(math.pi)

    def loss(self, tallies: Tallies) -> float:
        return min(max(self._expected(tallies), super().loss(tallies)), 100)

    def unseen(self, tallies: Tallies) -> float:
        return SURE * self.loss(tallies) / math.sqrt(_CLOSEST * len(self.scores))

    def divergence(self, reference: Outputs, other: Outputs) -> float:
        return (self._expected([self.tally(reference, other)]) / self.limit) ** 2 / 100
