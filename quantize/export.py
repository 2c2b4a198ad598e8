"""Writing a scheme as ONNX: with Q/DQ pairs, or in floats that already lie on the chip's grids."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from ..frontend.normalization import Normalization
from ..frontend.onnx_file import read_onnx
from ..irgraph.kinds import MOVES
from ..irgraph.names import Names, all_values
from ..irgraph.query import Array, constant, is_op, operands, optional_operand, rank, reads
from ..irgraph.store import to_proto
from ..verify.models import Runnable
from .grid import TensorGrid
from .linear import Linear
from .network import FusedLayer
from .ranges import Table
from .scheme import HALF_UP, Scheme
from .smoothing import takes_gain
from .tokens import ends_unmasked_attention

# A shift-only compiler takes a weight of exactly 127 steps for one too many, and shifts less.
_BELOW_127 = 126.9


class FloatForm(NamedTuple):
    """A scheme as a float model, and the results of its nodes that run in floats."""

    model: onnx.ModelProto
    floats: list[str]


@dataclass(eq=False)
class Quantized:
    """A scheme in the forms that leave the quantiser."""

    model: onnx.ModelProto
    table: Table
    spans: dict[str, tuple[float, float]]
    has_integers: bool
    is_folded: bool  # Whether the float form applies the mean and std itself.
    _make_float_form: Callable[[], FloatForm]

    @classmethod
    def of(
        cls, model: ir.Model, scheme: Scheme, table: Table, folded: Mapping[str, Normalization]
    ) -> Quantized:
        """`model` has the mean and std of the `folded` inputs in it, and takes raw values."""

        def float_form() -> FloatForm:
            writer = _Writer(model, scheme)
            return FloatForm(writer.write(), writer.floats)

        in_int16 = scheme.int16_grids()
        spans = {str(value.name): grid.span for value, grid in (scheme.grids | in_int16).items()}
        for layer in scheme.network.layers:
            if layer.cap is not None and len(layer.nodes) > 1 and layer.name in spans:
                # For a compiler that keeps the Relu apart.
                spans[str(layer.nodes[-2].outputs[0].name)] = spans[layer.name]
        paired = qdq_model(model, scheme)
        _take_normalized(paired.graph, folded)
        return cls(paired, table, spans, bool(scheme.integer or in_int16), bool(folded), float_form)

    def in_floats(self) -> onnx.ModelProto:
        """For a compiler that takes `spans` and `floats` beside a float model."""
        return self._float_form.model

    @property
    def floats(self) -> list[str]:
        """The results of that model's nodes that run in floats."""
        return self._float_form.floats

    @cached_property
    def _float_form(self) -> FloatForm:
        return self._make_float_form()

    def runnable(self) -> Runnable:
        """The Q/DQ model, to be run."""
        return Runnable(lambda: read_onnx(self.model).model, self.model)


def float_model(model: ir.Model, scheme: Scheme) -> onnx.ModelProto:
    """The graph with the scheme's weights. Rounding them by the chip's rule changes nothing."""
    return _Writer(model, scheme).write()


def qdq_model(model: ir.Model, scheme: Scheme) -> onnx.ModelProto:
    """The graph that computes in onnxruntime what the chip will."""
    return _QdqWriter(model, scheme).write()


def _take_normalized(graph: onnx.GraphProto, folded: Mapping[str, Normalization]) -> None:
    """The Q/DQ model has the original's inputs, so it first makes raw values of them again."""
    taken = [name for node in graph.node for name in (node.name, *node.input, *node.output)]
    names = Names(taken)
    for name, by in folded.items():
        std, mean, wide, raw = (names.fresh(f"{name}.{x}") for x in ("std", "mean", "wide", "raw"))
        for node in graph.node:
            node.input[:] = [raw if each == name else each for each in node.input]
        graph.initializer.extend(
            map(numpy_helper.from_array, (by.std.astype("f4"), by.mean.astype("f4")), (std, mean))
        )
        graph.node.insert(0, helper.make_node("Add", [wide, mean], [raw], raw))
        graph.node.insert(0, helper.make_node("Mul", [name, std], [wide], wide))


