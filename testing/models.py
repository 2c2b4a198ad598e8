"""Building small, valid models with the builder that rules use."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import hypothesis
import numpy as np
import onnx
import onnx_ir as ir

from ..irgraph.builder import GraphBuilder
from ..irgraph.query import Array, dtype, reads, shape
from ..irgraph.store import ir_version_for, to_proto
from ..verify.interpreter import interpret
from ..verify.measure import measure_shapes


class _Listing:
    """Shows a failing model in ONNX's text syntax, with large weights as shapes only."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model

    def __repr__(self) -> str:
        shown = copy.deepcopy(self._model)
        for tensor in shown.graph.initializer:
            if len(tensor.raw_data) > 64:
                tensor.ClearField("raw_data")
        return onnx.printer.to_text(shown)


class ModelBuilder(GraphBuilder):
    """A builder with inputs, seeded weights, and a finished model at the end."""

    def __init__(self, opset: int = 13, seed: int = 0) -> None:
        super().__init__(opset)
        self.random = np.random.default_rng(seed)
        self._inputs_made: list[ir.Value] = []

    def input(self, shape: Sequence[int], dtype: Any = np.float32) -> ir.Value:
        """A model input, named x0, x1 and so on."""
        kind = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
        value = ir.Value(name=f"x{len(self._inputs_made)}", type=kind, shape=ir.Shape(shape))
        self._inputs_made.append(value)
        return value

    def weight(self, *shape: int) -> Array:
        """Seeded normal numbers."""
        return np.asarray(self.random.standard_normal(shape), np.float32)

    def positive(self, *shape: int) -> Array:
        """Seeded numbers from 0.5 to 2."""
        return np.asarray(self.random.uniform(0.5, 2, shape), np.float32)

    def adopt(self, node: ir.Node) -> Sequence[ir.Value]:
        """Add a node, running it for its shape if onnx cannot infer that."""
        outputs = super().adopt(node)
        measure_shapes(node)
        return outputs

    def finish(self, *outputs: ir.Value) -> onnx.ModelProto:
        """The model with these outputs, named y0, y1 and so on. It passes onnx's checker."""
        outputs = tuple(
            self.op("Identity", value)
            if value.producer() is None or value in outputs[:i]
            else value
            for i, value in enumerate(outputs)
        )
        for index, value in enumerate(outputs):
            value.name = f"y{index}"
        self._measure_ranks([value for value in outputs if value.shape is None])
        used = dict.fromkeys(value for node in self.nodes for value in reads(node))
        weights = [value for value in used if value.const_value is not None]
        for index, value in enumerate(weights):
            value.name = f"w{index}"
        opsets = {node.domain: node.version or 1 for node in self.nodes} | {"": self.opset}
        graph = ir.Graph(
            self._inputs_made,
            outputs,
            nodes=self.nodes,
            initializers=weights,
            opset_imports=opsets,
            name="model",
        )
        proto = to_proto(ir.Model(graph, ir_version=min(10, ir_version_for(self.opset))))
        if hypothesis.currently_in_test_context():
            hypothesis.note(_Listing(proto))
        onnx.checker.check_model(proto)
        return proto

    def _measure_ranks(self, values: list[ir.Value]) -> None:
        """The checker wants every output's rank, which inference does not always find."""
        if values:
            feeds = {value: np.ones(shape(value), dtype(value)) for value in self._inputs_made}
            for value, data in zip(values, interpret(self.nodes, feeds, values)):
                value.shape = ir.Shape([None] * np.ndim(data))
