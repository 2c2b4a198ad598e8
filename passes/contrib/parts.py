"""What the rules for onnxruntime's operators share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ...irgraph.builder import Operand
from ...irgraph.schemas import signature
from ...rewrite.rule import Builder, Replacement, Rule, rule
from ...rewrite.target import OPERATOR

_NEWEST_NEEDED = 20  # The opset that brought Gelu.


def contrib(*names: str) -> Callable[[Callable[[ir.Node, Builder], Replacement]], Rule]:
    """Make a rule for these operators of onnxruntime's domain, where the target lacks them."""
    return rule(*(f"com.microsoft.{name}" for name in names), mends=OPERATOR)


def standard(new: Builder, op_type: str, *inputs: Operand, **arguments: Any) -> ir.Value:
    """A standard operator, at a later opset than the model's if only that has it."""
    opset = new.opset
    later = range(opset, max(opset, _NEWEST_NEEDED) + 1)
    new.opset = next((each for each in later if signature(op_type, each)), opset)
    try:
        return new.op(op_type, *inputs, **arguments)
    finally:
        new.opset = opset


def plus(new: Builder, *terms: ir.Value | None) -> ir.Value:
    """The sum of the terms that are given."""
    return new.total([term for term in terms if term is not None])


def silu(x: ir.Value, new: Builder, gain: float = 1.0) -> ir.Value:
    """x * sigmoid(gain * x)."""
    return new.op("Mul", x, new.op("Sigmoid", x if gain == 1 else new.op("Mul", x, gain)))
