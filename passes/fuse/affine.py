"""Folding BatchNorm, and per-channel Mul and Add, into the weights beside them."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import RESHAPES
from ...irgraph.patterns import is_part_of_gelu
from ...irgraph.query import (
    Array,
    Shape,
    constant,
    dtype,
    is_constant,
    is_op,
    operand,
    producer,
    rank,
    require,
    shape,
    static_shape,
    used_once,
)
from ...irgraph.steps import require_free_rounding
from ...irgraph.views import Conv
from ...rewrite.rule import Builder, Replacement, rule
from .layers import AFFINE, WEIGHTED, Affine, Dense, along_axis, scaled

_NOT_PER_CHANNEL = "its constant varies along another axis than the channels"


def _per_channel(affine: Affine, seen_as: Shape | None, sizes: Shape, axis: int) -> list[Array]:
    """Scale and shift for each index of `axis`, when x of shape `seen_as` is viewed as `sizes`."""
    affine.require_ordinary()
    vectors = []
    for data in (affine.scale, affine.shift):
        if seen_as is not None:
            require(np.broadcast_shapes(data.shape, seen_as) == seen_as, "it broadcasts its input")
            if seen_as != sizes:
                data = (
                    data.reshape(())
                    if data.size == 1
                    else np.broadcast_to(data, seen_as).reshape(sizes)
                )
        vector = along_axis(data, sizes, axis)
        require(vector is not None and (seen_as or data.size in (1, sizes[axis])), _NOT_PER_CHANNEL)
        vectors.append(np.asarray(vector))
    return vectors


def _conv_weight(conv: Conv, factors: Array, on_outputs: bool) -> Array:
    """The weight with each output channel, or each input channel, multiplied."""
    weight, taps = constant(conv.node.inputs[1]), (1,) * len(conv.kernel)
    if on_outputs != conv.is_transposed:
        return scaled(weight, factors.reshape(-1, 1, *taps))
    grouped = weight.reshape(conv.group, -1, *weight.shape[1:])
    return scaled(grouped, factors.reshape(conv.group, 1, -1, *taps)).reshape(weight.shape)


def _dense(dense: Dense, x: ir.Value, matrix: Array, bias: Array, new: Builder) -> ir.Value:
    """The layer again, in the form that it had."""
    if is_op(dense.product, "Gemm"):
        kept = bias if bias.any() else None
        return new.op("Gemm", x, matrix.T, kept, transA=int(dense.transposed), transB=1)
    product = new.op("MatMul", x, matrix)
    return new.op("Add", product, bias) if bias.any() else product


@rule(*AFFINE)
def fold_into_previous_layer(node: ir.Node, new: Builder) -> Replacement:
    """Fold a BatchNorm, Mul or Add into the Conv, ConvTranspose, Gemm or MatMul that feeds it.

    A Reshape or Flatten may stand between them.
    """
    x = next((value for value in node.inputs if value and not is_constant(value)), None)
    reshape = producer(x, *RESHAPES)
    source = x if reshape is None else reshape.inputs[0]
    if source is None or x is None:
        return None
    layer, biased = producer(source, *WEIGHTED), Dense.ending_at(source)
    if (layer is None and biased is None) or (layer and not is_constant(layer.inputs[1])):
        return None
    affine = Affine.of(node)
    if affine is None or (not is_op(node, "BatchNormalization") and is_part_of_gelu(node)):
        return None
    if is_op(layer, "MatMul") and is_op(node, "Add"):
        return None  # This is the MatMul's bias already.
    require(used_once(source) and used_once(x), "the layer's output is also read elsewhere")
    if not affine.is_exact:
        require_free_rounding(node.outputs[0])

    if layer is not None and is_op(layer, "Conv", "ConvTranspose"):
        conv = Conv.of(layer)
        sizes = static_shape(source) or (1, conv.out_channels, *(1 for _ in conv.kernel))
        seen_as = shape(x) if reshape else static_shape(x)
        scale, shift = _per_channel(affine, seen_as, sizes, 1)
        weight = None if (scale == 1).all() else _conv_weight(conv, scale, on_outputs=True)
        result = new.conv(like=conv, weight=weight, bias=conv.bias() * scale + shift)
    else:
        dense = biased or Dense.of(layer)  # type: ignore[arg-type]
        scale, shift = _per_channel(affine, shape(x), shape(source), rank(source) - 1)
        matrix = scaled(dense.matrix, scale * dense.alpha)
        result = _dense(dense, dense.x, matrix, dense.bias * scale + shift, new)
    return result if reshape is None else new.reshape(result, shape(x))


@rule("Conv", "Gemm", "MatMul")
def fold_into_next_layer(node: ir.Node, new: Builder) -> Replacement:
    """Fold a BatchNorm, Mul or Add into the Conv, Gemm or MatMul that reads it.

    A Reshape or Flatten may stand between them. A shift cannot pass a Conv's zero padding.
    """
    x = operand(node)
    reshape = producer(x, *RESHAPES)
    source = x if reshape is None else operand(reshape)
    before = producer(source, *AFFINE)
    if before is None or not is_constant(node.inputs[1]) or is_part_of_gelu(before):
        return None
    affine = Affine.of(before)
    if affine is None or Dense.ending_at(source):
        return None
    require(used_once(source) and used_once(x), "its input is also read elsewhere")
    require(shape(affine.x) == shape(source), "the node before it broadcasts its input")
    require(not affine.is_mask, "the node before it applies a mask")
    if not affine.is_exact:
        require_free_rounding(node.outputs[0])

    if is_op(node, "Conv"):
        conv = Conv.of(node)
        scale, shift = _per_channel(affine, shape(source), shape(x), 1)
        require(not (shift.any() and any(conv.window.pads)), "its padding would be shifted too")
        weight = constant(node.inputs[1])
        sums = weight.reshape(conv.group, -1, weight.shape[1], math.prod(conv.kernel))
        added = np.einsum("goik,gi->go", sums, shift.reshape(conv.group, -1)).ravel()
        folded = None if (scale == 1).all() else _conv_weight(conv, scale, on_outputs=False)
        return new.conv(new.reshape(affine.x, shape(x)), folded, conv.bias() + added, like=conv)

    dense = Dense.with_bias(node)
    axis = 0 if dense.transposed else rank(x) - 1
    scale, shift = _per_channel(affine, shape(source), shape(x), axis)
    # A MatMul with no bias would gain the Add that it lost.
    has_bias = is_op(node, "Gemm") or dense.output is not node.outputs[0]
    require(has_bias or not shift.any() or is_op(before, "BatchNormalization"), "it has no bias")
    bias = dense.bias + dense.alpha * np.einsum("i,io->o", shift, dense.matrix)
    matrix = scaled(dense.matrix, scale[:, None] * dense.alpha)
    return {dense.output: _dense(dense, new.reshape(affine.x, shape(x)), matrix, bias, new)}


def as_batchnorm(affine: Affine, sizes: Shape, new: Builder) -> ir.Value:
    """One BatchNormalization that scales and shifts so, with a result of these sizes."""
    require(shape(affine.x) == sizes, "it broadcasts its input")
    gamma, beta = _per_channel(affine, sizes, sizes, 1)
    mean, variance = np.zeros_like(gamma), np.ones_like(gamma)
    # An epsilon of zero is refused by some compilers; this one keeps the root exact.
    tensors = [new.constant(x, dtype(affine.x)) for x in (gamma, beta, mean, variance - 2**-10)]
    return new.op("BatchNormalization", affine.x, *tensors, epsilon=2**-10)


@rule(*AFFINE)
def merge_affine(node: ir.Node, new: Builder) -> Replacement:
    """Merge two Muls, two Adds, or a BatchNorm and its neighbour into one node."""
    x = next((value for value in node.inputs if value and not is_constant(value)), None)
    before = producer(x, *AFFINE)
    if before is None or (second := Affine.of(node)) is None:
        return None
    first = Affine.of(before)
    if first is None or not used_once(x) or is_part_of_gelu(node) or is_part_of_gelu(before):
        return None
    require(not first.is_mask and not second.is_mask, "one of them applies a mask")
    scale, shift = first.scale * second.scale, first.shift * second.scale + second.shift
    if is_op(node, "BatchNormalization") or is_op(before, "BatchNormalization"):
        require_free_rounding(node.outputs[0])
        return as_batchnorm(Affine(first.x, scale, shift), shape(node.outputs[0]), new)
    sizes = (first.scale.size, first.shift.size, second.scale.size, second.shift.size)
    if max(scale.size, shift.size) > max(sizes):
        return None
    whole = np.broadcast_shapes(scale.shape, shift.shape)
    only_scales = not shift.any() and scale.shape == whole
    if not only_scales and not ((scale == 1).all() and shift.shape == whole):
        return None
    if not (first.is_exact or second.is_exact):
        require_free_rounding(node.outputs[0])
    return new.op("Mul", first.x, scale) if only_scales else new.op("Add", first.x, shift)
