"""Reshapes and Transposes that move blocks of pixels into the channels or the batch, or back.

A Conv whose stride is its kernel does the same while the channels stay in their lanes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import RESHAPES
from ...irgraph.query import Array, Shape, is_float, readers, require, shape, use_count
from ...irgraph.views import Window
from ...rewrite.rule import Builder, Replacement, rule
from .costs import Results, fastest
from .layouts import Moves, Sweep, by_axis, rearranged

_MOST_CHANNELS = 1024  # Of the coarse map. A one-hot weight grows with their square.


class _Digit(NamedTuple):
    """One of the nested loops of a chain, with its step in the fine and in the coarse tensor."""

    size: int
    fine: int
    coarse: int


class _Blocks(NamedTuple):
    """How a fine map's pixels are held by a coarse one."""

    fine: Shape  # As [batch, channels, height, width].
    block: Shape
    digits: list[_Digit]  # In the order of the coarse map: batch, channels, rows, columns.
    one_hot: Array  # [coarse channels, fine channels, *block]

    @property
    def coarse(self) -> Shape:
        """The coarse map's shape."""
        return self.fine[0], len(self.one_hot), *(digit.size for digit in self.digits[-2:])


def _digits(chain: Moves, sizes: Shape) -> list[_Digit]:
    """The chain's loops, cut at every axis on both sides, with the source as the fine side."""
    source = shape(chain.source)
    edges = sorted({math.prod(source[axis:]) for axis in range(len(source))}, reverse=True)
    runs: list[Sweep] = []
    for size, stride in (run for axis in by_axis(chain.runs(), sizes) for run in axis):
        for edge in edges:
            if stride < edge < stride * size:
                require(edge % stride == 0 == stride * size % edge, "it cuts across an axis")
                runs.append(Sweep(stride * size // edge, edge))
                size = edge // stride
        runs.append(Sweep(size, stride))
    steps = [math.prod(run.size for run in runs[index + 1 :]) for index in range(len(runs))]
    return [_Digit(*run, step) for run, step in zip(runs, steps)]


def _blocks(digits: Sequence[_Digit], sizes: Shape, axis: int, longest: int) -> _Blocks | None:
    """The blocks, if the tensor of these sizes is a fine map with its channels on `axis`."""
    step, picture = math.prod(sizes[axis + 1 :]), math.prod(sizes[1:])
    ordered = sorted(digits, key=lambda digit: -digit.fine)
    batch = [digit for digit in ordered if digit.fine >= picture]
    channels = [digit for digit in ordered if step <= digit.fine < step * sizes[axis]]
    pixels = [digit for digit in ordered if digit not in batch + channels]
    if len(pixels) != 4:
        return None
    rows, down, columns, across = pixels
    block, count = (down.size, across.size), sizes[axis] * down.size * across.size
    is_grid = rows.coarse == columns.coarse * columns.size
    if not is_grid or max(block) > longest or count > _MOST_CHANNELS:
        return None
    within = [*channels, down, across]
    order = sorted(within, key=lambda digit: -digit.coarse)
    copies = np.eye(count, dtype=np.float32).reshape(*(digit.size for digit in within), count)
    one_hot = copies.transpose(*map(within.index, order), -1).reshape(count, -1, *block)
    fine = (sizes[0], sizes[axis], rows.size * down.size, columns.size * across.size)
    return _Blocks(fine, block, [*batch, *order, rows, columns], one_hot)


def _gathered(x: ir.Value, blocks: _Blocks, axis: int, sizes: Shape, new: Builder) -> ir.Value:
    batch, channels, *pixels = blocks.fine
    if axis > 1:
        x = new.transpose(new.reshape(x, (batch, *pixels, channels)), [0, 3, 1, 2])
    window = Window.plain(blocks.block, blocks.block)
    coarse = new.conv(new.reshape(x, blocks.fine), blocks.one_hot, window=window)
    lengths = [digit.size for digit in blocks.digits]
    runs = {d: Sweep(d.size, math.prod(lengths[i + 1 :])) for i, d in enumerate(blocks.digits)}
    order = sorted(runs, key=lambda digit: -digit.coarse)
    return rearranged(coarse, [runs[digit] for digit in order], sizes, new)


def _scattered(x: ir.Value, blocks: _Blocks, axis: int, sizes: Shape, new: Builder) -> ir.Value:
    runs = [Sweep(digit.size, digit.coarse) for digit in blocks.digits]
    coarse = rearranged(x, runs, blocks.coarse, new)
    geometry = {"kernel_shape": blocks.block, "strides": blocks.block}
    fine = new.op("ConvTranspose", coarse, blocks.one_hot, **geometry)
    return new.reshape(new.transpose(fine, [0, 2, 3, 1]) if axis > 1 else fine, sizes)


def _channel_axes(sizes: Shape) -> list[int]:
    return [1, 3] if len(sizes) == 4 else [2] if len(sizes) == 3 else []


@rule("Transpose", *RESHAPES)
def move_blocks_by_conv(node: ir.Node, new: Builder) -> Replacement:
    """Write patches that are unfolded, merged or folded by Transposes as a one-hot Conv."""
    result = node.outputs[0]
    if len(readers(result, "Transpose", *RESHAPES)) == use_count(result) or not is_float(result):
        return None
    chain, sizes = Moves.ending_at(result), shape(result)
    if len(chain.nodes) < 3 or len(chain.runs()) < 4:
        return None
    x, digits, longest = chain.source, _digits(chain, sizes), new.target.engine.max_stride
    backwards = [_Digit(size, coarse, fine) for size, fine, coarse in digits]
    candidates: list[Results] = []
    for build, loops, fine in ((_gathered, digits, shape(x)), (_scattered, backwards, sizes)):
        for axis in _channel_axes(fine):
            if blocks := _blocks(loops, fine, axis, longest):
                candidates.append({result: build(x, blocks, axis, sizes, new)})
    return fastest(candidates, new) if candidates else None
