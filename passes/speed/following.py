"""Rebuilding the nodes after a tensor, for as far as they can work on another form of it."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import ARITHMETIC, UNARY
from ...irgraph.query import (
    Array,
    constant,
    is_constant,
    is_op,
    operands,
    readers,
    shape,
    static_shape,
    use_count,
)
from ...irgraph.regions import Place, place_of
from ...rewrite.rule import Builder

Forms = Mapping[ir.Value, ir.Value]  # For each old tensor, the new one that holds its numbers.
# Rebuilds a node on the new forms of its inputs, or returns None to stop before it.
Step = Callable[[ir.Node, Forms], Sequence[ir.Value] | None]

_MOST_NODES = 48  # Keeps the work of one rewrite bounded.
_BINARY = ARITHMETIC | {"Pow", "PRelu", "Max", "Min"}


@dataclass(frozen=True)
class Followed:
    """The old nodes that were rebuilt, and the tensors that something else still reads."""

    nodes: list[ir.Node]
    exits: dict[ir.Value, ir.Value]


def follow(start: ir.Value, form: ir.Value, step: Step) -> Followed:
    """Rebuild, in order, each node that reads only `start`, rebuilt tensors and constants."""
    forms, nodes, reads = {start: form}, list[ir.Node](), Counter[ir.Value]()
    queue: list[tuple[Place, int, ir.Node]] = []
    seen: set[ir.Node] = set()
    order = itertools.count()

    def enqueue(value: ir.Value) -> None:
        for node in readers(value):
            if node not in seen and node.graph is start.graph:
                seen.add(node)
                heapq.heappush(queue, (place_of(node), next(order), node))

    enqueue(start)
    while queue and len(nodes) < _MOST_NODES:
        node = heapq.heappop(queue)[2]
        computed = [value for value in operands(node) if not is_constant(value)]
        is_ready = all(value in forms for value in computed) and bool(computed)
        if not is_ready or not all(map(static_shape, node.outputs)):
            continue
        if (results := step(node, forms)) is not None:
            nodes.append(node)
            reads.update(computed)
            forms.update(zip(node.outputs, results))
            for value in node.outputs:
                enqueue(value)
    return Followed(nodes, {old: new for old, new in forms.items() if use_count(old) > reads[old]})


def elementwise(
    node: ir.Node, forms: Forms, new: Builder, convert: Callable[[Array], Array | None]
) -> Sequence[ir.Value] | None:
    """An element-wise node on the new forms of its inputs; None for any other node.

    `convert` is given each constant at the result's rank, and returns its new form or None.
    """
    if is_op(node, *UNARY):
        is_fixed = all(map(is_constant, operands(node)[1:]))
        return new.like(node, {0: forms[operands(node)[0]]}) if is_fixed else None
    if not is_op(node, *_BINARY):
        return None
    sizes = shape(node.outputs[0])
    inputs = {}
    for index, value in enumerate(operands(node)):
        if not is_constant(value):
            if shape(value) != sizes:
                return None
            inputs[index] = forms[value]
        elif (data := constant(value)).size == 1:
            inputs[index] = value if data.ndim <= 1 else new.constant(data.reshape(()))
        else:
            converted = convert(np.expand_dims(data, tuple(range(len(sizes) - data.ndim))))
            if converted is None:
                return None
            inputs[index] = new.constant(converted)
    return new.like(node, inputs)


def is_per_channel(data: Array) -> bool:
    """Whether a constant of a map's rank varies along the channels alone."""
    return bool(data.size == data.shape[1])
