"""The order of axes for a whole region between Transposes, chosen by a minimum cut."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import ARITHMETIC, UNARY
from ...irgraph.query import (
    axis_of,
    constant,
    is_constant,
    is_op,
    operand,
    operands,
    rank,
    readers,
    shape,
    static_shape,
    use_count,
)
from ...irgraph.regions import place_of
from ...irgraph.views import permutation, slice_ranges
from ...rewrite.rule import Builder, Replacement, rule
from .costs import faster

_ELEMENTWISE = UNARY | ARITHMETIC | {"Max", "Min", "Pow"}
_MOST_NODES = 48  # Keeps the work of one rewrite bounded.
_TURNED, _PLAIN = "turned", "plain"


def _takes_any_order(node: ir.Node, count: int) -> bool:
    """Whether the node could as well work on tensors with their `count` axes in another order."""
    computed = [value for value in operands(node) if not is_constant(value)]
    if any(len(static_shape(value) or ()) != count for value in (*computed, *node.outputs)):
        return False
    if is_op(node, "Slice", "Split", *UNARY):
        return computed == [operand(node)]
    return bool(computed) and is_op(node, "Concat", *_ELEMENTWISE)


def _region(value: ir.Value) -> list[ir.Node]:
    """The nodes that take any order and are linked to this tensor by such nodes."""
    found: dict[ir.Node, None] = {}
    pending = [value]
    while pending and len(found) < _MOST_NODES:
        each = pending.pop()
        for node in (each.producer(), *readers(each)):
            is_new = node is not None and node not in found and node.graph is value.graph
            if node is not None and is_new and _takes_any_order(node, rank(value)):
                found[node] = None
                pending += [x for x in (*operands(node), *node.outputs) if not is_constant(x)]
    return sorted(found, key=place_of)


def _turns(node: ir.Node | None, order: Sequence[int]) -> bool:
    return node is not None and is_op(node, "Transpose") and permutation(node) == list(order)


def _tensors(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    every = (value for node in nodes for value in (*operands(node), *node.outputs))
    return [value for value in dict.fromkeys(every) if not is_constant(value)]


def _nodes_to_turn(region: Sequence[ir.Node], order: Sequence[int]) -> list[ir.Node]:
    """Those that should work in `order`, so that the fewest elements need both orders."""
    import networkx as nx

    network: Any = nx.DiGraph()
    network.add_nodes_from([_TURNED, _PLAIN, *region])
    back = np.argsort(order).tolist()
    for value in _tensors(region):
        sides: list[object] = [_PLAIN] * (use_count(value) > len(readers(value)))
        for node, turn in ((value.producer(), back), *((x, order) for x in readers(value))):
            sides.append(node if node in region else _TURNED if _turns(node, turn) else _PLAIN)
        # The tensor is paid for once, if its writer and readers are not all on one side.
        network.add_edge((value, 0), (value, 1), capacity=math.prod(shape(value)))
        for side in sides:
            network.add_edges_from([(side, (value, 0)), ((value, 1), side)])
    _, (_, plain) = nx.minimum_cut(network, _TURNED, _PLAIN)
    return [node for node in region if node not in plain]


def _turned(
    node: ir.Node, inputs: dict[int, ir.Value], order: Sequence[int], new: Builder
) -> Sequence[ir.Value]:
    """The node on computed inputs that are in `order`."""
    if is_op(node, "Slice"):
        kept = slice_ranges(node)
        return [new.slice(inputs[0], {at: kept[axis] for at, axis in enumerate(order)})]
    for index, value in enumerate(node.inputs):
        if is_constant(value) and shape(value) and not is_op(node, "Split"):
            data = constant(value).reshape((1,) * (len(order) - rank(value)) + shape(value))
            inputs[index] = new.constant(data.transpose(order))
    if is_op(node, "Concat", "Split"):
        return new.like(node, inputs, axis=list(order).index(axis_of(node)))
    return new.like(node, inputs)


@rule("Transpose")
def turn_the_region(node: ir.Node, new: Builder) -> Replacement:
    """Let the nodes between two opposite Transposes work in the order that needs the fewest."""
    order = permutation(node)
    back, region = np.argsort(order).tolist(), _region(operand(node))
    forms = {
        value: operand(source)
        for value in _tensors(region)
        if (source := value.producer()) is not None and _turns(source, back)
    }
    if not forms or not (turning := _nodes_to_turn(region, order)):
        return None
    results: dict[ir.Value, ir.Value] = {}
    for each in turning:
        computed = {i: x for i, x in enumerate(each.inputs) if x and not is_constant(x)}
        forms |= {x: new.transpose(x, order) for x in computed.values() if x not in forms}
        turned = _turned(each, {i: forms[x] for i, x in computed.items()}, order, new)
        for old, value in zip(each.outputs, turned):
            forms[old] = value
            exits = [reader for reader in readers(old) if _turns(reader, order)]
            results |= {reader.outputs[0]: value for reader in exits if reader.graph is not None}
            inside = sum(x.inputs.count(old) for x in readers(old) if x in (*turning, *exits))
            if use_count(old) > inside:
                results[old] = new.transpose(value, back)
    return faster(results, new)
