"""Matrix products whose settings or ranks a compiler's importer misreads."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    argument,
    constant,
    is_constant,
    operand,
    optional_operand,
    producer,
    rank,
    shape,
)
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule


def reads_transpose(node: ir.Node) -> bool:
    return any(producer(value, "Transpose") for value in node.inputs[:2])


@constraint("Gemm")
def plain_gemm(node: ir.Node) -> str | None:
    """A Gemm transposes and scales only constant weights, and its bias is a constant row."""
    if argument(node, "transA") or reads_transpose(node):
        return "a computed factor is transposed"
    changes_weights = argument(node, "transB") or argument(node, "alpha") != 1
    if changes_weights and not is_constant(node.inputs[1]):
        return "it transposes or scales computed weights"
    bias, columns = optional_operand(node, 2), shape(node.outputs[0])[1]
    if bias is None or (is_constant(bias) and shape(bias) in ((columns,), (1, columns))):
        return None
    return f"its bias has the shape {list(shape(bias))}" if is_constant(bias) else "C is computed"


@rule("Gemm", mends=plain_gemm)
def gemm_as_matmul(node: ir.Node, new: Builder) -> Replacement:
    """Write a Gemm's transposes, factors and bias as nodes of their own."""

    def scaled(x: ir.Value, name: str) -> ir.Value:
        return x if argument(node, name) == 1 else new.op("Mul", x, argument(node, name))

    left, right = (
        new.transpose(operand(node, index), [1, 0] if argument(node, name) else [0, 1])
        for index, name in enumerate(("transA", "transB"))
    )
    product, bias = scaled(new.op("MatMul", left, right), "alpha"), optional_operand(node, 2)
    if bias is None or argument(node, "beta") == 0:
        return product
    return new.op("Add", product, scaled(bias, "beta"))


@constraint("MatMul")
def ranked_left_factor(node: ir.Node) -> str | None:
    """A matrix that multiplies a batch of matrices from the left has as many axes as they do."""
    left, right = shape(node.inputs[0]), shape(node.inputs[1])
    if 2 <= len(left) < len(right) and math.prod(right[:-2]) > 1:
        return f"it multiplies {list(left)} by {list(right)}"
    return None


@rule("MatMul", mends=ranked_left_factor)
def rank_left_factor(node: ir.Node, new: Builder) -> Replacement:
    """Give a MatMul's left factor as many axes as its right one."""
    left, right = operand(node), operand(node, 1)
    sizes = (1,) * (rank(right) - rank(left)) + shape(left)
    return new.op("MatMul", new.reshape(left, sizes), right)


_LANE = 128  # Outputs of a dense layer that one of the chip's lanes computes at a time.


@constraint("Gemm", "MatMul")
def whole_last_lane(node: ir.Node, limit: int) -> str | None:
    """A dense layer's outputs do not end within the 127 before a multiple of {limit}."""
    if not is_constant(node.inputs[1]) or rank(node.inputs[1]) != 2:
        return None
    columns = shape(node.outputs[0])[-1]
    return f"it has {columns}" if 0 < -columns % limit < _LANE else None


@rule("Gemm", "MatMul", mends=whole_last_lane)
def fill_last_lane(node: ir.Node, new: Builder) -> Replacement:
    """Give a dense layer a few more outputs, and cut them off again."""
    columns = shape(node.outputs[0])[-1]
    more = -columns % (new.target.limit(whole_last_lane) or 1)

    def widened(value: ir.Value, axis: int) -> ir.Value:
        pads = [(0, 0)] * rank(value)
        pads[axis] = (0, more)
        return new.constant(np.pad(constant(value), pads))

    inputs = {1: widened(operand(node, 1), 0 if argument(node, "transB") else 1)}
    if (bias := optional_operand(node, 2)) is not None and shape(bias)[-1:] == (columns,):
        inputs[2] = widened(bias, -1)
    return new.slice(new.like(node, inputs)[0], {-1: range(columns)})
