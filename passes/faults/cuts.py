"""Slices, Splits and Gathers of a tensor whose last axis is too long to be cut where it lies."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...irgraph.interval_bounds import Holds
from ...irgraph.intervals import holds
from ...irgraph.kinds import UNARY
from ...irgraph.query import (
    Array,
    axis_of,
    constant,
    dtype,
    is_constant,
    is_float,
    is_op,
    operand,
    operands,
    producer,
    rank,
    require,
    shape,
)
from ...irgraph.views import (
    Conv,
    Window,
    slice_ranges,
    split_ranges,
)
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ..decompose.tiles import largest_divisor

TILE_MARGIN = 16  # A tile is this much shorter than the limit.

_MOST_PIECES = 64


def _pinned(maps: ir.Value, new: Builder) -> ir.Value:
    """A copy, with one more column, through which the compiler cannot trace a cut.

    It moves a Reshape past any elementwise layer, and would so find the long axis again.
    """
    channels, window = shape(maps)[1], replace(Window.plain((1, 1)), end=(0, 1))
    return new.conv(maps, np.ones((channels, 1, 1, 1), dtype(maps)), window=window, group=channels)


def _run(x: ir.Value, part: range, limit: int, new: Builder) -> ir.Value:
    """Evenly spaced places on the last axis, as whole rows of a map and the start of one more."""
    *others, length = shape(x)
    fewest = max(1, max(min(TILE_MARGIN, limit // 2), 2 * length // limit) // part.step)
    wholes = math.gcd(length, part.start, len(part)), len(part)
    fitting = (largest_divisor(whole, math.isqrt(length)) for whole in wholes)
    columns = next((each for each in fitting if fewest <= each <= limit // part.step), 2 * fewest)
    width = columns * part.step
    before = -part.start % width
    after = -(before + length) % width
    zeros = [[new.constant(np.zeros((*others, n), dtype(x)))] if n else [] for n in (before, after)]
    line = new.concat([*zeros[0], x, *zeros[1]], len(others))
    rows = _pinned(new.reshape(line, (1, math.prod(others), shape(line)[-1] // width, width)), new)
    first, (count, rest) = (part.start + before) // width, divmod(len(part), columns)
    blocks = [
        (range(first, first + count), columns),
        (range(first + count, first + count + 1), rest),
    ]
    pieces = [
        new.reshape(
            new.slice(rows, {2: kept, 3: range(0, size * part.step, part.step)}),
            (*others, len(kept) * size),
        )
        for kept, size in blocks
        if kept and size
    ]
    return new.concat(pieces, len(others))


def _scattered(x: ir.Value, places: Array, limit: int, new: Builder) -> ir.Value:
    """Any places on the last axis, gathered from one short run of it at a time."""
    *others, length = shape(x)
    pieces: list[ir.Value] = []
    while places.size:
        require(len(pieces) < _MOST_PIECES, "its places are scattered all over the axis")
        ahead = places[:limit]
        count = np.searchsorted(np.maximum.accumulate(ahead) - np.minimum.accumulate(ahead), limit)
        taken, places = np.split(places, [count])
        span = range(int(taken.min()), int(taken.max()) + 1) if length > limit else range(length)
        near = _run(x, span, limit, new) if length > limit else x
        is_whole = np.array_equal(taken, span)
        pieces.append(near if is_whole else new.op("Gather", near, taken - span.start, axis=-1))
    return new.concat(pieces, len(others))


def _across(x: ir.Value, axis: int, places: Array, limit: int, new: Builder) -> ir.Value:
    """Any places on another axis: by a Conv of ones and zeros, unless infinities forbid it."""
    sizes = shape(x)
    before, after = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
    if holds(x) is Holds.FINITE:
        choice = np.asarray(places[:, None] == np.arange(sizes[axis]), dtype(x))
        lines = new.reshape(x, (before, sizes[axis], after // sizes[-1], sizes[-1]))
        return new.conv(lines, choice[..., None, None])
    line = new.reshape(x, (before, sizes[axis] * after))
    blocks = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    spans = [range(int(block[0]) * after, int(block[-1] + 1) * after) for block in blocks]
    return new.concat([_run(line, span, limit, new) for span in spans], 1)


def _kept_on_last_axis(node: ir.Node) -> int | None:
    """The shortest piece that the node makes of its last axis; None if it leaves that alone."""
    last = rank(node.inputs[0]) - 1
    if is_op(node, "Slice"):
        kept = slice_ranges(node)[last]
        return None if kept == range(shape(node.inputs[0])[last]) else len(kept)
    if axis_of(node) != last:
        return None
    return min(map(len, split_ranges(node))) if is_op(node, "Split") else 1


@constraint("Slice", "Split", "Gather")
def max_cut_width(node: ir.Node, limit: int) -> str | None:
    """A last axis of over {limit} elements is not cut, nor any axis beside one twice as long.

    The compiler copies a tile at a time, and the gap from one row of it to the next overflows.
    """
    sizes = shape(node.inputs[0])
    if not sizes or not is_float(node.inputs[0]) or not all(map(is_constant, operands(node)[1:])):
        return None  # It runs on the CPU.
    if is_op(node, "Slice") and slice_ranges(node)[-1].step not in range(1, limit // 2):
        return None  # So does this.
    kept = _kept_on_last_axis(node)
    if is_op(node, "Gather") and kept and math.prod(shape(node.inputs[1])) > limit:
        return f"it gives {list(shape(node.outputs[0]))}"
    if sizes[-1] <= limit:
        return None
    is_trimmed = kept is None or sizes[-1] - kept < TILE_MARGIN
    return (
        None if is_trimmed and sizes[-1] <= 2 * (limit - TILE_MARGIN) else f"it cuts {list(sizes)}"
    )


def _cut(x: ir.Value, axis: int, places: range | Array, new: Builder) -> ir.Value:
    sizes, limit = shape(x), new.target.limit(max_cut_width) or 0
    flat = np.ravel(places) % sizes[axis]
    if axis < len(sizes) - 1:
        taken = _across(x, axis, flat, limit, new)
    elif isinstance(places, range) and places.step > 0:
        taken = _run(x, places, limit, new)
    else:
        taken = _scattered(x, flat, limit, new)
    return new.reshape(taken, (*sizes[:axis], *np.shape(places), *sizes[axis + 1 :]))


@rule("Slice", "Split", "Gather", mends=max_cut_width)
def cut_between_rows(node: ir.Node, new: Builder) -> Replacement:
    """Fold a long last axis into rows before the tensor is cut."""
    x = operand(node)
    require(all(math.prod(shape(value)) for value in node.outputs), "a part is empty")
    if is_op(node, "Split"):
        return [_cut(x, axis_of(node), part, new) for part in split_ranges(node)]
    if is_op(node, "Gather"):
        return _cut(x, axis_of(node), constant(node.inputs[1]), new)
    for axis, kept in reversed(list(enumerate(slice_ranges(node)))):
        if kept != range(shape(x)[axis]):
            is_short = axis < len(shape(x)) - 1 and shape(x)[-1] <= (
                new.target.limit(max_cut_width) or 0
            )
            x = new.slice(x, {axis: kept}) if is_short else _cut(x, axis, kept, new)
    return x


@constraint("Gather")
def max_flattened_gather(node: ir.Node, limit: int) -> str | None:
    """A Gather of a map that was reshaped from tokens picks at most {limit} of those.

    The compiler moves it before the Reshape, with an index for each token.
    """
    x = operand(node)
    while (step := producer(x, "Transpose", "Conv", *UNARY)) is not None:
        if is_op(step, "Conv") and not Conv.of(step).is_pointwise:
            return None
        x = operand(step)
    reshape = producer(x, "Reshape")
    if reshape is None or rank(x) != 4 or not is_float(x) or not is_constant(node.inputs[1]):
        return None
    tokens, size = (
        set(shape(reshape.inputs[0])) - set(shape(x)),
        shape(node.inputs[0])[axis_of(node)],
    )
    picks = max((n // size for n in tokens if n % size == 0), default=0) * math.prod(
        shape(node.inputs[1])
    )
    return f"it picks {picks}" if picks > limit else None


@rule("Gather", mends=max_flattened_gather)
def gather_after_conv(node: ir.Node, new: Builder) -> Replacement:
    """Copy the map by a depthwise Conv of three rows, through which no Reshape can move."""
    x, channels = operand(node), shape(node.inputs[0])[1]
    middle = np.tile(np.array([0, 1, 0], dtype(x))[:, None], (channels, 1, 1, 1))
    copy = new.op("Conv", x, middle, kernel_shape=[3, 1], pads=[1, 0, 1, 0], group=channels)
    return new.like(node, {0: copy})