class _Writer:
    def __init__(self, model: ir.Model, scheme: Scheme) -> None:
        self.model, self.scheme = model, scheme
        taken = [value.name for value in all_values(model.graph)]
        self.names = Names([*taken, *(node.name for node in model.graph)])
        bare = ir.Graph([], [], nodes=[], name=model.graph.name, opset_imports=model.opset_imports)
        self.proto = to_proto(
            ir.Model(bare, ir_version=model.ir_version, metadata_props=model.metadata_props)
        )
        self.floats: list[str] = []
        self.restored: dict[ir.Value, str] = {}

    def write(self) -> onnx.ModelProto:
        graph, source = self.proto.graph, self.model.graph
        for layer in self.scheme.network.layers:
            first = len(graph.node)
            self.place(layer, [ir.serde.serialize_node(node) for node in layer.nodes])
            if layer not in self.scheme.integer:
                self.floats += [name for node in graph.node[first:] for name in node.output]
        read = {name for node in graph.node for name in node.input}
        read |= {v.name for n in source if n.attributes for v in reads(n) if v not in operands(n)}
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
            if value not in self.restored:
                factor = self.store(f"{value.name}.loss", 1 / gain)
                self.restored[value] = self.add("Mul", [new[value], factor], f"{value.name}.true")
            new[value] = self.restored[value]
        gains = self.scheme.muls(layer, layer.outputs)
        if gains and takes_gain(layer):
            gain = gains.pop(layer.outputs[0])
            stored = operands(layer.head)[1:]
            nodes[0].input[1:] = [self.store(str(x.name), constant(x) * gain) for x in stored]
        new |= {value: self.names.fresh(f"{value.name}.plain") for value in gains}
        self.extend(nodes, new)
        for value, gain in gains.items():
            factor = self.store(f"{value.name}.gain", gain)
            self.add("Mul", [new[value], factor], f"{value.name}.smooth")
            self.name_last(value)


