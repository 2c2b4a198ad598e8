"""A rough model of a chip's speed: enough for a rule to tell which of two forms is faster."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..irgraph.query import Shape
from ..irgraph.views import Window


def _steps(count: int, at_once: int) -> int:
    return -(-count // at_once)


@dataclass(frozen=True, kw_only=True)
class Engine:
    """How much a chip does at once. The defaults are those of a typical small NPU."""

    # One step multiplies this many channels and pixels by one tap, however few there are.
    input_lanes: int = 32
    output_lanes: int = 16
    depthwise_lanes: int = 64
    pixel_lanes: int = 16
    step_cycles: int = 16
    depthwise_steps: int = 1  # For each tap of a filter that reads one channel.
    odd_channel_steps: int = 0  # Further steps for each tap if the input channels are odd.
    closing_steps: int = 0  # Further steps for each result.
    curve_steps: int = 0  # For a Sigmoid or the like. Zero where it is fused into the Conv.
    # Past these, the compiler computes what it then throws away, or adds layers of its own.
    max_stride: int = 7
    max_dilation: int = 31
    max_pad: int = 15
    elements_per_cycle: float = 12  # To or from main memory.
    channel_alignment: int = 8
    keeps_maps_on_chip: bool = False  # Between one Conv or element-wise layer and the next.

    def transfer(self, *maps: Shape) -> float:
        """The cycles that reading or writing these tensors takes."""
        aligned = (
            (sizes[0], _steps(sizes[1], self.channel_alignment), self.channel_alignment, *sizes[2:])
            if len(sizes) > 2
            else sizes
            for sizes in maps
        )
        return sum(map(math.prod, aligned)) / self.elements_per_cycle

    def passing(self, *maps: Shape) -> float:
        """Like `transfer`, for tensors that need not leave the chip."""
        return 0 if self.keeps_maps_on_chip else self.transfer(*maps)

    def curve(self, sizes: Shape) -> float:
        """The cycles of a transcendental activation on a map."""
        steps = sizes[0] * _steps(sizes[1], self.output_lanes) * self.curve_steps
        return steps * _steps(math.prod(sizes[2:]), self.pixel_lanes) * self.step_cycles

    def conv(self, source: Shape, filters: int, window: Window, group: int = 1) -> float:
        """The cycles of a Conv: its arithmetic or its transfers, whichever take longer."""
        batch, channels, *sizes = source
        output, depth = window.output(tuple(sizes)), channels // group
        taps = math.prod(
            span if gap > self.max_dilation else count
            for count, span, gap in zip(window.kernel, window.spans, window.dilations)
        )
        if depth == 1:
            rounds = _steps(filters, self.depthwise_lanes)
            steps = rounds * (taps * self.depthwise_steps + self.closing_steps)
        else:
            per_tap = _steps(depth, self.input_lanes) + depth % 2 * self.odd_channel_steps
            rounds = group * _steps(filters // group, self.output_lanes)
            steps = rounds * (taps * per_tap + self.closing_steps)
        pixels = math.prod(output) * math.prod(map(self._surplus, window.strides))
        arithmetic = batch * _steps(pixels, self.pixel_lanes) * steps * self.step_cycles
        weights = filters * depth * math.prod(window.kernel) / self.elements_per_cycle
        return max(arithmetic, weights + self.passing(source, (batch, filters, *output)))

    def matmul(self, rows: int, depth: int, columns: int) -> float:
        """The cycles of a MatMul that takes one row at a time, and waits for its operands."""
        rounds = _steps(columns, self.output_lanes * self.pixel_lanes)
        steps = rows * rounds * (_steps(depth, self.input_lanes) + self.closing_steps)
        moved = self.transfer((rows, depth), (rows, columns), (depth, columns))
        return steps * self.step_cycles + moved

    def _surplus(self, stride: int) -> int:
        """How many results are computed for each one that the stride keeps."""
        return stride // max(step for step in range(1, self.max_stride + 1) if stride % step == 0)
