"""Names that are unique across a model and all of its subgraphs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from . import facts


class Names:
    """Hands out names that have not been used."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._taken = set(taken)
        self._tries: Counter[str] = Counter()

    def fresh(self, wanted: str) -> str:
        """`wanted`, with a number after it if it is taken."""
        name = wanted
        while name in self._taken:
            self._tries[wanted] += 1
            name = f"{wanted}_{self._tries[wanted]}"
        self._taken.add(name)
        return name


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Every value that the graph or a subgraph defines, the outer ones first."""
    for scope in (graph, *graph.subgraphs()):
        yield from dict.fromkeys([*scope.inputs, *scope.initializers.values()])
        for node in scope:
            yield from (value for value in node.outputs if value.name != "")


def origin(node: ir.Node) -> str:
    """The name, in the user's model, of the node that this one comes from."""
    return facts.ORIGIN[node] or node.name or node.op_type


def make_names_unique(graph: ir.Graph) -> None:
    """Name unnamed nodes, and rename what repeats. The graph's inputs and outputs keep theirs."""
    values = list(all_values(graph))
    fresh, seen = Names(value.name for value in values), set()
    for value in values:
        if value.name in seen or not value.name:
            value.name = fresh.fresh(value.name or "tensor")
        seen.add(value.name)
    nodes = list(graph.all_nodes())
    fresh, seen = Names(node.name for node in nodes), set()
    for node in nodes:
        if node.name in seen or not node.name:
            first = next((value.name for value in node.outputs if value.name), "")
            node.name = fresh.fresh(node.name or f"{node.op_type}_{first}")
        seen.add(node.name)


def free_numbered_names(graph: ir.Graph) -> None:
    """Rename a weight "w_1" that stands beside a "w", so that a compiler can use that name."""
    stored = dict(graph.initializers)
    fresh = Names(value.name for value in all_values(graph))
    for name, value in stored.items():
        stem, _, number = name.rpartition("_")
        if number.isdigit() and stem in stored and not value.is_graph_output():
            value.name = fresh.fresh(f"{stem}.{number}")


def make_names_plain(graph: ir.Graph) -> None:
    """Restrict inner names to letters, digits and `_ - . /`, with a letter or digit first."""

    def plain(name: str) -> str:
        return re.sub(r"[^A-Za-z0-9_./-]", "_", name).lstrip("_./-") or "unnamed"

    values, nodes = list(all_values(graph)), list(graph.all_nodes())
    interface = {*graph.inputs, *graph.outputs}
    fresh = Names(value.name for value in values)
    for value in values:
        if value.name and value not in interface and plain(value.name) != value.name:
            value.name = fresh.fresh(plain(value.name))
    fresh = Names(node.name for node in nodes)
    for node in nodes:
        if node.name and plain(node.name) != node.name:
            facts.ORIGIN[node] = origin(node)
            node.name = fresh.fresh(plain(node.name))
