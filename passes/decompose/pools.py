"""Pools in forms that a target lacks."""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    Array,
    Declined,
    Shape,
    argument,
    dtype,
    operand,
    rank,
    require,
    shape,
    used_outputs,
)
from ...irgraph.steps import rounding_matters
from ...irgraph.views import Pool, Window
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from ...verify.interpreter import interpret
from ...verify.runtime import CannotRun
from ..limits.windows import no_ceil_mode, planar_pool, undilated_pool
from .selection import take

_SMALL_BOX = 64  # Taps. A larger box is summed one axis at a time.


@constraint("AveragePool")
def no_overhanging_average(node: ir.Node) -> str | None:
    """An AveragePool that counts its padding has no last window that runs past that padding."""
    pool = Pool.of(node)
    return "ceil_mode adds such a window" if pool.counts_padding and pool.overhangs else None


@constraint("AveragePool")
def evenly_padded_average(node: ir.Node) -> str | None:
    """An AveragePool that counts its padding reads no more of it at the end than at the start."""
    pool = Pool.of(node)
    if pool.counts_padding and not pool.overhangs:
        read = pool.window.covering(shape(pool.x)[2:], shape(node.outputs[0])[2:])
        if any(end > begin for begin, end in zip(read.begin, read.end)):
            return f"its pads are {list(pool.window.pads)}"
    return None


_NEEDS_CONV = (undilated_pool, no_overhanging_average, evenly_padded_average)


def plain_pool(node: ir.Node) -> Pool:
    """View a pool whose indices nothing reads."""
    require(used_outputs(node) == [node.outputs[0]], "its indices are read")
    return Pool.of(node)


def pool_like(pool: Pool, x: ir.Value, window: Window, new: Builder) -> ir.Value:
    """A pool of the same kind, over another tensor and window."""
    counts = int(pool.counts_padding) if pool.node.op_type == "AveragePool" else None
    return new.pool(pool.node.op_type, x, window, count_include_pad=counts)


def _positions(pool: Pool, axis: int) -> tuple[Array, Array]:
    """Where each tap of each window falls on one axis, and whether that is inside the input."""
    window, count = pool.window, shape(pool.node.outputs[0])[axis + 2]
    starts = np.arange(count) * window.strides[axis] - window.begin[axis]
    places = starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis]
    return places, (places >= 0) & (places < shape(pool.x)[axis + 2])


def _on_axes(window: Window, axes: range) -> Window:
    """The window on these axes, and no pooling on the others."""
    plain = Window.plain((1,) * len(window.kernel))
    fields = zip(vars(window).values(), vars(plain).values())
    return Window(*(tuple(a[i] if i in axes else b[i] for i in range(len(a))) for a, b in fields))


def _box_sum(x: ir.Value, pool: Pool, weight: float, new: Builder) -> ir.Value:
    """`weight` times the sum of each window, by depthwise Convs."""
    window, channels = pool.floor_window(), shape(x)[1]
    count, taps = len(window.kernel), math.prod(window.kernel)
    if taps <= _SMALL_BOX and count <= 2:
        boxes = [window]
    else:
        boxes = [_on_axes(window, range(axis, axis + 1)) for axis in range(count)]
    for box in boxes:
        # Shared out by size, so that no partial sum is far larger than the result.
        share = math.log(math.prod(box.kernel)) / math.log(taps) if taps > 1 else 1 / len(boxes)
        x = new.conv(
            x, np.full((channels, 1, *box.kernel), weight**share), window=box, group=channels
        )
    return x


def _average_of_ones(pool: Pool) -> Array:
    """Runtimes differ on what an overhanging window divides by, so ask the one that judges."""
    ones = np.ones((1, 1, *shape(pool.x)[2:]), dtype(pool.x))
    try:
        found: Array = interpret([pool.node], {pool.x: ones}, pool.node.outputs)[0]
    except CannotRun as error:
        raise Declined(f"it cannot be evaluated: {error}") from None
    return found


def average_by_conv(pool: Pool, new: Builder) -> ir.Value:
    """An AveragePool as a box Conv, times a map that corrects the windows at the border."""
    kernel = pool.window.kernel
    counts = [_positions(pool, axis)[1].sum(axis=1) for axis in range(len(kernel))]
    inside = functools.reduce(np.multiply.outer, counts)
    require(inside.all(), "a window holds padding only")
    divisor = np.rint(inside / _average_of_ones(pool))
    if rounding_matters(pool.node.outputs[0]):  # Nine ninths are not quite one.
        return new.op("Div", _box_sum(pool.x, pool, 1, new), divisor)
    correction = math.prod(kernel) / divisor
    mean = _box_sum(pool.x, pool, 1 / math.prod(kernel), new)
    return mean if (correction == 1).all() else new.op("Mul", mean, correction)


