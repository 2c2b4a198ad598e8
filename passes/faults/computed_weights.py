"""Convs with computed weights, in the forms that a compiler gets right."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import onnx_ir as ir

from ...irgraph.query import constant, is_constant, operand, optional_operand, require, shape
from ...irgraph.views import Conv, Window
from ...targets.computed_weight_faults import path_from_computed_conv
from ..api import Builder, Replacement, rule
from ..simplify.control_flow import require_room

_NODES_PER_TAP = 2


def _taps_as_channels(conv: Conv, new: Builder) -> ir.Value:
    """The Conv as a 1x1 one, on a shifted copy of each channel for each tap."""
    window, x = conv.window, conv.x
    batch, _, *sizes = shape(conv.node.outputs[0])
    require_room(new, math.prod(conv.kernel) * _NODES_PER_TAP)
    if any(window.pads):
        x = new.op("Pad", x, [0, 0, *window.begin, 0, 0, *window.end])
    copies = []
    for tap in itertools.product(*map(range, conv.kernel)):
        starts = [index * gap for index, gap in zip(tap, window.dilations)]
        kept = [range(a, a + n * step, step) for a, n, step in zip(starts, sizes, window.strides)]
        part = new.slice(x, dict(enumerate(kept, 2)))
        copies.append(new.reshape(part, (batch, conv.in_channels, 1, math.prod(sizes))))
    stacked = new.reshape(new.concat(copies, 2), (batch, conv.in_channels * len(copies), *sizes))
    single, depth = (1,) * len(sizes), conv.in_channels // conv.group * len(copies)
    weight = new.reshape(operand(conv.node, 1), (conv.out_channels, depth, *single))
    return new.conv(stacked, weight, like=conv, window=Window.plain(single))


@rule("Conv", mends="plain_computed_kernel")
def convolve_with_one_tap(node: ir.Node, new: Builder) -> Replacement:
    """Write a Conv with computed weights as a 1x1 Conv over an even number of channels."""
    conv = Conv.of(node)
    if max(conv.kernel + conv.window.strides) > 1:
        return _taps_as_channels(conv, new)
    batch, channels, *sizes = shape(conv.x)
    groups = new.reshape(conv.x, (batch, conv.group, channels // conv.group, math.prod(sizes)))
    padded = new.op("Pad", groups, [0, 0, 0, 0, 0, 0, 1, 0])
    ends = [0, 1, *[0] * len(sizes)]
    weight = new.op("Pad", operand(node, 1), [0] * len(ends) + ends)
    return new.conv(new.reshape(padded, (batch, channels + conv.group, *sizes)), weight, like=conv)


@rule("Conv", mends="lone_computed_conv")
def dilate_single_tap(node: ir.Node, new: Builder) -> Replacement:
    """Dilate a kernel of one tap, which changes nothing but keeps it out of groups of layers."""
    conv, gap = Conv.of(node), (new.target.limit("lone_computed_conv") or 0) + 1
    require(conv.kernel[0] == 1, "its kernel has several rows")
    dilations = (gap, *conv.window.dilations[1:])
    return new.conv(like=conv, window=replace(conv.window, dilations=dilations))


@rule("Conv", mends="no_conv_beside_computed_conv")
def part_two_convs(node: ir.Node, new: Builder) -> Replacement:
    """Put a LeakyRelu of slope 1 between two Convs that the compiler would try to merge."""
    return new.like(node, {0: new.op("LeakyRelu", operand(node), alpha=1.0)})


@rule("Mul", "Div", "Neg", mends="unscaled_computed_conv")
def scale_computed_weights(node: ir.Node, new: Builder) -> Replacement:
    """Scale a Conv's computed weights and its bias, where the graph scales its result."""
    conv, *moves = path_from_computed_conv(node)
    numbers = [constant(value).flat[0] for value in node.inputs if is_constant(value)]
    op_type, number = (node.op_type, numbers[0]) if numbers else ("Mul", -1)
    given = {index: optional_operand(conv, index) for index in (1, 2)}
    y = new.like(conv, {i: new.op(op_type, x, number) for i, x in given.items() if x})[0]
    for move in moves:
        y = new.like(move, {0: y})[0]
    require(shape(y) == shape(node.outputs[0]), "its constant broadcasts the result")
    return y
