"""Points: landmarks or joints, as a list of coordinates."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..irgraph.query import Array
from .base import ASKED, Tallies, Task, ramp
from .clues import Clues, Outputs, is_fraction, long_axes, named
from .general import points_of
from .shipping import Answer, Spec, _decode_field, field, ships

_NEAR = 0.03  # Of the longer side of the points' extent.
_FEWEST = 4
_VISIBLE = 0.3
_DOUBT = 1.0  # A logit this near to 0 may fall either way.


@ships
def _decode_coordinates(spec: Spec, outputs: Outputs) -> Array:
    """A row of x, y and a score for each point."""
    x, y = (_decode_field(outputs, spec[key], spec["count"]) for key in ("x", "y"))
    score = spec["score"] and _decode_field(outputs, spec["score"], spec["count"])
    x, y = x * spec["unit"][0], y * spec["unit"][1]
    return np.hstack([x, y, np.ones_like(x) if score is None else score])


@ships
def decode_points(spec: Spec, outputs: Outputs) -> list[Answer]:
    """Every point, in the model's order."""
    rows = _decode_coordinates(spec, outputs).tolist()
    if spec["score"]:
        return [{"point": row[:2], "score": row[2]} for row in rows]
    return [{"point": row[:2]} for row in rows]


@dataclass(frozen=True)
class _Presence:
    output: str
    is_probability: bool
    spread: float = 1  # Of its logit.

    def logit(self, outputs: Outputs) -> float:
        value = float(outputs[self.output].item())
        if self.is_probability:
            return math.log((max(value, 0) + 0.01) / (max(1 - value, 0) + 0.01))
        return value


