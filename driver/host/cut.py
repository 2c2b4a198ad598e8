"""Choosing where each node runs, as a minimum cut."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ...irgraph.kinds import RESHAPES
from ...irgraph.query import is_constant, producer, readers, reads, static_shape, used_outputs
from ...rewrite.target import Target
from .work import Work

# Moving an element between the chips costs about as much as two simple operations on the host.
_CROSSING = 2
_INTO, _OUT_OF = "into the NPU", "out of the NPU"
_NOT_YET, _PAST = "source", "sink"


@dataclass(frozen=True)
class Cut:
    """The live nodes of the three parts, each in order."""

    pre: list[ir.Node]
    npu: list[ir.Node]
    post: list[ir.Node]


def can_cross(value: ir.Value) -> bool:
    """Whether an NPU can take or give the tensor."""
    sizes = static_shape(value)
    return sizes is not None and 0 not in sizes and value.dtype not in (None, ir.DataType.STRING)


class Cutter:
    """Data flows from the host to the NPU and back, once. So each node lies before or past each of
    two borders, and both borders are found as one minimum cut.

    In order of weight, it avoids: multiply-adds on the host; a border at a tensor that is not plain
    float; and elements that cross, together with simple operations on the host.
    """

    def __init__(self, nodes: Sequence[ir.Node], work: Work, target: Target) -> None:
        self._nodes, self._work, self._target = nodes, work, target
        self._readers: dict[ir.Value, list[ir.Node]] = defaultdict(list)
        for node in nodes:
            for value in dict.fromkeys(reads(node)):
                self._readers[value].append(node)
        elements = sum(work.size(value) for node in nodes for value in node.outputs)
        self._awkward = 8 * _CROSSING * (elements + len(nodes))
        self._product = 2 * self._awkward * sum(len(node.outputs) + 1 for node in nodes)

    def descendants(self, nodes: Collection[ir.Node]) -> set[ir.Node]:
        """The nodes, and all that need their results."""
        found = set(nodes)
        for node in self._nodes:
            if node in found:
                found.update(reader for v in node.outputs for reader in self._readers[v])
        return found

    def cut(self, banned: Collection[ir.Node], last: Collection[ir.Node] = ()) -> Cut:
        """The best cut with none of `banned` on the NPU, and all of `last` after it."""
        off_chip = {*banned, *last} | {
            node
            for node in self._nodes
            if not all(map(can_cross, used_outputs(node)))
            or not all(is_constant(value) or can_cross(value) for value in reads(node))
        }
        found = self._solve(off_chip, last, every_node_counts=False)
        return found if found.npu else self._solve(off_chip, last, every_node_counts=True)

    def _solve(
        self, off_chip: set[ir.Node], last: Collection[ir.Node], every_node_counts: bool
    ) -> Cut:
        import networkx as nx

        network: Any = nx.DiGraph()
        network.add_nodes_from([_NOT_YET, _PAST])
        for node in self._nodes:
            on_host = self._on_host(node) + self._product * every_node_counts
            into, out_of = (_INTO, node), (_OUT_OF, node)
            # An edge is paid for if it leads from "not yet" to "past". Without a capacity, it
            # can never be. Of two equal cuts, the one with less before the NPU wins.
            network.add_edge(into, _PAST, capacity=on_host + 1)
            network.add_edge(_NOT_YET, out_of, capacity=on_host)
            network.add_edge(into, out_of)
            if node in off_chip:
                network.add_edge(out_of, into)
            if node in last:
                network.add_edge(out_of, _PAST)
            network.add_edges_from(self._flow(node))
        algorithm = nx.algorithms.flow.boykov_kolmogorov
        _, (_, past) = nx.minimum_cut(network, _NOT_YET, _PAST, flow_func=algorithm)
        sides: list[list[ir.Node]] = [[], [], []]
        for node in self._nodes:
            sides[((_INTO, node) in past) + ((_OUT_OF, node) in past)].append(node)
        return Cut(*sides)

    def _on_host(self, node: ir.Node) -> int:
        is_free = node.op_type in RESHAPES or not self._target.runs_on_npu(node.op_type)
        simple = 0 if is_free else sum(map(self._work.size, node.outputs))
        return self._product * self._work.products(node) + 2 * (simple + 1)

    def _flow(self, node: ir.Node) -> Iterator[tuple[Hashable, Hashable, dict[str, int]]]:
        """No reader runs before the node, and a tensor crosses once for all of its readers."""
        for value in node.outputs:
            for border in (_INTO, _OUT_OF) if self._readers[value] else ():
                price = {"capacity": self._price(value, border)} if can_cross(value) else {}
                yield (border, node), (border, value), price
                for reader in self._readers[value]:
                    yield (border, value), (border, reader), {}
                    yield (border, reader), (border, node), {}

    def _price(self, value: ir.Value, border: str) -> int:
        if border == _OUT_OF and value.is_graph_output():
            return 0  # It leaves the NPU in any case.
        # A quantised tensor must keep its scale on the NPU's side.
        loses_scale = (
            producer(value, "DequantizeLinear")
            if border == _INTO
            else readers(value, "QuantizeLinear")
        )
        is_awkward = bool(loses_scale) or value.dtype is not ir.DataType.FLOAT
        return 2 * _CROSSING * self._work.size(value) + self._awkward * is_awkward