class _QdqWriter(_Writer):
    def __init__(self, model: ir.Model, scheme: Scheme) -> None:
        super().__init__(model, scheme)
        self.rounded: dict[ir.Value, str] = {}
        self.integers: dict[str, list[str]] = {}  # What each DequantizeLinear of a pair reads.
        self.maps: dict[ir.Value, str] = {}
        self.in_int16 = scheme.int16_grids()

    def dequantized(
        self, wish: str, whole: Array, scale: Array, zero: int, axis: int | None
    ) -> str:
        scale = scale.ravel() if scale.size > 1 else scale.reshape(())
        parts = {"integers": whole, "scale": scale, "zero": np.full(scale.shape, zero, whole.dtype)}
        inputs = [self.store(f"{wish}.{part}", data) for part, data in parts.items()]
        return self.add("DequantizeLinear", inputs, wish, axis=axis if scale.ndim else None)

    def weigh_in_integers(
        self, layer: FusedLayer, linear: Linear, nodes: list[onnx.NodeProto]
    ) -> None:
        chip, weights, head = self.scheme.network.chip, self.scheme.weights[layer], nodes[0]
        # On AVX2, onnxruntime's fused kernels saturate for signed weights, and not for unsigned.
        zero = weights.grid.zero_point if chip.weight_zero_points else 128
        whole, axis = linear.stored((weights.matrix + zero).astype(np.uint8)), linear.stored_axis
        if head.op_type == "MatMul":
            head.op_type, head.output[0] = "Gemm", str(linear.last.outputs[0].name)
            nodes[1:] = map(ir.serde.serialize_node, layer.epilogue)
        if self.is_map(layer):
            head.op_type, whole, axis = "Conv", whole.T[:, :, None, None], 0
            head.attribute.append(helper.make_attribute("kernel_shape", [1, 1]))
        head.input[1:] = [
            self.dequantized(f"{layer.name}.weight", whole, weights.grid.scale, zero, axis),
            self.dequantized(f"{layer.name}.bias", weights.bias, weights.bias_scale, 0, 0),
        ]
        if chip.rounds_half_up:  # Not in the bias, whose scale onnxruntime's fused kernels assume.
            tie = self.store(f"{layer.name}.tie", self.scheme.tie_break(layer))
            self.add_after(nodes, tie, f"{layer.name}.sum")

    def pair(self, source: str, grid: TensorGrid, wish: str) -> str:
        settings = [
            self.store(f"{wish}.scale", np.float32(grid.scale)),
            self.store(f"{wish}.zero", np.array(grid.zero_point, grid.dtype)),
        ]
        whole = self.add("QuantizeLinear", [source, *settings], f"{wish}.integers")
        name = self.add("DequantizeLinear", [whole, *settings], f"{wish}.rounded")
        self.integers[name] = [whole, *settings]
        return name

    def read(self, layer: FusedLayer, value: ir.Value) -> str:
        name = str(value.name)
        if self.scheme.rounds(layer, value):
            if value not in self.rounded:
                self.rounded[value] = self.pair(name, self.scheme.grids[value], name)
            name = self.rounded[value]
        if layer not in self.scheme.integer and name in self.integers and self.is_shared(value):
            # RKNN fails on a DequantizeLinear that layers of both kinds read.
            name = self.add("DequantizeLinear", self.integers[name], f"{value.name}.rounded")
        if layer.linear and layer not in self.scheme.integer and self.follows_pair(value):
            # onnxruntime's defaults quantise the weights of a layer that stands between two pairs.
            name = self.add("Concat", [name], f"{value.name}.float", axis=0)
        return name

    def is_shared(self, value: ir.Value) -> bool:
        return not self.scheme.integer.isdisjoint(self.scheme.network.readers[value])

    def follows_pair(self, value: ir.Value) -> bool:
        """onnxruntime carries a pair through layers that only move numbers."""
        while not self.scheme.is_stored(value) and value not in self.scheme.pictures:
            maker = self.scheme.network.maker.get(value)
            if maker is None or not is_op(maker.head, *MOVES, "MaxPool") or not maker.inputs:
                return False
            value = maker.inputs[0]
        return True

    def is_map(self, layer: FusedLayer) -> bool:
        """Whether the layer is a product over tokens, which is written as the Conv that runs it.

        A compiler obeys the pairs of a Conv. Around a MatMul they stop its fusions, or crash it.
        """
        is_product = layer in self.scheme.integer and is_op(layer.head, "MatMul")
        return is_product and rank(layer.inputs[0]) > 2

    def as_map(self, value: ir.Value) -> str:
        if value not in self.maps:
            name, last = str(value.name), rank(value) - 1
            name = self.add("Transpose", [name], f"{name}.turned", perm=[0, last, *range(1, last)])
            if last == 2:
                sizes = self.store(f"{value.name}.map.sizes", np.array([0, 0, 1, -1], np.int64))
                name = self.add("Reshape", [name, sizes], f"{value.name}.map")
            self.maps[value] = self.pair(name, self.scheme.grids[value], str(value.name))
        return self.maps[value]

    def as_tokens(self, name: str, value: ir.Value) -> None:
        if rank(value) == 3:
            sizes = self.store(f"{value.name}.row.sizes", np.array([0, 0, -1], np.int64))
            name = self.add("Reshape", [name, sizes], f"{value.name}.row")
        self.add("Transpose", [name], f"{value.name}.tokens", perm=[0, *range(2, rank(value)), 1])

    def rescaled(self, value: ir.Value, multiplier: float, layer: FusedLayer) -> str:
        grids, name = self.scheme.grids, self.read(layer, value)
        steps = {
            "Mul": multiplier / grids[value].scale,
            "Add": HALF_UP,
            "Floor": None,
            "Div": 1 / grids[layer.outputs[0]].scale,
        }
        for op_type, number in steps.items():
            wish = f"{layer.name}.operand.{op_type.lower()}"
            by = [] if number is None else [self.store(f"{wish}.by", np.float32(number))]
            name = self.add(op_type, [name, *by], wish)
        return name

    def place(self, layer: FusedLayer, nodes: list[onnx.NodeProto]) -> None:
        scheme = self.scheme
        if layer not in scheme.integer:
            if ends_unmasked_attention(layer.nodes[-1]):
                # Between two conversions, RKNN makes such attention half INT8, and then crashes.
                result, name = (
                    self.names.fresh(f"{layer.name}.mixed"),
                    self.names.fresh(f"{layer.name}.keep"),
                )
                nodes.append(
                    helper.make_node("LeakyRelu", [result], nodes[-1].output, name, alpha=1.0)
                )
                nodes[-2].output[0] = result
            super().place(layer, nodes)
            for value in filter(self.in_int16.__contains__, layer.outputs):
                self.round_to_int16(value)
            return
        if layer.linear:
            self.weigh_in_integers(layer, layer.linear, nodes)
        is_map = self.is_map(layer)
        new = {v: self.as_map(v) if is_map else self.read(layer, v) for v in layer.inputs}
        new |= {v: self.rescaled(v, by, layer) for v, by in scheme.multipliers(layer).items()}
        for value, grid in scheme.constant_grids(layer).items():
            whole = np.rint(grid.round(constant(value)) / grid.scale) + grid.zero_point
            settings = np.array(grid.scale, np.float32), grid.zero_point, None
            new[value] = self.dequantized(str(value.name), whole.astype(grid.dtype), *settings)
        paired = [value for value in layer.outputs if is_map or not self.only_maps_read(value)]
        new |= {value: self.names.fresh(f"{value.name}.exact") for value in paired}
        self.extend(nodes, new)
        for value in paired:
            name = self.pair(new[value], scheme.grids[value], str(value.name))
            if is_map:
                self.as_tokens(name, value)
            else:
                self.integers[str(value.name)] = self.integers[name]
            self.name_last(value)

    def round_to_int16(self, value: ir.Value) -> None:
        """By arithmetic, since QuantizeLinear has 16 bits only from opset 21."""
        grid, name = self.in_int16[value], self.names.fresh(f"{value.name}.exact")
        maker = next(x for x in reversed(self.proto.graph.node) if value.name in x.output)
        maker.output[list(maker.output).index(str(value.name))] = name
        scale = (grid.scale,)
        for op_type, numbers in (
            ("Div", scale),
            ("Round", ()),
            ("Clip", grid.steps),
            ("Mul", scale),
        ):
            wish = f"{value.name}.{op_type.lower()}"
            by = [self.store(f"{wish}.by", np.float32(x)) for x in numbers]
            name = self.add(op_type, [name, *by], wish)
        self.name_last(value)

    def only_maps_read(self, value: ir.Value) -> bool:
        """Those have a pair of their own, and one before it would keep the Transposes in."""
        readers = self.scheme.network.readers[value]
        return not value.is_graph_output() and all(map(self.is_map, readers))
