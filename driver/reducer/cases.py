"""Small models cut from a large one, each with the inputs that it would get there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...errors import InputError
from ...irgraph.intervals import SENTINEL
from ...irgraph.kinds import QUANTISERS
from ...irgraph.parts import Parts, live_nodes
from ...irgraph.query import Array, constant, is_float, readers
from ...verify.inputs import Sample
from ...verify.interpreter import interpret
from ...verify.noise import is_setting
from ...verify.runtime import CannotRun


@dataclass(frozen=True)
class Case:
    """A model and one sample for it."""

    model: ir.Model
    sample: Sample

    def with_random_weights(self, *, and_inputs: bool) -> Case:
        """A copy that gives away nothing that was trained, nor with `and_inputs` any user data."""
        graph, random = self.model.graph, np.random.default_rng(0)
        model = Parts(self.model, list(graph)).extract(list(graph), graph.outputs)
        for scope in (model.graph, *model.graph.subgraphs()):
            for value in filter(_is_trained, scope.initializers.values()):
                value.const_value = ir.Tensor(_lookalike(constant(value), random))
        sample = {
            name: _lookalike(data, random) if and_inputs and data.dtype.kind == "f" else data
            for name, data in self.sample.items()
        }
        return Case(model, sample)


def _is_trained(value: ir.Value) -> bool:
    """A lone number is an exponent, an epsilon or a bound, and part of what the nodes mean."""
    if constant(value).size < 2:
        return False
    if quantisers := readers(value, *QUANTISERS):
        return all(node.inputs[0] is value for node in quantisers)
    return is_float(value) and not is_setting(value)


def _lookalike(data: Array, random: np.random.Generator) -> Array:
    """Random numbers of the same size and range. A mask's huge or infinite entries stay."""
    is_plain = (
        np.abs(data.astype(np.float64)) < SENTINEL if data.dtype.kind == "f" else data == data
    )
    numbers = data[is_plain].astype(np.float64)
    if not numbers.size:
        return data
    low, high = numbers.min(), numbers.max()
    if low < 0 < high:
        drawn = random.normal(numbers.mean(), numbers.std(), data.shape).clip(low, high)
    else:
        drawn = random.uniform(low, high, data.shape)
    return np.where(is_plain, drawn, data).astype(data.dtype)


class Cases:
    """Runs a model once, and then hands out any set of its nodes as a case."""

    def __init__(self, model: ir.Model, sample: Sample) -> None:
        self.nodes = live_nodes(model.graph)
        self._parts = Parts(model, self.nodes)
        self._seen: dict[ir.Value, Array] = {}
        graph = model.graph
        feeds = {value: sample[str(value.name)] for value in graph.inputs}
        try:
            interpret(graph, feeds, graph.outputs, disturb=self._record, stood_in=set())
        except CannotRun as error:
            raise InputError(
                f"The model does not run in onnxruntime ({error}). Give samples with --data."
            ) from None

    def _record(self, value: ir.Value, data: Array) -> Array:
        if self._parts.is_live(value):
            self._seen[value] = data
        return data

    def of(self, nodes: Sequence[ir.Node]) -> Case | None:
        """None if the nodes take or give something that is no tensor."""
        inputs, outputs = self._parts.inputs_of(nodes), self._parts.outputs_of(nodes)
        if not all(value in self._seen for value in (*inputs, *outputs)):
            return None
        model = self._parts.extract(nodes, outputs)
        for old, new in zip((*inputs, *outputs), (*model.graph.inputs, *model.graph.outputs)):
            data = self._seen[old]
            new.type = ir.TensorType(ir.DataType.from_numpy(data.dtype))
            new.shape = ir.Shape(data.shape)
        # Exporters put source paths and stack traces here, which a vendor has no need of.
        annotated: list[ir.Model | ir.Graph | ir.Node] = [model, model.graph, *model.graph]
        for part in annotated:
            part.doc_string = None
            part.metadata_props.clear()
        return Case(model, {str(value.name): self._seen[value] for value in inputs})
