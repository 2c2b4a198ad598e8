"""Moving work into a transformer's linear layers, across the Reshapes and Transposes round them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import RESHAPES
from ...irgraph.query import (
    Array,
    axis_of,
    constant,
    is_constant,
    is_float,
    is_op,
    operand,
    operands,
    optional_operand,
    producer,
    rank,
    readers,
    require,
    scalar,
    shape,
    sole_reader,
    use_count,
    used_once,
)
from ...irgraph.views import permutation, slice_ranges, split_ranges
from ...rewrite.rule import Builder, Replacement, rule
from ..following import Forms, follow
from ..fuse.layers import Affine, Dense, scaled
from .costs import NO_FASTER, faster, node_time
from .layouts import Moves, Sweep, by_axis, rearranged


def linear_layer(value: ir.Value) -> Dense | None:
    """The MatMul by a constant matrix, with any bias, that computes `value`."""
    product = producer(value, "MatMul")
    if product is None:
        return Dense.ending_at(value)
    return Dense.of(product) if is_constant(product.inputs[1]) else None


def linear(x: ir.Value, matrix: Array, bias: Array, new: Builder) -> ir.Value:
    product = new.op("MatMul", x, matrix)
    return new.op("Add", product, bias) if bias.any() else product


def _parts(cut: ir.Node) -> dict[ir.Value, tuple[int, range]]:
    """The axis and the indices that each output of a Split, Slice or Gather takes."""
    if is_op(cut, "Split"):
        return {out: (axis_of(cut), part) for out, part in zip(cut.outputs, split_ranges(cut))}
    sizes = shape(cut.inputs[0])
    if is_op(cut, "Gather"):
        index = scalar(cut.inputs[1])
        require(index is not None, "a Gather takes more than one index")
        start = int(index or 0) % sizes[axis_of(cut)]
        return {cut.outputs[0]: (axis_of(cut), range(start, start + 1))}
    cuts = [each for each in enumerate(slice_ranges(cut)) if each[1] != range(sizes[each[0]])]
    require(len(cuts) == 1 and cuts[0][1].step == 1, "a Slice takes more than a run of one axis")
    return {cut.outputs[0]: cuts[0]}


@rule("Split", "Slice", "Gather")
def split_projection(node: ir.Node, new: Builder) -> Replacement:
    """Give queries, keys and values a linear layer each, where they are cut from a joint one."""
    whole = operand(node)
    chain = Moves.ending_at(whole)
    if (dense := linear_layer(chain.source)) is None:
        return None
    cuts = [cut for cut in readers(whole, "Split", "Slice", "Gather") if cut.graph is node.graph]
    require(chain.is_private and len(cuts) == use_count(whole), "the joint result is also read")
    parts = {value: part for cut in cuts for value, part in _parts(cut).items()}
    axis = next(iter(parts.values()))[0]
    axes, features = by_axis(chain.runs(), shape(whole)), dense.matrix.shape[1]
    is_one_cut = {each for each, _ in parts.values()} == {axis} and len(axes[axis]) == 1
    require(is_one_cut and features % math.prod(axes[axis][0]) == 0, "it does not cut the features")
    size, stride = axes[axis][0]
    lengths = [len(part) for _, part in parts.values()]
    require(all(lengths) and sum(lengths) <= size, "its parts overlap, or one is empty")

    bias = np.broadcast_to(dense.bias, features)
    results = {}
    for value, (_, part) in parts.items():
        columns = np.arange(features).reshape(-1, size, stride)[:, part].ravel()
        own = linear(dense.x, dense.matrix[:, columns], bias[columns], new)
        axes[axis] = [Sweep(len(part), stride)]
        results[value] = rearranged(own, [run for runs in axes for run in runs], shape(value), new)
    return results


def _scaled_projection(value: ir.Value, factor: float, new: Builder) -> ir.Value | None:
    """`value` times `factor`, if a linear layer that serves nothing else can take the factor."""
    chain = Moves.ending_at(value)
    if not used_once(value) or not chain.is_private or not (dense := linear_layer(chain.source)):
        return None
    return chain.on(linear(dense.x, scaled(dense.matrix, factor), dense.bias * factor, new), new)


@rule("Mul", "Div")
def scale_the_projection(node: ir.Node, new: Builder) -> Replacement:
    """Fold the scale of attention's queries, keys or scores into the linear layer before it."""
    if all(scalar(value) is None for value in node.inputs) or not (affine := Affine.of(node)):
        return None
    x = affine.x
    if not producer(x, *RESHAPES, "Transpose", "MatMul") or rank(x) != rank(node.outputs[0]):
        return None
    affine.require_ordinary()
    require(not affine.is_mask, "it applies a mask")
    factor, product = affine.scale.item(), producer(x, "MatMul")
    if product is None:
        return _scaled_projection(x, factor, new)
    for index, value in enumerate(operands(product) if used_once(x) else ()):
        if (result := _scaled_projection(value, factor, new)) is not None:
            return new.like(product, {index: result})
    return None


