"""NPU forms of the layers that a small runtime does not have on its CPU."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from ...irgraph.interval_bounds import Holds
from ...irgraph.intervals import holds
from ...irgraph.query import (
    Array,
    axis_of,
    constant,
    dtype,
    is_float,
    operand,
    operands,
    rank,
    require,
    scalar,
    shape,
    sole_reader,
)
from ...irgraph.views import Pad, Resize, Window, permutation, reduced_axes, slice_ranges
from ...rewrite.advice import ON_HOST
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from ..decompose.arithmetic import extreme_as_reduction, power_by_multiplying
from ..decompose.resize import resize_by_weights
from ..decompose.selection import MOST_RUNS, take
from ..limits.placement import (
    channel_gather,
    max_transposed_pixels,
    no_reflection,
    no_scalar_maximum,
    npu_exponent,
    padding_counts,
    unstrided_slice,
    whole_linear_resize,
)
from ..limits.tensors import plain_resize
from ..speed.pools import maximum_to_pool, strided_slice_to_conv, uneven_average_to_conv
from ..speed.stems import focus_to_conv, space_to_depth_to_conv

_LARGEST_FACTOR = 7  # Of a Conv's stride, and one less than a depthwise kernel's size.
_MOST_BANDS = 64


@constraint("Resize", "Upsample", advice=ON_HOST)
def whole_nearest_resize(node: ir.Node) -> str | None:
    """A nearest Resize multiplies each size by a whole number."""
    resize = Resize.of(node)
    if resize.mode != "nearest" or all(a % b == 0 for a, b in zip(resize.after, resize.before)):
        return None
    return f"it makes {list(resize.after)} of {list(resize.before)}"


_FORMS = (padding_counts, npu_exponent, whole_linear_resize, whole_nearest_resize)
# Rules that other targets have for speed, or for another limit.
_BORROWED = {
    "AveragePool": uneven_average_to_conv,
    "Pow": power_by_multiplying,
    "Resize": resize_by_weights,
    "Upsample": resize_by_weights,
    "SpaceToDepth": space_to_depth_to_conv,
}


def _is_refused(node: ir.Node, new: Builder) -> bool:
    """On a chip whose CPU has the layer, only the speed passes may decide to replace it."""
    blocking = {found.constraint for found in new.target.violations(node) if found.blocks}
    lacks_layer = OPERATOR in blocking and new.target.cpu_layers is not None
    forms = (*_FORMS, no_scalar_maximum, unstrided_slice)
    return lacks_layer or any(form.name in blocking for form in forms)


def _is_plane(x: ir.Value) -> bool:
    return is_float(x) and rank(x) == 4


@rule("Min", "ReduceMin", mends=OPERATOR)
def minimum_as_maximum(node: ir.Node, new: Builder) -> Replacement:
    """Write a minimum as minus the maximum of the negated values."""
    is_clip = node.op_type == "Min" and any(scalar(value) is not None for value in node.inputs)
    if is_clip or not _is_refused(node, new):
        return None
    require(is_float(node.inputs[0]), "it works on integers")
    if node.op_type == "Min":
        highest = new.op("Max", *(new.op("Mul", value, -1.0) for value in operands(node)))
    else:
        highest = new.reduce("ReduceMax", new.op("Mul", operand(node), -1.0), reduced_axes(node))
    return new.reshape(new.op("Mul", highest, -1.0), shape(node.outputs[0]))


@rule("Max", mends=no_scalar_maximum)
def scalar_maximum_as_clip(node: ir.Node, new: Builder) -> Replacement:
    """Write a Max with a scalar as a Clip."""
    return extreme_as_reduction.propose(node, new) if _is_refused(node, new) else None


@rule("ReduceMax", mends=OPERATOR)
def maximum_by_halving(node: ir.Node, new: Builder) -> Replacement:
    """Write a ReduceMax as MaxPools, or as the Max of one half and the other, over and over."""
    if not _is_refused(node, new):
        return None
    if pooled := maximum_to_pool.propose(node, new):
        return pooled
    x = operand(node)
    for axis in reduced_axes(node):
        while (size := shape(x)[axis]) > 1:
            half = -(-size // 2)  # The halves of an odd length overlap.
            x = new.op("Max", *(new.slice(x, {axis: range(i, i + half)}) for i in (0, size - half)))
    return new.reshape(x, shape(node.outputs[0]))


def _box(ratio: Fraction) -> tuple[int, Array]:
    """Where the first window starts among the repeated pixels, and its weights.

    Linear interpolation is the mean of the nearest pixels over one pixel's width.
    """
    up, down = ratio.numerator, ratio.denominator
    taps = np.convolve(np.ones(up), [0.5, 0.5]) if (down - up) % 2 else np.ones(up)
    return (down - up) // 2, taps / up


@rule("Resize", "Upsample", mends=whole_linear_resize)
def resize_by_box_filter(node: ir.Node, new: Builder) -> Replacement:
    """Write a linear Resize by a simple fraction as a nearest one and a strided depthwise Conv."""
    return box_resize(node, new) if _is_refused(node, new) else None


def box_resize(node: ir.Node, new: Builder) -> ir.Value | None:
    """None unless the Resize is of a map, between pixel centres, by fractions of small numbers."""
    resize = Resize.of(node)
    is_centred = resize.coordinates.endswith("half_pixel") and min(resize.after[2:], default=1) > 1
    if not (_is_plane(resize.x) and is_centred and resize.has_exact_sizes):
        return None
    ratios = [Fraction(*sizes) for sizes in zip(resize.after, resize.before)]
    largest = max(max(ratio.numerator, ratio.denominator) for ratio in ratios)
    if new.breaks(node, plain_resize) or largest > _LARGEST_FACTOR:
        return None
    factors = np.float32([ratio.numerator for ratio in ratios])  # type: ignore[arg-type]
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    x = new.op("Resize", resize.x, scales=factors, mode="nearest", **settings)
    starts, taps = zip(*map(_box, ratios[2:]))
    x = new.slice(x, {i: range(s, shape(x)[i] - s) for i, s in enumerate(starts, 2) if s > 0})
    if any(border := [0, 0, *(max(-start, 0) for start in starts)]):
        x = new.op("Pad", x, border * 2, mode="edge")
    channels, kernel = resize.before[1], np.multiply.outer(*taps)
    window = Window.plain(kernel.shape, tuple(ratio.denominator for ratio in ratios[2:]))
    return new.conv(x, np.tile(kernel, (channels, 1, 1, 1)), window=window, group=channels)


def _pick(x: ir.Value, axis: int, indices: list[int], new: Builder) -> ir.Value:
    """Like `take`, but with no Slice that has a step."""
    if len(indices) > MOST_RUNS or (axis == 1 and rank(x) == 4):
        return new.op("Gather", x, indices, axis=axis)
    return new.concat([take(x, axis, [index], new) for index in indices], axis)


@rule("Slice", mends=unstrided_slice)
def focus_as_one_conv(node: ir.Node, new: Builder) -> Replacement:
    """Write all the Slices of a Focus as one Conv. Joining four would round the stem four times."""
    join = sole_reader(node.outputs[0], "Concat")
    if join is None or not _is_refused(node, new):
        return None
    focus = focus_to_conv.propose(join, new)
    return {join.outputs[0]: focus} if isinstance(focus, ir.Value) else None


@rule("Slice", mends=unstrided_slice)
def slice_without_steps(node: ir.Node, new: Builder) -> Replacement:
    """Write a Slice with steps as a strided Conv, as single rows joined, or as a Gather."""
    if not _is_refused(node, new):
        return None
    x, kept = operand(node), slice_ranges(node)
    is_short = max(part.step for part in kept) <= _LARGEST_FACTOR
    if is_short and _is_plane(x) and (strided := strided_slice_to_conv.propose(node, new)):
        return strided
    for axis, part in enumerate(kept):
        is_plain = len(part) < 2 or part.step == 1
        x = new.slice(x, {axis: part}) if is_plain else _pick(x, axis, list(part), new)
    return x


@rule("Gather", mends=(OPERATOR, channel_gather))
def gather_as_slices(node: ir.Node, new: Builder) -> Replacement:
    """Write a Gather of a few fixed indices as a Concat of Slices."""
    if not any(found.blocks for found in new.target.violations(node)):
        return None
    x, axis = operand(node), axis_of(node)
    indices = (constant(node.inputs[1]).ravel() % shape(x)[axis]).tolist()
    require(0 < len(indices) <= MOST_RUNS, "it has too many indices, or none")
    joined = new.concat([take(x, axis, [index], new) for index in indices], axis)
    return new.reshape(joined, shape(node.outputs[0]))


@rule("Pad", mends=no_reflection)
def reflect_by_concat(node: ir.Node, new: Builder) -> Replacement:
    """Write a reflecting Pad as a Concat of the tensor and some of its rows."""
    pad = Pad.of(node)
    require(min(pad.begin + pad.end) >= 0, "it also crops")
    x = pad.x
    for axis, (begin, end) in enumerate(zip(pad.begin, pad.end)):
        size = shape(x)[axis]
        order = np.pad(np.arange(size), (begin, end), "reflect").tolist()
        before, after = (
            [_pick(x, axis, part, new)] if part else []
            for part in (order[:begin], order[begin + size :])
        )
        x = new.concat([*before, x, *after], axis)
    return x


@constraint("Pad")
def aligned_channel_pad(node: ir.Node, limit: int) -> str | None:
    """The NPU adds channels only to a multiple of {limit}, and such a multiple before them."""
    pad, sizes = Pad.of(node), shape(node.inputs[0])
    if not 2 <= len(sizes) <= 4 or max(pad.begin[1], pad.end[1]) <= 0 or not is_float(pad.x):
        return None
    is_aligned = sizes[1] % limit == pad.begin[1] % limit == 0 and pad.mode == "constant"
    return None if is_aligned else f"it pads {sizes[1]} to {shape(node.outputs[0])[1]}"


@rule("Pad", mends=aligned_channel_pad)
def pad_channels_by_conv(node: ir.Node, new: Builder) -> Replacement:
    """Add channels with a 1x1 Conv of ones and zeros."""
    pad, (batch, channels, *sizes) = Pad.of(node), shape(node.inputs[0])
    require(min(pad.begin + pad.end) >= 0 and pad.mode == "constant", "it crops, or copies")
    is_finite = holds(pad.x) is Holds.FINITE or pad.x.is_graph_input()
    require(is_finite and math.isfinite(pad.fill), "a weight of 0 may meet an infinity")
    choice = np.eye(channels + pad.begin[1] + pad.end[1], channels, -pad.begin[1], dtype(pad.x))
    bias = (1 - choice.sum(axis=1)) * pad.fill
    x = new.reshape(pad.x, (batch, channels, *[1] * (2 - len(sizes)), *sizes))
    x = new.reshape(new.conv(x, choice[:, :, None, None], bias), (batch, len(choice), *sizes))
    rest = [amount for side in (pad.begin, pad.end) for amount in (side[0], 0, *side[2:])]
    return new.op("Pad", x, rest, pad.fill or None) if any(rest) else x


@rule("Transpose", mends=max_transposed_pixels)
def transpose_in_bands(node: ir.Node, new: Builder) -> Replacement:
    """Move the channels of a large map last, a band of rows at a time."""
    x, (_, _, height, width) = operand(node), shape(node.inputs[0])
    require(permutation(node) == [0, 2, 3, 1] and is_float(x), "it is no float NCHW to NHWC")
    # Half of the limit, since some bands just under it go to the CPU too.
    rows = (new.target.limit(max_transposed_pixels) or 0) // 2 // width
    require(rows and height <= rows * _MOST_BANDS, "its rows are too long")

    def fenced(band: ir.Value) -> ir.Value:
        """Without a Conv on each side, the compiler joins the Transposes again."""
        channels = shape(band)[1]
        return new.conv(band, np.ones((channels, 1, 1, 1)), group=channels)

    bands = (new.slice(x, {2: range(i, min(i + rows, height))}) for i in range(0, height, rows))
    return new.concat([fenced(new.op("Transpose", fenced(b), perm=[0, 2, 3, 1])) for b in bands], 1)


@rule(*_BORROWED, mends=(OPERATOR, *_FORMS))
def borrow_npu_form(node: ir.Node, new: Builder) -> Replacement:
    """Write AveragePool and SpaceToDepth as Convs, Pow as Muls, and Resize as weighted sums."""
    return _BORROWED[node.op_type].propose(node, new) if _is_refused(node, new) else None
