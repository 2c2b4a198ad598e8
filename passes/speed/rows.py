"""Computing only the token that is kept, such as a vision transformer's class token."""

from __future__ import annotations

import onnx_ir as ir

from ...irgraph.kinds import ARITHMETIC, UNARY
from ...irgraph.query import (
    axis_of,
    is_constant,
    is_op,
    operand,
    operands,
    rank,
    readers,
    require,
    scalar,
    shape,
    static_shape,
    use_count,
)
from ...irgraph.regions import place_of
from ...irgraph.views import reduced_axes
from ..api import Builder, Replacement, rule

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
