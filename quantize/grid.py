"""The evenly spaced numbers that a tensor of integers can hold."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..irgraph.query import Array
from ..rewrite.integers import Integers

Span = tuple[float, float]

_NARROWEST = 1e-5  # A tensor that was always zero still needs a scale.


@dataclass(frozen=True)
class TensorGrid:
    """An integer q of the type stands for (q - zero_point) * scale."""

    scale: float
    zero_point: int
    signed: bool
    bits: int = 8

    @classmethod
    def over(cls, span: Span, chip: Integers, bits: int = 8) -> TensorGrid:
        """The finest grid of the chip's that covers `span` and holds zero."""
        low = min(span[0], 0.0)
        high = max(span[1], 0.0, low + _NARROWEST)
        half, most = 2 ** (bits - 1), 2**bits - 1
        if not chip.zero_points:
            signed = low < 0 or chip.always_signed
            scale = max(high / (half - 1 if signed else most), -low / half)
            return cls(_single(scale), 0, signed, bits)
        scale = _single((high - low) / most)
        zero_point = round(-low / scale) - (0 if chip.unsigned else half)
        return cls(scale, zero_point, not chip.unsigned, bits)

    @property
    def dtype(self) -> str:
        """The name of the integer type."""
        return f"{'int' if self.signed else 'uint'}{self.bits}"

    @property
    def steps(self) -> tuple[int, int]:
        """The least and the greatest number, counted in steps from zero."""
        least = (-(2 ** (self.bits - 1)) if self.signed else 0) - self.zero_point
        return least, least + 2**self.bits - 1

    @property
    def span(self) -> Span:
        """The least and the greatest number."""
        least, greatest = self.steps
        return least * self.scale, greatest * self.scale

    def widened(self, factor: float) -> TensorGrid:
        """This grid with steps that are `factor` times as long."""
        return replace(self, scale=_single(self.scale * factor))

    def round(self, data: Array, cap: float | None = None) -> Array:
        """The nearest numbers of the grid, as QuantizeLinear and DequantizeLinear give them.

        With a `cap`, those to the data once it is clipped to lie from zero to that.
        """
        least, greatest = self.steps
        if cap is not None:
            least, greatest = 0, round(min(greatest, cap / self.scale))
        steps = np.asarray(data / np.float32(self.scale))
        np.rint(steps, out=steps)
        steps.clip(np.float32(least), np.float32(greatest), out=steps)
        steps *= np.float32(self.scale)
        return steps


def _single(number: float) -> float:
    """Files hold scales in single precision."""
    return float(np.float32(number))
