"""Classes: one vector of scores, of which the highest is the answer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from statistics import NormalDist

import numpy as np

from ..irgraph.kinds import WEIGHTED
from ..irgraph.query import Array
from ..report.losses import Figure
from .base import ASKED, SURE, Tallies, Task, share
from .clues import Clues, Outputs, long_axes, named, sums_to_one
from .shipping import Answer, Spec, _decode_class, _decode_scores, ships

_RIVALS = 10  # The classes that could take first place.
_MOST_ROWS = 512
_LEAST_CERTAINTY = 0.75
_IMAGENET = (1000, 1001)


@ships
def decode_classes(spec: Spec, outputs: Outputs) -> list[Answer]:
    """The best classes."""
    scores = np.asarray(outputs[spec["outputs"][0]], np.float32).reshape(-1)
    best = np.argsort(-scores, kind="mergesort")[: spec["most"]]
    chances = _decode_scores(scores, spec["activation"])
    return [dict(_decode_class(spec, index), score=float(chances[index])) for index in best]


class Classes(Task):
    """The expected loss of top-1.

    A few dozen samples hold one or two changed answers, so counting those is too coarse. Each
    sample's error is therefore also added to every other sample's scores, and a changed answer
    costs what the float model's probabilities say that it does.
    """

    name, measure = "classes", "top-1"
    agreement = "the same class"

    def __init__(self, output: str, by: str | None, width: int, are_probabilities: bool) -> None:
        super().__init__([output], by)
        self.width, self.are_probabilities = width, are_probabilities
        self.seen: list[Array] = []

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        for name, stack in clues.stacks():
            if len(long_axes(stack)) != 1:
                continue
            vectors = stack.reshape(len(stack), -1)
            width, are_probabilities = vectors.shape[1], sums_to_one(vectors, 1)
            by = _evidence(clues, name, vectors)
            if by or (not clues.made_up and _are_decided(vectors)):
                is_one_sided = not (clues.asked or clues.made_up) and commonest_share(vectors) > 0.9
                by = None if is_one_sided else by
                task = cls(name, by, width, are_probabilities)
                task.decoder = {
                    "task": "classes",
                    "outputs": [name],
                    "activation": "none" if are_probabilities else "softmax",
                    "most": 5,
                    "names": clues.names(width),
                }
                yield task

    def rows(self, reference: Outputs, outputs: Outputs) -> Array:
        """A row of scores for each answer."""
        return outputs[self.outputs[0]].reshape(-1, self.width)

    def _logits(self, reference: Outputs, outputs: Outputs) -> Array:
        scores = self.rows(reference, outputs).astype(np.float64).clip(-1e4, 1e4)
        logits = np.log(scores.clip(0) + 1e-4) if self.are_probabilities else scores
        return np.asarray(logits - np.arange(self.width) * 1e-11)  # A tie goes to the lower index.

    def tally(self, reference: Outputs, other: Outputs) -> Array:
        """[rows, 2, rivals]: logits and their errors. The last rival rose from among the rest."""
        want, got = self._logits(reference, reference), self._logits(reference, other)
        picks = np.argpartition(-want, min(_RIVALS, self.width - 1), axis=1)[:, :_RIVALS]
        order = np.argsort(-np.take_along_axis(want, picks, 1), axis=1)
        picks = np.take_along_axis(picks, order, 1)
        if self.width > _RIVALS:
            rest = got.copy()
            np.put_along_axis(rest, picks, -np.inf, 1)
            picks = np.hstack([picks, rest.argmax(axis=1, keepdims=True)])
        parts = [np.take_along_axis(x, picks, 1) for x in (want, got - want)]
        return np.stack([x - x.mean(axis=1, keepdims=True) for x in parts], 1)

    def see(self, reference: Outputs) -> None:
        self.seen.append(self.tally(reference, reference)[:, 0])

    @cached_property
    def scores(self) -> Array:
        """The leading logits of the samples that were seen."""
        return _thinned(np.concatenate(self.seen))

    @cached_property
    def sharpness(self) -> float:
        """Scores on a small scale would make each answer a toss-up, which costs nothing."""
        factors = 1.1 ** np.arange(150)
        certainty = (_decode_scores(x * self.scores, "softmax")[:, 0].mean() for x in factors)
        return float(next((x for x, y in zip(factors, certainty) if y >= _LEAST_CERTAINTY), 1))

    def costs(self) -> Array:
        """What it costs if each rival wins, for each row of `scores`."""
        chances = _decode_scores(self.sharpness * self.scores, "softmax")
        return np.asarray(100 * (chances[:, :1] - chances))

    def _lost(self, tallies: Tallies) -> Array:
        """For each row of `scores`, the mean cost of these samples' errors."""
        logits, errors = _thinned(np.concatenate(tallies)).swapaxes(0, 1)
        # Scores that all shrink alike keep their order.
        slope = (np.sum(logits * errors, 1) / (np.sum(logits**2, 1) + 1e-30))[:, None]
        chosen = ((1 + slope) * self.scores[:, None] + errors - slope * logits).argmax(axis=2)
        return np.asarray(np.take_along_axis(self.costs(), chosen, 1).mean(axis=1))

    def loss(self, tallies: Tallies) -> float:
        return float(self._lost(tallies).mean())

    def unseen(self, tallies: Tallies) -> float:
        """The samples may lack a close call, which is worth one answer unless errors are tiny."""
        lost, errors = self._lost(tallies), np.concatenate(tallies)[:, 1]
        one = 100 / len(lost) * min(1, self.sharpness * float(errors.std()))
        return max(SURE * float(lost.std()) / math.sqrt(len(lost)), one)

    def divergence(self, reference: Outputs, other: Outputs) -> float:
        return float(self.sharpness**2 * self.tally(reference, other)[:, 1].var(axis=1).mean() / 50)

    def figures(self, tallies: Tallies) -> list[Figure]:
        return [share(self.agreement, np.concatenate(tallies).sum(axis=1).argmax(axis=1) == 0)]


