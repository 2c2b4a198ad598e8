"""Embeddings: a vector whose direction is compared with other samples' vectors."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..irgraph.query import Array
from ..report.losses import Figure
from .base import ASKED, Tallies, Task, share
from .clues import Clues, Outputs, long_axes, named, sums_to_one
from .shipping import Answer, Spec, ships

_LEAST_WIDTH = 64
_FEWEST_TO_RANK = 16
_USUAL_WIDTHS = (64, 128, 192, 256, 320, 384, 512, 576, 768, 960, 1024, 1280, 1536, 2048, 4096)
_LAST_LAYERS = ("BatchNormalization", "LayerNormalization", "GlobalAveragePool", "ReduceMean")


@ships
def decode_embeddings(spec: Spec, outputs: Outputs) -> list[Answer]:
    """The vector, of length 1."""
    return [{"embedding": _decode_direction(outputs[spec["outputs"][0]]).tolist()}]


@ships
def _decode_direction(values: Array) -> Array:
    """All the values as one vector of length 1."""
    vector = np.asarray(values, np.float64).reshape(-1)
    return np.asarray(vector / (np.linalg.norm(vector) or 1))


@dataclass(frozen=True)
class Moved:
    """What became of one sample's vector."""

    noise: float  # Its squared error, as a share of the variance between samples.
    neighbours: float  # The share of them that such an error changes.
    cosine: float
    has_same_nearest: bool


class Embeddings(Task):
    """The share of each sample's nearest tenth of the others that changes.

    Each measured error is added to every sample's vector, which is far finer than a plain count.
    """

    name, measure = "embeddings", "the neighbours"

    def __init__(self, output: str, by: str | None) -> None:
        super().__init__([output], by, {"task": "embeddings", "outputs": [output]})
        self.seen: list[Array] = []
        self.limit = 8.0  # Then about 85% keep the very nearest.

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        for name, stack in clues.stacks():
            vectors = stack.reshape(len(stack), -1)
            is_vector = len(long_axes(stack)) == 1 and not sums_to_one(vectors, 1)
            width = vectors.shape[1]
            if clues.asked and width > 1:
                yield cls(name, ASKED)
            elif not is_vector or width < _LEAST_WIDTH or named(name, "logit|class|cls|prob"):
                continue
            elif np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-3):
                yield cls(name, "its length of 1")
            elif named(name, "emb|feat|pool"):
                yield cls(name, "its name")
            elif width in _USUAL_WIDTHS and not clues.made_up and _are_spread(vectors):
                # From a table of numbers, this is as likely to be a regression.
                is_encoder = clues.picture is not None or clues.takes_tokens
                yield cls(name, "its length, and columns that vary alike" if is_encoder else None)
            elif width in _USUAL_WIDTHS and clues.picture and clues.ends_in(name, *_LAST_LAYERS):
                yield cls(name, "its length and its last layer")

    def vector(self, reference: Outputs, outputs: Outputs) -> Array:
        """Of length 1."""
        return _decode_direction(outputs[self.outputs[0]])

    def see(self, reference: Outputs) -> None:
        self.seen.append(self.vector(reference, reference))

    @cached_property
    def variation(self) -> float:
        """The mean squared distance of a sample from the mean of all."""
        spread = float(np.var(self.seen, axis=0, ddof=1).sum()) if self.seen[1:] else 0
        return spread if spread > 1e-8 else 1

    @cached_property
    def _gallery(self) -> tuple[Array, Array]:
        """The vectors that were seen, and each one's cosines with the others."""
        vectors = np.array(self.seen)
        return vectors, vectors @ vectors.T - 9 * np.eye(len(vectors))

    def _noise(self, reference: Outputs, other: Outputs) -> float:
        error = self.vector(reference, other) - self.vector(reference, reference)
        return float(np.sum(error**2)) / self.variation

    def tally(self, reference: Outputs, other: Outputs) -> Moved:
        before, after = self.vector(reference, reference), self.vector(reference, other)
        (vectors, cosines), noise = self._gallery, self._noise(reference, other)
        changed = math.sqrt(noise) / 2  # As trained encoders have it.
        if len(vectors) >= _FEWEST_TO_RANK:
            # Both vectors of a pair have an error.
            moved = cosines + math.sqrt(2) * (vectors @ (after - before))
            changed = 1 - np.sum(_nearest(cosines) & _nearest(moved)) / np.sum(_nearest(cosines))
        is_itself = vectors @ before > 1 - 1e-9
        first, second = (np.where(is_itself, -2, vectors @ x).argmax() for x in (before, after))
        return Moved(noise, float(changed), float(before @ after), bool(first == second))

    def loss(self, tallies: Tallies) -> float:
        # Samples in tight groups keep their neighbours through errors that others would not.
        changed, noise = np.mean([(x.neighbours, x.noise) for x in tallies], axis=0)
        return float(100 * min(1, max(changed, noise)))

    def unseen(self, tallies: Tallies) -> float:
        """Other samples have other close calls."""
        return self.loss(tallies) * 2 / math.sqrt(len(self.seen))

    def divergence(self, reference: Outputs, other: Outputs) -> float:
        return self._noise(reference, other) / 3

    def figures(self, tallies: Tallies) -> list[Figure]:
        same = share("the same nearest", np.array([x.has_same_nearest for x in tallies]))
        return [same, Figure("mean cosine", 100 * float(np.mean([x.cosine for x in tallies])), 0)]


def _nearest(cosines: Array) -> Array:
    """For each row, whether each column is among its nearest tenth."""
    count = len(cosines) // 10
    return np.asarray(cosines >= np.partition(cosines, -count, axis=1)[:, -count, None])


def _are_spread(vectors: Array) -> bool:
    """Whether samples point their own ways, and no column has a unit or a meaning of its own."""
    if len(vectors) < 8:
        return False
    spreads, centred = vectors.std(axis=0), vectors - vectors.mean(axis=0)
    are_alike = np.quantile(spreads, 0.02) > np.quantile(spreads, 0.98) / 5
    # Neighbours in a spectrum, a curve or a list of points move together.
    is_smooth = any(np.var(centred[:, x:] - centred[:, :-x]) < centred.var() for x in (1, 2, 3))
    return bool(are_alike and not is_smooth and centred.var() > 0.1 * np.mean(vectors**2))
