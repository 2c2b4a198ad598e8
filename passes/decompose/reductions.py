"""Reductions and scans in forms that a target lacks."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.intervals import interval
from ...irgraph.query import argument, axis_of, dtype, is_float, operand, require, shape
from ...irgraph.views import reduced_axes
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from ..limits.tensors import arg_drops_axis, arg_takes_first


@rule("ReduceLogSumExp", mends=OPERATOR)
def expand_log_sum_exp(node: ir.Node, new: Builder) -> Replacement:
    """Write ReduceLogSumExp around the maximum, since its plain definition overflows."""
    x, axes = operand(node), reduced_axes(node)
    require(is_float(x) and 0 not in shape(x), "it is empty or works on integers")
    largest = float(np.finfo(dtype(x)).max)  # A row that is all masked would give inf - inf.
    peak = new.op("Clip", new.reduce("ReduceMax", x, axes), min=-largest, max=largest)
    total = new.reduce("ReduceSum", new.op("Exp", new.op("Sub", x, peak)), axes)
    return new.reshape(new.op("Add", new.op("Log", total), peak), shape(node.outputs[0]))


@rule("ReduceProd", mends=OPERATOR)
def product_by_halving(node: ir.Node, new: Builder) -> Replacement:
    """Write ReduceProd as products of one half with the other."""
    x = operand(node)
    require(0 not in shape(x), "it is empty")
    count = math.prod(shape(x)[axis] for axis in reduced_axes(node))
    digits = count * math.log2(max(interval(x).magnitude, 1))
    require(is_float(x) or digits < 31, "its integers may overflow")
    for axis in reduced_axes(node):
        while (size := shape(x)[axis]) > 1:
            half = size // 2
            low, high = (new.slice(x, {axis: range(i, i + half)}) for i in (0, half))
            odd = [new.slice(x, {axis: range(size - 1, size)})] if size % 2 else []
            x = new.concat([new.op("Mul", low, high), *odd], axis)
    return new.reshape(x, shape(node.outputs[0]))


@rule("CumSum", mends=OPERATOR)
def cumulate_by_doubling(node: ir.Node, new: Builder) -> Replacement:
    """Write CumSum as sums of shifted copies, the shift doubling each time."""
    x, sizes = operand(node), shape(node.inputs[0])
    require(0 not in sizes, "it is empty")
    axis = int(np.ravel(argument(node, "axis"))[0]) % len(sizes)
    size, order = sizes[axis], -1 if argument(node, "reverse") else 1

    def part(value: ir.Value, start: int, stop: int) -> ir.Value:
        """Elements by their turn in the sum, which runs from either end."""
        kept = range(start, stop) if order > 0 else range(size - stop, size - start)
        return new.slice(value, {axis: kept})

    if argument(node, "exclusive"):
        zeros = new.constant(np.zeros((*sizes[:axis], 1, *sizes[axis + 1 :]), dtype(x)))
        x = new.concat([zeros, part(x, 0, size - 1)][::order], axis) if size > 1 else zeros
    for shift in (1 << power for power in range((size - 1).bit_length())):
        sums = new.op("Add", part(x, shift, size), part(x, 0, size - shift))
        x = new.concat([part(x, 0, shift), sums][::order], axis)
    return x


@rule("ArgMax", "ArgMin", mends=(arg_drops_axis, arg_takes_first))
def plain_arg(node: ir.Node, new: Builder) -> Replacement:
    """Restore a kept axis by Reshape, and find the last of equals by searching backwards."""
    x, axis = operand(node), axis_of(node)
    last = shape(x)[axis] - 1
    if argument(node, "select_last_index"):
        backwards = new.slice(x, {axis: range(last, -1, -1)})
        found = new.op("Sub", last, new.op(node.op_type, backwards, axis=axis, keepdims=0))
    else:
        found = new.op(node.op_type, x, axis=axis, keepdims=0)
    return new.reshape(found, shape(node.outputs[0]))
