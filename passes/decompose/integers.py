"""Arithmetic on integers that a target has only for floats."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.intervals import interval
from ...irgraph.kinds import MOVES
from ...irgraph.query import (
    argument,
    constant,
    dtype,
    is_constant,
    is_float,
    is_op,
    operand,
    operands,
    producer,
    require,
    shape,
)
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR

_FLOAT = ir.DataType.FLOAT
# Up to these, a float of the precision holds every half of a whole number.
_WHOLE_NUMBERS = {"fp16": 1023, "bf16": 127}


@rule("Abs", "Sign", mends=OPERATOR)
def take_sign_in_float(node: ir.Node, new: Builder) -> Replacement:
    """Take Abs or Sign of integers in float. A large integer lends it only its sign."""
    x = operand(node)
    if x.dtype is None or not x.dtype.is_integer():
        return None
    if interval(x).low >= 0 and node.op_type == "Abs":
        return x
    numbers = new.cast(x, _FLOAT)
    if node.op_type == "Abs" and interval(x).fits(np.dtype(np.float16)):
        return new.cast(new.op("Abs", numbers), x.dtype)
    sign = new.cast(new.op("Clip", numbers, min=-1.0, max=1.0), x.dtype)
    if node.op_type == "Sign":
        return sign
    require(dtype(x).itemsize >= 4, "it works on narrow integers")
    return new.op("Mul", x, sign)


@rule("Mod", mends=OPERATOR)
def remainder_by_division(node: ir.Node, new: Builder) -> Replacement:
    """Write Mod as x - n * floor(x / n)."""
    x, divisor = operands(node)
    keeps_sign = argument(node, "fmod") and interval(x).low < 0
    require(interval(divisor).low > 0, "its divisor may not be positive")
    require(new.target.supports("Floor"), "the target has no Floor either")
    if is_float(x):
        is_exact = is_constant(divisor) and (np.frexp(constant(divisor))[0] == 0.5).all()
        require(is_exact, "dividing floats by anything but a power of two would round")
    else:
        most = _WHOLE_NUMBERS.get(new.target.precisions[0], 2**23)
        require(_largest(x, new) <= most, "its integers may be too large for the chip's floats")
    numbers, by = (value if is_float(value) else new.cast(value, _FLOAT) for value in (x, divisor))
    size = new.op("Abs", numbers) if keeps_sign else numbers
    # Half a step keeps a whole quotient from rounding down, on a chip that multiplies by 1 / n.
    lifted = size if is_float(x) else new.op("Add", size, 0.5)
    rest = new.op("Sub", size, new.op("Mul", new.op("Floor", new.op("Div", lifted, by)), by))
    rest = new.op("Mul", rest, new.op("Sign", numbers)) if keeps_sign else rest
    return new.cast(rest, x.dtype or _FLOAT)


def _largest(x: ir.Value, new: Builder) -> float:
    """How large its elements can be. An index is less than the size of what it counts."""
    node = producer(x, "TopK", "ArgMax", "ArgMin", "Cast", *MOVES)
    if node is None or (x is node.outputs[0] and node.op_type == "TopK"):
        return interval(x).magnitude
    new.relies_on(node)
    return (
        _largest(operand(node), new) if is_op(node, "Cast", *MOVES) else max(shape(operand(node)))
    )
