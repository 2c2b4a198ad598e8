"""Pads, pools and strides in forms that a compiler gets right."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    argument,
    dtype,
    is_op,
    operand,
    optional_operand,
    producer,
    require,
    shape,
)
from ...irgraph.views import Conv, Pad, Pool, Window
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ..decompose.pools import plain_pool, pool_like
from ..decompose.selection import broadcast, take
from ..decompose.tiles import largest_divisor, tile
from ..limits.windows import sizes_text, window_of

_PADDED_3X3 = Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
_SPLIT_STRIDES = (9, 10, 12, 14, 15)


def _after_zero_pad(node: ir.Node) -> str | None:
    pad = producer(node.inputs[0], "Pad")
    return "it reads a Pad of zeros" if pad and Pad.of(pad).adds_zeros else None


@constraint("Conv")
def no_pad_before_conv(node: ir.Node) -> str | None:
    """A Conv does not follow a Pad of zeros."""
    return _after_zero_pad(node)


@constraint("MaxPool", "AveragePool")
def no_pad_before_pool(node: ir.Node) -> str | None:
    """A pool does not follow a Pad of zeros, which the compiler would make its own padding."""
    return _after_zero_pad(node)


@rule("Conv", "MaxPool", "AveragePool", mends=(no_pad_before_conv, no_pad_before_pool))
def pad_with_stored_zeros(node: ir.Node, new: Builder) -> Replacement:
    """Write a Pad that cannot be folded into the layer after it as Concats with zeros."""
    source = producer(node.inputs[0], "Pad")
    if source is None:
        return None
    pad = Pad.of(source)
    x = pad.x
    for axis, amounts in enumerate(zip(pad.begin, pad.end)):
        sizes = shape(x)
        before, after = (
            [new.constant(np.zeros((*sizes[:axis], n, *sizes[axis + 1 :]), dtype(x)))] if n else []
            for n in amounts
        )
        x = new.concat([*before, x, *after], axis)
    return {source.outputs[0]: x}


def blank_outputs(window: Window, sizes: tuple[int, ...]) -> list[tuple[int, int]]:
    """On each axis, how many outputs at the start and at the end read nothing but padding."""
    axes = zip(sizes, window.output(sizes), window.spans, window.strides, window.begin)
    return [
        (max((begin - span) // stride + 1, 0), max(count - (size + begin - 1) // stride - 1, 0))
        for size, count, span, stride, begin in axes
    ]


@constraint("Conv")
def few_blank_rows(node: ir.Node) -> str | None:
    """Less than a third of a Conv's rows, which is one core's share, read nothing but padding."""
    window = Conv.of(node).window
    if len(window.kernel) != 2 or max(window.begin[0], window.end[0]) < window.spans[0]:
        return None
    blank, rows = (
        max(blank_outputs(window, shape(node.inputs[0])[2:])[0]),
        shape(node.outputs[0])[2],
    )
    return f"{blank} of its {rows} rows do" if blank >= max(rows // 3, 1) else None


@rule("Conv", mends=few_blank_rows)
def pad_the_result(node: ir.Node, new: Builder) -> Replacement:
    """Compute only the outputs of a Conv that reach its input, and pad the result instead."""
    conv, sizes = Conv.of(node), shape(node.inputs[0])[2:]
    before, after = zip(*blank_outputs(conv.window, sizes))
    kept = tuple(n - a - b for n, a, b in zip(shape(node.outputs[0])[2:], before, after))
    if min(kept) > 0:
        begin = tuple(p - n * s for p, n, s in zip(conv.window.begin, before, conv.window.strides))
        taps = [range(count) for count in conv.kernel]
        part, window = tile(replace(conv.window, begin=begin), sizes, kept, taps)
        inner = new.conv(new.slice(conv.x, part), operand(node, 1), window=window, group=conv.group)
        result = new.op("Pad", inner, pads=[0, 0, *before, 0, 0, *after])
    else:
        result = broadcast(np.zeros((), dtype(conv.x)), shape(node.outputs[0]), new)
    if (bias := optional_operand(node, 2)) is None:
        return result
    return new.op("Add", result, new.reshape(bias, (*shape(bias), 1, 1)))


@constraint("MaxPool")
def no_pool_pair_past_map(node: ir.Node) -> str | None:
    """Two 3x3 MaxPools in a row, which the compiler makes one 5x5, are not on a map of size 4."""
    first, sizes = producer(node.inputs[0], "MaxPool"), shape(node.inputs[0])[2:]
    if first is not None and 4 in sizes and window_of(first) == window_of(node) == _PADDED_3X3:
        return f"its map is {sizes_text(sizes)}"
    return None


@rule("MaxPool", mends=no_pool_pair_past_map)
def pool_axes_apart(node: ir.Node, new: Builder) -> Replacement:
    """Pool the rows and then the columns, so that the compiler sees no pair of equal pools."""
    x = plain_pool(node).x
    for taps, pads in (((3, 1), (1, 0)), ((1, 3), (0, 1))):
        x = new.pool("MaxPool", x, replace(Window.plain(taps), begin=pads, end=pads))
    return x


def is_reachable_stride(stride: int, taps: int, limit: int) -> bool:
    """Whether a stride is within `limit`, or one that the compiler splits into two that are."""
    if stride <= limit or taps < stride:
        return stride <= limit
    while stride % 8 == 0 and stride > 4 * limit:
        stride //= 4
    return stride in _SPLIT_STRIDES or (stride % 4 == 0 and stride <= 4 * limit)


@constraint("Conv", "MaxPool", "AveragePool")
def max_stride(node: ir.Node, limit: int) -> str | None:
    """A stride is at most {limit}, or one of those that the compiler splits in two."""
    window = window_of(node)
    if window.kernel == shape(node.inputs[0])[2:] and not any(window.pads):
        return None
    if all(is_reachable_stride(s, k, limit) for s, k in zip(window.strides, window.kernel)):
        return None
    return f"its strides are {sizes_text(window.strides)}"


@rule("MaxPool", "AveragePool", mends=max_stride)
def pool_blocks_first(node: ir.Node, new: Builder) -> Replacement:
    """Pool small blocks first, where each window and each step is made of whole blocks."""
    pool, window, limit = plain_pool(node), window_of(node), new.target.limit(max_stride) or 1
    require(not any(window.pads) and max(window.dilations) == 1, "it is padded or dilated")
    block = tuple(
        largest_divisor(math.gcd(taps, stride), limit) if stride > limit else 1
        for taps, stride in zip(window.kernel, window.strides)
    )
    require(max(block) > 1, "its window and its stride have no small common factor")
    kernel = tuple(taps // size for taps, size in zip(window.kernel, block))
    strides = tuple(stride // size for stride, size in zip(window.strides, block))
    blocks = pool_like(pool, pool.x, Window.plain(block, block), new)
    return pool_like(pool, blocks, Window.plain(kernel, strides), new)


@constraint("Conv")
def unstrided_after_flatten(node: ir.Node) -> str | None:
    """A Conv of one tap that reads a flattened map has no stride."""
    conv, reshape = Conv.of(node), producer(node.inputs[0], "Reshape")
    if reshape is None or set(conv.kernel) != {1} or set(conv.window.strides) == {1}:
        return None
    before, after = shape(reshape.inputs[0]), shape(conv.x)
    is_line = math.prod(after[2:]) == after[-1] and not any(conv.window.pads)
    return "it has one" if is_line and before[:2] == after[:2] and before[-1] != after[-1] else None


@rule("Conv", mends=unstrided_after_flatten)
def pick_before_conv(node: ir.Node, new: Builder) -> Replacement:
    """Pick every so many places by a Slice, and convolve those."""
    conv = Conv.of(node)
    picked = new.slice(conv.x, {-1: range(0, shape(conv.x)[-1], conv.window.strides[-1])})
    return new.conv(picked, like=conv, window=Window.plain(conv.kernel))


@constraint("Conv")
def max_uneven_stride(node: ir.Node, limit: int) -> str | None:
    """A Conv that slides over both axes of a map has equal strides, if one is over {limit}."""
    window = Conv.of(node).window
    slides_on_both = min(map(max, window.kernel, window.strides)) > 1
    is_hit = slides_on_both and len(set(window.strides)) > 1 and max(window.strides) > limit
    return f"its strides are {sizes_text(window.strides)}" if is_hit else None


@rule("Conv", "MaxPool", "AveragePool", mends=(max_stride, max_uneven_stride))
def step_short_and_pick(node: ir.Node, new: Builder) -> Replacement:
    """Slide the window in shorter steps, and keep the results that the long step would give."""
    window, is_uneven = window_of(node), new.breaks(node, max_uneven_stride)
    limit = new.target.limit(max_uneven_stride if is_uneven else max_stride) or 1
    strides = tuple(
        largest_divisor(stride, limit)
        if is_uneven or not is_reachable_stride(stride, taps, limit)
        else stride
        for stride, taps in zip(window.strides, window.kernel)
    )
    short = replace(window, strides=strides)
    if is_op(node, "Conv"):
        y = new.conv(like=Conv.of(node), window=short)
    else:
        pool = plain_pool(node)
        require(is_op(node, "MaxPool") or not pool.overhangs, "its last window overhangs")
        y = pool_like(pool, pool.x, short, new)
    for axis, count in enumerate(shape(node.outputs[0])[2:]):
        y = take(y, axis + 2, np.arange(count) * (window.strides[axis] // strides[axis]), new)
    return y


@constraint("Conv", "MaxPool", "AveragePool")
def planar_auto_pad(node: ir.Node) -> str | None:
    """Only a 2-D window leaves its padding to auto_pad."""
    axes = len(shape(node.inputs[0])) - 2
    return (
        f"it is {axes}-D" if axes != 2 and argument(node, "auto_pad").startswith("SAME") else None
    )


@rule("Conv", "MaxPool", "AveragePool", mends=planar_auto_pad)
def state_padding(node: ir.Node, new: Builder) -> Replacement:
    """Work out the padding that `auto_pad` stands for."""
    window = (Conv.of(node) if node.op_type == "Conv" else Pool.of(node)).window
    return new.like(node, auto_pad=None, pads=window.pads)
