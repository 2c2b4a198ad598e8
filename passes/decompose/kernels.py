"""A Conv as the sum of Convs with smaller kernels."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ...irgraph.query import (
    axis_of,
    is_constant,
    operand,
    optional_operand,
    producer,
    require,
    shape,
)
from ...irgraph.views import Conv
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import Target
from ..limits.windows import max_depthwise_kernel, max_kernel_per_stride, sizes_text, taps_at_stride
from .quiet_tiles import quietest_tiles
from .tiles import even_parts, live_taps, tile


@constraint("Conv")
def max_conv_kernel(node: ir.Node, limit: int) -> str | None:
    """A dilated kernel has at most {limit} taps on each axis. The compiler splits other kernels."""
    window = Conv.of(node).window
    if max(window.dilations) > 1 and max(window.kernel) > limit:
        return f"its kernel is {sizes_text(window.kernel)}"
    return None


def _longest(conv: Conv, stride: int, target: Target) -> int:
    per_stride = target.limit(max_kernel_per_stride)
    limits = [
        target.limit(max_conv_kernel),
        target.limit(max_depthwise_kernel) if conv.is_depthwise else None,
        per_stride and taps_at_stride(per_stride, stride),
    ]
    return min(filter(None, limits), default=max(conv.kernel))


def longest_tiles(conv: Conv, target: Target) -> list[int]:
    """The most taps that the target takes on each axis of this Conv."""
    return [_longest(conv, stride, target) for stride in conv.window.strides]


def _part_of(weight: ir.Value, taps: Mapping[int, range], new: Builder) -> ir.Value:
    """Quantised weights are cut before their DequantizeLinear, which keeps its scales."""
    source = producer(weight, "DequantizeLinear")
    if source is None or not is_constant(source.inputs[0]):
        return new.slice(weight, taps)
    scales = shape(source.inputs[1])
    is_per_tap = len(scales) > 1 or (scales not in ((), (1,)) and axis_of(source) > 1)
    require(not is_per_tap, "its weight's scales vary within the kernel")
    return new.like(source, {0: new.slice(operand(source), taps)})[0]


def sum_of_tiles(conv: Conv, longest: Sequence[int], new: Builder) -> ir.Value:
    """The Conv as a sum of tiles with at most `longest` taps on each axis."""
    sizes, output = shape(conv.x)[2:], shape(conv.node.outputs[0])[2:]
    live = live_taps(conv.window, sizes, output)
    require(all(live), "it reads only padding")
    bias = optional_operand(conv.node, 2)
    tiles = list(itertools.product(*map(even_parts, live, longest)))
    # With one scale for all of a layer's weights, a chip has no accuracy to spare.
    if not new.target.per_channel_scales and is_constant(conv.node.inputs[1]):
        tiles = quietest_tiles(conv.weight(), live, longest)
    terms: list[ir.Value] = []
    for taps in tiles:
        kept, window = tile(conv.window, sizes, output, taps)
        weight = _part_of(operand(conv.node, 1), dict(enumerate(taps, 2)), new)
        x = new.slice(conv.x, kept)
        terms.append(new.conv(x, weight, None if terms else bias, window=window, group=conv.group))
    return new.total(terms)


@rule("Conv", mends=(max_depthwise_kernel, max_conv_kernel, max_kernel_per_stride))
def split_kernel(node: ir.Node, new: Builder) -> Replacement:
    """Split a kernel past the target's limit into as few tiles as possible, and add them up."""
    conv = Conv.of(node)
    return sum_of_tiles(conv, longest_tiles(conv, new.target), new)
