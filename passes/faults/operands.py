"""Layers whose inputs a compiler takes only as constants, in some types or in small batches."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    argument,
    axis_of,
    dtype,
    is_op,
    operand,
    operands,
    optional_operand,
    require,
    shape,
    used_outputs,
)
from ...irgraph.shapes import Provenance, source_of
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule


def require_inference(node: ir.Node) -> None:
    is_plain = used_outputs(node) == [node.outputs[0]] and not argument(node, "training_mode")
    require(is_plain, "it runs in training mode, or its statistics are read")


def _per_channel(node: ir.Node, new: Builder) -> list[ir.Value]:
    """A normalisation's factors, shaped to broadcast over its input."""
    require_inference(node)
    x, *factors = operands(node)
    sizes = (1, shape(x)[1], *(1 for _ in shape(x)[2:]))
    return [new.reshape(new.cast(each, x.dtype or ir.DataType.FLOAT), sizes) for each in factors]


@constraint("BatchNormalization", "InstanceNormalization", "LayerNormalization", "PRelu")
def stored_factors(node: ir.Node) -> str | None:
    """A layer's statistics, gain, bias or slope are constants."""
    computed = [x for x in operands(node)[1:] if source_of(x) is Provenance.INPUTS]
    return f"{computed[0].name} is computed" if computed else None


@rule("BatchNormalization", mends=stored_factors)
def write_out_batchnorm(node: ir.Node, new: Builder) -> Replacement:
    """Write BatchNormalization as arithmetic that centres first, which is safe in FP16."""
    gain, bias, mean, variance = _per_channel(node, new)
    deviation = new.op("Sqrt", new.op("Add", variance, argument(node, "epsilon")))
    normal = new.op("Div", new.op("Sub", operand(node), mean), deviation)
    return new.op("Add", new.op("Mul", normal, gain), bias)


@rule("InstanceNormalization", "LayerNormalization", mends=stored_factors)
def apply_factors_after(node: ir.Node, new: Builder) -> Replacement:
    """Normalise with a gain of 1 and no bias, and apply the computed ones afterwards."""
    require_inference(node)
    x, bias = operand(node), optional_operand(node, 2)
    if is_op(node, "InstanceNormalization"):
        sizes, (gain, bias) = shape(x)[1:2], _per_channel(node, new)
    else:
        sizes, gain = shape(x)[axis_of(node) :], operand(node, 1)
    plain = {1: np.ones(sizes, dtype(x)), 2: np.zeros(sizes, dtype(x))}
    normal = new.like(node, {index: new.constant(data) for index, data in plain.items()})[0]
    scaled = new.op("Mul", normal, gain)
    return scaled if bias is None else new.op("Add", scaled, bias)


@constraint("Cast")
def int32_from_integers(node: ir.Node) -> str | None:
    """A Cast to int32 starts from other integers."""
    source = dtype(node.inputs[0])
    is_refused = node.outputs[0].dtype is ir.DataType.INT32 and source.kind in "bf"
    return f"it starts from {source}" if is_refused else None


@rule("Cast", mends=int32_from_integers)
def cast_by_int64(node: ir.Node, new: Builder) -> Replacement:
    """Cast to int32 by way of int64."""
    return new.cast(new.cast(operand(node), ir.DataType.INT64), ir.DataType.INT32)
