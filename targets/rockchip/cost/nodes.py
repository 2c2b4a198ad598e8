"""The time of a node on a Rockchip NPU: what RKNN's compiler makes of it, at a board's rates."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ....irgraph.kinds import ARITHMETIC, POOLS, RECURRENT, REDUCTIONS, RESHAPES
from ....irgraph.pictures import turns_picture
from ....irgraph.query import (
    Shape,
    argument,
    is_constant,
    is_op,
    operand,
    operands,
    rank,
    readers,
    shape,
)
from ....irgraph.views import Pool, Resize, Window, slice_ranges
from ....rewrite import fusions
from ....rewrite.cost import Convolution, CostModel, CpuRates, steps
from ....rewrite.fusions import Epilogue
from .channels import (
    as_map,
    channels_of,
    is_shuffle,
    kept_channels,
    reshaped_for_concat,
    weights_of_concat,
)
from .load import (
    Lanes,
    Load,
    Rates,
    convolving,
    kilobytes,
    moving,
    stored_channels,
    with_lookup,
    with_operand,
)

_POOL_TAPS = 7  # A global average runs as depthwise Convs of this size.
# A dilated Conv on more channels is cut into pieces, which take this much longer together.
_DEEPEST_DILATED, _DILATED_SURPLUS = 192, 2.4
_LONGEST_EPILOGUE = 8  # Nodes between a Conv and the last that is fused into it.


class _FusedConv(NamedTuple):
    """A Conv with what has been fused into it so far."""

    load: Load
    output: Shape
    is_dense: bool
    is_activated: bool = False
    is_summed: bool = False


def gather_rate(picked: int, rates: CpuRates) -> float:
    """Nanoseconds for each element, where an index picks so many. A row is copied whole."""
    return rates.gather if picked <= 1 else rates.gather / picked + rates.copy


def _width(precision: str) -> int:
    return 1 if precision == "int8" else 2


def _rereading(pool: ir.Node) -> float:
    """Windows that overlap read a pixel again. Four timings of 5x5 windows give about this root."""
    if pool.op_type not in POOLS:
        return 1
    window = Pool.of(pool).window
    return float(max(math.prod(window.kernel) / math.prod(window.strides), 1) ** 0.25)


def _planar(sizes: Shape) -> Shape:
    """A signal or a volume as a map."""
    return (*sizes[:2], math.prod(sizes[2:-1]), sizes[-1])


@dataclass(frozen=True, kw_only=True)
class RockchipCost(CostModel):
    """Every layer reads its inputs from memory and writes its result there."""

    rates: Rates
    output_rate: float  # Microseconds for each kilobyte that goes to the host.
    int8_lanes: Lanes
    float_lanes: Lanes
    cpu_operators: frozenset[str] = frozenset()
    channel_group: int = stored_channels(1)
    max_stride: int = 7
    max_dilation: int = 31
    dilation_surplus: float = 1.5

    def lanes(self, precision: str) -> int:
        """How many filters run at once."""
        return self._lanes(_width(precision)).filters

    def _conv(self, conv: Convolution, precision: str) -> float:
        """A Conv with groups runs as a Split, a Conv for each, and a Concat."""
        width, time = _width(precision), self.rates.microseconds
        if self._is_one_layer(conv):
            return time(self._conv_load(conv, width))
        if conv.depth < stored_channels(width):  # The compiler joins such narrow groups itself.
            return self._conv(conv._replace(group=1), precision)
        source, output = _planar(conv.source), _planar(conv.output)
        part = (conv.source[0], conv.depth, *conv.source[2:])
        each = self._conv_load(Convolution(part, conv.filters // conv.group, conv.window), width)
        copies = time(moving(width, source, source)) + time(moving(width, output, output))
        return conv.group * time(each) + copies

    def _is_shared(self, node: ir.Node) -> bool:
        """A Conv is, unless its activation needs a table. Attention, pools and copies are not."""
        if is_op(node, "Conv"):
            return not any(map(fusions.is_curve, readers(node.outputs[0])))
        return fusions.epilogue_of(node) not in (None, Epilogue.CURVE)

    def _cast(self, sizes: Shape) -> float:
        return self.rates.microseconds(with_operand(moving(1, sizes), sizes, 2))

    def _lanes(self, width: int) -> Lanes:
        return self.int8_lanes if width == 1 else self.float_lanes

    def _is_one_layer(self, conv: Convolution) -> bool:
        return conv.group == 1 or conv.depth == 1

    def _conv_load(self, conv: Convolution, width: int) -> Load:
        depth = 0 if conv.is_depthwise else conv.source[1]
        sizes = _planar(conv.source), _planar(conv.output)
        taps, pixels = self._taps(conv.window), self._pixels(conv)
        if max(conv.window.dilations) > 1 and depth > _DEEPEST_DILATED:
            taps = math.prod(conv.window.kernel) * _DILATED_SURPLUS
        return convolving(*sizes, taps, pixels, depth, width, self._lanes(width))

    def _node(self, node: ir.Node, precision: str) -> float:
        width, time = _width(precision), self.rates.microseconds
        if fusions.is_absorbed(node) or turns_picture(node):
            return 0
        if (layer := self._own_layer(node, width)) is not None:
            return time(layer.load) + self._turning(node, width)
        if (fused := self._fused(node, width)) is not None:
            return time(fused[1].load) - time(fused[0].load)
        elements = math.prod(shape(node.outputs[0]))
        if not fusions.is_norm(node) and (rate := self._cpu_rate(node, width)):
            return rate * elements / 1000
        if is_op(node, "Conv", "ConvTranspose"):
            return self._conv(Convolution.of(node), precision)
        if fusions.is_spatial_mean(node):
            return self._global_average(shape(node.inputs[0]), precision)
        if node.op_type in RECURRENT:
            return self._recurrence(node, width)
        load = self._load(node, width)
        if load is None:
            return 0
        # Slices of one tensor become one Split.
        cuts = readers(operand(node), "Slice") if is_op(node, "Slice") else [node]
        is_first = next((each for each in cuts if each.graph is node.graph), node) is node
        return time(load) - self.rates.layer * (not is_first) + self._turning(node, width)

    def _output(self, value: ir.Value, precision: str) -> float:
        width, sizes = _width(precision), shape(value)
        lane, thousands = stored_channels(width), math.prod(sizes) / 1000
        time = self.output_rate * kilobytes(sizes, width)
        channels = channels_of(value, lane)
        if len(sizes) > 2 and channels[-1:] not in ((1,), ()) and math.prod(sizes) > max(sizes):
            time += self.rates.microseconds(Load(transposed=thousands))
        return time + (len(sizes) != 4) * self.rates.load.reshaped * thousands

    def _own_layer(self, node: ir.Node, width: int) -> _FusedConv | None:
        """The node as a single Conv, if that is what it runs as."""
        output = shape(node.outputs[0])
        if is_op(node, "Conv", "ConvTranspose"):
            conv = Convolution.of(node)
            if not self._is_one_layer(conv):
                return None
        elif is_op(node, "DepthToSpace"):
            block = (argument(node, "blocksize"),) * 2
            conv = Convolution.spreading(shape(node.inputs[0])[1], output, block)
        elif is_shuffle(node):  # The compiler writes it as a one-hot Conv.
            channels = output[1] * output[2]
            conv = Convolution((output[0], channels, *output[3:]), channels, Window.plain((1, 1)))
        elif is_op(node, "MatMul", "Gemm") and is_constant(node.inputs[1]) and output:
            rows = math.prod(output[:-1])
            source = (1, math.prod(shape(node.inputs[0])) // rows, 1, rows)
            conv = Convolution(source, output[-1], Window.plain((1, 1)))
        else:
            return None
        load = self._conv_load(conv, width)
        if is_op(node, "ConvTranspose", "DepthToSpace"):  # The zeros are not read.
            surplus = kilobytes(_planar(conv.source), width)
            load = load._replace(moved_kb=max(load.moved_kb - surplus, 0))
            load = with_operand(load, _planar(shape(node.inputs[0])), width)
        return _FusedConv(load, _planar(conv.output), not conv.is_depthwise)

    def _layer_of(self, value: ir.Value, width: int, reach: int) -> _FusedConv | None:
        """The Conv that writes this tensor, through whatever is fused into it."""
        node = value.producer()
        if node is None or not reach:
            return None
        if fusions.is_absorbed(node):
            return None
        fused = self._fused(node, width, reach - 1)
        return self._own_layer(node, width) if fused is None else fused[1]

    def _fused(
        self, node: ir.Node, width: int, reach: int = _LONGEST_EPILOGUE
    ) -> tuple[_FusedConv, _FusedConv] | None:
        """The Conv that the node is fused into, without it and with it."""
        if (kind := fusions.epilogue_of(node)) is None:
            return None
        is_curve = kind is Epilogue.CURVE
        for x in [fusions.argument_of(node)] if is_curve else operands(node):
            if is_constant(x) or shape(x) != shape(node.outputs[0]):
                continue
            layer = self._layer_of(x, width, reach)
            if layer is None or not fusions.is_private(x, node):
                continue
            if kind is Epilogue.SUM:
                if layer.is_dense and not layer.is_summed and not layer.load.looked_up_kb:
                    load = with_operand(layer.load, layer.output, width)
                    return layer, layer._replace(load=load, is_summed=True)
            elif not layer.is_activated and (not layer.is_summed or is_op(node, "Relu")):
                load = with_lookup(layer.load, layer.output, width) if is_curve else layer.load
                return layer, layer._replace(load=load, is_activated=kind is not Epilogue.SCALING)
        return None

    def _cpu_rate(self, node: ir.Node, width: int) -> float:
        """Nanoseconds for each element if the node runs on the CPU, and else zero."""
        if is_op(node, "Gather") and not is_constant(node.inputs[1]):
            picked = math.prod(shape(node.outputs[0])) // math.prod(shape(node.inputs[1]))
            return gather_rate(picked, self.cpu_rates)
        if is_op(node, "Resize"):
            resize = Resize.of(node)
            is_whole = all(scale == int(scale) for scale in resize.scales)
            is_native = is_whole and resize.coordinates != "align_corners"
            return 0 if is_native else self.cpu_rates.copy
        if is_op(node, "Slice"):
            on_cpu = any(len(part) > 1 and part.step != 1 for part in slice_ranges(node))
        elif is_op(node, "AveragePool"):
            pool = Pool.of(node)
            on_cpu = pool.overhangs or (any(pool.window.pads) and not pool.counts_padding)
        elif is_op(node, "Div", "Sqrt"):
            on_cpu = width == 1 and not is_constant(node.inputs[-1])
        else:
            on_cpu = node.op_type in self.cpu_operators
        return self.cpu_rates.other * on_cpu

    def _global_average(self, sizes: Shape, precision: str) -> float:
        time, sizes = 0.0, _planar(sizes)
        while math.prod(sizes[2:]) > 1:
            kernel = tuple(min(size, _POOL_TAPS) for size in sizes[2:])
            output = tuple(steps(size, taps) for size, taps in zip(sizes[2:], kernel))
            window = Window.plain(kernel, kernel).covering(sizes[2:], output)
            time += self._conv(Convolution(sizes, sizes[1], window, sizes[1]), precision)
            sizes = (*sizes[:2], *output)
        return time

    def _recurrence(self, node: ir.Node, width: int) -> float:
        """No board timing of these is published. Each step is taken to read its own weights."""
        length, inward, onward = shape(node.inputs[0])[0], *map(shape, node.inputs[1:3])
        weights = math.prod(inward) + length * math.prod(onward) / 2
        return self.rates.microseconds(Load(moved_kb=weights * width / 1024))

    def _load(self, node: ir.Node, width: int) -> Load | None:
        """What a layer of its own has to do. None if the compiler makes no layer of the node."""
        output, lane = shape(node.outputs[0]), stored_channels(width)
        thousands = math.prod(output) / 1000
        tensors = [as_map(v, lane) for v in (*operands(node), *node.outputs) if not is_constant(v)]
        if is_op(node, "Slice"):
            tensors = tensors[-1:] * 2
        stored = [v for v in operands(node) if is_constant(v) and is_op(node, *ARITHMETIC)]
        load = moving(width, *tensors, *((math.prod(shape(value)),) for value in stored))
        if is_op(node, "Concat"):
            load = with_operand(load, (weights_of_concat(node, lane),), width)
            return load._replace(reshaped=reshaped_for_concat(node, lane) / 1000)
        if is_op(node, "Transpose", *RESHAPES):
            if kept_channels(node, lane) is not None or fusions.is_in_attention(node):
                return None
            is_transpose = is_op(node, "Transpose")
            return load._replace(**{"transposed" if is_transpose else "reshaped": thousands})
        if is_op(node, "Softmax"):
            if fusions.scores_behind(operand(node)) is None:
                return load._replace(softmax=thousands)
            return Load(softmax=thousands, heads=math.prod(output[:-2]))
        if fusions.is_in_attention(node):
            return None
        if is_op(node, "MatMul", "Gemm"):
            rows, depth = math.prod(output[:-1]), shape(node.inputs[0])[-1]
            maps = (1, depth, 1, rows), (1, math.prod(output[-1:]), 1, rows)
            return convolving(*maps, 1, rows, depth, width, self._lanes(width))
        if fusions.is_norm(node):
            return load._replace(norm=thousands)
        if fusions.is_scaling(node) and fusions.follows_norm(node):
            return None
        if node.op_type in POOLS | REDUCTIONS or is_op(node, "GlobalMaxPool"):
            return load._replace(pooled_kb=kilobytes(tensors[0], width) * _rereading(node))
        if fusions.is_curve(node):
            return with_lookup(load, tensors[-1], width)
        return load

    def _turning(self, node: ir.Node, width: int) -> float:
        """The Transpose that the compiler puts before a layer whose channels are another axis."""
        if is_op(node, "Conv", "ConvTranspose"):
            wanted = 1
        elif is_op(node, "LayerNormalization") or (
            is_op(node, "MatMul") and is_constant(node.inputs[1])
        ):
            wanted = rank(node.inputs[0]) - 1
        else:
            return 0
        x = operand(node)
        sizes, channels = shape(x), channels_of(x, stored_channels(width))
        if x.producer() is None or channels[-1:] == (wanted,) or math.prod(sizes) == max(sizes):
            return 0
        return self.rates.microseconds(Load(transposed=math.prod(sizes) / 1000))
