"""Heat maps: a map for each joint, whose peak is the point."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..irgraph.query import Array
from .base import ASKED, Tallies, Task, ramp
from .clues import Clues, Outputs, as_maps, named
from .shipping import Answer, Spec, _decode_field, pixel_field, ships

_NEAR = 0.05  # Of the map's longer side.
_COARSEST = 30  # A map of fewer cells has the same tolerance in cells.
_VISIBLE = 0.35  # Of the height of a clear peak.


@ships
def _decode_peaks(spec: Spec, outputs: Outputs) -> Array:
    """A row of x, y and the peak's height for each map."""
    width = spec["columns"]
    maps = _decode_field(outputs, spec["maps"], spec["count"])
    places = maps.argmax(axis=1)
    cells = np.stack([places % width, places // width], axis=1)
    return np.column_stack([(cells + 0.5) * spec["unit"], maps.max(axis=1)])


@ships
def decode_heatmaps(spec: Spec, outputs: Outputs) -> list[Answer]:
    """A point for each map."""
    return [{"point": row[:2], "score": row[2]} for row in _decode_peaks(spec, outputs).tolist()]


class Heatmaps(Task):
    """The share of clear peaks that move by over about 5% of the picture, or lose their height."""

    name, measure = "heatmaps", "the points"

    def __init__(
        self, outputs: Sequence[str], by: str, decoder: Spec | None, scores: Array, side: float
    ) -> None:
        """`scores` has each map along its last axis. `side` is in the units of `peaks`."""
        super().__init__(outputs, by, decoder)
        self.ground, self.near = float(np.median(scores)), _NEAR * side
        self.height = float(np.quantile(scores.max(axis=-1), 0.9)) - self.ground or 1.0

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        for name, stack in clues.stacks():
            if clues.picture is None or not (found := as_maps(stack, clues.picture)):
                continue
            maps, (_, count, rows, columns) = found[0], found[0].shape
            if clues.asked:
                by = ASKED
            elif not clues.made_up and count > 2 and min(rows, columns) >= 12 and _has_peaks(maps):
                by = "one peak in each map"
            elif clues.made_up and named(name, "heat"):
                by = "its name"
            else:
                continue
            pixels = pixel_field(name, *found)
            table = pixels | {"row": pixels["column"], "column": pixels["row"]}
            spec = {"task": "heatmaps", "outputs": [name], "count": count, "columns": columns}
            unit = [clues.picture[0] / columns, clues.picture[1] / rows]
            spec |= {"maps": table | {"width": rows * columns}, "unit": unit}
            side = max(rows, columns, _COARSEST) * max(unit)
            yield cls([name], by, spec, maps.reshape(len(maps), count, -1), side)

    def peaks(self, outputs: Outputs) -> Array:
        """A row of x, y and the peak's height for each point."""
        assert self.decoder is not None
        return _decode_peaks(self.decoder, outputs)

    def tally(self, reference: Outputs, other: Outputs) -> Array:
        """The peaks that are lost or made up, and those that count."""
        want, got = (self.peaks(x) for x in (reference, other))
        before, after = ((x[:, 2] - self.ground) / self.height for x in (want, got))
        moved = ramp(np.linalg.norm(got[:, :2] - want[:, :2], axis=1) / self.near, 0.6, 1.4)
        lost = np.maximum(moved * (before > _VISIBLE), ramp(np.abs(after - before), 0.15, 0.35))
        counts = np.maximum(before, after) > _VISIBLE
        return np.array([lost[counts].sum(), counts.sum()])

    def loss(self, tallies: Tallies) -> float:
        lost, count = np.sum(tallies, axis=0)
        return float(100 * lost / (count or 1))

    def lack(self, tallies: Tallies) -> str:
        return (
            "" if np.sum(tallies, axis=0)[1] else "the float model sees no point in these samples"
        )

    def divergence(self, reference: Outputs, other: Outputs) -> float:
        total = 0.0
        for name in self.outputs:
            want, got = ((x[name] - self.ground) / self.height for x in (reference, other))
            weights = np.maximum(want, got).clip(0, 1) ** 2
            total += float(np.sum(weights * (got - want) ** 2) / (weights.sum() + 1))
        return total


def _has_peaks(maps: Array) -> bool:
    """Whether the high part of each map is one small smooth spot, on ground that is flat."""
    count, channels, rows, columns = maps.shape
    flat = maps.reshape(count * channels, -1)
    flat = flat - np.median(flat, axis=1, keepdims=True)
    heights = flat.max(axis=1)
    flat = flat[heights > _VISIBLE * np.quantile(heights, 0.9)]
    if len(flat) < count * channels / 4:  # A detector's map of centres has most classes empty.
        return False
    is_high = flat > flat.max(axis=1, keepdims=True) / 2
    y, x = np.divmod(np.arange(rows * columns), columns)
    peaks = flat.argmax(axis=1)[:, None]
    is_far = np.hypot(y - y[peaks], x - x[peaks]) > max(rows, columns) / 6
    is_single = ~(is_high & is_far).any(axis=1) & (is_high.sum(axis=1) > 1)
    return bool(is_single.mean() > 0.7 and len(set(peaks.ravel())) > channels)