def commonest_share(scores: Array) -> float:
    """Where one class wins nearly always, losing all the others would cost little."""
    winners = scores.argmax(axis=-1).ravel()
    return float(np.bincount(winners).max() / len(winners))


def _thinned(rows: Array) -> Array:
    return rows[:: math.ceil(len(rows) / _MOST_ROWS)]


def _evidence(clues: Clues, name: str, vectors: Array) -> str | None:
    width = vectors.shape[1]
    if clues.asked:
        return ASKED
    if sums_to_one(vectors, 1) or sums_to_one(np.exp(vectors.clip(max=1)), 1):
        return "its Softmax" if clues.ends_in(name, "Softmax", "LogSoftmax", "Exp") else None
    if clues.ends_in(name, "Sigmoid", "Relu", "Tanh") or not clues.ends_in(name, *WEIGHTED):
        return None
    if clues.names(width):
        return "its metadata"
    if named(name, "logit|class|cls"):
        return "its name"
    if clues.picture and width in _IMAGENET:
        return "ImageNet's number of classes"
    if not clues.made_up and _has_winners(vectors):
        return "a last layer with one clear winner"
    return None


def _has_winners(vectors: Array) -> bool:
    """Columns are alike, and in each sample another one stands further out than chance allows."""
    count, width = vectors.shape
    if count < 8 or len(set(vectors.argmax(axis=1))) < min(count, width) / 3:
        return False
    spreads = vectors.std(axis=0)
    leads = (vectors.max(axis=1) - vectors.mean(axis=1)) / (vectors.std(axis=1) + 1e-30)
    by_chance = NormalDist().inv_cdf((width - 0.375) / (width + 0.25))
    are_alike = np.quantile(spreads, 0.1) > np.quantile(spreads, 0.9) / 4
    return bool(are_alike and np.median(leads) > 1.3 * by_chance)


def _are_decided(vectors: Array) -> bool:
    chances = vectors if sums_to_one(vectors, 1) else _decode_scores(vectors, "softmax")
    is_sure = chances.max(axis=1).mean() > 0.2 + 0.8 / vectors.shape[1]
    spreads = vectors.std(axis=0)
    are_alike = spreads.min() > spreads.max() / 10 and vectors.min() < 0
    return bool(is_sure and are_alike and np.ptp(vectors.argmax(axis=1)))
