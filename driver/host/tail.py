"""The last few layers of a model, where they only move data that the host is about to read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ...irgraph.kinds import ARITHMETIC, RESHAPES, operators
from ...irgraph.query import is_constant, is_float, operands, static_shape
from ...rewrite.cost import CostModel

_LIGHT = RESHAPES | ARITHMETIC | operators("Clip Concat DepthToSpace Resize Slice Split Transpose")
_MOST_NODES = 32
# Less than this share of the time, or than so many microseconds, is not worth a second model.
_LEAST_SHARE, _LEAST_SAVED = 0.08, 100


@dataclass(frozen=True)
class Tail:
    """Nodes that the host would run sooner, and the microseconds that this would save."""

    nodes: list[ir.Node]
    saved: float
    total: float

    @property
    def costs(self) -> str:
        """Such as "3.1 of 9.4 ms"."""
        return f"{self.saved / 1000:.2g} of {self.total / 1000:.3g} ms"


def slow_tail(graph: ir.Graph, engine: CostModel, precision: str, total: float) -> Tail | None:
    """The end of the graph that is best left to the host, if that clearly saves time."""
    nodes, best = list(_light_end(graph)), Tail([], max(_LEAST_SHARE * total, _LEAST_SAVED), total)
    for count in range(1, len(nodes) + 1):
        saved = _saved(nodes[:count], graph, engine, precision)
        if saved > best.saved:
            best = Tail(nodes[:count], saved, total)
    return best if best.nodes else None


def _light_end(graph: ir.Graph) -> Iterator[ir.Node]:
    """From the last node backwards, the light ones that only other such nodes read."""
    found: set[ir.Node] = set()
    for node in reversed(graph):
        is_light = node.op_type in _LIGHT and not node.domain and is_float(node.outputs[0])
        if is_light and all(
            static_shape(x) and found.issuperset(x.consumers()) for x in node.outputs
        ):
            found.add(node)
            yield node
        if len(found) == _MOST_NODES:
            return


def _saved(nodes: list[ir.Node], graph: ir.Graph, engine: CostModel, precision: str) -> float:
    read = {value for node in nodes for value in operands(node) if not is_constant(value)}
    crossing = [x for x in read if x.producer() not in (None, *nodes) and not x.is_graph_output()]
    if not crossing:
        return 0
    saved = engine.nodes(nodes, precision)
    saved += sum(engine.output(x, precision) for x in graph.outputs if x.producer() in nodes)
    saved -= sum(engine.output(x, precision) for x in crossing)
    return saved - sum(map(engine.on_host, nodes))
