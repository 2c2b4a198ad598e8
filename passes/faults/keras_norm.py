"""Keras' LayerNormalization as tf2onnx writes it: a BatchNormalization by its own statistics."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import RESHAPES
from ...irgraph.query import (
    argument,
    constant,
    dtype,
    is_constant,
    operand,
    producer,
    scalar,
    shape,
)
from ...irgraph.views import reduced_axes
from ...rewrite.rule import Builder, Replacement, rule
from ..contrib.parts import standard
from .operands import stored_factors


def _before_reshapes(x: ir.Value) -> ir.Value:
    while (reshape := producer(x, *RESHAPES)) is not None:
        x = operand(reshape)
    return x


def _per_channel(x: ir.Value, op_type: str) -> ir.Value | None:
    """What `x` is a reduction of, if that is over every axis but the channels."""
    node = producer(_before_reshapes(x), op_type)
    if node is None:
        return None
    sizes = shape(node.inputs[0])
    kept = [size for axis, size in enumerate(sizes) if axis not in reduced_axes(node)]
    is_per_channel = 1 not in reduced_axes(node) and (math.prod(kept),) == sizes[1:2]
    return operand(node) if is_per_channel else None


def _is_variance(variance: ir.Value, x: ir.Value) -> bool:
    average = producer(_before_reshapes(variance), "Div")
    if average is None or scalar(average.inputs[1]) != math.prod(shape(x)[2:]):
        return False
    square = producer(_per_channel(operand(average), "ReduceSum"), "Mul")
    if square is None or square.inputs[0] is not square.inputs[1]:
        return False
    centred = producer(square.inputs[0], "Sub")
    if centred is None or centred.inputs[0] is not x:
        return False
    return _per_channel(operand(centred, 1), "ReduceMean") is x


@rule("BatchNormalization", mends=stored_factors)
def restore_layer_norm(node: ir.Node, new: Builder) -> Replacement:
    """Write a BatchNormalization by each channel's own mean and variance as a LayerNorm.

    Its channels are the tokens or pixels of a model, and far more than an NPU can count.
    """
    x, gain, bias, mean, variance = (operand(node, index) for index in range(5))
    if not (is_constant(gain) and is_constant(bias)) or shape(x)[0] != 1:
        return None
    if (constant(gain) != 1).any() or constant(bias).any():
        return None
    if _per_channel(mean, "ReduceMean") is not x or not _is_variance(variance, x):
        return None
    source, width = _before_reshapes(x), math.prod(shape(x)[2:])
    is_usual = shape(source)[-1:] == (width,) and len(shape(source)) > 1
    rows = source if is_usual else new.reshape(x, (*shape(x)[:2], width))
    settings = {"axis": -1, "epsilon": argument(node, "epsilon")}
    y = standard(new, "LayerNormalization", rows, np.ones(width, dtype(x)), **settings)
    return new.reshape(y, shape(x))
