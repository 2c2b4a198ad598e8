"""Cures for what a compiler gets wrong on its small chips alone."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.query import dtype, optional_operand, shape
from ...irgraph.views import Conv
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ..decompose.kernels import sum_of_tiles

_LONGEST_STEP = 15


@constraint("Conv")
def min_dilated_channels(node: ir.Node, limit: int) -> str | None:
    """A Conv with a dilation over 15 has at least {limit} input channels."""
    conv, channels = Conv.of(node), shape(node.inputs[0])[1]
    is_hit = conv.group == 1 and channels < limit and max(conv.window.dilations) > _LONGEST_STEP
    return f"it has {channels}" if is_hit else None


@rule("Conv", mends=min_dilated_channels)
def add_empty_channels(node: ir.Node, new: Builder) -> Replacement:
    """Give a narrow Conv more input channels, all zero."""
    conv, (_, channels, *sizes) = Conv.of(node), shape(node.inputs[0])
    more = (new.target.limit(min_dilated_channels) or 0) - channels
    wide = new.op("Pad", conv.x, [0] * (len(sizes) + 3) + [more] + [0] * len(sizes))
    weight = np.pad(conv.weight(), [(0, 0), (0, more), *((0, 0) for _ in sizes)])
    return new.conv(wide, weight, like=conv)


@constraint("Conv")
def max_long_stride_kernel(node: ir.Node, limit: int) -> str | None:
    """Except on a picture, a Conv with a stride over 15 has at most {limit} taps on each axis."""
    conv, channels = Conv.of(node), shape(node.inputs[0])[1]
    is_hit = channels > 4 and max(conv.window.strides) > _LONGEST_STEP and max(conv.kernel) > limit
    return f"it has {max(conv.kernel)}" if is_hit else None


@rule("Conv", mends=max_long_stride_kernel)
def split_long_stride_kernel(node: ir.Node, new: Builder) -> Replacement:
    """Split the kernel of a Conv with a long stride into tiles, and add them up."""
    conv, longest = Conv.of(node), new.target.limit(max_long_stride_kernel) or 1
    return sum_of_tiles(conv, [longest] * len(conv.kernel), new)


@constraint("GRU", "LSTM")
def recurrent_bias(node: ir.Node) -> str | None:
    """A recurrent layer has a bias."""
    return None if optional_operand(node, 3) else "it has none"


@rule("GRU", "LSTM", mends=recurrent_bias)
def state_recurrent_bias(node: ir.Node, new: Builder) -> Replacement:
    """Write out a recurrent layer's bias of zeros."""
    sides, gates, _ = shape(node.inputs[1])
    return new.like(node, {3: new.constant(np.zeros((sides, 2 * gates), dtype(node.inputs[0])))})
