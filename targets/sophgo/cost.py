"""The time of a node on a Sophgo TPU, as TPU-MLIR estimates it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ...irgraph.kinds import (
    ARITHMETIC,
    POOLS,
    RECURRENT,
    REDUCTIONS,
    RESHAPES,
    UNARY,
    WEIGHTED,
    operators,
)
from ...irgraph.query import (
    Shape,
    axis_of,
    is_constant,
    is_op,
    operand,
    operands,
    producer,
    rank,
    shape,
)
from ...irgraph.views import Conv, Pool, Resize, Window, permutation, softmax_axes
from ...rewrite import fusions
from ...rewrite.cost import Convolution, CostModel, computed_shapes, steps
from ...rewrite.fusions import Epilogue

_LANES = 64
_GLOBAL_POOLS = operators("GlobalAveragePool GlobalMaxPool")
# Layers that the compiler chains in its local memory. The others read and write main memory.
_LOCAL = (UNARY | ARITHMETIC | POOLS | _GLOBAL_POOLS | fusions.NORMS) | operators(
    "BatchNormalization Conv ConvTranspose Max Min Pow PRelu"
)
_ALWAYS_FLOAT = (REDUCTIONS | RECURRENT | fusions.NORMS) | operators(
    "ArgMax ArgMin Gather LogSoftmax LRN Softmax"
)
_FUSED_INTO: dict[Epilogue | None, frozenset[str]] = {
    Epilogue.RECTIFIER: operators("Add Conv ConvTranspose Gemm"),
    Epilogue.SCALING: WEIGHTED,
}
_MOST_INT8_TAPS = 225  # Of a pool.
_SHORTEST_BURST = 8  # A Transpose that ends in a shorter axis moves one element a cycle.
_FEW_ROWS = 128  # A MatMul with fewer takes twice as long for each.


class Arithmetic(NamedTuple):
    """The cycles of one precision. A lane holds one channel, and works through its pixels."""

    element_bytes: int
    pictures: int  # Stored side by side, so that fewer take as long and as much room.
    weight_bytes: int
    pixels: int  # That one step of a Conv computes.
    inputs: int  # The channels that it reads.
    channels: int  # A Conv whose inputs are no multiple of this takes `ragged_steps` more a tap.
    ragged_steps: int
    depthwise_steps: int  # For each tap.
    closing_steps: int
    # Cycles for each pixel.
    curve: float
    ramp: float  # HardSigmoid and HardSwish.
    sum: float
    product: float
    scaling: float
    pool: float  # For each pixel that is read.


@dataclass(frozen=True, kw_only=True)
class SophgoCost(CostModel):
    """Maps stay on the chip from one Conv or element-wise layer to the next."""

    megahertz: float
    bytes_per_cycle: float
    in_int8: Arithmetic
    in_float: Arithmetic
    # Whether products of tensors and large pools stay in float, and take one row at a time.
    has_few_int8_layers: bool
    # Cycles for each pixel of a lane.
    to_int8: float = 1.4
    to_float: float = 0.8
    norm: float = 3.3
    softmax: float = 14
    max_stride: int = 15
    max_dilation: int = 15
    dilation_surplus: float = 5

    def lanes(self, precision: str) -> int:
        """How many filters run at once."""
        return _LANES

    def _conv(self, conv: Convolution, precision: str) -> float:
        return max(self._conv_cycles(conv, self._arithmetic(precision))) / self.megahertz

    def _cast(self, sizes: Shape) -> float:
        return _per_lane(sizes) * (self.to_int8 + self.to_float) / 2 / self.megahertz

    def _arithmetic(self, precision: str) -> Arithmetic:
        return self.in_int8 if precision == "int8" else self.in_float

    def _conv_cycles(self, conv: Convolution, unit: Arithmetic) -> tuple[float, float]:
        """Those of the arithmetic, and those of reading the weights."""
        taps = self._taps(conv.window)
        if conv.is_depthwise:
            rounds = steps(conv.filters, _LANES) * (taps * unit.depthwise_steps + 4)
        else:
            per_tap = steps(conv.depth, unit.inputs)
            per_tap += unit.ragged_steps if conv.depth % unit.channels else 0
            rounds = conv.group * steps(conv.filters // conv.group, _LANES)
            rounds *= taps * per_tap + unit.closing_steps
        rounds *= steps(conv.source[0], unit.pictures) * steps(self._pixels(conv), unit.pixels)
        return rounds, conv.weights * unit.weight_bytes / self.bytes_per_cycle

    def _transfer(self, sizes: Shape, unit: Arithmetic) -> float:
        pictures = steps(math.prod(sizes[:1]), unit.pictures) * unit.pictures
        return pictures * math.prod(sizes[1:]) * unit.element_bytes / self.bytes_per_cycle

    def _node(self, node: ir.Node, precision: str) -> float:
        if fusions.is_absorbed(node) or self._is_folded(node):
            return 0
        unit = self._unit_of(node, precision)
        is_local = self._is_local(node)
        casts = stored = loaded = 0.0
        inputs = [fusions.argument_of(node)] if fusions.is_curve(node) else operands(node)
        for x in dict.fromkeys(value for value in inputs if not is_constant(value)):
            source = x.producer()
            theirs = self.in_float if source is None else self._unit_of(source, precision)
            is_on_chip = source is not None and self._is_local(source)
            if theirs is not unit:
                casts += _per_lane(shape(x)) * (
                    self.to_int8 if unit is self.in_int8 else self.to_float
                )
                if not is_on_chip:
                    loaded += self._transfer(shape(x), theirs)
                is_on_chip, theirs = True, unit
            if is_on_chip and not is_local:
                stored += self._transfer(shape(x), theirs)
            elif is_local and is_op(source, *RESHAPES) and not is_on_chip:
                stored += self._transfer(shape(x), theirs)  # The chain waits for all of it.
            elif is_local and not is_on_chip:
                loaded += self._transfer(shape(x), theirs)
        computing, moving = self._cycles(node, unit)
        # A chain of local layers loads its next rows while it computes.
        cycles = max(computing + casts, moving + loaded) if is_local else computing + moving
        return (cycles + stored + (0 if is_local else casts + loaded)) / self.megahertz

    def _output(self, value: ir.Value, precision: str) -> float:
        source, sizes = value.producer(), shape(value)
        if source is None:
            return 0
        cycles = self._transfer(sizes, self.in_float)
        if self._unit_of(source, precision) is self.in_float:
            return cycles * self._is_local(source) / self.megahertz
        return (cycles + _per_lane(sizes) * self.to_float) / self.megahertz

    def _is_folded(self, node: ir.Node) -> bool:
        """Whether the compiler puts the node into the layer before it."""
        hosts = _FUSED_INTO.get(fusions.epilogue_of(node))
        if not hosts or is_op(node, "LeakyRelu", "PRelu"):
            return False
        return any(producer(x, *hosts) for x in node.inputs)

    def _is_local(self, node: ir.Node) -> bool:
        if is_op(node, "Add") and fusions.is_scaling(node) and self._is_folded(node):
            return not any(producer(x, "Gemm", "MatMul") for x in node.inputs)
        if is_op(node, "Concat"):
            return axis_of(node) == 1 and rank(node.outputs[0]) == 4
        if is_op(node, "Resize"):
            return not self._stays_float(node)
        return node.op_type in _LOCAL or fusions.is_spatial_mean(node)

    def _unit_of(self, node: ir.Node, precision: str) -> Arithmetic:
        """The arithmetic that the node runs in. An INT8 build leaves some layers in float."""
        if precision != "int8":
            return self.in_float
        source: ir.Node | None = node
        while source is not None and is_op(source, *RESHAPES):
            source = operand(source).producer()
        return self.in_float if source is None or self._stays_float(source) else self.in_int8

    def _stays_float(self, node: ir.Node) -> bool:
        is_strict = self.has_few_int8_layers
        if is_op(node, "MatMul"):
            return is_strict and (
                not is_constant(node.inputs[1]) or shape(node.inputs[0])[1:-1] > (1,)
            )
        if is_op(node, "Conv"):
            conv = Conv.of(node)
            return max(conv.window.strides) > self.max_stride or not is_constant(node.inputs[1])
        if is_op(node, "GlobalMaxPool") or fusions.is_spatial_mean(node):
            return is_strict and math.prod(shape(node.inputs[0])[2:]) > _MOST_INT8_TAPS
        if node.op_type in POOLS:
            return is_strict and math.prod(Pool.of(node).window.kernel) > _MOST_INT8_TAPS
        if is_op(node, "Resize"):
            resize = Resize.of(node)
            return resize.mode != "nearest" or any(s != int(s) for s in resize.scales)
        if is_op(node, "Concat"):
            return any(map(is_constant, node.inputs))
        return node.op_type in _ALWAYS_FLOAT or (
            is_op(node, "Div") and not is_constant(node.inputs[1])
        )

    def _cycles(self, node: ir.Node, unit: Arithmetic) -> tuple[float, float]:
        """Those of the node's arithmetic, and those of the transfers that are its own."""
        output, sources = shape(node.outputs[0]), computed_shapes(node)
        pixels, moved = _per_lane(output), self._transfer(output, unit)
        if is_op(node, "Conv", "ConvTranspose"):
            return self._conv_cycles(Convolution.of(node), unit)
        if is_op(node, "MatMul", "Gemm"):
            return self._product_cycles(node, unit)
        if node.op_type in RECURRENT:
            weights = math.prod(shape(node.inputs[1])) + math.prod(shape(node.inputs[2]))
            return sources[0][0] * weights / _LANES, 0
        if node.op_type in RESHAPES:
            regroups = unit.pictures > 1 and sources[0][:1] != output[:1]
            return 0, regroups * (moved + self._transfer(sources[0], unit))
        if is_op(node, "Transpose"):
            order = [axis for axis in permutation(node) if sources[0][axis] > 1]
            if order and order[-1] != max(order) and sources[0][order[-1]] < _SHORTEST_BURST:
                return 0, max(math.prod(output), 3.4 * moved)
            order = [sorted(order).index(axis) for axis in order]
            return 0, (3.4 if order[-2:] == [len(order) - 1, len(order) - 2] else 2) * moved
        if is_op(node, "Softmax", "LogSoftmax"):
            axes = softmax_axes(node)
            outer, inner = math.prod(output[: axes[0]]), math.prod(output[axes[-1] + 1 :])
            if inner == 1:
                return math.prod(output) * self.softmax / min(_LANES, outer) * 2, 3 * moved
            # The lanes take the outer axes, and then the inner ones for as long as they halve.
            return math.prod(output) * self.softmax / min(_LANES, outer * (inner & -inner)), moved
        if fusions.is_norm(node):
            # A LayerNorm's scale and bias are layers of their own, with one token to a lane.
            has_weights = is_op(node, "LayerNormalization") and len(operands(node)) > 2
            return pixels * self.norm + has_weights * 4 * moved, 0
        if is_op(node, "MaxPool"):
            return pixels * math.prod(Pool.of(node).window.kernel) / unit.pixels, 0
        if node.op_type in POOLS | _GLOBAL_POOLS | REDUCTIONS:
            return _per_lane(sources[0]) * unit.pool, 0
        if is_op(node, "Concat", "Resize") and self._is_local(node):
            return 0, moved / 3
        if not self._is_local(node):
            return 0, 2 * sum(self._transfer(shape(value), unit) for value in node.outputs)
        if is_op(node, "HardSigmoid", "HardSwish", "Clip") and fusions.is_curve(node):
            return pixels * unit.ramp, 0
        if fusions.is_curve(node):
            return pixels * unit.curve, 0
        if len(sources) == 1:
            return pixels * unit.scaling, 0
        return pixels * (unit.sum if is_op(node, "Add", "Sub") else unit.product), 0

    def _product_cycles(self, node: ir.Node, unit: Arithmetic) -> tuple[float, float]:
        """A MatMul takes one row at a time, with its columns across the lanes."""
        output, (left, right) = shape(node.outputs[0]), map(shape, node.inputs[:2])
        rows, columns = math.prod(output[:-1]), math.prod(output[-1:])
        depth = math.prod(left) // max(rows, 1) if is_op(node, "Gemm") else left[-1]
        rounds = rows * steps(columns, _LANES * unit.pixels) * (depth + 6)
        if not self.has_few_int8_layers:
            tokens = Convolution((1, depth, rows), columns, Window.plain((1,)))
            rounds = round(self._conv_cycles(tokens, unit)[0])
        elif rank(node.outputs[0]) > 2 and output[-2] < _FEW_ROWS:
            rounds *= 2
        weight_bytes = unit.weight_bytes if is_constant(node.inputs[1]) else unit.element_bytes
        moved = (math.prod(left) + math.prod(output)) * unit.element_bytes
        moved += math.prod(right) * weight_bytes
        return max(rounds - moved / self.bytes_per_cycle, 0), moved / self.bytes_per_cycle


def _per_lane(sizes: Shape) -> int:
    """The elements that the busiest lane holds."""
    if len(sizes) < 2:
        return math.prod(sizes)
    return sizes[0] * steps(sizes[1], _LANES) * math.prod(sizes[2:])
