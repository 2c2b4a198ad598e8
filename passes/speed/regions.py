"""The order of axes for a whole region between Transposes, chosen by a minimum cut."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import ARITHMETIC, COMPARISONS, UNARY
from ...irgraph.pictures import converts_type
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
from ..following import MOST_NODES, Forms, carry, linked
from .costs import faster

_ELEMENTWISE = UNARY | ARITHMETIC | COMPARISONS | {"Max", "Min", "Not", "Pow", "Where"}
_TURNED, _PLAIN = "turned", "plain"


def takes_any_order(node: ir.Node, count: int) -> bool:
    """Whether the node could as well work on tensors with their `count` axes in another order."""
    computed = [value for value in operands(node) if not is_constant(value)]
    if any(len(static_shape(value) or ()) != count for value in (*computed, *node.outputs)):
        return False
    if is_op(node, "Slice", "Split", *UNARY) or converts_type(node):
        return computed == [operand(node)]
    return bool(computed) and is_op(node, "Concat", *_ELEMENTWISE)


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


def turned(
    node: ir.Node, inputs: dict[int, ir.Value], order: Sequence[int], new: Builder
) -> Sequence[ir.Value]:
    """The node on computed inputs that are in `order`."""
    if is_op(node, "Slice"):
        kept = slice_ranges(node)
        return [new.slice(inputs[0], {at: kept[axis] for at, axis in enumerate(order)})]
    for index, value in enumerate(node.inputs):
        is_setting = is_op(node, "Split") or converts_type(node)
        if is_constant(value) and shape(value) and not is_setting:
            data = constant(value).reshape((1,) * (len(order) - rank(value)) + shape(value))
            inputs[index] = new.constant(data.transpose(order))
    if is_op(node, "Concat", "Split"):
        return new.like(node, inputs, axis=list(order).index(axis_of(node)))
    return new.like(node, inputs)


def turned_region(node: ir.Node, new: Builder) -> dict[ir.Value, ir.Value] | None:
    """What stands for the tensors before this Transpose, once their nodes work in its order."""
    order = permutation(node)
    back = np.argsort(order).tolist()
    around = linked([operand(node)], lambda each: takes_any_order(each, len(order)), MOST_NODES)
    region = sorted(around, key=place_of)
    forms = {
        value: operand(source)
        for value in _tensors(region)
        if (source := value.producer()) is not None and _turns(source, back)
    }
    if not forms or not (turning := _nodes_to_turn(region, order)):
        return None

    def step(each: ir.Node, known: Forms) -> Sequence[ir.Value] | None:
        if each not in turning:
            return None
        computed = {i: x for i, x in enumerate(each.inputs) if x and not is_constant(x)}
        forms.update({x: new.transpose(x, order) for x in computed.values() if x not in known})
        return turned(each, {i: known[x] for i, x in computed.items()}, order, new)

    results: dict[ir.Value, ir.Value] = {}
    for old in (x for each in carry(forms, step, turning, most=len(turning)) for x in each.outputs):
        exits = [reader for reader in readers(old) if _turns(reader, order)]
        results |= {reader.outputs[0]: forms[old] for reader in exits if reader.graph is not None}
        inside = sum(x.inputs.count(old) for x in readers(old) if x in (*turning, *exits))
        if use_count(old) > inside:
            results[old] = new.transpose(forms[old], back)
    return results


@rule("Transpose")
def turn_the_region(node: ir.Node, new: Builder) -> Replacement:
    """Let the nodes between two opposite Transposes work in the order that needs the fewest."""
    results = turned_region(node, new)
    return None if results is None else faster(results, new)
