"""A long kernel as a short one, over blocks of samples that have become channels."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    Array,
    Shape,
    dtype,
    require,
    shape,
)
from ...irgraph.views import Conv, Window
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule

_UNTILED_LENGTH = 8192
_MANY_PIECES = 256 * 128  # Taps times stride. Beyond it, a build takes minutes.

_SHORT_STRIDE = 8
_LONGEST_LINE = 8000  # Blocks. Compilers need not tile an axis of this length.


def _with(sizes: Shape, axis: int, size: int) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def blocks_as_channels(
    x: ir.Value, axis: int, width: int, blocks: int, new: Builder, before: int = 0
) -> ir.Value:
    """The first `blocks` blocks of an axis, with each block's `width` samples as channels.

    `before` zeros come first, and as many follow as the blocks need.
    """
    sizes = shape(x)
    whole = max(
        blocks, -(-(before + sizes[axis]) // width)
    )  # A long axis is cheaper filled than cut.
    first, last = (
        [new.constant(np.zeros(_with(sizes, axis, amount), dtype(x)))] if amount else []
        for amount in (before, whole * width - before - sizes[axis])
    )
    filled = new.concat([*first, x, *last], axis)
    lines, inner = math.prod(sizes[2:axis]) * whole, math.prod(sizes[axis + 1 :])
    if inner == 1:
        grid = new.transpose(new.reshape(filled, (*sizes[:2], lines, width)), [0, 1, 3, 2])
    else:
        grid = new.reshape(filled, (sizes[0] * sizes[1], lines, width, inner))
        grid = new.transpose(grid, [0, 2, 1, 3])
    image = new.reshape(grid, _with(_with(sizes, 1, sizes[1] * width), axis, whole))
    return new.slice(image, {axis: range(blocks)})


def filters_for_blocks(weight: Array, axis: int, width: int) -> Array:
    """The weight for an input whose channels hold `width` samples each."""
    line, taps = np.moveaxis(weight, axis, 2), -(-weight.shape[axis] // width)
    filled = np.zeros(_with(line.shape, 2, taps * width), weight.dtype)
    filled[:, :, : line.shape[2]] = line
    grid = filled.reshape(*line.shape[:2], taps, width, *line.shape[3:]).swapaxes(2, 3)
    return np.moveaxis(grid.reshape(len(line), -1, taps, *line.shape[3:]), 2, axis)


def _overlapping_blocks(conv: Conv, axis: int, width: int, extra: int, new: Builder) -> ir.Value:
    """A block at each of the Conv's steps, copied into channels by a Conv of ones and zeros."""
    index, window = axis - 2, conv.window
    plain = Window.plain((1,) * len(conv.kernel))
    picks = np.eye(conv.in_channels * width, dtype=dtype(conv.x))
    return new.conv(
        conv.x,
        picks.reshape(len(picks), conv.in_channels, *_with(plain.kernel, index, width)),
        window=replace(
            plain,
            strides=_with(plain.strides, index, window.strides[index]),
            begin=_with(plain.begin, index, window.begin[index]),
            end=_with(plain.end, index, window.end[index] + extra),
        ),
    )


def long_line_axis(conv: Conv) -> int:
    """The axis of the input along which the kernel is longest."""
    return 2 + conv.kernel.index(max(conv.kernel))


@constraint("Conv")
def max_line_kernel(node: ir.Node, limit: int) -> str | None:
    """A kernel has at most {limit} taps along a waveform, or if it takes long strides.

    The compiler cuts a longer one into pieces, and each piece again for its stride.
    """
    conv = Conv.of(node)
    axis, taps = long_line_axis(conv), max(conv.kernel)
    if taps <= limit or conv.window.dilations[axis - 2] > 1:
        return None
    if (length := shape(conv.x)[axis]) > _UNTILED_LENGTH:
        return f"it has {taps} along {length} samples"
    if conv.in_channels == 1 and math.prod(conv.kernel) == taps > 4 * limit:
        return f"it has {taps} over one channel"  # Such filters come in banks of many Convs.
    stride = conv.window.strides[axis - 2]
    return f"it has {taps}, and a stride of {stride}" if taps * stride > _MANY_PIECES else None


@constraint("Conv")
def max_line_stride(node: ir.Node, limit: int) -> str | None:
    """A Conv along a waveform has a stride of at most {limit}."""
    conv = Conv.of(node)
    axis = long_line_axis(conv)
    stride, length = conv.window.strides[axis - 2], shape(conv.x)[axis]
    is_long = length > _UNTILED_LENGTH and conv.window.dilations[axis - 2] == 1
    return f"it is {stride} along {length} samples" if is_long and stride > limit else None


@rule("Conv", mends=(max_line_kernel, max_line_stride))
def convolve_blocks(node: ir.Node, new: Builder) -> Replacement:
    """Make channels of blocks of samples, so that a long kernel has a few taps and no stride."""
    conv, most = Conv.of(node), new.target.limit(max_line_kernel) or 1
    window, axis = conv.window, long_line_axis(conv)
    index, results = axis - 2, shape(node.outputs[0])[axis]
    size, stride = window.kernel[index], window.strides[index]
    # Moving whole blocks is a Transpose, which pays for long strides and fails on long results.
    is_moved = stride > most or (stride > _SHORT_STRIDE and results <= _LONGEST_LINE)
    steps = 1 if is_moved else max(1, min(-(-size // (most * stride)), most // stride))
    require(steps * stride > 1, "the limit leaves no room for a block")
    weight = filters_for_blocks(conv.weight(), axis, steps * stride)
    if is_moved:
        blocks = results + weight.shape[axis] - 1
        x = blocks_as_channels(conv.x, axis, stride, blocks, new, window.begin[index])
    else:
        x = _overlapping_blocks(conv, axis, steps * stride, -size % (steps * stride), new)
    short = replace(
        window,
        strides=_with(window.strides, index, 1),
        dilations=_with(window.dilations, index, steps),
        begin=_with(window.begin, index, 0),
        end=_with(window.end, index, 0),
    )
    return new.conv(x, weight, like=conv, window=short)
