"""The measure for outputs of no known meaning: the error beside what varies between samples."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from ..irgraph.query import Array
from ..report.losses import Figure
from .base import Tallies, Task
from .clues import Clues, Outputs

_MASKED = 1e9  # An attention mask's -3.4e38 would drown every real number beside it.
_CONSTANT = 1e-4  # A channel that varies by less than this share of its size has only rounding.
_LEAST_PROBABILITY = 0.01  # No answer turns on a smaller one.
_RARELY = 0.25


def points_of(ratio: Array | float) -> Array:
    """An error of a tenth of the variation is 5.5 points, and one as large as it is all 100."""
    return np.asarray(np.minimum(50 * (ratio + ratio**2), 100))


class General(Task):
    """Each channel is held to its own variation, so that a small unit cannot hide beside a large.

    Channels' losses are joined by their root mean square: one lost of 400 is 5 points.
    """

    name, measure = "signal", "the variation"

    def __init__(self, output: str, clues: Clues) -> None:
        super().__init__([output], "no task")
        self.made_up, self.is_squashed = clues.made_up, clues.is_squashed(output)
        self.count = 0

    def see(self, reference: Outputs) -> None:
        values, _ = _usable(reference[self.outputs[0]], reference[self.outputs[0]])
        if self.count == 0:
            self.first = values  # Sums about it keep their digits beside a large mean.
            self.sums, self.squares, self.peaks, self.active = np.zeros((4, *values.shape), "f")
        if values.shape == self.first.shape:
            self.count += 1
            self.sums += values - self.first
            self.squares += (values - self.first) ** 2
            self.active += values != 0
            np.maximum(self.peaks, np.abs(values), out=self.peaks)

    @cached_property
    def axes(self) -> list[int]:
        """Those that may hold channels, once the axes of size 1 are gone."""
        shape = self.first.shape
        if len(shape) != 3:
            return sorted({0, len(shape) - 1})
        is_last = shape[0] == shape[1] != shape[2] or 2 * shape[2] <= min(shape[:2])
        return [2 if is_last else 0]

    @cached_property
    def yardsticks(self) -> list[Array]:
        """For each of `axes`, what each channel's error is held against."""
        return [np.maximum(self._yardstick(axis), 1e-15) for axis in self.axes]

    def _yardstick(self, axis: int) -> Array:
        shift = self.sums / self.count
        variances = (self.squares / self.count - shift**2).clip(0)
        sizes = np.sqrt(_by_channel(variances + (self.first + shift) ** 2, axis).mean(axis=1))
        peaks = _by_channel(self.peaks, axis).max(axis=1)
        least = _LEAST_PROBABILITY * (self.is_squashed & (peaks <= 1))
        if self.made_up or self.count == 1:
            return np.asarray(np.maximum(np.maximum(sizes, _typical(sizes)), least))
        spreads = np.sqrt(_by_channel(variances, axis).mean(axis=1) * self.count / (self.count - 1))
        varies = spreads > _CONSTANT * sizes
        typical = _typical(spreads[varies] if varies.any() else sizes)
        # On a few samples, some channels hardly vary by chance.
        readings = self.count * self.first.size / len(sizes)
        spreads = np.maximum(spreads, np.minimum(typical, sizes) / readings)
        # So does one that a Relu mostly shuts.
        is_rare = _by_channel(self.active, axis).mean(axis=1) < _RARELY * self.count
        spreads = np.maximum(spreads, is_rare * np.minimum(typical, peaks / 2))
        spreads = np.where(varies, spreads, np.maximum(sizes, typical))
        return np.asarray(np.maximum(spreads, np.minimum(least, peaks.max() / 10)))

    def tally(self, reference: Outputs, other: Outputs) -> list[Array]:
        """For each of `axes`, each channel's squared error in units of its yardstick."""
        want, got = reference[self.outputs[0]], other[self.outputs[0]]
        if want.shape != got.shape:  # Its size depends on the data, and they disagree.
            return [np.ones(len(each)) for each in self.yardsticks]
        want, got = _usable(want, got)
        errors = np.square(got - want, dtype=np.float64)
        if want.shape != self.first.shape or not want.size:
            worst = _worst_column(want, errors)
            return [np.full(len(each), worst) for each in self.yardsticks]
        return [
            _by_channel(errors, axis).mean(axis=1) / np.square(yardstick, dtype=np.float64)
            for axis, yardstick in zip(self.axes, self.yardsticks)
        ]

    def loss(self, tallies: Tallies) -> float:
        ratios = [np.sqrt(np.mean(each, axis=0)) for each in zip(*tallies)]
        return max(math.sqrt(np.mean(points_of(each) ** 2)) for each in ratios)

    def divergence(self, reference: Outputs, other: Outputs) -> float:
        # The logarithm keeps a channel that is lost anyway from deciding everything.
        return max(float(np.log1p(each).mean()) for each in self.tally(reference, other))

    def figures(self, tallies: Tallies) -> list[Figure]:
        noise = max(float(np.minimum(np.mean(each, axis=0), 1).mean()) for each in zip(*tallies))
        return [Figure("signal-to-noise ratio", -10 * math.log10(max(noise, 1e-10)), 0, "dB")]

    def limit_at(self, decibels: float) -> float:
        return float(points_of(10 ** (-decibels / 20)))


def _usable(want: Array, got: Array) -> tuple[Array, Array]:
    """Both without their axes of size 1, and with zeros where the reference is no real number."""
    real = np.abs(want.astype(np.float32)) < _MASKED
    if not want.size:
        return np.zeros(1, np.float32), np.zeros(1, np.float32)
    first, second = (np.atleast_1d(np.where(real, x, 0).astype("f").squeeze()) for x in (want, got))
    return first, second


def _by_channel(values: Array, axis: int) -> Array:
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def _typical(sizes: Array) -> float:
    return float(np.quantile(sizes[sizes > 0], 0.5, method="lower")) if sizes.any() else 1.0


def _worst_column(want: Array, errors: Array) -> float:
    """For a sample of a shape of its own, which only its own numbers can be held against."""
    width = want.shape[-1] if want.ndim > 1 else 1
    want, errors = want.reshape(-1, width), errors.reshape(-1, width)
    powers = np.maximum(want.var(axis=0), np.mean(want**2, axis=0) / len(want))
    return float(np.max(errors.mean(axis=0) / np.where(powers > 0, powers, 1)))
