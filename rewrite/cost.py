"""What every chip's model of time answers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from ..irgraph.kinds import ARITHMETIC, QUANTISERS, RESHAPES
from ..irgraph.query import Declined, Shape, is_constant, is_op, operands, shape, static_shape
from ..irgraph.shapes import Provenance, source_of
from ..irgraph.views import Conv, Window


def steps(count: int, at_once: int) -> int:
    """How many rounds it takes to do `count` things, so many at once."""
    return -(-count // at_once)


def computed_shapes(node: ir.Node) -> list[Shape]:
    """The shapes of the inputs that are not stored."""
    return [shape(value) for value in operands(node) if not is_constant(value)]


class Convolution(NamedTuple):
    """The sizes of a Conv, which need not exist yet."""

    source: Shape
    filters: int
    window: Window
    group: int = 1

    @classmethod
    def of(cls, node: ir.Node) -> Convolution:
        """A Conv; or a ConvTranspose as it runs, on an input with zeros between its pixels."""
        conv = Conv.of(node)
        if not conv.is_transposed:
            return cls(shape(conv.x), conv.out_channels, conv.window, conv.group)
        return cls.spreading(conv.in_channels, shape(node.outputs[0]), conv.kernel, conv.group)

    @classmethod
    def spreading(cls, channels: int, output: Shape, kernel: Shape, group: int = 1) -> Convolution:
        """The Conv that a ConvTranspose with this result runs as."""
        spread = (size + taps - 1 for size, taps in zip(output[2:], kernel))
        return cls((output[0], channels, *spread), output[1], Window.plain(kernel), group)

    @property
    def output(self) -> Shape:
        """The shape of the result."""
        return (self.source[0], self.filters, *self.window.output(self.source[2:]))

    @property
    def depth(self) -> int:
        """The channels that one filter reads."""
        return self.source[1] // self.group

    @property
    def is_depthwise(self) -> bool:
        """Whether each of several channels has one filter of its own."""
        return self.group == self.filters == self.source[1] > 1

    @property
    def weights(self) -> int:
        """How many weights it has."""
        return self.filters * self.depth * math.prod(self.window.kernel)


class CpuRates(NamedTuple):
    """Nanoseconds for each element that a chip's own CPU writes. These are an rk3588's."""

    gather: float = 76.6  # For each index. What it picks is then copied.
    copy: float = 4.3  # From a Resize.
    pad: float = 2.6  # From one board's log of a ResNet generator.
    other: float = 17.2


@dataclass(frozen=True, kw_only=True)
class CostModel(ABC):
    """One chip's time, in microseconds. A precision is "int8", "fp16" or "fp32".

    A node that the compiler fuses into the one before it costs what it adds to that layer, so the
    times of a graph's nodes add up to the graph's.
    """

    source: str  # What the model is fitted to.
    error: float  # The factor by which a whole model's time is off, at the median.
    cpu_rates: CpuRates = field(default_factory=CpuRates)
    cores: int = 1  # How many share one run.
    core_gain: float = 0  # The share of one core's speed that each further core adds to a layer.
    pace: float = 1  # What every time is multiplied by.
    # Past these, the compiler computes what it then throws away, or adds layers of its own.
    max_stride: int
    max_dilation: int
    max_pad: int = 15
    channel_group: int = 1  # So many channels fill whole groups of memory, in every precision.
    dilation_surplus: float  # What each axis that is dilated further multiplies the work by.

    def node(self, node: ir.Node, precision: str) -> float:
        """The time of one node. Zero if it is folded away, or if its shapes are unknown."""
        if is_op(node, *QUANTISERS, "Identity", "Dropout") or not node.outputs:
            return 0
        try:
            is_folded = source_of(node.outputs[0]) is not Provenance.INPUTS
            if is_folded or 0 in shape(node.outputs[0]):
                return 0
            speed = self.shared_speed if self.cores > 1 and self._is_shared(node) else 1
            return self.pace * self._node(node, precision) / speed
        except Declined:
            return 0

    def nodes(self, nodes: Iterable[ir.Node], precision: str) -> float:
        """The time of these nodes."""
        return sum(self.node(node, precision) for node in nodes)

    def output(self, value: ir.Value, precision: str) -> float:
        """The time that it takes to hand this tensor to the host."""
        try:
            return self.pace * self._output(value, precision)
        except Declined:
            return 0

    def graph(self, graph: ir.Graph, precision: str) -> float:
        """The time of one inference."""
        outputs = sum(self.output(value, precision) for value in graph.outputs)
        return self.nodes(graph, precision) + outputs

    def conv(self, conv: Convolution, precision: str) -> float:
        """The time of a Conv between two other Convs."""
        return self.pace * self._conv(conv, precision) / self.shared_speed

    def cast(self, value: ir.Value) -> float:
        """The time of converting a tensor between INT8 and float, in either direction."""
        sizes = static_shape(value)
        return 0 if sizes is None else self.pace * self._cast(sizes)

    def on_host(self, node: ir.Node) -> float:
        """The time of a light node on the chip's CPU."""
        rate = self.cpu_rates.other if node.op_type in ARITHMETIC else self.cpu_rates.copy
        written = () if node.op_type in RESHAPES else node.outputs
        return self.pace * rate * sum(math.prod(shape(value)) for value in written) / 1000

    @property
    def shared_speed(self) -> float:
        """That of a layer which the cores share, beside one core's."""
        return 1 + self.core_gain * (self.cores - 1)

    def _is_shared(self, node: ir.Node) -> bool:
        """Whether the node's layer is spread over the cores."""
        return False

    @abstractmethod
    def lanes(self, precision: str) -> int:
        """How many filters run at once. A layer with fewer takes as long."""

    @abstractmethod
    def _conv(self, conv: Convolution, precision: str) -> float: ...

    @abstractmethod
    def _cast(self, sizes: Shape) -> float: ...

    @abstractmethod
    def _node(self, node: ir.Node, precision: str) -> float: ...

    @abstractmethod
    def _output(self, value: ir.Value, precision: str) -> float: ...

    def _taps(self, window: Window) -> float:
        """A kernel that is dilated too widely is cut up, or filled with zeros."""
        axes = zip(window.kernel, window.dilations)
        wide = sum(taps > 1 and gap > self.max_dilation for taps, gap in axes)
        return math.prod(window.kernel) * self.dilation_surplus**wide

    def _pixels(self, conv: Convolution) -> int:
        """The results for each filter and picture, with those that a long stride throws away."""
        pixels = math.prod(conv.output[2:])
        return pixels * math.prod(map(self._surplus, conv.window.strides)) if pixels > 1 else 1

    def _surplus(self, stride: int) -> int:
        longest = min(stride, self.max_stride)
        return stride // next(step for step in range(longest, 0, -1) if stride % step == 0)


class _Untimed(CostModel):
    """For a chip of whose speed nothing is known: no form is faster than another."""

    def lanes(self, precision: str) -> int:
        return 1

    def _conv(self, conv: Convolution, precision: str) -> float:
        return 0

    def _cast(self, sizes: Shape) -> float:
        return 0

    def _node(self, node: ir.Node, precision: str) -> float:
        return 0

    def _output(self, value: ir.Value, precision: str) -> float:
        return 0


NO_COST_MODEL = _Untimed(source="", error=1, max_stride=7, max_dilation=31, dilation_surplus=1)
