"""Arithmetic on integers that a target has only for floats."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.intervals import interval
from ...irgraph.query import dtype, operand, require
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR

_FLOAT = ir.DataType.FLOAT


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