def _keeps_features(node: ir.Node) -> bool:
    """Whether the node only moves whole tokens about."""
    if not is_op(node, *RESHAPES, "Transpose", "Slice", "Concat"):
        return False
    features, last = shape(node.outputs[0])[-1], rank(node.outputs[0]) - 1
    if shape(node.inputs[0])[-1] != features:
        return False
    if is_op(node, "Concat"):
        return not any(map(is_constant, node.inputs))
    if is_op(node, "Slice"):
        return slice_ranges(node)[-1] == range(features)
    return not is_op(node, "Transpose") or permutation(node)[-1] == last


def _without_weights(norm: ir.Node, new: Builder) -> tuple[ir.Value, Array, Array] | None:
    """A LayerNorm's result before its scale and bias, and those two. None if it has neither."""
    x, given = operand(norm), optional_operand(norm, 2)
    gamma = constant(norm.inputs[1])
    beta = np.zeros_like(gamma) if given is None else constant(given)
    if (gamma == 1).all() and not beta.any():
        return None
    is_per_token = axis_of(norm) == rank(x) - 1 and gamma.shape == beta.shape == shape(x)[-1:]
    require(is_per_token, "it normalises more than the features")
    require(not any(map(use_count, norm.outputs[1:])), "its statistics are read")
    bare = new.like(norm, {1: new.constant(np.ones_like(gamma)), 2: None})[0]
    # Asked before any weight is scaled. Some chips apply the scale and bias for nothing.
    require(node_time(new.nodes[-1], new.target) < node_time(norm, new.target), NO_FASTER)
    return bare, gamma.astype(np.float64), beta.astype(np.float64)


@rule("LayerNormalization")
def fold_norm_weights(node: ir.Node, new: Builder) -> Replacement:
    """Fold a LayerNorm's scale and bias into the linear layers that read it."""
    if (found := _without_weights(node, new)) is None:
        return None
    bare, gamma, beta = found
    layers: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}  # Each product's old and new result.

    def step(reader: ir.Node, forms: Forms) -> Sequence[ir.Value] | None:
        if any(value in layers for value in reader.inputs):
            return None
        if _keeps_features(reader):
            moved = {index: forms[v] for index, v in enumerate(operands(reader)) if v in forms}
            return new.like(reader, moved)
        weight = reader.inputs[1] if is_op(reader, "MatMul") else None
        if not is_constant(weight) or not is_float(weight) or rank(weight) != 2:
            return None
        dense = Dense.with_bias(reader)
        matrix, bias = scaled(dense.matrix, gamma[:, None]), beta @ dense.matrix + dense.bias
        layers[reader.outputs[0]] = dense.output, linear(forms[dense.x], matrix, bias, new)
        return reader.outputs

    exits = follow(node.outputs[0], bare, step).exits
    require(exits.keys() <= layers.keys(), "more than linear layers read it")
    return dict(layers.values())


@rule("LayerNormalization")
def scale_after_transposing(node: ir.Node, new: Builder) -> Replacement:
    """Apply a LayerNorm's scale and bias once the features are channels, where Convs take them."""
    transpose = sole_reader(node.outputs[0], "Transpose")
    if transpose is None or permutation(transpose) != [0, 3, 1, 2]:
        return None
    if (found := _without_weights(node, new)) is None:
        return None
    bare, gamma, beta = found
    result = new.op("Mul", new.like(transpose, {0: bare})[0], gamma[:, None, None])
    return faster({transpose.outputs[0]: new.op("Add", result, beta[:, None, None])}, new)