@rule("AveragePool", mends=(no_ceil_mode, *_NEEDS_CONV))
def average_as_conv(node: ir.Node, new: Builder) -> Replacement:
    """Write a dilated or overhanging AveragePool as a depthwise Conv and a constant divisor."""
    pool = plain_pool(node)
    is_needed = pool.overhangs or new.breaks(node, *_NEEDS_CONV)
    return average_by_conv(pool, new) if is_needed else None


@rule("MaxPool", "AveragePool", mends=no_ceil_mode)
def round_pool_down(node: ir.Node, new: Builder) -> Replacement:
    """Drop `ceil_mode`, and pad the end of a MaxPool to keep its last window."""
    pool = plain_pool(node)
    require(node.op_type == "MaxPool" or not pool.overhangs, "its last window overhangs")
    window = pool.floor_window()
    require(max(window.dilations) == 1, "it is dilated")
    return pool_like(pool, pool.x, window, new)


@rule("MaxPool", mends=undilated_pool)
def maximum_of_taps(node: ir.Node, new: Builder) -> Replacement:
    """Write a dilated MaxPool as the Max of shifted Slices, one axis at a time."""
    pool = plain_pool(node)
    x = pool.x
    for axis in range(len(pool.window.kernel)):
        places, inside = _positions(pool, axis)
        require(inside.any(axis=1).all(), "a window holds padding only")
        # A tap in the padding repeats its nearest neighbour inside, which changes no maximum.
        low = np.where(inside, places, places.max()).min(axis=1, keepdims=True)
        high = np.where(inside, places, 0).max(axis=1, keepdims=True)
        taps = [take(x, axis + 2, column, new) for column in np.clip(places, low, high).T]
        x = functools.reduce(lambda a, b: new.op("Max", a, b), taps)
    return x


@rule("LpPool", "GlobalLpPool", mends=OPERATOR)
def expand_lp_pool(node: ir.Node, new: Builder) -> Replacement:
    """Write LpPool as a sum of powers, and its root."""
    x, p = operand(node), argument(node, "p")
    powers = new.op("Mul", x, x) if p == 2 else new.op("Pow", new.op("Abs", x), float(p))
    if node.op_type == "LpPool":
        total = _box_sum(powers, Pool.of(node), 1, new)
    else:
        total = new.reduce("ReduceSum", powers, range(2, rank(x)))
    return new.op("Sqrt", total) if p == 2 else new.op("Pow", total, 1 / p)


def _as_plane(sizes: Shape, start: int, stop: int) -> Shape:
    """Four axes, of which the last two hold the spatial axes from `start` to `stop`, in order."""
    before = (sizes[0], math.prod(sizes[1 : start + 2]))
    if stop - start == 2:
        return (*before, *sizes[start + 2 :])
    return (*before, sizes[start + 2], math.prod(sizes[start + 3 :]))


@constraint("MaxPool")
def planar_max_pool(node: ir.Node) -> str | None:
    """A MaxPool has one or two spatial axes."""
    axes = len(argument(node, "kernel_shape"))
    return f"it is {axes}-D" if axes > 2 else None


@rule(
    "MaxPool",
    "AveragePool",
    "GlobalMaxPool",
    "GlobalAveragePool",
    mends=(planar_pool, planar_max_pool),
)
def pool_by_planes(node: ir.Node, new: Builder) -> Replacement:
    """Write a 1-D or 3-D pool as 2-D pools."""
    x, sizes, result = operand(node), shape(node.inputs[0]), shape(node.outputs[0])
    if node.op_type.startswith("Global"):
        image = new.reshape(x, (*sizes[:2], math.prod(sizes[2:-1]), sizes[-1]))
        return new.reshape(new.op(node.op_type, image), result)
    pool = plain_pool(node)
    is_plain = node.op_type == "MaxPool" or not pool.overhangs
    require(is_plain and max(pool.window.dilations) == 1, "it is dilated or rounds up")
    count = len(sizes) - 2
    spans = [(axis, axis + 1) for axis in range(count - 2 if count > 1 else 1)]
    for start, stop in spans + [(count - 2, count)] * (count > 1):
        pairs = zip(vars(pool.floor_window()).values(), vars(Window.plain((1,))).values())
        window = Window(*((own[start:stop] + plain)[:2] for own, plain in pairs))
        image = new.reshape(x, _as_plane(sizes, start, stop))
        x = pool_like(pool, image, window, new)
        sizes = (*sizes[: start + 2], *result[start + 2 : stop + 2], *sizes[stop + 2 :])
    return new.reshape(x, result)
