"""Relu6 and its like, which a compiler fuses into the layer before, and then gets wrong."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import RESHAPES
from ...irgraph.query import (
    argument,
    constant,
    is_constant,
    is_op,
    operand,
    operands,
    producer,
    shape,
    used_once,
)
from ...irgraph.views import clip_bounds
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule

_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMean")
_PRODUCTS = ("Gemm", "MatMul")


def is_cap(node: ir.Node) -> bool:
    low, high = clip_bounds(node)
    return low == 0 and high is not None and high < np.inf


def _layer_of(x: ir.Value) -> ir.Node | None:
    """What makes `x`, looking past a Relu and a bias, which the compiler fuses as well."""
    node = producer(x, "Relu", "Add")
    computed = [value for value in operands(node) if not is_constant(value)] if node else []
    return _layer_of(computed[0]) if len(computed) == 1 else x.producer()


def path_from_capped_conv(scaling: ir.Node) -> list[ir.Node]:
    """A Conv's Relu6, and the Reshapes between it and this scaling by one positive number."""
    x, factor = sorted(operands(scaling), key=is_constant)
    if not is_constant(factor) or (is_op(scaling, "Div") and x is not scaling.inputs[0]):
        return []
    path: list[ir.Node] = []
    while used_once(x) and (node := producer(x, "Clip", *RESHAPES)):
        path.insert(0, node)
        x = operand(node)
        if node.op_type == "Clip":
            numbers = np.unique(constant(factor))
            is_positive = numbers.size == 1 and 0 < numbers[0] < np.inf
            return path if is_positive and is_cap(node) and is_op(_layer_of(x), "Conv") else []
    return []


@constraint("Mul", "Div")
def unscaled_cap(node: ir.Node) -> str | None:
    """A Conv's Relu6 is not scaled by one number: the weights would be scaled, but not the cap."""
    return "it scales one" if path_from_capped_conv(node) else None


@rule("Mul", "Div", mends=unscaled_cap)
def scale_before_cap(node: ir.Node, new: Builder) -> Replacement:
    """Write Clip(x, 0, m) * s as Clip(x * s, 0, m * s), where s then folds into the weights."""
    clip, *moves = path_from_capped_conv(node)
    number = constant(next(filter(is_constant, node.inputs))).flat[0]
    apply = np.multiply if node.op_type == "Mul" else np.divide
    cap = apply(number.dtype.type(clip_bounds(clip)[1]), number)
    y = new.op("Clip", new.op(node.op_type, operand(clip), number), min=0.0, max=float(cap))
    for move in moves:
        y = new.like(move, {0: y})[0]
    sizes = shape(node.outputs[0])
    return y if shape(y) == sizes else new.op("Expand", y, list(sizes))


@constraint("Clip")
def cap_is_kept(node: ir.Node) -> str | None:
    """A Relu6 follows no pool, nearest Resize, ConvTranspose or MatMul, which lose its cap."""
    layer = _layer_of(operand(node)) if is_cap(node) else None
    if layer is None or not is_op(layer, "ConvTranspose", "Resize", *_POOLS, *_PRODUCTS):
        return None
    if is_op(layer, "Resize") and argument(layer, "mode") != "nearest":
        return None
    return f"it follows a {layer.op_type}"
