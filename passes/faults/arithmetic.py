"""Element-wise arithmetic that a compiler takes for something else."""

from __future__ import annotations

import onnx_ir as ir

from ...irgraph.patterns import with_scalar
from ...irgraph.query import (
    operand,
    operands,
    producer,
    rank,
    shape,
)
from ...irgraph.steps import require_free_rounding
from ...irgraph.views import reduced_axes
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule


@constraint("Div")
def no_written_softsign(node: ir.Node) -> str | None:
    """No Div computes x / (1 + |x|), which would be fused into an operator that the chip lacks."""
    size = producer(with_scalar(producer(node.inputs[1], "Add"), 1), "Abs")
    return "it is Softsign" if size is not None and size.inputs[0] is node.inputs[0] else None


@rule("Div", mends=no_written_softsign)
def softsign_by_reciprocal(node: ir.Node, new: Builder) -> Replacement:
    """Write the division in a Softsign as a Mul by the reciprocal."""
    require_free_rounding(node.outputs[0])
    return new.op("Mul", operand(node), new.op("Reciprocal", operand(node, 1)))


@constraint("Sub")
def no_channel_sum_in_sub(node: ir.Node) -> str | None:
    """A Sub does not broadcast a sum over the channels."""
    for value in operands(node):
        total = producer(value, "ReduceSum")
        if total is not None and rank(value) == 4 and reduced_axes(total) == [1]:
            return None if shape(value) == shape(node.outputs[0]) else f"{value.name} is one"
    return None


@rule("Sub", mends=no_channel_sum_in_sub)
def add_the_negative(node: ir.Node, new: Builder) -> Replacement:
    """Write a Sub as the addition of a negated tensor."""
    return new.op("Add", operand(node), new.op("Mul", operand(node, 1), -1))
