"""Identities: an embedding of a face or a person, which is matched with another picture of them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .base import Tallies, Task
from .clues import Clues
from .embeddings import Embeddings

_THRESHOLD = 0.4  # The cosine from which ArcFace and its kin take two pictures for one person.
_LARGEST_SIDE = 256
_ATTENTION = ("Softmax", "Attention", "LayerNormalization")


class Identities(Embeddings):
    """The share of matches that an error pushes under the threshold.

    The samples need not hold anyone twice: matches are taken to be rare at the threshold, and to
    grow commoner evenly from there to a cosine of 1. An error in both pictures shrinks each cosine.
    """

    name, measure = "identities", "the matches"

    def __init__(self, output: str, by: str | None) -> None:
        super().__init__(output, by)
        self.limit = 5.0

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        """A small picture, no attention, and a projection last. Pooled features are no identity."""
        is_small = clues.picture is not None and max(clues.picture) <= _LARGEST_SIDE
        has_attention = any(node.op_type in _ATTENTION for node in clues.model.graph)
        if clues.asked or (is_small and not has_attention):
            for task in super().find(clues):
                name = task.outputs[0]
                is_pooled = clues.ends_in(name, "GlobalAveragePool", "AveragePool", "Relu", "Clip")
                if clues.asked or not is_pooled:
                    yield task

    def loss(self, tallies: Tallies) -> float:
        shrunk = (1 - min(1, float(np.mean([x.noise for x in tallies]))) / 2) ** 2
        return min(100, 100 * ((_THRESHOLD / shrunk - _THRESHOLD) / (1 - _THRESHOLD)) ** 2)