class Points(Task):
    """The share of points that move by over about 3% of their extent.

    That distance shrinks where the points hardly vary between samples, so that an average pose
    loses all. Their other columns, such as a depth, are held to their own variation. A lone number
    beside them tells whether the object is there, and points count only if it is.
    """

    name, measure = "points", "the points"

    def __init__(
        self, spec: Spec, by: str | None, is_known: bool, presence: _Presence | None
    ) -> None:
        """`is_known` tells whether the numbers are known to be the picture's x and y."""
        outputs = [*spec["outputs"], *([presence.output] if presence else [])]
        super().__init__(outputs, by, spec if is_known else None)
        self.spec, self.presence = spec, presence
        self.seen: list[Array] = []

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        for name, stack in clues.stacks():
            sizes, vectors = long_axes(stack), stack.reshape(len(stack), -1)
            is_named = clues.asked or named(name, "landmark|keypoint|kpt|joint|points")
            if len(sizes) == 2 and 2 <= sizes[1] <= 5 and sizes[0] <= 1000:
                widths = sizes[1:]
            else:
                widths = [x for x in (2, 3, 5) if len(sizes) == 1 and sizes[0] % x == 0]
            tables = [vectors.reshape(len(stack), -1, width) for width in widths]
            fits = [] if clues.made_up else [x for x in tables if _move_together(x)]
            if fits and clues.picture:
                by = "points that move together" if is_named or fits[0].shape[1] >= 10 else None
                yield cls._of(clues, name, fits[0], by)
            elif tables and is_named and (clues.asked or len(tables) == 1):
                yield cls._of(clues, name, tables[0], ASKED if clues.asked else "its name")

    @classmethod
    def _of(cls, clues: Clues, name: str, table: Array, by: str | None) -> Points:
        _, count, width = table.shape
        low, high = np.quantile(table[..., :2], (0.02, 0.98))
        size = clues.picture or (1, 1)
        is_normalised = high < 2
        has_score = width == 3 and is_fraction(table[..., 2]) and clues.is_squashed(name)
        x, y, score = (field(name, 1, row=width, start=start) for start in range(3))
        if has_score and is_normalised and count == 17:  # MoveNet.
            x, y = y, x
        spec = {"task": "points", "outputs": [name], "count": count, "x": x, "y": y}
        unit = list(size) if is_normalised else [1, 1]
        spec |= {"score": score if has_score else None, "unit": unit}
        # Points about an origin in the middle are in metres, or in units of their own.
        return cls(spec, by, bool(clues.picture and low > -0.2 * high), _presence(clues))

    def _table(self, outputs: Outputs) -> Array:
        return outputs[self.outputs[0]].reshape(self.spec["count"], -1).astype(np.float64)

    def see(self, reference: Outputs) -> None:
        self.seen.append(self._table(reference))

    @cached_property
    def spreads(self) -> Array:
        """Of each column: between samples, and between points as well."""
        between = np.sqrt(np.var(self.seen, axis=0).mean(axis=0))
        overall = np.std(self.seen, axis=(0, 1))
        return np.stack([between if len(self.seen) >= _FEWEST else overall, overall]).clip(1e-12)

    def _errors(self, reference: Outputs, other: Outputs) -> tuple[Array, Array]:
        """How far each visible point moved, in tolerances, and the other columns' squared error."""
        want, got = (_decode_coordinates(self.spec, x) for x in (reference, other))
        variation = np.hypot(*self.spreads[0, :2]) * np.mean(self.spec["unit"])
        near = max(min(_NEAR * np.ptp(want[:, :2], axis=0).max(), variation / 2), variation / 20)
        moved = np.linalg.norm(got[:, :2] - want[:, :2], axis=1) / near
        rest = (self._table(other) - self._table(reference))[:, 2:] / self.spreads[1, 2:]
        is_visible, others = want[:, 2] > _VISIBLE, np.mean(rest**2, axis=0)
        if self.presence:
            before, after = self.presence.logit(reference), self.presence.logit(other)
            is_visible &= before > _DOUBT
            moved += 2 * (after <= 0)
            others = np.append(others, ((after - before) / self.presence.spread / 2) ** 2)
        return moved[is_visible], others

    def tally(self, reference: Outputs, other: Outputs) -> Array:
        """The points that moved, those that count, and then the other columns' errors."""
        moved, rest = self._errors(reference, other)
        return np.array([ramp(moved, 0.6, 1.4).sum(), len(moved), *rest])

    def loss(self, tallies: Tallies) -> float:
        moved, count, *rest = np.mean(tallies, axis=0)
        others = points_of(np.sqrt(rest)) / 2
        return float(max(100 * moved / (count or 1), others.max(initial=0)))

    def lack(self, tallies: Tallies) -> str:
        return (
            "" if np.sum(tallies, axis=0)[1] else "the float model sees no point in these samples"
        )

    def divergence(self, reference: Outputs, other: Outputs) -> float:
        moved, rest = self._errors(reference, other)
        return float(np.sum(moved**2) / max(len(moved), 1) / 30 + np.sum(rest) / 4)


def _presence(clues: Clues) -> _Presence | None:
    for name, stack in clues.stacks():
        if not long_axes(stack):
            found = _Presence(name, is_fraction(stack) and clues.is_squashed(name))
            logits = np.array([found.logit(sample) for sample in clues.samples])
            if np.median(logits) > 2 * _DOUBT and np.abs(logits).max() < 100:
                return replace(found, spread=max(float(logits.std()), _DOUBT))
    return None


def _move_together(table: Array) -> bool:
    """Whether one affine map of the mean shape explains most of how each sample differs from it.

    `table` is [samples, points, columns]. No list of unrelated measurements does so.
    """
    count, points, _ = table.shape
    if count < 2 * _FEWEST or points < 5:
        return False
    places = table[..., :2].astype(np.float64)
    shape = places.mean(axis=0)
    basis = np.column_stack([shape, np.ones(points)])
    changes = places - shape
    left = changes - basis @ np.linalg.pinv(basis) @ changes
    unexplained = np.sum(left**2) / (np.sum(changes**2) + 1e-30) * points / (points - 3)
    # With the wrong number of columns, both hold a mixture of x and y, and so they move as one.
    shifts = changes.mean(axis=1).T
    are_apart = shifts.std(axis=1).min() > 0 and abs(np.corrcoef(shifts)[0, 1]) < 0.9
    sides = np.ptp(shape, axis=0)
    keeps_shape = left.std() < shape.std(axis=0).min() / 3
    return bool(unexplained < 0.5 and keeps_shape and are_apart and sides.min() > sides.max() / 8)
