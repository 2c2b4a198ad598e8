"""Putting a layer's weights on the chip's grid, with each rounding error made up by the rest."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..irgraph.query import Array
from ..rewrite.integers import Integers
from .grid import TensorGrid
from .linear import Linear

Bounds = tuple[Array, Array]

_LEAST_PEAK = 64
_WIDEST = 576  # Columns fitted at once. Later ones make up for what these leave.
_BATCH = 48
_DAMPING = 0.01


@dataclass(frozen=True)
class WeightGrid:
    """The numbers that a layer's weights can take."""

    scale: Array  # [groups, outputs, 1], or [1, 1, 1] for one scale.
    zero_point: int
    least: int  # In steps from zero, as is the next.
    greatest: int

    @classmethod
    def of(cls, linear: Linear, matrix: Array, ratio: float, chip: Integers) -> WeightGrid:
        """The grid that the compiler derives. `ratio` is the result's scale over the input's."""
        if chip.weight_zero_points:
            grid = TensorGrid.over((float(matrix.min()), float(matrix.max())), chip)
            return cls(np.full((1, 1, 1), grid.scale, np.float32), grid.zero_point, *grid.steps)
        by_channel = chip.per_channel_weights and linear.stored_axis is not None
        top = np.abs(matrix).max(axis=2 if by_channel else None, keepdims=True)
        if chip.shift_only:
            scale = np.full((1, 1, 1), ratio * 2.0 ** -shift_for(top.item(), ratio))
        else:
            scale = np.where(top > 1e-12, top, max(top.max(), 1e-6)) / 127
        return cls(scale.astype(np.float32), 0, -127, 127)

    def nearest(self, matrix: Array) -> Array:
        """Each weight's nearest number, in steps."""
        return np.asarray(np.rint(matrix / self.scale).clip(self.least, self.greatest))

    def bounds(self, matrix: Array, variance: Array, chip: Integers) -> Bounds:
        """How far each weight may move, such that the compiler still derives this grid.

        It goes by the extreme weights. To hold it to a shift, one weight must reach 64 steps: if
        none does, the one is raised whose input, of this `variance`, feels that least.
        """
        nearest = self.nearest(matrix)
        least, greatest = (np.full(matrix.shape, end, "f4") for end in (self.least, self.greatest))
        rows = nearest.reshape(self.scale.size, -1)
        if chip.shift_only:
            damage = (_LEAST_PEAK - np.abs(nearest)).clip(0) ** 2 * variance - 1e-12 * np.abs(
                nearest
            )
            ends = [damage.reshape(1, -1).argmin(axis=1)]
            rows = np.copysign(np.abs(rows).clip(_LEAST_PEAK), rows)
        elif chip.weight_zero_points:
            ends = [rows.argmin(axis=1), rows.argmax(axis=1)]
        else:
            ends = [np.abs(rows).argmax(axis=1)]
        for end in ends:
            at = np.arange(len(rows)), end
            least.reshape(rows.shape)[at] = greatest.reshape(rows.shape)[at] = rows[at]
        return least, greatest


def shift_for(top: float, ratio: float) -> int:
    """The longest shift that leaves a weight of `top` below 127 steps."""
    return min(math.ceil(math.log2(127 * ratio / top)) - 1, 30) if top else 0


def compensated(
    matrix: Array, grid: WeightGrid, bounds: Bounds, x: Array, y: Array, units: Array | None = None
) -> Array:
    """Weights, in steps, under which the rounded inputs `x` give nearly the float results `y`.

    `x` is [groups, examples, inputs] and `y` is [groups, examples, outputs]. `units` has each
    weight's own step as a share of the grid's, if they differ along a row.
    """
    steps = matrix / grid.scale
    least, greatest = bounds
    examples, width = x.shape[1:]
    blocks = np.array_split(np.arange(width), math.ceil(width / _WIDEST))
    left = y / grid.scale.swapaxes(1, 2)
    if blocks[1:]:
        left -= x @ steps.swapaxes(1, 2)
    # Few examples for many weights would fit their accidents.
    caution = _DAMPING + width / examples
    for columns in blocks:
        part = slice(columns[0], columns[-1] + 1)
        inputs, old = np.ascontiguousarray(x[..., part]), steps[..., part].copy()
        gram, pull = inputs.swapaxes(1, 2) @ inputs, inputs.swapaxes(1, 2) @ left
        if not blocks[1:]:  # The same as taking the weights' sums from `left`, in far less time.
            pull -= gram @ old.swapaxes(1, 2)
        gram = gram.astype(np.float64)
        diagonal = np.arange(len(columns))
        energy = gram[:, diagonal, diagonal]
        floor = 1e-3 * energy.mean(axis=1, keepdims=True) + 1e-6 * energy.mean() + 1e-12
        gram[:, diagonal, diagonal] += caution * energy + floor
        limits = least[..., part], greatest[..., part]
        steps[..., part] = _nearest_plane(
            old, gram, pull, limits, None if units is None else units[..., part]
        )
        if columns is not blocks[-1]:
            left -= inputs @ (steps[..., part] - old).swapaxes(1, 2)
    return np.asarray(steps)


def _nearest_plane(
    old: Array, gram: Array, pull: Array, bounds: Bounds, units: Array | None = None
) -> Array:
    """Whole numbers, or multiples of `units`, old + d for which d' gram d - 2 d' pull is small.

    Columns are rounded in turn, the strongest input first, and each error is passed on to those
    that remain. With no pull, this is GPTQ.
    """
    order = np.argsort(np.diagonal(gram, axis1=1, axis2=2).sum(axis=0), kind="stable")
    factor = np.linalg.cholesky(gram[:, order][:, :, order]).astype(np.float32)
    diagonal = np.diagonal(factor, axis1=1, axis2=2)[..., None]
    passed = factor.swapaxes(1, 2) / diagonal
    old, least, greatest = (
        np.ascontiguousarray(array.swapaxes(1, 2)[:, order], np.float32) for array in (old, *bounds)
    )
    wanted = old + _solve_lower(factor, pull[:, order]) / diagonal
    errors = np.zeros_like(old)
    sizes = None if units is None else np.ascontiguousarray(units.swapaxes(1, 2)[:, order])
    for end in range(len(order), 0, -_BATCH):
        start = max(end - _BATCH, 0)
        aims = wanted[:, start:end] + passed[:, start:end, end:] @ errors[:, end:]
        for k in reversed(range(start, end)):
            aim = aims[:, k - start] + (passed[:, k, None, k:end] @ errors[:, k:end])[:, 0]
            near = np.rint(aim) if sizes is None else np.rint(aim / sizes[:, k]) * sizes[:, k]
            chosen = np.minimum(np.maximum(near, least[:, k]), greatest[:, k])
            errors[:, k] = old[:, k] - chosen
    found = np.rint(old - errors) if sizes is None else old - errors
    return np.asarray(found[:, np.argsort(order)].swapaxes(1, 2))


def _solve_lower(factor: Array, right: Array) -> Array:
    """NumPy has no triangular solver, and its general one would take most of a fit's time."""
    result = np.zeros_like(right)
    for start in range(0, right.shape[1], _BATCH):
        rows = slice(start, start + _BATCH)
        known = factor[:, rows, :start] @ result[:, :start]
        result[:, rows] = np.linalg.inv(factor[:, rows, rows]) @ (right[:, rows] - known)
    return result
