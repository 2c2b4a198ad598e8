"""Masks: a class at each pixel."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..irgraph.query import Array
from ..report.losses import Figure
from .base import ASKED, SATURATED, Tallies, Task
from .clues import Clues, Outputs, as_maps, is_fraction, named, sums_to_one
from .shipping import (
    Answer,
    Spec,
    _decode_class,
    _decode_field,
    _decode_scores,
    pixel_field,
    ships,
)

_MOST_CLASSES = 256
_COARSEST = 8  # The stride of a map that is still a mask.
_SMALL = 0.02  # A class with less of the foreground weighs less.


@ships
def _decode_pixels(spec: Spec, outputs: Outputs) -> Array:
    """The class of each pixel."""
    scores = _decode_field(outputs, spec["scores"], spec["rows"] * spec["columns"])
    if scores.shape[1] > 1:
        classes = scores.argmax(axis=1)
    else:
        classes = scores.round() if spec["threshold"] is None else scores > spec["threshold"]
    return np.asarray(classes.astype(int).reshape(spec["rows"], spec["columns"]))


@ships
def decode_masks(spec: Spec, outputs: Outputs) -> list[Answer]:
    """A mask for each class that is present, but for class 0."""
    classes, answers = _decode_pixels(spec, outputs), []
    for index in np.unique(classes[classes != 0]):
        mask = classes == index
        rows, columns = np.nonzero(mask)
        box = np.array([[columns.min(), rows.min()], [columns.max() + 1, rows.max() + 1]])
        found = {"share": float(mask.mean()), "box": (box * spec["unit"]).ravel().tolist()}
        answers.append(dict(_decode_class(spec, index), mask=mask, **found))
    return answers


class Masks(Task):
    """The mean over the classes of the IoU with the float model's mask.

    A changed pixel counts as little as half where the float model was in doubt of it.
    """

    name, measure = "masks", "IoU"

    def __init__(self, spec: Spec, by: str | None, activation: str) -> None:
        super().__init__(spec["outputs"], by, spec)
        self.spec, self.activation = spec, activation
        if activation == "sigmoid":
            self.needed = {self.outputs[0]: (-SATURATED, SATURATED)}

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        for name, stack in clues.stacks("fiub"):
            picture = clues.picture
            if clues.asked and not as_maps(stack, picture) and stack.ndim > 3:
                picture = stack.shape[-1], stack.shape[-2]
            if picture is None or not (found := as_maps(stack, picture)):
                continue
            maps, (_, channels, rows, columns) = found[0], found[0].shape
            are_classes = stack.dtype.kind != "f"
            if are_classes and (channels > 1 or maps.min() < 0 or maps.max() >= _MOST_CLASSES):
                continue
            is_fine = rows * _COARSEST >= picture[1] and channels <= _MOST_CLASSES
            by = ASKED if clues.asked else _evidence(clues, name, maps) if is_fine else None
            # Without the evidence, a map of signed scores still has a likeliest meaning.
            may_be = is_fine and channels > 3 and clues.ends_in(name, "Resize", "Upsample")
            if by is None and not (may_be and clues.made_up and maps.min() < 0):
                continue
            is_chance = is_fraction(maps) if channels == 1 else sums_to_one(maps, 1)
            activation = "sigmoid" if channels == 1 else "softmax"
            spec = {
                "task": "masks",
                "outputs": [name],
                "scores": pixel_field(name, *found),
                "rows": rows,
                "columns": columns,
                "unit": [picture[0] / columns, picture[1] / rows],
                "threshold": None if are_classes or channels > 1 else 0.5 * is_chance,
                "names": clues.names(channels) if channels > 1 else None,
            }
            yield cls(spec, by, "none" if are_classes or is_chance else activation)

    def _chances(self, outputs: Outputs) -> Array:
        pixels = self.spec["rows"] * self.spec["columns"]
        return _decode_scores(_decode_field(outputs, self.spec["scores"], pixels), self.activation)

    @property
    def _has_scores(self) -> bool:
        return bool(self.spec["scores"]["width"] > 1 or self.spec["threshold"] is not None)

    def tally(self, reference: Outputs, other: Outputs) -> Array:
        """By class: the pixels in both masks, the weight of those in one, and their number."""
        want, got = (
            _decode_pixels(self.spec, x).clip(0, _MOST_CLASSES - 1) for x in (reference, other)
        )
        is_wrong = want != got
        weights, before, after = np.ones(is_wrong.sum()), want[is_wrong], got[is_wrong]
        if self._has_scores:
            chances = self._chances(reference)[is_wrong.ravel()]
            if chances.shape[1] == 1:
                chances = np.hstack([1 - chances, chances])
            own, rival = (chances[np.arange(len(chances)), x] for x in (before, after))
            weights = np.clip(2 * (own - rival) / (own + rival + 1e-30), 0.5, 1)
        both = np.concatenate([before, after])
        return np.stack(
            [
                np.bincount(want[~is_wrong], minlength=_MOST_CLASSES),
                np.bincount(both, np.tile(weights, 2), _MOST_CLASSES),
                np.bincount(both, minlength=_MOST_CLASSES),
            ]
        )

    def _lost(self, shared: Array, wrong: Array) -> float:
        unions = shared + wrong
        # The background of a single class would halve its loss.
        classes = np.flatnonzero(unions)
        if len(classes) == 2:
            classes = classes[[unions[classes].argmin()]]
        foreground = unions.sum() - unions.max()
        weights = np.minimum(1, unions[classes] / (_SMALL * foreground or 1))
        return 100 * float(np.average(wrong[classes] / unions[classes], weights=weights))

    def loss(self, tallies: Tallies) -> float:
        shared, wrong, _ = np.sum(tallies, axis=0)
        return self._lost(shared, wrong) if (shared + wrong).any() else 0

    def lack(self, tallies: Tallies) -> str:
        is_empty = np.count_nonzero(np.sum(tallies, axis=(0, 1))) < 2
        return "the float model finds one class only in these samples" if is_empty else ""

    def divergence(self, reference: Outputs, other: Outputs) -> float:
        want, got = self._chances(reference), self._chances(other)
        if not self._has_scores:
            return float(np.mean(want != got)) / 5
        variation = want.var(axis=0).sum() + 0.01
        return float(np.square(got - want).sum(axis=1).mean() / variation / 2)

    def figures(self, tallies: Tallies) -> list[Figure]:
        shared, _, wrong = np.sum(tallies, axis=0)
        return [Figure("IoU with every pixel counted", 100 - self._lost(shared, wrong), 0)]


def _evidence(clues: Clues, name: str, maps: Array) -> str | None:
    channels = maps.shape[1]
    if maps.dtype.kind != "f":
        return "its type" if channels == 1 and clues.ends_in(name, "ArgMax", "Greater") else None
    if channels > 1 and sums_to_one(maps, 1):
        return "its Softmax"
    if channels == 1 and is_fraction(maps):
        is_decided = np.minimum(maps, 1 - maps).mean() < 0.1 * min(1, 4 * maps.mean() + 0.01)
        is_mask = is_decided or (clues.made_up and named(name, "mask|seg"))
        return "its Sigmoid" if is_mask and clues.is_squashed(name) else None
    if named(name, "mask|seg|logit") and maps.min() < 0:
        return "its name"
    if channels in (1, 3) or clues.made_up or clues.ends_in(name, "Relu", "Sigmoid", "Tanh"):
        return None
    sparse = maps[:, :, ::2, ::2]
    classes = sparse.argmax(axis=1)
    is_sure = _decode_scores(np.moveaxis(sparse, 1, 3), "softmax").max(axis=3).mean() > 0.8
    has_regions = np.mean(classes[..., 1:] == classes[..., :-1]) > 0.9 and np.ptp(classes, 0).any()
    # Logits vary alike. Measurements in several units do not.
    spreads = sparse.std(axis=(0, 2, 3))
    is_mask = is_sure and has_regions and spreads.min() > spreads.max() / 10 and channels > 2
    return "its regions of one clear class" if is_mask else None
