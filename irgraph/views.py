"""Typed views of operators: defaults, `auto_pad` and opset differences are resolved here."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from . import facts
from .query import (
    Array,
    Shape,
    argument,
    axis_of,
    constant,
    operand,
    optional_operand,
    rank,
    require,
    shape,
)
from .schemas import opset_of


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes, with explicit padding."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    begin: Shape
    end: Shape

    @classmethod
    def plain(cls, kernel: Shape, strides: Shape | None = None) -> Window:
        """A window with no padding and no dilation."""
        ones, zeros = (1,) * len(kernel), (0,) * len(kernel)
        return cls(tuple(kernel), tuple(strides or ones), ones, zeros, zeros)

    @classmethod
    def of(cls, node: ir.Node, kernel: Shape) -> Window:
        """The window of a Conv or a pool."""
        window = cls._explicit(node, kernel)
        mode = argument(node, "auto_pad")
        if not mode.startswith("SAME"):
            return window
        sizes = shape(node.inputs[0])[2:]
        totals = [
            max(0, (math.ceil(size / stride) - 1) * stride + span - size)
            for size, stride, span in zip(sizes, window.strides, window.spans)
        ]
        return window._shared(totals, more_at_end=mode == "SAME_UPPER")

    @classmethod
    def _explicit(cls, node: ir.Node, kernel: Shape) -> Window:
        axes = len(kernel)
        given = argument(node, "auto_pad") in ("NOTSET", "") and argument(node, "pads")
        pads = tuple(given or (0,) * 2 * axes)
        strides = tuple(argument(node, "strides") or (1,) * axes)
        dilations = tuple(argument(node, "dilations") or (1,) * axes)
        return cls(kernel, strides, dilations, pads[:axes], pads[axes:])

    def _shared(self, totals: list[int], more_at_end: bool) -> Window:
        less = tuple(total // 2 for total in totals)
        more = tuple(total - total // 2 for total in totals)
        begin, end = (less, more) if more_at_end else (more, less)
        return replace(self, begin=begin, end=end)

    @property
    def spans(self) -> Shape:
        """The kernel's reach on each axis, with dilation."""
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilations))

    @property
    def pads(self) -> Shape:
        """The padding in ONNX's order: all beginnings, then all ends."""
        return self.begin + self.end

    def output(self, sizes: Shape, ceil: bool = False) -> Shape:
        """The spatial sizes of the result."""
        result = []
        for size, span, stride, begin, end in zip(
            sizes, self.spans, self.strides, self.begin, self.end
        ):
            room = size + begin + end - span
            count = (-(-room // stride) if ceil else room // stride) + 1
            starts_in_padding = ceil and (count - 1) * stride >= size + begin
            result.append(count - starts_in_padding)
        return tuple(result)

    def covering(self, sizes: Shape, output: Shape) -> Window:
        """This window with just the end padding that gives `output` without `ceil_mode`."""
        end = tuple(
            max(0, (count - 1) * stride + span - size - begin)
            for size, count, stride, span, begin in zip(
                sizes, output, self.strides, self.spans, self.begin
            )
        )
        return replace(self, end=end)


# A Conv's window, groups, input channels and output channels.
GEOMETRY: facts.Fact[ir.Node, tuple[Window, int, int, int] | None] = facts.Fact(None)


@dataclass(frozen=True)
class Conv:
    """A Conv or ConvTranspose."""

    node: ir.Node
    x: ir.Value
    window: Window
    group: int
    in_channels: int
    out_channels: int

    @classmethod
    def of(cls, node: ir.Node) -> Conv:
        """View a Conv or ConvTranspose node."""
        # Every rule and limit asks, and only a node's inputs ever change, never their shapes.
        if (geometry := GEOMETRY[node]) is None:
            geometry = GEOMETRY[node] = _conv_geometry(node)
        return cls(node, operand(node), *geometry)

    @property
    def kernel(self) -> Shape:
        """Taps on each spatial axis."""
        return self.window.kernel

    @property
    def is_transposed(self) -> bool:
        """True for ConvTranspose."""
        return self.node.op_type == "ConvTranspose"

    @property
    def is_depthwise(self) -> bool:
        """Each filter reads one channel of several, with any channel multiplier."""
        return self.group > 1 and self.group == self.in_channels

    @property
    def is_pointwise(self) -> bool:
        """A dense 1x1 kernel with no stride and no padding."""
        return (
            self.group == 1
            and self.window.pads == (0,) * len(self.window.pads)
            and (set(self.kernel + self.window.strides) == {1})
        )

    def weight(self) -> Array:
        """The weight in float64, for arithmetic. Declines if it is computed."""
        return constant(self.node.inputs[1]).astype(np.float64)

    def bias(self) -> Array:
        """The bias in float64; zeros if there is none."""
        value = optional_operand(self.node, 2)
        return np.zeros(self.out_channels) if value is None else constant(value).astype(np.float64)


def _conv_geometry(node: ir.Node) -> tuple[Window, int, int, int]:
    require(rank(node.inputs[1]) > 2, "its weight has no kernel")
    first, second, *kernel = shape(node.inputs[1])
    group: int = argument(node, "group")
    if node.op_type == "Conv":
        return Window.of(node, tuple(kernel)), group, second * group, first
    return _transposed_window(node, tuple(kernel)), group, first, second * group


def _transposed_window(node: ir.Node, kernel: Shape) -> Window:
    window = Window._explicit(node, kernel)
    mode, wanted = argument(node, "auto_pad"), argument(node, "output_shape")
    if not wanted and not mode.startswith("SAME"):
        return window
    sizes = shape(node.inputs[0])[2:]
    extra = argument(node, "output_padding") or [0] * len(kernel)
    wanted = (wanted or [size * step for size, step in zip(sizes, window.strides)])[-len(kernel) :]
    totals = [
        (size - 1) * stride + span + more - out
        for size, stride, span, more, out in zip(sizes, window.strides, window.spans, extra, wanted)
    ]
    window = window._shared([max(0, total) for total in totals], mode == "SAME_UPPER")
    if not argument(node, "output_shape"):
        return window
    # A negative end means that the result runs on past the last tap.
    return replace(window, end=tuple(t if t < 0 else e for t, e in zip(totals, window.end)))


@dataclass(frozen=True)
class Pool:
    """A MaxPool, AveragePool or LpPool."""

    node: ir.Node
    x: ir.Value
    window: Window
    ceil_mode: bool
    counts_padding: bool

    @classmethod
    def of(cls, node: ir.Node) -> Pool:
        """View a pooling node."""
        window = Window.of(node, tuple(argument(node, "kernel_shape")))
        ceil, counts = argument(node, "ceil_mode"), argument(node, "count_include_pad")
        return cls(node, operand(node), window, bool(ceil), bool(counts))

    @property
    def overhangs(self) -> bool:
        """Whether `ceil_mode` adds a last window that runs past the padding."""
        sizes = shape(self.x)[2:] if self.ceil_mode else ()
        return self.window.output(sizes, ceil=True) != self.window.output(sizes)

    def floor_window(self) -> Window:
        """A window that reads the same elements without `ceil_mode`."""
        if not self.ceil_mode:
            return self.window
        sizes = shape(self.x)[2:]
        if self.window.output(sizes) == shape(self.node.outputs[0])[2:]:
            return self.window
        return self.window.covering(sizes, shape(self.node.outputs[0])[2:])


@dataclass(frozen=True)
class Pad:
    """A Pad, with an amount for every axis."""

    x: ir.Value
    begin: Shape
    end: Shape
    mode: str
    fill: float

    @classmethod
    def of(cls, node: ir.Node) -> Pad:
        """View a Pad node. Declines if its amounts or value are computed."""
        pads, given = argument(node, "pads"), argument(node, "axes")
        count = len(pads) // 2 if given is None else rank(node.inputs[0])
        axes = range(count) if given is None else given
        begin, end = [0] * count, [0] * count
        for index, axis in enumerate(axes):
            begin[axis], end[axis] = pads[index], pads[index + len(axes)]
        fill = np.ravel(argument(node, "value" if opset_of(node) < 11 else "constant_value", 0))
        mode = argument(node, "mode")
        return cls(
            operand(node), tuple(begin), tuple(end), mode, fill[0].item() if fill.size else 0
        )

    @property
    def adds_zeros(self) -> bool:
        """Zero padding that crops nothing."""
        return self.mode == "constant" and self.fill == 0 and min(self.begin + self.end) >= 0


@dataclass(frozen=True)
class Resize:
    """A Resize or Upsample."""

    x: ir.Value
    mode: str
    coordinates: str
    rounding: str
    antialias: bool
    before: Shape
    after: Shape
    scales: tuple[float, ...]
    keeps_aspect: bool

    @classmethod
    def of(cls, node: ir.Node) -> Resize:
        """View a Resize or Upsample node."""
        before, after = shape(node.inputs[0]), shape(node.outputs[0])
        require(0 not in before, "its input is empty")
        scales = [new / old for new, old in zip(after, before)]
        axes, given = argument(node, "axes") or range(len(before)), argument(node, "scales") or []
        policy = "stretch" if given else argument(node, "keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            ratios = [size / before[axis] for axis, size in zip(axes, argument(node, "sizes"))]
            given = [min(ratios) if policy == "not_larger" else max(ratios)] * len(ratios)
        for axis, scale in zip(axes, given):
            scales[axis] = scale
        # Before opset 11 there was one coordinate mode; shrinking rounded up and growing down.
        old_rounding = "ceil" if min(scales) < 1 else "floor"
        return cls(
            x=operand(node),
            mode=argument(node, "mode").replace("bilinear", "linear"),
            coordinates=argument(node, "coordinate_transformation_mode", "asymmetric"),
            rounding=argument(node, "nearest_mode", old_rounding),
            antialias=bool(argument(node, "antialias")),
            before=before,
            after=after,
            scales=tuple(scales),
            keeps_aspect=policy != "stretch",
        )

    @property
    def axes(self) -> list[int]:
        """The axes that it scales."""
        return [axis for axis, scale in enumerate(self.scales) if scale != 1]

    @property
    def has_exact_sizes(self) -> bool:
        """Whether scale times size is a whole number on every axis."""
        return all(
            math.isclose(old * scale, new, rel_tol=1e-6)
            for old, new, scale in zip(self.before, self.after, self.scales)
        )


def slice_ranges(node: ir.Node) -> list[range]:
    """The indices that a Slice keeps, on every axis of its input."""
    sizes = shape(node.inputs[0])
    starts, ends = argument(node, "starts"), argument(node, "ends")
    axes = argument(node, "axes") or range(len(starts))
    kept = [range(size) for size in sizes]
    for axis, start, end, step in zip(axes, starts, ends, argument(node, "steps") or [1] * 99):
        size = sizes[axis]
        start, end = start + size * (start < 0), end + size * (end < 0)
        if step > 0:
            kept[axis] = range(_clamp(start, 0, size), _clamp(end, 0, size), step)
        else:
            kept[axis] = range(_clamp(start, 0, size - 1), _clamp(end, -1, size - 1), step)
    return kept


def _clamp(index: int, low: int, high: int) -> int:
    return min(max(index, low), high)


def split_ranges(node: ir.Node) -> list[range]:
    """The part of the split axis that each output of a Split takes."""
    axis, start, parts = axis_of(node), 0, []
    for output in node.outputs:
        parts.append(range(start, start + shape(output)[axis]))
        start = parts[-1].stop
    return parts


def reduced_axes(node: ir.Node) -> list[int]:
    """The axes that a reduction runs over, in order. Empty if it is told to reduce none."""
    count, axes = rank(node.inputs[0]), argument(node, "axes")
    if not axes:
        return [] if argument(node, "noop_with_empty_axes") else list(range(count))
    return sorted({axis % count for axis in axes})


def softmax_axes(node: ir.Node) -> list[int]:
    """The axes that a Softmax, LogSoftmax or Hardmax spans: before opset 13, all from `axis`."""
    axis = axis_of(node)
    return [axis] if opset_of(node) >= 13 else list(range(axis, rank(node.inputs[0])))


def permutation(node: ir.Node) -> list[int]:
    """The `perm` of a Transpose."""
    return argument(node, "perm") or list(reversed(range(rank(node.inputs[0]))))


def clip_bounds(node: ir.Node) -> tuple[Any, Any]:
    """A Clip's lower and upper bounds, with None for an absent one."""
    bounds = (argument(node, name) for name in ("min", "max"))
    low, high = (None if bound is None else np.ravel(bound)[0].item() for bound in bounds)
    return low, high
