"""Where, when the branch that it drops may be NaN: `x / d` where d is not 0, and its kin."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.interval_bounds import Holds
from ...irgraph.intervals import holds
from ...irgraph.kinds import operators
from ...irgraph.query import constant, is_constant, is_op, operands, require, shape
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from .masks import flip, indicator
from .selection import broadcast

# Finite operands give these a finite result.
_TOTAL = operators("""
    Abs Add Atan Ceil Clip Cos Elu Erf Floor LeakyRelu Max Min Mul Neg Relu Round Sigmoid Sign Sin
    Softplus Sub Tanh
""")
# These are finite when the operands at these positions are harmless.
_RISKY_OPERANDS = {
    **dict.fromkeys(operators("Acos Asin Atanh Cosh Exp Log Reciprocal Sinh Sqrt Tan"), (0,)),
    "Div": (1,),
    "Pow": (0, 1),
}
_HARMLESS = 0.5
_LONGEST_CHAIN = 32


class _Branch:
    """Computes a branch again, so that it is as it was where it is kept, and finite elsewhere."""

    def __init__(self, mask: ir.Value, is_first: bool, yes: ir.Value, new: Builder) -> None:
        self._mask, self._is_first, self._new = mask, is_first, new
        self._kept, self._dropped = (yes, flip(yes, new))[:: 1 if is_first else -1]
        self._tamed: dict[ir.Value, ir.Value] = {}

    def masked(self, value: ir.Value) -> ir.Value:
        """The branch where it is kept, and 0 elsewhere."""
        return self._new.op("Mul", self._tame(value, 0), self._kept)

    def _tame(self, value: ir.Value, depth: int) -> ir.Value:
        if value not in self._tamed:
            is_finite = holds(value) is Holds.FINITE
            self._tamed[value] = value if is_finite else self._recompute(value, depth)
        return self._tamed[value]

    def _recompute(self, value: ir.Value, depth: int) -> ir.Value:
        node, new = value.producer(), self._new
        if node is None or not is_op(node, *_TOTAL, *_RISKY_OPERANDS) or depth > _LONGEST_CHAIN:
            require(holds(value) < Holds.NAN, "a NaN may reach the branch that it drops")
            # Another rule keeps an infinity from spreading, but cannot do that for a NaN.
            return new.op("Where", self._mask, *(value, _HARMLESS)[:: 1 if self._is_first else -1])
        inputs = {}
        for index, x in enumerate(node.inputs):
            if x is not None and not (is_constant(x) and _is_harmless(node, index)):
                x = self._tame(x, depth + 1)
                is_risky = index in _RISKY_OPERANDS.get(node.op_type, ())
                inputs[index] = self._harmless(x) if is_risky else x
        return new.like(node, inputs)[0]

    def _harmless(self, x: ir.Value) -> ir.Value:
        new = self._new
        return new.op("Add", new.op("Mul", x, self._kept), new.op("Mul", self._dropped, _HARMLESS))


def _is_harmless(node: ir.Node, index: int) -> bool:
    """Whether a constant operand may stay as it is."""
    data = constant(node.inputs[index])
    if node.op_type == "Clip" or (node.op_type, index) == ("Pow", 1):
        return bool((np.abs(data) < 100).all()) or node.op_type == "Clip"
    return (node.op_type, index) == ("Div", 1) and bool(data.all() and np.isfinite(data).all())


@rule("Where", mends=OPERATOR)
def select_guarded_branch(node: ir.Node, new: Builder) -> Replacement:
    """Write a Where that guards a Div, Log or Sqrt as arithmetic that never forms the NaN."""
    mask, x, y = operands(node)
    if x.dtype is not ir.DataType.FLOAT or max(holds(x), holds(y)) < Holds.NAN:
        return None
    yes = indicator(mask, new)
    first, second = (_Branch(mask, is_first, yes, new) for is_first in (True, False))
    return new.op("Add", first.masked(x), second.masked(y))


@rule("Where", mends=OPERATOR)
def select_whole_branch(node: ir.Node, new: Builder) -> Replacement:
    """Write a Where on one truth value as a Gather from both branches, which moves NaN safely."""
    mask, x, y = operands(node)
    if math.prod(shape(mask)) != 1 or is_constant(mask):
        return None
    sizes = shape(node.outputs[0])
    rows = [new.reshape(broadcast(value, sizes, new), (1, math.prod(sizes))) for value in (y, x)]
    choice = new.cast(new.reshape(indicator(mask, new), (1,)), ir.DataType.INT64)
    return new.reshape(new.op("Gather", new.concat(rows, 0), choice), sizes)
