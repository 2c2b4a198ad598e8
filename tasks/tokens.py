"""Tokens: a language model's next token, or a class at each step of a sequence."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..irgraph.query import Array
from .base import ASKED, Task, ramp, real_steps
from .classes import Classes, commonest_share
from .clues import Clues, Outputs, as_maps, long_axes, named, sums_to_one
from .multilabel import seldom_say_yes

_LEAST_VOCABULARY = 1024


class Tokens(Classes):
    """The share of tokens that give way to a clearly less likely one. Padding does not count."""

    name, measure = "tokens", "the tokens"
    agreement = "the same token"
    mask: str | None = None

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        for name, stack in clues.stacks():
            sizes = long_axes(stack)
            if len(sizes) not in (1, 2) or stack.shape[-1] == 1:
                continue
            is_step = clues.takes_tokens and sizes[0] >= _LEAST_VOCABULARY
            are_probabilities = sums_to_one(stack, -1)
            is_named = named(name, "logit") and (clues.takes_tokens or _may_compete(clues, stack))
            by = "its Softmax" if are_probabilities else "its name" if is_named else ""
            if clues.asked or (by and (len(sizes) == 2 or is_step)):
                is_rare = stack[..., 0].size > len(stack) and commonest_share(stack) > 0.5
                evidence = ASKED if clues.asked else None if is_rare else by
                task = cls(name, evidence, sizes[-1], are_probabilities)
                task.mask = clues.mask_of(sizes[0]) if len(sizes) == 2 else None
                yield task

    def rows(self, reference: Outputs, outputs: Outputs) -> Array:
        return super().rows(reference, outputs)[real_steps(reference, self.mask)]

    def costs(self) -> Array:
        """A rival that was nearly as likely is as good, and one half as likely is wrong."""
        costs = 100 * ramp(self.scores[:, :1] - self.scores, 0.1, 0.5 / min(self.sharpness, 2))
        return np.asarray(costs)


def _may_compete(clues: Clues, logits: Array) -> bool:
    """Masks and detectors call their scores logits too, but hold each against zero."""
    return not as_maps(logits, clues.picture) and not seldom_say_yes(logits)
