"""Pools and reductions in the forms that run best."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.intervals import interval
from ...irgraph.query import (
    is_float,
    operand,
    producer,
    rank,
    readers,
    require,
    shape,
    used_outputs,
)
from ...irgraph.views import Pool, Resize, Window, reduced_axes, slice_ranges
from ...rewrite.rule import Builder, Replacement, rule
from ..decompose.pools import average_by_conv
from .costs import faster

_LARGEST_WINDOW = 7  # Pools up to this size are native on every NPU here.


def _reach(node: ir.Node) -> tuple[int, ...] | None:
    """How far a MaxPool looks each way, if it is centred and keeps the map's size."""
    window = Pool.of(node).window
    is_centred = all(k == 2 * p + 1 for k, p in zip(window.kernel * 2, window.pads))
    is_dense = set(window.strides + window.dilations) == {1}
    is_plain = used_outputs(node) == [node.outputs[0]]
    return window.begin if is_centred and is_dense and is_plain else None


@rule("MaxPool")
def pool_the_smaller_pool(node: ir.Node, new: Builder) -> Replacement:
    """Compute a MaxPool from a smaller one of the same tensor, which turns SPP into SPPF."""
    siblings = [each for each in readers(operand(node), "MaxPool") if each.graph is node.graph]
    if len(siblings) < 2:
        return None
    require(not producer(node.inputs[0], "DequantizeLinear"), "it is quantised")
    reach = _reach(node)
    require(reach, "it is strided, dilated or off centre, or its indices are read")
    assert reach is not None
    smaller = {
        other: sibling
        for sibling in siblings
        if (other := _reach(sibling)) and any(other) and other != reach
        if all(theirs <= ours for theirs, ours in zip(other, reach))
    }
    if not smaller:
        return None
    done = max(smaller, key=sum)
    left = tuple(ours - theirs for ours, theirs in zip(reach, done))
    ones = (1,) * len(left)
    new.relies_on(smaller[done])
    window = Window(tuple(2 * each + 1 for each in left), ones, ones, left, left)
    return new.pool("MaxPool", smaller[done].outputs[0], window)


@rule("ReduceMean")
def mean_to_global_pool(node: ir.Node, new: Builder) -> Replacement:
    """Write a mean over a map's height and width as a GlobalAveragePool."""
    if rank(node.inputs[0]) != 4 or reduced_axes(node) != [2, 3]:
        return None
    require(is_float(node.inputs[0]), "it is not a float map")
    return new.reshape(new.op("GlobalAveragePool", operand(node)), shape(node.outputs[0]))


@rule("ReduceMax")
def maximum_to_pool(node: ir.Node, new: Builder) -> Replacement:
    """Write a maximum over a map's height, width or both as small MaxPools."""
    x, axes = operand(node), reduced_axes(node)
    if rank(x) != 4 or not axes or axes[0] < 2:
        return None
    require(is_float(x) and 0 not in shape(x), "it is not a float map")
    # A MaxPool gives the lowest finite number for a row of -inf.
    is_tested = readers(node.outputs[0], "Equal", "IsInf")
    require(not is_tested and not interval(x).is_masked, "it may be the maximum of a mask")
    while any(shape(x)[axis] > 1 for axis in axes):
        sizes = shape(x)[2:]
        lengths = [size if axis in axes else 1 for axis, size in enumerate(sizes, 2)]
        counts = [-(-length // _LARGEST_WINDOW) for length in lengths]
        kernel = tuple(-(-length // count) for length, count in zip(lengths, counts))
        output = tuple(-(-size // taps) for size, taps in zip(sizes, kernel))
        x = new.pool("MaxPool", x, Window.plain(kernel, kernel).covering(sizes, output))
    return new.reshape(x, shape(node.outputs[0]))


@rule("AveragePool")
def uneven_average_to_conv(node: ir.Node, new: Builder) -> Replacement:
    """Write an AveragePool that leaves its padding out of the count as a depthwise Conv."""
    pool = Pool.of(node)
    if pool.counts_padding or not any(pool.window.pads) or len(pool.window.kernel) != 2:
        return None
    return average_by_conv(pool, new)


@rule("Slice")
def strided_slice_to_conv(node: ir.Node, new: Builder) -> Replacement:
    """Write a Slice that takes every so many pixels as a strided depthwise Conv."""
    x, kept = operand(node), slice_ranges(node)
    steps = tuple(part.step if len(part) > 1 else 1 for part in kept)
    if len(kept) != 4 or steps[:2] != (1, 1) or min(steps) < 1 or max(steps) == 1:
        return None
    require(is_float(x) and all(kept), "it is not a float map")
    require(max(steps) <= new.target.engine.max_stride, "its step is too long for a Conv")
    spans = {
        axis: range(part[0], min(size, part[-1] + step))
        for axis, (part, size, step) in enumerate(zip(kept, shape(x), steps))
    }
    channels, window = len(kept[1]), Window.plain((1, 1), steps[2:])
    ones = np.ones((channels, 1, 1, 1))
    return new.conv(new.slice(x, spans), ones, window=window, group=channels)


@rule("Resize")
def align_corners_by_doubling(node: ir.Node, new: Builder) -> Replacement:
    """Write a linear Resize from n + 1 to 2^k n + 1 pixels as k depthwise ConvTransposes."""
    resize = Resize.of(node)
    is_linear = (resize.mode, resize.coordinates) == ("linear", "align_corners")
    if not is_linear or len(resize.before) != 4 or resize.axes != [2, 3] or not is_float(resize.x):
        return None
    gaps = [(old - 1, size - 1) for old, size in zip(resize.before[2:], resize.after[2:])]
    doublings = (gaps[0][1] // max(gaps[0][0], 1)).bit_length() - 1
    is_doubled = doublings > 0 and all(size == old << doublings for old, size in gaps)
    require(is_doubled and resize.has_exact_sizes, "its new pixels do not halve the old gaps")
    x, channels = resize.x, resize.before[1]
    weight = np.tile(np.outer([0.5, 1, 0.5], [0.5, 1, 0.5]), (channels, 1, 1, 1))
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    for _ in range(doublings):
        x = new.op("ConvTranspose", x, weight, group=channels, **window)
    return faster({node.outputs[0]: x}, new)
