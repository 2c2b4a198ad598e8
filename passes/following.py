"""The one walker: rebuilding the nodes round a tensor, as far as they can work on a new form."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..irgraph.kinds import ARITHMETIC, UNARY
from ..irgraph.query import (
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
from ..irgraph.regions import Place, place_of
from ..rewrite.rule import Builder

Forms = Mapping[ir.Value, ir.Value]  # For each old tensor, the new one that holds its numbers.
# Rebuilds a node on the new forms of its inputs, or returns None to stop before it.
Step = Callable[[ir.Node, Forms], Sequence[ir.Value] | None]

MOST_NODES = 48  # Keeps the work of one rewrite bounded.
_BINARY = ARITHMETIC | {"Pow", "PRelu", "Max", "Min"}


@dataclass(frozen=True)
class Followed:
    """The old nodes that were rebuilt, and the tensors that something else still reads."""

    nodes: list[ir.Node]
    exits: dict[ir.Value, ir.Value]


def carry(
    forms: dict[ir.Value, ir.Value],
    step: Step,
    nodes: Iterable[ir.Node],
    *,
    goes_past: Callable[[ir.Node], bool] = bool,
    most: int = MOST_NODES,
) -> list[ir.Node]:
    """Offer `step` these nodes in order, and the readers of each that it rebuilds and `goes_past`.

    `forms` gains the results. Returns the old nodes that were rebuilt.
    """
    rebuilt, seen, order = list[ir.Node](), set[ir.Node](), itertools.count()
    queue: list[tuple[Place, int, ir.Node]] = []

    def enqueue(found: Iterable[ir.Node]) -> None:
        for node in found:
            if node not in seen and node.graph is not None:
                seen.add(node)
                heapq.heappush(queue, (place_of(node), next(order), node))

    enqueue(nodes)
    while queue and len(rebuilt) < most:
        node = heapq.heappop(queue)[2]
        if (results := step(node, forms)) is not None:
            rebuilt.append(node)
            forms.update(zip(node.outputs, results))
            if goes_past(node):
                enqueue(reader for value in node.outputs for reader in readers(value))
    return rebuilt


def follow(start: ir.Value, form: ir.Value, step: Step) -> Followed:
    """Rebuild, in order, each node that reads only `start`, rebuilt tensors and constants."""

    def when_ready(node: ir.Node, forms: Forms) -> Sequence[ir.Value] | None:
        is_ready = node.graph is start.graph and all(value in forms for value in computed(node))
        is_known = computed(node) and all(map(static_shape, node.outputs))
        return step(node, forms) if is_ready and is_known else None

    forms = {start: form}
    nodes = carry(forms, when_ready, readers(start))
    reads = Counter(value for node in nodes for value in computed(node))
    return Followed(nodes, {old: new for old, new in forms.items() if use_count(old) > reads[old]})


def linked(
    values: Sequence[ir.Value], takes: Callable[[ir.Node], object], most: float = math.inf
) -> list[ir.Node]:
    """The nodes that `takes` accepts, and that such nodes link to the tensors, before or after."""
    found: dict[ir.Node, None] = {}
    pending = list(values)
    while pending and len(found) < most:
        value = pending.pop()
        for node in filter(None, (value.producer(), *readers(value))):
            if node not in found and node.graph is value.graph and takes(node):
                found[node] = None
                pending += [*computed(node), *node.outputs]
    return list(found)


def computed(node: ir.Node) -> list[ir.Value]:
    """Its operands that are no constants."""
    return [value for value in operands(node) if not is_constant(value)]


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
