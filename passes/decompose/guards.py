"""The guard that exporters put after attention's Softmax, for rows that are all masked."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.interval_bounds import Holds
from ...irgraph.intervals import holds
from ...irgraph.query import (
    dtype,
    operand,
    operands,
    other_operand,
    producer,
    rank,
    require,
    scalar,
    shape,
)
from ...irgraph.views import reduced_axes, softmax_axes
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from .selection import broadcast

_NO_WEIGHT = -800.0  # Its exponential is zero in every float type.


@rule("IsNaN", mends=OPERATOR)
def drop_needless_nan_test(node: ir.Node, new: Builder) -> Replacement:
    """Replace IsNaN by false after a Softmax whose mask holds finite numbers."""
    if producer(node.inputs[0], "Softmax") is None:
        return None  # Elsewhere it may be there to clean the model's own inputs.
    require(holds(operand(node)) < Holds.NAN, "its input may be NaN")
    return broadcast(np.zeros((), bool), shape(node.outputs[0]), new)


def _finds_empty_rows(test: ir.Node, softmax: ir.Node, new: Builder) -> bool:
    """Whether the test holds just where a row of the Softmax's input is all -inf."""
    if test.op_type == "IsNaN":
        return test.inputs[0] is softmax.outputs[0]
    x, peak = operand(softmax), producer(test.inputs[0], "ReduceMax")
    if peak is None or scalar(test.inputs[1]) != -math.inf:
        return False
    mask, add = operand(peak), producer(x, "Add")
    if reduced_axes(peak) != [rank(mask) - 1] or rank(peak.outputs[0]) != rank(mask):
        return False
    if add is not None and mask in add.inputs:
        new.relies_on(add)
        return holds(other_operand(add, mask)) is Holds.FINITE
    return mask is x


@rule("Where")
def zero_empty_rows(node: ir.Node, new: Builder) -> Replacement:
    """Give a Softmax's fully masked rows zeros by arithmetic, in place of a test and a Where."""
    condition, zero, weights = operands(node)
    test, softmax = producer(condition, "IsNaN", "Equal"), producer(weights, "Softmax")
    if test is None or softmax is None or scalar(zero) != 0:
        return None
    if not new.breaks(test, OPERATOR) and not new.breaks(node, OPERATOR):
        return None
    x = operand(softmax)
    last = [rank(x) - 1]
    require(softmax_axes(softmax) == last, "its Softmax is not over the last axis")
    require(_finds_empty_rows(test, softmax, new), "it does not test for rows that are all masked")
    require(holds(x) < Holds.NAN, "the Softmax's input may be NaN")
    peak = new.reduce("ReduceMax", x, last)
    base = new.op("Clip", peak, min=float(np.finfo(dtype(x)).min))
    shifted = new.op("Clip", new.op("Sub", x, base), min=_NO_WEIGHT, max=0.0)
    has_any = new.op("Exp", new.op("Sub", peak, base))  # 1, or 0 where the peak is -inf.
    return new.op("Mul", new.softmax(shifted, last), has_any)
