"""Attention in the one form that a compiler's attention fusion handles."""

from __future__ import annotations

import math

import onnx_ir as ir

from ...irgraph.attention import attention_ending_at, swaps_last_axes
from ...irgraph.query import (
    is_constant,
    operand,
    producer,
    rank,
    shape,
)
from ...irgraph.views import permutation
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ..decompose.selection import broadcast


def _swapped(x: ir.Value, new: Builder) -> ir.Value:
    """`x` with its last two axes exchanged."""
    x = new.reshape(x, (1,) * (2 - rank(x)) + shape(x))
    order = [*range(rank(x) - 2), rank(x) - 1, rank(x) - 2]
    if (earlier := producer(x, "Transpose")) is not None:
        return new.transpose(operand(earlier), [permutation(earlier)[axis] for axis in order])
    return new.transpose(x, order)


@constraint("MatMul")
def plain_attention(node: ir.Node) -> str | None:
    """Attention is Softmax(Q x K) x V, with three axes if Q is channels first or one is stored."""
    attention = attention_ending_at(node)
    if attention is None:
        return None
    if attention.side or attention.is_transposed:
        return "the weights are on the right" if attention.side else "the weights are transposed"
    if len(attention.batch) > 1 and attention.has_constant_factor:
        return "its queries, keys or values are a constant"
    if len(attention.batch) > 1 and attention.has_one_batch_axis:
        if not attention.is_over_rows:
            return "its Softmax runs down the columns"
        query = operand(attention.scores)
        if (scale := producer(query, "Mul", "Div")) is not None:
            query = operand(scale, int(is_constant(scale.inputs[0])))
        if swaps_last_axes(producer(query, "Transpose")):
            return f"it has {rank(query)} axes"
    return None


@rule("MatMul", mends=plain_attention)
def straighten_attention(node: ir.Node, new: Builder) -> Replacement:
    """Write attention as Softmax(Q x K) x V, transposing its operands and not its weights."""
    attention = attention_ending_at(node)
    if attention is None:
        return None
    flips_scores = bool(attention.side) != attention.is_transposed

    def laid_out(x: ir.Value, flip: bool) -> ir.Value:
        if math.prod(shape(x)) == 1:
            return new.reshape(x, shape(x)[-2:])
        x = _swapped(x, new) if flip else x
        if (attention.has_one_batch_axis or attention.has_constant_factor) and rank(x) > 2:
            if 1 < math.prod(shape(x)[:-2]) < math.prod(attention.batch):
                x = broadcast(x, attention.batch + shape(x)[-2:], new)
            return new.reshape(x, (math.prod(shape(x)[:-2]), *shape(x)[-2:]))
        return x

    factors = [laid_out(operand(attention.scores, index), flips_scores) for index in (0, 1)]
    scores = new.op("MatMul", *(factors[::-1] if flips_scores else factors))
    for step, index in attention.adjustments:
        other = laid_out(operand(step, 1 - index), flips_scores)
        scores = new.op(step.op_type, *((other, scores) if index else (scores, other)))
    is_over_rows = attention.is_over_rows != flips_scores
    weights = new.softmax(scores, [rank(scores) - (1 if is_over_rows else 2)])
    result = new.op("MatMul", weights, laid_out(attention.values, bool(attention.side)))
    result = _swapped(result, new) if attention.side else result
    return new.reshape(result, shape(node.outputs[0]))


@constraint("MatMul", reads_consumers=True)
def no_bare_attention_output(node: ir.Node) -> str | None:
    """Attention with neither a scale nor a mask on its scores is no output of the model."""
    attention = attention_ending_at(node)
    is_bare = attention is not None and not attention.adjustments
    return "it is one" if is_bare and node.outputs[0].is_graph_output() else None


@rule("MatMul", mends=no_bare_attention_output)
def copy_attention_output(node: ir.Node, new: Builder) -> Replacement:
    """Copy the result of attention, by a LeakyRelu of slope 1, before it leaves the model."""
    return new.op("LeakyRelu", new.like(node)[0], alpha=1.0)
