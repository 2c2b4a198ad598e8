"""Joints as RTMPose gives them: for each, a row of scores along x and another along y."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..irgraph.query import Array
from .base import Task
from .clues import Clues, Outputs, long_axes, named
from .heatmaps import Heatmaps


class SimCC(Heatmaps):
    """They are measured as the peaks of heat maps are."""

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        rows = {name: x for name, x in clues.stacks() if len(long_axes(x)) == 2}
        names = [name for axis in "xy" for name in rows if named(name, f"simcc.?{axis}")]
        if len(names) == 2 and rows[names[0]].shape[:-1] == rows[names[1]].shape[:-1]:
            longest = max(rows[name].shape[-1] for name in names)
            yield cls(names, "its name", None, rows[names[0]], longest)

    def peaks(self, outputs: Outputs) -> Array:
        x, y = (outputs[name].reshape(-1, outputs[name].shape[-1]) for name in self.outputs)
        heights = np.minimum(x.max(axis=1), y.max(axis=1))
        return np.column_stack([x.argmax(axis=1), y.argmax(axis=1), heights])
