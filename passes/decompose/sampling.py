"""GridSample, as a Gather for each neighbour of a point, times that neighbour's weight."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
import onnx_ir as ir

from ...irgraph.interval_bounds import Holds
from ...irgraph.intervals import holds
from ...irgraph.query import (
    argument,
    is_float,
    operands,
    require,
    shape,
)
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from ..limits.tensors import planar_grid_sample
from .indexing import flat_index

# Each neighbour's weight as a polynomial in the point's distance from the pixel before it, by the
# neighbour's offset from that pixel. The cubic is the standard's, with a = -0.75.
_WEIGHTS: dict[str, dict[int, tuple[float, ...]]] = {
    "linear": {0: (-1.0, 1.0), 1: (1.0, 0.0)},
    "cubic": {
        -1: (-0.75, 1.5, -0.75, 0.0),
        0: (1.25, -2.25, 0.0, 1.0),
        1: (-1.25, 1.5, 0.75, 0.0),
        2: (0.75, -0.75, 0.0, 0.0),
    },
}


@dataclass(frozen=True)
class _Neighbour:
    """Along one axis: the pixel that each point reads, and the factors of its weight."""

    index: ir.Value
    factors: list[ir.Value]


def _polynomial(x: ir.Value, coefficients: tuple[float, ...], new: Builder) -> ir.Value:
    highest, *middle, last = coefficients
    y = new.op("Mul", x, highest)
    for coefficient in middle:
        y = new.op("Mul", new.op("Add", y, coefficient), x)
    return new.op("Add", y, last)


def _in_pixels(grid: ir.Value, size: int, aligned: bool, new: Builder) -> ir.Value:
    """Step for step as the standard has it, so that a point between two pixels rounds alike."""
    shifted = new.op("Add", grid, 1.0)
    if aligned:
        return new.op("Mul", shifted, (size - 1) / 2)
    return new.op("Sub", new.op("Mul", shifted, size / 2), 0.5)


def _mirrored(pixel: ir.Value, size: int, aligned: bool, new: Builder) -> ir.Value:
    """The pixel inside the map that a whole position shows, when its edges are mirrors."""
    period = max(2 * (size - aligned), 1)
    turns = new.op("Floor", new.op("Mul", new.op("Add", pixel, 0.5), 1 / period))
    middle = size - (1 if aligned else 0.5)
    past_middle = new.op("Sub", new.op("Sub", pixel, new.op("Mul", turns, period)), middle)
    return new.op("Sub", middle, new.op("Abs", past_middle))


def _neighbours(node: ir.Node, grid: ir.Value, size: int, new: Builder) -> list[_Neighbour]:
    mode, padding = argument(node, "mode").removeprefix("bi"), argument(node, "padding_mode")
    aligned = bool(argument(node, "align_corners"))
    position = _in_pixels(grid, size, aligned, new)
    weighted: list[tuple[ir.Value, list[ir.Value]]]
    if mode == "nearest":
        require(new.target.supports("Round"), "the target has no Round either")
        weighted = [(new.op("Round", position), [])]
    else:
        require(new.target.supports("Floor"), "the target has no Floor either")
        before = new.op("Floor", position)
        distance = new.op("Sub", position, before)
        weighted = [
            (new.op("Add", before, offset), [_polynomial(distance, coefficients, new)])
            for offset, coefficients in _WEIGHTS[mode].items()
        ]
    found = []
    for pixel, factors in weighted:
        pixel = _mirrored(pixel, size, aligned, new) if padding == "reflection" else pixel
        inside = new.op("Clip", pixel, min=0.0, max=size - 1)
        if padding == "zeros":
            outside = new.op("Abs", new.op("Sub", pixel, inside))
            factors = [*factors, new.op("Relu", new.op("Sub", 1.0, outside))]
        found.append(_Neighbour(new.cast(inside, ir.DataType.INT64), factors))
    return found


def _product(factors: list[ir.Value], new: Builder) -> ir.Value:
    return (
        factors[0] if len(factors) == 1 else new.op("Mul", factors[0], _product(factors[1:], new))
    )


@constraint("GridSample")
def plain_grid_sample(node: ir.Node) -> str | None:
    """GridSample is nearest or linear."""
    return "it is cubic" if "cubic" in argument(node, "mode") else None


@rule("GridSample", mends=(OPERATOR, plain_grid_sample, planar_grid_sample))
def sample_by_gathers(node: ir.Node, new: Builder) -> Replacement:
    """Write GridSample as a weighted sum of Gathers, one for each neighbour of a point."""
    x, grid = operands(node)
    (batch, channels, *sizes), points = shape(x), math.prod(shape(grid)[1:-1])
    require(is_float(x) and x.dtype == grid.dtype, "its map and its grid are not one float type")
    require(batch and channels and points and all(sizes), "it is empty")
    require(holds(x) < Holds.NAN, "a pixel of weight 0 may be NaN")
    pixels, axes = math.prod(sizes), len(sizes)
    maps = new.transpose(new.reshape(x, (1, batch, channels, pixels)), [0, 2, 1, 3])
    maps = new.reshape(maps, (1, channels, batch * pixels))
    coordinates = new.transpose(new.reshape(grid, (1, batch, points, axes)), [0, 3, 1, 2])
    by_axis = [  # The grid lists a point's last axis first.
        _neighbours(node, new.slice(coordinates, {1: range(place, place + 1)}), size, new)
        for place, size in zip(reversed(range(axes)), sizes)
    ]
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(axes)]
    offsets, terms = np.arange(batch)[:, None] * pixels, []
    for corner in product(*by_axis):
        flat = flat_index([(n.index, stride) for n, stride in zip(corner, strides)], offsets, new)
        picked = new.op("Gather", maps, new.reshape(flat, (batch * points,)), axis=2)
        factors = [factor for neighbour in corner for factor in neighbour.factors]
        terms.append(_product([new.reshape(picked, (1, channels, batch, points)), *factors], new))
    y = new.transpose(new.total(terms), [0, 2, 1, 3])
    return new.reshape(y, (batch, channels, *shape(grid)[1:-1]))
