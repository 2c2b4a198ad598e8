"""How much arithmetic each node does."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from math import prod

import onnx_ir as ir

from ...irgraph.kinds import RECURRENT, operators
from ...irgraph.query import Array, Shape, inner_nodes, operands, static_shape
from ...verify.inputs import Sample
from ...verify.interpreter import interpret
from ...verify.runtime import CannotRun

_LAYERS = RECURRENT | operators("Conv ConvTranspose Gemm MatMul Einsum")


class Work:
    """Multiply-adds, which are what an NPU is for, and the sizes of tensors."""

    def __init__(self, graph: ir.Graph, sample: Sample) -> None:
        self._seen: dict[ir.Value, Shape] = {}
        layers = [node for node in graph if node.op_type in _LAYERS]
        if any(static_shape(value) is None for node in layers for value in operands(node)):
            self._watch(graph, sample)
        self._products = {node: self._count(node) for node in graph}
        self._total = sum(self._products.values())

    def _watch(self, graph: ir.Graph, sample: Sample) -> None:
        def record(value: ir.Value, data: Array) -> Array:
            self._seen[value] = data.shape
            return data

        feeds = {value: sample[str(value.name)] for value in graph.inputs}
        with suppress(CannotRun):
            interpret(graph, feeds, graph.outputs, disturb=record, stood_in=set())

    def _shape(self, value: ir.Value) -> Shape:
        return static_shape(value) or self._seen.get(value) or (1,)

    def size(self, value: ir.Value) -> int:
        """The number of elements; as it was for the sample, where that depends on the data."""
        return max(1, prod(self._shape(value)))

    def products(self, node: ir.Node) -> int:
        """The node's multiply-adds. Nodes that touch each element only once count as none."""
        return self._products[node]

    def share(self, nodes: Iterable[ir.Node]) -> float:
        """The nodes' part of all multiply-adds, from 0 to 1."""
        return sum(map(self.products, nodes)) / (self._total or 1)

    def _count(self, node: ir.Node) -> int:
        inputs = operands(node)
        if node.op_type not in _LAYERS or node.domain or len(inputs) < 2:
            return sum(map(self._count, inner_nodes(node)))
        data, weight, result = self._shape(inputs[0]), self._shape(inputs[1]), node.outputs[0]
        if node.op_type == "Conv":
            return self.size(result) * prod(weight[1:])
        if node.op_type == "ConvTranspose":
            return prod(data) * prod(weight[1:])
        if node.op_type in RECURRENT:
            return prod(data[:-1]) * (prod(weight) + self.size(inputs[2]))
        if node.op_type == "Einsum":
            # Exact for a product of two matrices: (ij)(jk)(ik) is the square of ijk.
            return int((prod(data) * prod(weight) * self.size(result)) ** 0.5)
        return self.size(result) * data[0 if node.attributes.get_int("transA", 0) else -1]
