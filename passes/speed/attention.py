"""Attention in the layouts that suit a chip: transposed, stacked, or with wider heads."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...irgraph.attention import attention_ending_at, swaps_last_axes
from ...irgraph.query import (
    Array,
    constant,
    is_constant,
    is_float,
    is_op,
    operand,
    operands,
    producer,
    rank,
    require,
    shape,
    sole_reader,
    used_once,
)
from ...irgraph.views import softmax_axes
from ...rewrite.rule import Builder, Replacement, rule
from ..following import Forms, elementwise, follow
from .costs import faster
from .layouts import Moves, Sweep, by_axis, rearranged
from .projections import linear, linear_layer

_LARGEST_MASK = 2**20  # Elements.


def _is_product_of_tensors(node: ir.Node) -> bool:
    return not any(map(is_constant, node.inputs)) and is_float(node.inputs[0])


def _require_stacked(node: ir.Node) -> None:
    left, right = map(shape, node.inputs)
    require(min(len(left), len(right)) >= 2 and left[:-2] == right[:-2], "it broadcasts an operand")


def _flipped(x: ir.Value, new: Builder) -> ir.Value:
    if swaps_last_axes(swap := x.producer()) and swap is not None:
        return operand(swap)
    last = rank(x) - 1
    return new.transpose(x, [*range(last - 1), last, last - 1])


def _replacing(old: ir.Value, result: ir.Value, new: Builder) -> dict[ir.Value, ir.Value]:
    """`result` for `old`; or, if that is only transposed next, its transpose for the other."""
    reshape = sole_reader(old, "Reshape")
    is_restacked = reshape is not None and shape(reshape.outputs[0])[-2:] == shape(old)[-2:]
    swap = sole_reader(reshape.outputs[0] if reshape and is_restacked else old, "Transpose")
    if swap is not None and swaps_last_axes(swap):
        old, result = swap.outputs[0], _flipped(result, new)
    return {old: new.reshape(result, shape(old))}


@rule("MatMul")
def transpose_attention(node: ir.Node, new: Builder) -> Replacement:
    """Compute attention with the tokens last, the order in which 1x1 Convs give and take them."""
    if not _is_product_of_tensors(node):
        return None
    _require_stacked(node)
    queries, keys = shape(node.outputs[0])[-2:]

    def step(reader: ir.Node, forms: Forms) -> Sequence[ir.Value] | None:
        sizes = shape(reader.outputs[0])
        if sizes[-2:] != (queries, keys):
            return None
        if is_op(reader, "Reshape"):
            return [new.reshape(forms[operand(reader)], (*sizes[:-2], keys, queries))]
        if is_op(reader, "Softmax") and softmax_axes(reader) == [len(sizes) - 1]:
            return [new.softmax(forms[operand(reader)], [len(sizes) - 2])]
        return elementwise(reader, forms, new, lambda data: np.swapaxes(data, -1, -2))

    scores = new.op("MatMul", _flipped(operand(node, 1), new), _flipped(operand(node), new))
    followed = follow(node.outputs[0], scores, step)
    if len(followed.exits) != 1 or not any(is_op(each, "Softmax") for each in followed.nodes):
        return None
    [(old, weights)] = followed.exits.items()
    mixing = sole_reader(old, "MatMul")
    if mixing is None or mixing.inputs[0] is not old or not _is_product_of_tensors(mixing):
        return None
    _require_stacked(mixing)
    require(new.opset >= 13, "a Softmax over an inner axis needs opset 13")
    mixed = new.op("MatMul", _flipped(operand(mixing, 1), new), weights)
    return faster(_replacing(mixing.outputs[0], _flipped(mixed, new), new), new)


@rule("MatMul")
def transpose_product(node: ir.Node, new: Builder) -> Replacement:
    """Write a tall, narrow product of computed tensors as the transpose of a short, wide one."""
    if not _is_product_of_tensors(node):
        return None
    _require_stacked(node)
    left, right = operand(node), operand(node, 1)
    result = _flipped(new.op("MatMul", _flipped(right, new), _flipped(left, new)), new)
    return faster(_replacing(node.outputs[0], result, new), new)


def _stacked(x: ir.Value, new: Builder) -> ir.Value:
    """A tensor of matrices with one axis before them. A Transpose of them is done afterwards."""
    if swaps_last_axes(swap := x.producer()) and swap is not None:
        return _flipped(_stacked(operand(swap), new), new)
    return new.reshape(x, (math.prod(shape(x)[:-2]), *shape(x)[-2:]))


@rule("MatMul")
def stack_the_heads(node: ir.Node, new: Builder) -> Replacement:
    """Give attention three axes, so that tokens and not a few heads are spread over the lanes."""
    if rank(node.outputs[0]) != 4 or (attention := attention_ending_at(node)) is None:
        return None
    _require_stacked(attention.scores)
    _require_stacked(node)
    batch, heads, rows, columns = sizes = shape(attention.scores.outputs[0])
    y = new.op("MatMul", *(_stacked(each, new) for each in operands(attention.scores)))
    for adjustment, index in attention.adjustments:
        other = operand(adjustment, 1 - index)
        pictures, *lengths, last = (1,) * (4 - rank(other)) + shape(other)
        if lengths != [1, 1]:  # A bias for each head or row is repeated for the others.
            require(is_constant(other), "a computed mask differs from row to row")
            repeated = np.broadcast_to(constant(other), (pictures, heads, rows, last))
            require(repeated.size <= _LARGEST_MASK, "its mask would grow too large")
            other = new.constant(repeated)
        other = new.reshape(other, (pictures, math.prod(shape(other)) // (pictures * last), last))
        y = new.reshape(y, (batch, heads * rows, columns))
        y = new.like(adjustment, {index: y, 1 - index: other})[0]
    stacked = (batch * heads, rows, columns)
    if attention.is_over_rows:
        y = new.reshape(new.softmax(y, [2]), stacked)
    else:
        y = new.reshape(new.like(attention.softmax, {0: new.reshape(y, sizes)})[0], stacked)
    weights = _flipped(y, new) if attention.is_transposed else y
    inputs = {attention.side: weights, 1 - attention.side: _stacked(attention.values, new)}
    return faster(_replacing(node.outputs[0], new.like(node, inputs)[0], new), new)


def _with_wider_heads(x: ir.Value, axis: int, wider: int, new: Builder) -> ir.Value:
    """Queries, keys or values, from a linear layer that gives zeros after each head's features."""
    chain, sizes = Moves.ending_at(x), list(shape(x))
    dense = linear_layer(chain.source)
    require(dense and chain.is_private and used_once(x), "a head has no linear layer of its own")
    assert dense is not None
    axes, width = by_axis(chain.runs(), tuple(sizes)), sizes[axis]
    features = dense.matrix.shape[1]
    require(
        axes[axis] == [Sweep(width, 1)] and not features % width, "its features are not in a row"
    )
    axes[axis], sizes[axis] = [Sweep(wider, 1)], wider
    matrix, bias = (
        _padded(data, width, wider)
        for data in (dense.matrix, np.broadcast_to(dense.bias, features))
    )
    own = linear(dense.x, matrix, bias, new)
    return rearranged(own, [run for runs in axes for run in runs], tuple(sizes), new)


