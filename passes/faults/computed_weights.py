"""Convs with computed weights, in the forms that a compiler gets right."""

from __future__ import annotations

import itertools
import math

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import RESHAPES
from ...irgraph.query import (
    constant,
    is_constant,
    operand,
    operands,
    optional_operand,
    producer,
    require,
    shape,
    used_once,
)
from ...irgraph.shapes import Provenance, source_of
from ...irgraph.views import Conv
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ..simplify.control_flow import require_room

_NODES_PER_TAP = 2


def _shifted_copies(conv: Conv, new: Builder) -> ir.Value:
    """What each tap reads at each position: [batch, channels, taps, positions]."""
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
    return new.concat(copies, 2)


def _has_computed_weights(node: ir.Node) -> bool:
    return source_of(operand(node, 1)) is Provenance.INPUTS


@constraint("Conv")
def stored_conv_weights(node: ir.Node) -> str | None:
    """A Conv's weights are stored in the model."""
    return "they are computed" if _has_computed_weights(node) else None


@rule("Conv", mends=stored_conv_weights)
def multiply_by_computed_kernel(node: ir.Node, new: Builder) -> Replacement:
    """Write a Conv with computed weights as a MatMul with a shifted copy of x for each tap."""
    conv, bias = Conv.of(node), optional_operand(node, 2)
    batch, filters, *sizes = shape(node.outputs[0])
    depth = conv.in_channels // conv.group * math.prod(conv.kernel)
    columns = new.reshape(_shifted_copies(conv, new), (batch, conv.group, depth, math.prod(sizes)))
    weight = new.reshape(operand(node, 1), (1, conv.group, filters // conv.group, depth))
    y = new.reshape(new.op("MatMul", weight, columns), (batch, filters, *sizes))
    if bias is None:
        return y
    return new.op("Add", y, new.reshape(bias, (1, filters, *(1 for _ in sizes))))


@constraint("Conv")
def no_conv_beside_computed_conv(node: ir.Node) -> str | None:
    """A Conv with computed weights has no other Conv directly before or after it."""
    earlier = producer(node.inputs[0], "Conv")
    if earlier is not None and any(map(_has_computed_weights, (earlier, node))):
        return "it reads a Conv"
    return None


@rule("Conv", mends=no_conv_beside_computed_conv)
def part_two_convs(node: ir.Node, new: Builder) -> Replacement:
    """Put a LeakyRelu of slope 1 between two Convs that the compiler would try to merge."""
    return new.like(node, {0: new.op("LeakyRelu", operand(node), alpha=1.0)})


def path_from_computed_conv(scaling: ir.Node) -> list[ir.Node]:
    """A Conv with computed weights, and the nodes that move its result to this scaling."""
    x, *others = sorted(operands(scaling), key=is_constant)
    if not all(is_constant(other) and np.unique(constant(other)).size == 1 for other in others):
        return []
    if scaling.op_type == "Div" and x is not scaling.inputs[0]:
        return []
    path: list[ir.Node] = []
    while used_once(x) and (node := producer(x, "Conv", "Transpose", *RESHAPES)):
        path.insert(0, node)
        if node.op_type == "Conv":
            return path if _has_computed_weights(node) else []
        x = operand(node)
    return []


@constraint("Mul", "Div", "Neg")
def unscaled_computed_conv(node: ir.Node) -> str | None:
    """A Conv with computed weights is not scaled by one number, which the compiler would drop."""
    return "it scales one" if path_from_computed_conv(node) else None


@rule("Mul", "Div", "Neg", mends=unscaled_computed_conv)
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
