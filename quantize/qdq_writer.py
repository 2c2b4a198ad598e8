"""Writing a scheme with Q/DQ pairs, which onnxruntime runs as the chip will."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from ..irgraph.kinds import MOVES
from ..irgraph.query import Array, constant, is_op, rank
from .float_writer import FloatWriter
from .grid import TensorGrid
from .linear import Linear
from .network import FusedLayer, is_activation
from .scheme import HALF_UP, Scheme
from .tokens import ends_unmasked_attention


class QdqWriter(FloatWriter):
    """Also rounds each tensor that the chip stores in integers."""

    def __init__(self, model: ir.Model, scheme: Scheme) -> None:
        super().__init__(model, scheme)
        self.rounded: dict[ir.Value, str] = {}
        self.integers: dict[str, list[str]] = {}  # What each DequantizeLinear of a pair reads.
        self.maps: dict[ir.Value, str] = {}
        self.turned: dict[ir.Value, str] = {}  # Tokens that have been computed as a map.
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
        if self.works_on_maps(layer):
            return self.turned[value]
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

    def works_on_maps(self, layer: FusedLayer) -> bool:
        """A compiler does not move Transposes through a gated activation between two products."""
        reads_maps = layer not in self.scheme.integer and self.turned.keys() >= set(layer.inputs)
        return reads_maps and is_activation(self.scheme.network, layer)

    def as_map(self, value: ir.Value) -> str:
        if value not in self.maps and value in self.turned and not self.scheme.is_stored(value):
            self.maps[value] = self.pair(
                self.turned[value], self.scheme.grids[value], str(value.name)
            )
        if value not in self.maps:
            name, last = str(value.name), rank(value) - 1
            name = self.add("Transpose", [name], f"{name}.turned", perm=[0, last, *range(1, last)])
            if last == 2:
                sizes = self.store(f"{value.name}.map.sizes", np.array([0, 0, 1, -1], np.int64))
                name = self.add("Reshape", [name, sizes], f"{value.name}.map")
            self.maps[value] = self.pair(name, self.scheme.grids[value], str(value.name))
        return self.maps[value]

    def as_tokens(self, name: str, value: ir.Value) -> None:
        self.turned[value] = name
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
            if self.works_on_maps(layer):
                name = self.names.fresh(f"{layer.name}.map")
                self.proto.graph.node[-1].output[0] = name
                self.as_tokens(name, layer.outputs[0])
                self.name_last(layer.outputs[0])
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
