"""Layers run on one piece of a long axis at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...irgraph.builder import GraphBuilder
from ...irgraph.edit import detach
from ...irgraph.kinds import ARITHMETIC
from ...irgraph.query import (
    Array,
    Shape,
    argument,
    constant,
    is_constant,
    is_float,
    is_op,
    operand,
    operands,
    producer,
    rank,
    require,
    scalar,
    shape,
)
from ...irgraph.steps import require_free_rounding
from ...irgraph.views import (
    Conv,
    Resize,
    Window,
)
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ...verify.interpreter import evaluate
from ..decompose.pools import plain_pool, pool_like
from ..decompose.resize import settings_of
from ..decompose.selection import broadcast
from ..decompose.tiles import even_parts
from ..limits.tensors import plain_resize
from .operands import require_inference

_WINDOWS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Conv")


def untiled_axes(node: ir.Node) -> dict[int, int]:
    """The length of each axis that the compiler gives to the NPU in one piece."""
    before, after = shape(node.inputs[0]), shape(node.outputs[0])
    if is_op(node, "MaxPool", "AveragePool", "GlobalMaxPool"):
        return dict(enumerate(before[1:], 1))
    if is_op(node, "Resize"):
        is_nearest = argument(node, "mode") == "nearest"
        lengths = dict(enumerate(map(max, before, after)))
        return {
            axis: size for axis, size in lengths.items() if axis == 2 or (axis and not is_nearest)
        }
    if is_op(node, "Conv"):
        return {1: before[1]} if Conv.of(node).is_depthwise else {}
    return {1: before[1]}


@constraint(*_WINDOWS, "Resize")
def max_untiled_axis(node: ir.Node, limit: int) -> str | None:
    """An axis of a pool or a Resize has at most {limit} elements. So have the channels of a
    depthwise Conv.
    """
    long = [(axis, size) for axis, size in untiled_axes(node).items() if size > limit]
    return f"axis {long[0][0]} has {long[0][1]}" if long else None


def _long_axis(node: ir.Node, new: Builder) -> tuple[int, int]:
    """The first axis that is too long, and the most that it may have."""
    limit = new.target.limit(max_untiled_axis) or 0
    return next(axis for axis, size in untiled_axes(node).items() if size > limit), limit


def _overlapping_pieces(
    node: ir.Node, window: Window, axis: int, limit: int, new: Builder
) -> Iterator[tuple[ir.Value, Window]]:
    """Pieces of the node's input, each with the window that gives its part of the result."""
    x, index = operand(node), axis - 2
    stride, span, begin = window.strides[index], window.spans[index], window.begin[index]
    size = shape(x)[axis]
    require(span <= limit, "its window is as long as that")
    for part in even_parts(range(shape(node.outputs[0])[axis]), (limit - span) // stride + 1):
        start, stop = part[0] * stride - begin, part[-1] * stride - begin + span
        own = replace(
            window,
            begin=(*window.begin[:index], max(-start, 0), *window.begin[index + 1 :]),
            end=(*window.end[:index], max(stop - size, 0), *window.end[index + 1 :]),
        )
        yield new.slice(x, {axis: range(max(start, 0), min(stop, size))}), own


@rule("MaxPool", "AveragePool", mends=max_untiled_axis)
def pool_in_pieces(node: ir.Node, new: Builder) -> Replacement:
    """Pool overlapping pieces of a long height or width, and join the results."""
    pool, (axis, limit) = plain_pool(node), _long_axis(node, new)
    if axis < 2:
        return None
    require(not (pool.counts_padding and pool.overhangs), "its last window overhangs its padding")
    pieces = _overlapping_pieces(node, pool.floor_window(), axis, limit, new)
    return new.concat([pool_like(pool, x, window, new) for x, window in pieces], axis)


@constraint("Conv")
def max_depthwise_map(node: ir.Node, limit: int) -> str | None:
    """A depthwise Conv reads at most {limit} pixels along an axis, padding included."""
    conv = Conv.of(node)
    longest = max(map(sum, zip(shape(conv.x)[2:], conv.window.begin, conv.window.end)))
    return f"it reads {longest}" if conv.is_depthwise and longest > limit else None


@rule("Conv", mends=max_depthwise_map)
def convolve_in_pieces(node: ir.Node, new: Builder) -> Replacement:
    """Convolve overlapping pieces of a long height or width, and join the results."""
    conv, limit = Conv.of(node), new.target.limit(max_depthwise_map) or 0
    axis = 2 + int(np.argmax(np.sum([shape(conv.x)[2:], conv.window.begin, conv.window.end], 0)))
    pieces = _overlapping_pieces(node, conv.window, axis, limit, new)
    return new.concat([new.conv(x, like=conv, window=window) for x, window in pieces], axis)


@rule("Resize", mends=max_untiled_axis)
def enlarge_in_pieces(node: ir.Node, new: Builder) -> Replacement:
    """Enlarge overlapping pieces of a long axis by a whole factor, and join their middles."""
    resize, (axis, limit) = Resize.of(node), _long_axis(node, new)
    size, (factor, rest) = resize.before[axis], divmod(resize.after[axis], resize.before[axis])
    is_even = not rest and resize.has_exact_sizes and resize.coordinates != "align_corners"
    if not is_even or not 1 < factor <= limit // 3 or new.breaks(node, plain_resize):
        return None
    pieces = []
    for part in even_parts(range(size), limit // factor - 2):
        wider = range(max(part.start - 1, 0), min(part.stop + 1, size))
        sizes = (*resize.after[:axis], factor * len(wider), *resize.after[axis + 1 :])
        x = new.slice(resize.x, {axis: wider})
        y = new.op("Resize", x, sizes=sizes, **settings_of(node, resize))
        start = factor * (part.start - wider.start)
        pieces.append(new.slice(y, {axis: range(start, start + factor * len(part))}))
    return new.concat(pieces, axis)


def _resampled(node: ir.Node, resize: Resize, axis: int, lines: Array) -> Array:
    """What the Resize makes of each of these lines, as its axis."""
    probe, sizes = GraphBuilder(13), [len(lines), resize.after[axis]]
    try:
        resized = probe.op(
            "Resize", lines.astype(np.float32), sizes=sizes, **settings_of(node, resize)
        )
        result: Array = evaluate([resized])[0]
    finally:
        detach(probe.nodes)
    return result


@rule("Resize", mends=max_untiled_axis)
def resample_by_gather(node: ir.Node, new: Builder) -> Replacement:
    """Resample a long axis as a weighted sum of an even and an odd neighbour."""
    resize, (axis, _) = Resize.of(node), _long_axis(node, new)
    if axis not in resize.axes or new.breaks(node, plain_resize):
        return None
    require(resize.has_exact_sizes, "its scale gives no whole size")
    places = np.arange(resize.before[axis])
    position, oddness = _resampled(node, resize, axis, np.stack([places, places % 2]))
    terms = []
    for parity, weights in enumerate((1 - oddness, oddness)):
        nearest = np.rint((position - parity) / 2).astype(np.int64) * 2 + parity
        picked = new.op("Gather", resize.x, nearest.clip(0, places[-1]), axis=axis)
        terms.append(new.op("Mul", picked, weights.reshape(-1, *[1] * (3 - axis))))
    if resize.mode == "nearest":
        terms = [new.op("Gather", resize.x, position.astype(np.int64), axis=axis)]
    if resize.axes == [axis]:
        return new.total(terms)
    return new.op("Resize", new.total(terms), sizes=resize.after, **settings_of(node, resize))


def _on_piece(node: ir.Node, axis: int, part: range, new: Builder) -> ir.Value:
    if is_op(node, "Conv"):
        conv = Conv.of(node)
        each = conv.out_channels // conv.group
        filters = range(part.start * each, part.stop * each)
        factors = [new.slice(value, {0: filters}) for value in operands(node)[1:]]
        x = new.slice(conv.x, {1: part})
        return new.conv(x, *factors, window=conv.window, group=len(part))
    if is_op(node, "Resize"):
        resize = Resize.of(node)
        require(resize.has_exact_sizes and axis not in resize.axes, "it scales the long axis")
        sizes = (*resize.after[:axis], len(part), *resize.after[axis + 1 :])
        x = new.slice(resize.x, {axis: part})
        return new.op("Resize", x, sizes=sizes, **settings_of(node, resize))
    return new.like(node, {0: new.slice(operand(node), {axis: part})})[0]


@rule(mends=max_untiled_axis)
def compute_in_pieces(node: ir.Node, new: Builder) -> Replacement:
    """Run a layer on each piece of a long axis that it does not look along."""
    axis, limit = _long_axis(node, new)
    if axis > 1 and is_op(node, "MaxPool", "AveragePool"):
        return None
    if axis > 1 and is_op(node, "GlobalMaxPool"):
        return new.reduce("ReduceMax", operand(node), range(2, rank(node.inputs[0])))
    parts = even_parts(range(untiled_axes(node)[axis]), limit)
    return new.concat([_on_piece(node, axis, part, new) for part in parts], axis)


def first_long_axis(sizes: Shape) -> int | None:
    """The first axis after the batch that is longer than 1."""
    return next((axis for axis in range(1, len(sizes)) if sizes[axis] > 1), None)


def is_bias(node: ir.Node) -> bool:
    """Whether the compiler folds this Add into the dense layer before it."""
    if not is_op(node, "Add"):
        return False
    x, bias = sorted(operands(node), key=is_constant)
    is_row = is_constant(bias) and (math.prod(shape(bias)),) == shape(x)[-1:]
    return is_row and producer(x, "MatMul", "Gemm") is not None


@constraint("Add", "Sub", "Mul")
def max_odd_axis(node: ir.Node, limit: int) -> str | None:
    """Arithmetic on two tensors has a first axis, batch aside, that halves down to {limit}."""
    sizes = shape(node.outputs[0])
    axis = first_long_axis(sizes)
    if axis is None or sizes[axis] <= limit or not is_float(node.outputs[0]):
        return None
    if is_bias(node) or any(scalar(x) is not None for x in node.inputs):
        return None
    return f"it has {sizes[axis]}" if sizes[axis] // (sizes[axis] & -sizes[axis]) > limit else None


@rule(mends=max_odd_axis)
def compute_the_rest_apart(node: ir.Node, new: Builder) -> Replacement:
    """Cut a few elements off a long axis, so that the compiler can halve what is left."""
    sizes, limit = shape(node.outputs[0]), new.target.limit(max_odd_axis) or 1
    axis = (first_long_axis(sizes) or 0) - len(sizes)
    length = sizes[axis]
    edge = length - length % 2 ** ((length - 1) // limit).bit_length()

    long = {i: x for i, x in enumerate(operands(node)) if rank(x) >= -axis and shape(x)[axis] > 1}
    results = [
        new.like(node, {i: new.slice(x, {axis: part}) for i, x in long.items()})[0]
        for part in (range(edge), range(edge, length))
    ]
    return new.concat(results, len(sizes) + axis)


@constraint(*ARITHMETIC)
def max_broadcast_channels(node: ir.Node, limit: int) -> str | None:
    """A computed tensor is broadcast over at most {limit} channels, or rows of a matrix."""
    sizes = shape(node.outputs[0])
    axis = 1 - len(sizes) if len(sizes) > 2 else -2
    if len(sizes) < 2 or sizes[axis] <= limit:
        return None
    for x in operands(node):
        if (
            not is_constant(x)
            and math.prod(shape(x)) > 1
            and ((1,) * len(sizes) + shape(x))[axis] == 1
        ):
            return f"{x.name} is broadcast over {sizes[axis]}"
    return None


@rule(mends=max_broadcast_channels)
def expand_first(node: ir.Node, new: Builder) -> Replacement:
    """Expand the computed operands to the result's shape, so that nothing is broadcast."""
    sizes = shape(node.outputs[0])
    computed = {index: x for index, x in enumerate(operands(node)) if not is_constant(x)}
    return new.like(node, {index: broadcast(x, sizes, new) for index, x in computed.items()})


def _with_number(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """The computed input of an arithmetic node, and the number that follows it."""
    if node is not None:
        for index in (1, 0) if is_op(node, "Add", "Mul") else (1,):
            if (number := scalar(node.inputs[index])) is not None:
                return operand(node, 1 - index), number
    return None


def scale_and_shift(node: ir.Node) -> tuple[ir.Value, float, float] | None:
    """x, a and b, if this Add or Sub ends x * a + b."""
    shifted = _with_number(node) if is_op(node, "Add", "Sub") else None
    product = shifted and producer(shifted[0], "Mul", "Div")
    if not shifted or not (scaled := _with_number(product or None)) or not is_float(scaled[0]):
        return None
    x, factor = scaled
    if not factor or shape(x) != shape(node.outputs[0]):
        return None
    scale = factor if producer(shifted[0], "Mul") else 1 / factor
    return x, scale, shifted[1] if is_op(node, "Add") else -shifted[1]


@constraint("BatchNormalization", "Add", "Sub")
def max_one_channel_batch(node: ir.Node, limit: int) -> str | None:
    """A BatchNormalization of one channel, or a Mul and an Add, has a batch of at most {limit}.

    The compiler runs the batch as channels, each padded to 16 lanes.
    """
    sizes = shape(node.outputs[0])
    if sizes[1:2] != (1,) or sizes[0] <= limit:
        return None
    is_norm = is_op(node, "BatchNormalization") or (len(sizes) == 4 and scale_and_shift(node))
    return f"its batch is {sizes[0]}" if is_norm else None


@rule("BatchNormalization", "Add", "Sub", mends=max_one_channel_batch)
def scale_by_conv(node: ir.Node, new: Builder) -> Replacement:
    """Scale and shift a tensor of one channel by a 1x1 Conv."""
    require_free_rounding(node.outputs[0])
    if found := scale_and_shift(node):
        x, scale, shift = found
    else:
        require_inference(node)
        x, (gain, bias, mean, variance) = (
            operand(node),
            (constant(v).item() for v in node.inputs[1:]),
        )
        scale = gain / math.sqrt(variance + argument(node, "epsilon"))
        shift = bias - mean * scale
    maps = x if rank(x) == 4 else new.reshape(x, (shape(x)[0], 1, 1, math.prod(shape(x)[1:])))
    y = new.conv(maps, np.full((1, 1, 1, 1), scale), np.full(1, shift))
    return new.reshape(y, shape(node.outputs[0]))
