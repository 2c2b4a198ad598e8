"""Some of a model's nodes as a model of their own."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from .query import is_constant, is_random, reads
from .regions import ancestors
from .shapes import SOURCE


def live_nodes(graph: ir.Graph, also: Collection[ir.Node] = ()) -> list[ir.Node]:
    """The nodes that depend on an input or on one of `also`, in order.

    The others only prepare weights, as a weight's DequantizeLinear does, and go wherever their
    readers go.
    """
    values, nodes = set(graph.inputs), []
    for node in graph:
        if node in also or node.domain or is_random(node) or not values.isdisjoint(reads(node)):
            nodes.append(node)
            values.update(node.outputs)
    return nodes


class Parts:
    """Cuts models out of one model, which stays as it is."""

    def __init__(self, model: ir.Model, live: Sequence[ir.Node]) -> None:
        self.model, self.live = model, live
        values = (*model.graph.inputs, *(value for node in live for value in node.outputs))
        self._order = {value: index for index, value in enumerate(values)}

    def is_live(self, value: ir.Value) -> bool:
        """False for a weight, and for what is computed from weights alone."""
        return value in self._order

    def inputs_of(self, nodes: Sequence[ir.Node], more: Iterable[ir.Value] = ()) -> list[ir.Value]:
        """What the nodes need from outside to compute their results and to pass `more` on."""
        inside = set(nodes)
        needed = {*(value for node in nodes for value in reads(node)), *more}
        outer = (v for v in needed if self.is_live(v) and v.producer() not in inside)
        return sorted(outer, key=self._order.__getitem__)

    def outputs_of(self, nodes: Sequence[ir.Node]) -> list[ir.Value]:
        """The model's outputs that the nodes compute, then what other nodes read of them."""
        inside = set(nodes)
        read = {value for node in self.live if node not in inside for value in reads(node)}
        own = [value for value in self.model.graph.outputs if value.producer() in inside]
        passed = [value for node in nodes for value in node.outputs if value in read]
        return list(dict.fromkeys([*own, *passed]))

    def extract(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> ir.Model:
        """A copy of the live `nodes`, which shares the weights and keeps every name."""
        model, needed = self.model, [value for node in nodes for value in reads(node)]
        inside = {*nodes, *ancestors([*needed, *outputs], self.is_live)}
        ordered = [node for node in model.graph if node in inside]
        used = dict.fromkeys([*(value for node in ordered for value in reads(node)), *outputs])
        graph = ir.GraphView(
            self.inputs_of(nodes, outputs),
            outputs,
            nodes=ordered,
            initializers=[value for value in used if is_constant(value)],
            opset_imports=dict(model.opset_imports),
            name=model.graph.name or "part",
            doc_string=model.graph.doc_string,
            metadata_props=dict(model.graph.metadata_props),
        ).clone()
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            SOURCE.forget(value)  # What came from constants may be an input now.
        for domain in set(graph.opset_imports) - {"", *(n.domain for n in graph.all_nodes())}:
            del graph.opset_imports[domain]
        return ir.Model(
            graph,
            ir_version=model.ir_version,
            producer_name=model.producer_name,
            producer_version=model.producer_version,
            domain=model.domain,
            model_version=model.model_version,
            doc_string=model.doc_string,
            metadata_props=dict(model.metadata_props),
        )
