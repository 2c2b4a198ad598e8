"""Writing a scheme as a float model whose weights already lie on the chip's grids."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from ..irgraph.names import Names, all_values
from ..irgraph.query import Array, constant, operands, optional_operand, reads
from ..irgraph.store import to_proto
from .linear import Linear
from .network import FusedLayer
from .scheme import Scheme
from .smoothing import takes_gain

# A shift-only compiler takes a weight of exactly 127 steps for one too many, and shifts less.
_BELOW_127 = 126.9


class FloatWriter:
    """Copies the graph layer by layer, with the scheme's weights and gains."""

    def __init__(self, model: ir.Model, scheme: Scheme) -> None:
        self.model, self.scheme = model, scheme
        taken = [value.name for value in all_values(model.graph)]
        self.names = Names([*taken, *(node.name for node in model.graph)])
        bare = ir.Graph([], [], nodes=[], name=model.graph.name, opset_imports=model.opset_imports)
        self.proto = to_proto(
            ir.Model(bare, ir_version=model.ir_version, metadata_props=model.metadata_props)
        )
        self.floats: list[str] = []
        self.restored: dict[tuple[ir.Value, bool], str] = {}

    def write(self) -> onnx.ModelProto:
        graph, source = self.proto.graph, self.model.graph
        for layer in self.scheme.network.layers:
            first = len(graph.node)
            self.place(layer, [ir.serde.serialize_node(node) for node in layer.nodes])
            if layer not in self.scheme.integer:
                self.floats += [name for node in graph.node[first:] for name in node.output]
        read = {v.name for n in source if n.attributes for v in reads(n) if v not in operands(n)}
        read |= {value.name for value in source.outputs}
        for index in reversed(range(len(graph.node))):
            if read.isdisjoint(graph.node[index].output):  # Tokens that only maps stand for.
                del graph.node[index]
            else:
                read.update(graph.node[index].input)
        for name, value in source.initializers.items():
            if name in read or value.is_graph_output():
                graph.initializer.append(numpy_helper.from_array(constant(value), name))
        graph.input.extend(map(ir.serde.serialize_value, source.inputs))
        graph.output.extend(map(ir.serde.serialize_value, source.outputs))
        return self.proto

    def store(self, wish: str, data: Any) -> str:
        name = self.names.fresh(wish)
        self.proto.graph.initializer.append(numpy_helper.from_array(np.asarray(data), name))
        return name

    def add(self, op_type: str, inputs: list[str], wish: str, **attributes: Any) -> str:
        name = self.names.fresh(wish)
        self.proto.graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def name_last(self, value: ir.Value) -> None:
        self.proto.graph.node[-1].output[0] = str(value.name)

    def read(self, layer: FusedLayer, value: ir.Value) -> str:
        return str(value.name)

    def works_on_maps(self, layer: FusedLayer) -> bool:
        """Whether a layer in floats gets its tokens as a map, with the channels first."""
        return False

    def along_channels(self, layer: FusedLayer, gain: Array) -> Array:
        return gain.reshape(-1, 1, 1) if self.works_on_maps(layer) else gain

    def extend(self, nodes: list[onnx.NodeProto], new: dict[ir.Value, str]) -> None:
        renamed = {str(value.name): name for value, name in new.items()}
        for node in nodes:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
        self.proto.graph.node.extend(nodes)

    def weigh(self, layer: FusedLayer, linear: Linear, nodes: list[onnx.NodeProto]) -> None:
        weights, head = self.scheme.float_weights(layer, linear), nodes[0]
        matrix = weights.matrix
        if layer in self.scheme.integer and self.scheme.network.chip.shift_only:
            most = _BELOW_127 * self.scheme.weights[layer].grid.scale
            matrix = matrix.clip(-most, most)
        head.input[1:] = [self.store(f"{layer.name}.weight", linear.stored(matrix))]
        if not (weights.bias.any() or linear.adder or optional_operand(linear.node, 2)):
            return
        bias = self.store(f"{layer.name}.bias", weights.bias)
        if head.op_type != "MatMul":
            head.input.append(bias)
        elif linear.adder:
            nodes[1].input[:] = [head.output[0], bias]
        else:
            self.add_after(nodes, bias, f"{layer.name}.product")

    def add_after(self, nodes: list[onnx.NodeProto], added: str, wish: str) -> None:
        """Have an Add follow the first node, and take over the name of its result."""
        result, name = self.names.fresh(wish), self.names.fresh(f"{wish}.add")
        nodes.insert(1, helper.make_node("Add", [result, added], nodes[0].output, name))
        nodes[0].output[0] = result

    def place(self, layer: FusedLayer, nodes: list[onnx.NodeProto]) -> None:
        if layer.linear:
            self.weigh(layer, layer.linear, nodes)
        new = {value: self.read(layer, value) for value in layer.inputs}
        for value, gain in self.scheme.muls(layer, layer.inputs).items():
            if (key := (value, self.works_on_maps(layer))) not in self.restored:
                factor = self.store(f"{value.name}.loss", self.along_channels(layer, 1 / gain))
                self.restored[key] = self.add("Mul", [new[value], factor], f"{value.name}.true")
            new[value] = self.restored[key]
        gains = self.scheme.muls(layer, layer.outputs)
        if gains and takes_gain(layer):
            gain = gains.pop(layer.outputs[0])
            stored = operands(layer.head)[1:]
            nodes[0].input[1:] = [self.store(str(x.name), constant(x) * gain) for x in stored]
        new |= {value: self.names.fresh(f"{value.name}.plain") for value in gains}
        self.extend(nodes, new)
        for value, gain in gains.items():
            factor = self.store(f"{value.name}.gain", self.along_channels(layer, gain))
            self.add("Mul", [new[value], factor], f"{value.name}.smooth")
            self.name_last(value)
