"""Normalisation layers, with the sums and look-ups that onnxruntime fused into them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    argument,
    operand,
    optional_operand,
    rank,
    require,
    shape,
)
from ...irgraph.schemas import signature_of
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from ..decompose.norms import normalise_groups
from ..limits.tensors import within_opset
from .parts import contrib, plus, silu, standard

_FUSED_EPSILON = 1e-12  # The default of the fused norms. That of the plain ones is 1e-5.


def _layer_norm(
    x: ir.Value, gain: ir.Value, shift: ir.Value | None, axis: int, epsilon: float, new: Builder
) -> ir.Value:
    return standard(new, "LayerNormalization", x, gain, shift, axis=axis, epsilon=epsilon)


def _rms_norm(x: ir.Value, gain: ir.Value, axis: int, epsilon: float, new: Builder) -> ir.Value:
    axes = range(axis % rank(x) - rank(x), 0)
    power = new.reduce("ReduceMean", new.op("Pow", x, 2.0), axes)
    return new.op("Mul", new.op("Div", x, new.op("Sqrt", new.op("Add", power, epsilon))), gain)


@rule("LayerNormalization", "SimplifiedLayerNormalization", mends=(OPERATOR, within_opset))
def unfuse_layer_norm(node: ir.Node, new: Builder) -> Replacement:
    """Write the LayerNorm and RMSNorm that onnxruntime adds to any opset in the standard's way."""
    if signature_of(node) is not None:
        return None
    x, gain = operand(node), operand(node, 1)
    axis, epsilon = argument(node, "axis", -1), argument(node, "epsilon", 1e-5)
    require(x.dtype == gain.dtype, "its input and its gain differ in type")
    if node.op_type == "LayerNormalization":
        return _layer_norm(x, gain, optional_operand(node, 2), axis, epsilon, new)
    return _rms_norm(x, gain, axis, epsilon, new)


@contrib("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def unfuse_skip_norm(node: ir.Node, new: Builder) -> Replacement:
    """Write a norm of a residual sum as Adds and the norm."""
    is_simplified = "Simplified" in node.op_type
    bias = optional_operand(node, 3 if is_simplified else 4)
    # The bias goes first, where the layer before it can take it in.
    total, gain = plus(new, operand(node), bias, operand(node, 1)), operand(node, 2)
    epsilon = argument(node, "epsilon", _FUSED_EPSILON)
    if is_simplified:
        return [_rms_norm(total, gain, -1, epsilon, new), None, None, total]
    return [
        _layer_norm(total, gain, optional_operand(node, 3), -1, epsilon, new),
        None,
        None,
        total,
    ]


def _count_ones(mask: ir.Value, new: Builder) -> ir.Value:
    """How many elements of each row are 1. It is counted in floats, which every NPU has."""
    distance = new.op("Abs", new.op("Sub", new.cast(mask, ir.DataType.FLOAT), 1.0))
    is_one = new.op("Relu", new.op("Sub", 1.0, distance))
    return new.cast(new.reduce("ReduceSum", is_one, [1], keep=False), ir.DataType.INT32)


@contrib("EmbedLayerNormalization")
def unfuse_embedding(node: ir.Node, new: Builder) -> Replacement:
    """Write EmbedLayerNormalization as Gathers, Adds and a LayerNorm."""
    ids, segments, words, positions, kinds, _, shift, mask, places = (
        optional_operand(node, index) for index in range(9)
    )
    batch, length = shape(ids)
    total = plus(
        new,
        new.op("Gather", words, ids),
        new.op("Gather", positions, np.arange(length)[None] if places is None else places),
        None if segments is None else new.op("Gather", kinds, segments),
    )
    epsilon = argument(node, "epsilon", _FUSED_EPSILON)
    lengths = new.constant(np.zeros(batch, np.int32)) if mask is None else _count_ones(mask, new)
    return [_layer_norm(total, operand(node, 5), shift, -1, epsilon, new), lengths, total]


@contrib("GroupNorm", "SkipGroupNorm")
def unfuse_group_norm(node: ir.Node, new: Builder) -> Replacement:
    """Write GroupNorm, with its residual sum and its SiLU, around an InstanceNormalization."""
    x, skip = operand(node), optional_operand(node, 3)
    is_channels_last = argument(node, "channels_last", 1)
    if skip is not None:
        require(is_channels_last, "it adds to a tensor whose channels come first")
        skip = (
            new.reshape(skip, (shape(skip)[0], 1, 1, shape(skip)[1])) if rank(skip) == 2 else skip
        )
        x = plus(new, x, optional_operand(node, 4), skip)
    image = new.transpose(x, [0, 3, 1, 2]) if is_channels_last else x
    groups, epsilon = argument(node, "groups"), argument(node, "epsilon", 1e-5)
    # A float16 model keeps these in float32.
    gain, shift = (new.cast(operand(node, index), x.dtype or ir.DataType.FLOAT) for index in (1, 2))
    y = normalise_groups(image, groups, (gain, shift), epsilon, new)
    y = silu(y, new) if argument(node, "activation") else y
    return [new.transpose(y, [0, 2, 3, 1]) if is_channels_last else y, x]
