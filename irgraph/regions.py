"""The part of a graph that a proposal replaces, found without walking the whole graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from . import facts
from .query import reads
from .shapes import Provenance, source_of

# A node's place in topological order. New nodes extend the place of the node that they replace,
# so places stay comparable and nothing is ever renumbered.
Place = tuple[int, ...]


def place_of(node: ir.Node | None) -> Place:
    """Where the node stands; before everything for None, the producer of an input."""
    return () if node is None else facts.PLACE[node]


def number_nodes(graph: ir.Graph) -> None:
    """Give every node of a sorted graph its place."""
    for index, node in enumerate(graph):
        facts.PLACE[node] = (index,)


@dataclass(frozen=True)
class Region:
    """Nodes in topological order, and the values that they are there to compute."""

    nodes: Sequence[ir.Node]
    outputs: Sequence[ir.Value]

    def inputs(self) -> list[ir.Value]:
        """The values that come from outside, constants included."""
        inside = set(self.nodes)
        needed = [value for node in self.nodes for value in reads(node)] + list(self.outputs)
        return [value for value in dict.fromkeys(needed) if value.producer() not in inside]


def ancestors(values: Iterable[ir.Value], stop: Callable[[ir.Value], bool]) -> list[ir.Node]:
    """The nodes that compute `values`, in topological order, back to where `stop` holds."""
    ordered: dict[ir.Node, None] = {}
    seen: set[ir.Node] = set()
    pending: list[ir.Value | ir.Node] = [*reversed(list(values))]
    while pending:
        item = pending.pop()
        if isinstance(item, ir.Node):
            ordered[item] = None
        elif (node := item.producer()) is not None and node not in seen and not stop(item):
            seen.add(node)
            pending += [node, *reversed(reads(node))]
    return list(ordered)


@dataclass(frozen=True)
class Proposal:
    """New nodes that would compute some of the graph's values in another way."""

    root: ir.Node
    replacements: Mapping[ir.Value, ir.Value]
    nodes: Sequence[ir.Node]
    context: Sequence[ir.Node] = ()

    def regions(self) -> tuple[Region, Region]:
        """The old and the new computation, as functions of the same inputs."""
        old_values, new_values = list(self.replacements), list(self.replacements.values())
        context = sorted(set(self.context), key=place_of)
        new = Region([*context, *self.nodes], new_values)
        shared = {value for value in new.inputs() if value.const_value is None}
        earliest = min((place_of(value.producer()) for value in shared), default=None)
        roots = {value.producer() for value in old_values}

        def is_outside(value: ir.Value) -> bool:
            if value in shared:
                return True
            if value.producer() in roots or source_of(value) is not Provenance.INPUTS:
                return False
            return earliest is None or place_of(value.producer()) <= earliest

        # A node belongs to the old region if it stands between what both sides read and the
        # results. Anything else that the old side reads is one more free input.
        inside: list[ir.Node] = []
        reached = set(shared)
        for node in ancestors(old_values, is_outside):
            is_fixed = source_of(node.outputs[0]) is not Provenance.INPUTS
            if node in roots or is_fixed or not reached.isdisjoint(reads(node)):
                inside.append(node)
                reached.update(node.outputs)
        # The new side may read a second output of a node that the old side runs.
        borrowed = [node for node in inside if not shared.isdisjoint(node.outputs)]
        if borrowed:
            return Proposal(
                self.root, self.replacements, self.nodes, [*context, *borrowed]
            ).regions()
        return Region(inside, old_values), new
