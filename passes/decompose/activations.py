"""Activations that the standard does not define in terms that NPUs have."""

from __future__ import annotations

import math

import onnx_ir as ir

from ...irgraph.patterns import gelu_around
from ...irgraph.query import Declined, argument, is_float, operand, require, shape
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from ..limits.arithmetic import (
    erf_only_in_gelu,
    softmax_has_batch,
    softplus_only_in_mish,
    unit_elu_alpha,
)
from .masks import step


def _gated(x: ir.Value, gate: ir.Value, new: Builder) -> ir.Value:
    """x * (1 + gate) / 2, in PyTorch's order, which is the one that compilers recognise."""
    return new.op("Mul", new.op("Mul", x, new.op("Add", gate, 1.0)), 0.5)


def erf_gelu(x: ir.Value, new: Builder) -> ir.Value:
    """Gelu in the spelling that compilers recognise."""
    return _gated(x, new.op("Erf", new.op("Div", x, math.sqrt(2))), new)


@rule("Gelu", mends=OPERATOR)
def expand_gelu(node: ir.Node, new: Builder) -> Replacement:
    """Write Gelu with Erf or Tanh, as PyTorch does for older opsets."""
    x = operand(node)
    if argument(node, "approximate") != "tanh":
        return erf_gelu(x, new)
    cube = new.op("Mul", x, new.op("Mul", x, x))
    inner = new.op("Mul", new.op("Add", x, new.op("Mul", cube, 0.044715)), math.sqrt(2 / math.pi))
    return _gated(x, new.op("Tanh", inner), new)


@rule("Erf", mends=erf_only_in_gelu)
def restate_gelu(node: ir.Node, new: Builder) -> Replacement:
    """Put the factors of a written-out Gelu in the order that the compiler recognises."""
    gelu = gelu_around(node)
    if gelu is None:
        raise Declined("Erf has no exact form in other operators")
    if gelu.gain == 1:
        return {gelu.output: erf_gelu(gelu.x, new)}
    stretched = erf_gelu(new.op("Mul", gelu.x, gelu.gain), new)
    return {gelu.output: new.op("Mul", stretched, 1 / gelu.gain)}


@rule("Elu", mends=unit_elu_alpha)
def scale_elu(node: ir.Node, new: Builder) -> Replacement:
    """Write Elu with any alpha as the plain Elu and a LeakyRelu."""
    unit = new.op("Elu", operand(node), alpha=1.0)
    return new.op("LeakyRelu", unit, alpha=argument(node, "alpha"))


@rule("Selu", mends=OPERATOR)
def expand_selu(node: ir.Node, new: Builder) -> Replacement:
    """Write Selu as Elu and Mul."""
    curve = new.op("Elu", operand(node), alpha=argument(node, "alpha"))
    return new.op("Mul", curve, argument(node, "gamma"))


@rule("Softplus", mends=(softplus_only_in_mish, OPERATOR))
def expand_softplus(node: ir.Node, new: Builder) -> Replacement:
    """Write Softplus as Relu(x) + Log(1 + Exp(-|x|)), which cannot overflow."""
    x = operand(node)
    decay = new.op("Exp", new.op("Mul", new.op("Abs", x), -1.0))
    return new.op("Add", new.op("Relu", x), new.op("Log", new.op("Add", decay, 1.0)))


@rule("Neg", "Abs", "Reciprocal", "Ceil", "Sign", "Cos", mends=OPERATOR)
def respell_unary(node: ir.Node, new: Builder) -> Replacement:
    """Write Neg, Abs, Reciprocal, Ceil, Sign or Cos with their near relations."""
    x = operand(node)
    if node.op_type == "Neg":
        return new.op("Mul", x, -1)
    require(is_float(x), "it works on integers")
    if node.op_type == "Abs":
        return new.op("LeakyRelu", x, alpha=-1.0)
    if node.op_type == "Reciprocal":
        return new.op("Div", 1.0, x)
    if node.op_type == "Sign":
        return new.op("Sub", step(x, new), step(new.op("Mul", x, -1.0), new))
    partner = "Floor" if node.op_type == "Ceil" else "Sin"
    require(new.target.supports(partner), f"the target has no {partner} either")
    if node.op_type == "Ceil":
        return new.op("Mul", new.op("Floor", new.op("Mul", x, -1.0)), -1.0)
    sine = new.op("Sin", new.op("Mul", x, 0.5))  # Adding pi/2 would lose a large x's low digits.
    return new.op("Add", new.op("Mul", new.op("Mul", sine, sine), -2.0), 1.0)


@rule("Softmax", "LogSoftmax", mends=softmax_has_batch)
def give_softmax_a_batch(node: ir.Node, new: Builder) -> Replacement:
    """Give the input of a Softmax a batch axis."""
    sizes = shape(node.inputs[0])
    row = new.reshape(operand(node), (1, *sizes))
    return new.reshape(new.op(node.op_type, row, axis=1), sizes)