def _padded(data: Array, width: int, wider: int) -> Array:
    """With zeros after every `width` elements of the last axis."""
    heads = data.reshape(*data.shape[:-1], -1, width)
    padded = np.pad(heads, [(0, 0)] * data.ndim + [(0, wider - width)])
    return padded.reshape(*data.shape[:-1], -1)


@rule("MatMul")
def widen_the_heads(node: ir.Node, new: Builder) -> Replacement:
    """Pad attention's heads with zeros to whole groups of lanes, so that cutting them is free."""
    if not is_constant(node.inputs[1]) or rank(node.inputs[1]) != 2:
        return None
    merging = Moves.ending_at(operand(node))
    mixing = producer(merging.source, "MatMul")
    attention = None if mixing is None else attention_ending_at(mixing)
    if attention is None or attention.side:
        return None
    width = shape(attention.values)[-1]
    wider = width + -width % new.target.engine.channel_group
    if wider == width or shape(attention.scores.inputs[0])[-1] != width:
        return None
    runs = by_axis(merging.runs(), shape(node.inputs[0]))
    require(runs[-1][-1:] == [Sweep(width, 1)], "its heads are not joined side by side")
    queries, keys = (
        _with_wider_heads(x, -1 - index, wider, new)
        for index, x in enumerate(operands(attention.scores))
    )
    y = new.op("MatMul", queries, keys)
    for adjustment, index in attention.adjustments:
        y = new.like(adjustment, {index: y})[0]
    y = new.like(attention.softmax, {0: y})[0]
    y = _flipped(y, new) if attention.is_transposed else y
    y = new.op("MatMul", y, _with_wider_heads(attention.values, -1, wider, new))
    *tokens, features = shape(node.inputs[0])
    runs[-1][-1] = Sweep(wider, 1)
    order = [run for axis in runs for run in axis]
    joined = rearranged(y, order, (*tokens, features // width * wider), new)
    result = new.op("MatMul", joined, _padded(constant(node.inputs[1]).T, width, wider).T)
    return faster({node.outputs[0]: result}, new)
