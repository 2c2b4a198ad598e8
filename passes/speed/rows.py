"""Computing only the token that is kept, such as a vision transformer's class token."""

from __future__ import annotations

import onnx_ir as ir

from ...irgraph.attention import attention_ending_at
from ...irgraph.kinds import ARITHMETIC, UNARY
from ...irgraph.query import (
    axis_of,
    is_constant,
    is_op,
    operand,
    operands,
    producer,
    rank,
    readers,
    require,
    scalar,
    shape,
    static_shape,
    use_count,
)
from ...irgraph.regions import place_of
from ...irgraph.views import reduced_axes, slice_ranges
from ...rewrite.rule import Builder, Replacement, rule
from .costs import faster
from .layouts import Moves, Sweep, by_axis, rearranged
from .projections import linear, linear_layer

_MOST_NODES = 48  # Keeps the work of one rewrite bounded.


def _works_token_by_token(node: ir.Node, sizes: tuple[int, ...]) -> bool:
    """Whether each token of the node's result depends on that token of its inputs alone."""
    if len(node.outputs) > 1 or (static_shape(node.outputs[0]) or ())[:-1] != sizes[:-1]:
        return False
    first, *others = operands(node)
    if is_op(node, "MatMul"):
        return is_constant(others[0]) and rank(others[0]) == 2
    if is_op(node, "LayerNormalization"):
        is_plain = all(is_constant(each) and rank(each) == 1 for each in others)
        return is_plain and axis_of(node) == len(sizes) - 1
    if is_op(node, "ReduceMean"):
        return reduced_axes(node) == [len(sizes) - 1] == [rank(first) - 1]
    if is_op(node, *UNARY):
        return all(map(is_constant, others))
    return is_op(node, *ARITHMETIC, "Pow") and all(
        rank(each) <= 1 if is_constant(each) else shape(each)[:-1] == sizes[:-1]
        for each in (first, *others)
    )


def _only_for(gather: ir.Node, sizes: tuple[int, ...]) -> list[ir.Node]:
    """The token-wise nodes whose results reach nothing but this Gather, in order."""
    inside, pending = {gather}, {operand(gather)}
    while pending and len(inside) <= _MOST_NODES:
        value = max(pending, key=lambda each: place_of(each.producer()))
        pending.remove(value)
        node = value.producer()
        reads = sum(each.inputs.count(value) for each in readers(value) if each in inside)
        if node is not None and reads == use_count(value) and _works_token_by_token(node, sizes):
            inside.add(node)
            pending.update(each for each in operands(node) if not is_constant(each))
    return sorted(inside - {gather}, key=place_of)


@rule("Gather")
def pick_the_token_first(node: ir.Node, new: Builder) -> Replacement:
    """Pick out one token before the layers that treat each token alone, not after them."""
    x, index = operand(node), scalar(node.inputs[1])
    if index is None or rank(x) != 3 or axis_of(node) != 1 or shape(x)[1] == 1:
        return None
    nodes = _only_for(node, shape(x))
    require(any(is_op(each, "MatMul") for each in nodes), "no linear layer works for it alone")
    start = int(index) % shape(x)[1]
    picked: dict[ir.Value, ir.Value] = {}
    for each in nodes:
        computed = {i: v for i, v in enumerate(each.inputs) if v and not is_constant(v)}
        for value in computed.values():
            if value not in picked:
                picked[value] = new.slice(value, {1: range(start, start + 1)})
        picked[each.outputs[0]] = new.like(each, {i: picked[v] for i, v in computed.items()})[0]
    return new.reshape(picked[x], shape(node.outputs[0]))


def _query(queries: ir.Value, token: range, new: Builder) -> ir.Value:
    """One token's query, picked before its linear layer, where the heads need not move for it."""
    chain, sizes = Moves.ending_at(queries), shape(queries)
    dense = linear_layer(chain.source)
    require(dense and rank(dense.x) == 3, "the queries have no linear layer of their own")
    assert dense is not None
    *batch, tokens, features = by_axis(chain.runs(), sizes)
    require(tokens == [Sweep(*shape(chain.source)[1:])], "that layer's tokens are not the queries")
    own = linear(new.slice(dense.x, {1: token}), dense.matrix, dense.bias, new)
    runs = [run for axis in (*batch, features) for run in axis]
    return rearranged(own, runs, (*sizes[:-2], 1, sizes[-1]), new)


@rule("Slice")
def attend_for_one_token(node: ir.Node, new: Builder) -> Replacement:
    """Compute attention for just the one query whose token is kept."""
    merging = Moves.ending_at(operand(node))
    mixing = producer(merging.source, "MatMul")
    attention = None if mixing is None else attention_ending_at(mixing)
    if attention is None or attention.side or attention.is_transposed or not attention.is_over_rows:
        return None
    kept, sizes = slice_ranges(node), shape(node.inputs[0])
    if len(sizes) != 3 or len(kept[1]) != 1 or kept[::2] != [range(n) for n in sizes[::2]]:
        return None
    tokens, width = shape(merging.source)[-2:]
    axes = by_axis(merging.runs(), sizes)
    require(axes[1] == [Sweep(tokens, width)], "it does not cut the queries")

    def picked(x: ir.Value) -> ir.Value:
        return new.slice(x, {-2: kept[1]}) if shape(x)[-2:-1] == (tokens,) else x

    y = new.like(attention.scores, {0: _query(operand(attention.scores), kept[1], new)})[0]
    for adjustment, index in attention.adjustments:
        y = new.like(adjustment, {index: y, 1 - index: picked(operand(adjustment, 1 - index))})[0]
    y = new.like(attention.product, {0: new.like(attention.softmax, {0: y})[0]})[0]
    result = rearranged(y, axes[0] + axes[2], shape(node.outputs[0]), new)
    return faster({node.outputs[0]: result}, new)
