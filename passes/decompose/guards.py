"""The guard that exporters put after attention's Softmax, for rows that are all masked."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.interval_bounds import Holds
from ...irgraph.intervals import holds, interval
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
    sole_reader,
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


def _by_mask_alone(where: ir.Node, softmax: ir.Node, new: Builder) -> Replacement:
    """Find the empty rows in the mask, which is small and which every layer shares."""
    add = producer(softmax.inputs[0], "Add")
    terms = sorted(operands(add), key=holds) if add else []
    if [*map(holds, terms)] != [Holds.FINITE, Holds.INFINITIES]:
        return None
    scores, mask = terms
    is_over_rows = softmax_axes(softmax) == [rank(softmax.inputs[0]) - 1] and rank(mask) > 0
    can_choose = all(map(new.target.supports, ("Less", "Where")))
    if not is_over_rows or not can_choose or interval(mask).high == math.inf:
        return None
    new.relies_on(*filter(None, [mask.producer()]))  # It holds no positive infinity.
    lowest = float(np.finfo(dtype(mask)).min)
    is_empty = new.op("Less", new.reduce("ReduceMax", mask, [rank(mask) - 1]), lowest)
    has_any = new.op("Sub", 1.0, new.cast(is_empty, scores.dtype or ir.DataType.FLOAT))
    opened = new.op("Add", scores, new.op("Where", is_empty, 0.0, mask))
    weights = new.softmax(opened, softmax_axes(softmax))
    product = sole_reader(where.outputs[0], "MatMul")
    if product is None or product.inputs[0] is not where.outputs[0] or rank(product.inputs[1]) < 2:
        return {where.outputs[0]: new.op("Mul", weights, has_any)}
    # After the product, so that the compiler still sees attention.
    return {product.outputs[0]: new.op("Mul", new.like(product, {0: weights})[0], has_any)}


@rule("IsNaN", mends=OPERATOR)
def unmask_empty_rows(node: ir.Node, new: Builder) -> Replacement:
    """Replace PyTorch's Where(IsNaN(softmax), 0, softmax) by a test for fully masked rows."""
    softmax, where = producer(node.inputs[0], "Softmax"), sole_reader(node.outputs[0], "Where")
    if softmax is None or where is None or where.inputs[2] is not softmax.outputs[0]:
        return None
    if scalar(where.inputs[1]) == 0 and (found := _by_mask_alone(where, softmax, new)):
        return found
    zeroed = zero_empty_rows.propose(where, new)
    return {where.outputs[0]: zeroed} if isinstance(zeroed, ir.Value) else None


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
