"""Global averages in steps, each of which takes a whole window at once."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ...irgraph.query import is_constant, is_float, operand, operands, require, shape, sole_reader
from ...irgraph.steps import require_free_rounding
from ...irgraph.views import Conv, Window
from ...rewrite.fusions import is_spatial_mean
from ...rewrite.rule import Builder, Replacement, rule
from .costs import Results, fastest

_LARGEST_WINDOW = 7
_LARGEST_BLOCK = 15
_MOST_SPREAD_WEIGHTS = 200_000  # Of the next Conv, once it has a tap for each partial mean.


def _partial_means(x: ir.Value, new: Builder) -> Iterator[tuple[ir.Value, float]]:
    """Ever smaller maps, each with the factor by which its sum falls short of the sum of `x`."""
    channels, share = shape(x)[1], 1.0
    while math.prod(sizes := shape(x)[2:]) > 1:
        yield x, share
        counts = tuple(-(-size // _LARGEST_WINDOW) for size in sizes)
        kernel = tuple(-(-size // count) for size, count in zip(sizes, counts))
        weight = np.full((channels, 1, *kernel), 1 / math.prod(kernel))
        window = Window.plain(kernel, kernel).covering(sizes, counts)
        x, share = new.conv(x, weight, window=window, group=channels), share * math.prod(kernel)
    yield x, share


@rule("GlobalAveragePool", "ReduceMean")
def average_into_next_conv(node: ir.Node, new: Builder) -> Replacement:
    """Write a global average as depthwise Convs, of which the 1x1 Conv after it does the last."""
    x = operand(node)
    after = sole_reader(node.outputs[0], "Conv")
    if after is None or len(shape(x)) != 4 or not is_spatial_mean(node) or not is_float(x):
        return None
    conv, pixels = Conv.of(after), math.prod(shape(x)[2:])
    if not conv.is_pointwise or not all(map(is_constant, operands(after)[1:])) or pixels < 2:
        return None
    require_free_rounding(node.outputs[0])

    def ending_at(means: ir.Value, share: float) -> Results | None:
        kernel = shape(means)[2:]
        count = math.prod(kernel) * conv.in_channels * conv.out_channels
        is_large = count > _MOST_SPREAD_WEIGHTS or max(kernel) > 2 * _LARGEST_WINDOW
        if max(kernel) > 1 and is_large:
            return None
        weight = np.tile(conv.weight() * (share / pixels), (1, 1, *kernel))
        return {after.outputs[0]: new.conv(means, weight, conv.bias())}

    return fastest((ending_at(*each) for each in _partial_means(x, new)), new)


@rule("GlobalAveragePool", "ReduceMean")
def average_blocks_first(node: ir.Node, new: Builder) -> Replacement:
    """Average blocks of pixels before a global average, so that both pools can run in INT8."""
    x = operand(node)
    if len(shape(x)) != 4 or not is_spatial_mean(node) or not is_float(x):
        return None
    require_free_rounding(node.outputs[0])
    # Blocks of equal size, as the mean of unequal blocks' means is another number.
    blocks = {
        tuple(max(k for k in range(1, most + 1) if size % k == 0) for size in shape(x)[2:])
        for most in (_LARGEST_WINDOW, _LARGEST_BLOCK)
    } - {(1, 1), shape(x)[2:]}
    require(blocks, "its map does not divide into blocks")
    pools = (new.op("AveragePool", x, kernel_shape=k, strides=k) for k in sorted(blocks))
    return fastest(({node.outputs[0]: new.like(node, {0: pool})[0]} for pool in pools), new)
