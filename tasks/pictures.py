"""Pictures: an enhanced, restored or enlarged copy of the input."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ..report.losses import Figure
from .base import ASKED, Tallies, Task
from .clues import Clues, Outputs, as_maps

_LEAST_PSNR = 30.0


class Pictures(Task):
    """The error in percent of the float model's range of levels, which is PSNR in other units."""

    name, measure = "pictures", "the range of levels"

    def __init__(self, output: str, by: str | None, peak: float) -> None:
        super().__init__([output], by)
        self.peak, self.limit = peak or 1.0, self.limit_at(_LEAST_PSNR)

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        for name, stack in clues.stacks():
            # A few stray pixels would stretch the range, and flatter the error.
            peak = float(np.ptp(np.quantile(stack.ravel()[::7], (0.001, 0.999))))
            if clues.asked:
                yield cls(name, ASKED, peak)
            elif clues.picture and not clues.made_up and (found := as_maps(stack, clues.picture)):
                maps = found[0]
                is_large = maps.shape[1] in (1, 3) and maps.shape[2] >= clues.picture[1]
                # Neighbouring pixels of a picture are alike.
                if is_large and np.diff(maps).var() < 0.25 * maps.var(axis=(2, 3)).mean():
                    yield cls(name, None, peak)

    def tally(self, reference: Outputs, other: Outputs) -> float:
        errors = other[self.outputs[0]].astype(np.float64) - reference[self.outputs[0]]
        return float(np.mean(errors**2)) / self.peak**2

    def loss(self, tallies: Tallies) -> float:
        return min(100, 100 * math.sqrt(np.mean(tallies)))

    def divergence(self, reference: Outputs, other: Outputs) -> float:
        return 10 * self.tally(reference, other)

    def figures(self, tallies: Tallies) -> list[Figure]:
        return [Figure("PSNR", -10 * math.log10(max(float(np.mean(tallies)), 1e-10)), 0, "dB")]

    def limit_at(self, decibels: float) -> float:
        return float(100 * 10 ** (-decibels / 20))
