"""Convs on few channels, which leave most lanes idle: gather neighbouring pixels into channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    Array,
    Shape,
    argument,
    axis_of,
    constant,
    is_float,
    operand,
    operands,
    producer,
    require,
    shape,
    used_once,
)
from ...irgraph.views import Conv, Window, slice_ranges
from ...rewrite.cost import Convolution
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import Target
from ..faults.windows import max_uneven_stride
from .costs import conv_time, fastest

_FEW_CHANNELS = 16
_MOST_GATHERED = 128  # Channels. A one-hot weight grows with their square.
_LONGEST_BLOCK = 8
_WORTH_BUILDING = 1.2  # Times the Conv's own time, which leaves out the casts that bands save.
_BANDED_CHANNELS = 256  # The most that all bands together gather.


@dataclass(frozen=True)
class _Axis:
    """One axis of a Conv, as a gathering Conv and then a shorter one."""

    gather: tuple[int, ...]  # A Window's fields: taps, stride, dilation, and both pads.
    rest: tuple[int, ...]
    lead: int  # Zero taps put before the kernel, to line it up with the blocks.

    @property
    def tiles(self) -> bool:
        """Whether the gathered blocks neither overlap nor reach into the padding."""
        block, step, _, begin, end = self.gather
        return block == step and begin == end == 0


def _ways_to_gather(window: Window, axis: int, size: int, longest: int) -> Iterator[_Axis]:
    taps, stride = window.kernel[axis], window.strides[axis]
    count = window.output((size,) * len(window.kernel))[axis]
    for block, step in itertools.product(range(1, longest + 1), repeat=2):
        blocks = -(-taps // block)
        if (
            block > taps + taps % 2
            or step > block
            or stride % step
            or (blocks > 1 and block % step)
        ):
            continue
        lead = -window.begin[axis] % step
        lead = lead if taps + lead <= blocks * block else 0
        begin, gap = window.begin[axis] + lead, block // step if blocks > 1 else 1
        needed = (count - 1) * (stride // step) + (blocks - 1) * gap + 1
        # Blocks that lie wholly in the padding are left to the second Conv's own padding.
        first = max((begin - block) // step + 1, 0)
        stop = min(needed, (size + begin - 1) // step + 1)
        end = (stop - 1) * step + block - begin - size
        if first < stop and end > -step:
            gather = (block, step, 1, begin - first * step, max(end, 0))
            yield _Axis(gather, (blocks, stride // step, gap, first, needed - stop), lead)


def _windows(axes: Sequence[_Axis]) -> tuple[Window, Window]:
    return Window(*zip(*(a.gather for a in axes))), Window(*zip(*(a.rest for a in axes)))


def one_hot(channels: int, block: Shape) -> Array:
    """The weight that copies each tap of each channel to a channel of its own."""
    count = channels * math.prod(block)
    return np.eye(count).reshape(count, channels, *block)


def _regrouped(weight: Array, axes: Sequence[_Axis]) -> Array:
    """The weight for the gathered channels."""
    pads, split = [(0, 0), (0, 0)], list(weight.shape[:2])
    for axis, taps in zip(axes, weight.shape[2:]):
        block, blocks = axis.gather[0], axis.rest[0]
        pads.append((axis.lead, block * blocks - taps - axis.lead))
        split += [blocks, block]
    within, between = range(3, len(split), 2), range(2, len(split), 2)
    moved = np.pad(weight, pads).reshape(split).transpose(0, 1, *within, *between)
    return moved.reshape(len(weight), -1, *(axis.rest[0] for axis in axes))


@lru_cache(maxsize=256)  # A stem is met again in every round.
def _best_way(conv: Convolution, bands: int, target: Target) -> tuple[_Axis, ...] | None:
    """How to gather this many bands of rows at once. None if no way comes near the Conv's time."""
    batch, channels, rows, *others = conv.source
    longest = min(target.engine.max_stride, _LONGEST_BLOCK)
    down, *across = (
        list(_ways_to_gather(conv.window, axis, size, longest))
        for axis, size in enumerate(conv.source[2:])
    )
    if bands > 1:
        down = [way for way in down if way.tiles and not rows % (bands * way.gather[0])]
    most_uneven = target.limit(max_uneven_stride) or math.inf
    best, least = None, _WORTH_BUILDING * conv_time(conv, target)
    for axes in itertools.product(down, *across):
        gathered = channels * math.prod(axis.gather[0] for axis in axes)
        if channels < gathered <= _MOST_GATHERED and gathered * bands <= _BANDED_CHANNELS:
            gather, rest = _windows(axes)
            if len(set(rest.strides)) > 1 and max(rest.strides) > most_uneven:
                continue
            banded = (batch, channels * bands, rows // bands, *others)
            source = (batch, gathered, *gather.output(conv.source[2:]))
            time = conv_time(Convolution(banded, gathered * bands, gather), target)
            time += conv_time(Convolution(source, conv.filters, rest), target)
            best, least = (axes, time) if time < least else (best, least)
    return best


def _gathered(x: ir.Value, window: Window, bands: int, new: Builder) -> ir.Value:
    """Each tap of each channel as a channel of its own.

    Where memory holds a channel's rows one after another, bands of them are channels for free.
    """
    batch, channels, rows, *others = shape(x)
    copies = np.einsum("oi...,ab->oaib...", one_hot(channels, window.kernel), np.eye(bands))
    weight = copies.reshape(-1, channels * bands, *window.kernel)
    banded = new.reshape(x, (batch, channels * bands, rows // bands, *others))
    sizes = (batch, len(copies), *window.output(shape(x)[2:]))
    return new.reshape(new.conv(banded, weight, window=window), sizes)


@rule("Conv")
def gather_pixels(node: ir.Node, new: Builder) -> Replacement:
    """Write a stem or a patch embedding as a one-hot Conv and a Conv with fewer taps."""
    conv = Conv.of(node)
    if conv.in_channels > _FEW_CHANNELS or conv.group > 1 or max(conv.kernel) == 1:
        return None
    require(len(conv.kernel) <= 2 and max(conv.window.dilations) == 1, "it is dilated or 3-D")
    weight, sizes = constant(node.inputs[1]), Convolution.of(node)

    def in_bands(bands: int) -> dict[ir.Value, ir.Value] | None:
        if (best := _best_way(sizes, bands, new.target)) is None:
            return None
        gather, rest = _windows(best)
        x = _gathered(conv.x, gather, bands, new)
        return {node.outputs[0]: new.conv(x, _regrouped(weight, best), like=conv, window=rest)}

    is_picture = len(conv.kernel) == 2 and conv.in_channels < 4
    return fastest(map(in_bands, (1, 4, 8, 16) if is_picture else (1,)), new)


def _phase(part: ir.Value, source: ir.Value) -> tuple[Shape, Shape]:
    """Where a Slice starts, and its steps, if it takes every so many pixels of `source`."""
    cut = producer(part, "Slice")
    require(cut and cut.inputs[0] is source and used_once(part), "its parts are not all phases")
    assert cut is not None
    kept, sizes = slice_ranges(cut), shape(source)
    require(kept[:2] == [range(size) for size in sizes[:2]], "a Slice cuts the channels")
    for taken, size in zip(kept[2:], sizes[2:]):
        is_phase = 0 <= taken.start < taken.step and len(taken) * taken.step == size
        require(is_phase, "a Slice crops the map")
    return tuple(taken.start for taken in kept[2:]), tuple(taken.step for taken in kept[2:])


def _select(x: ir.Value, starts: Sequence[Shape], block: Shape, new: Builder) -> ir.Value:
    """These pixels of each block, one after another along the channels."""
    channels = shape(x)[1]
    require(is_float(x), "it is not a float map")
    require(not producer(x, "DequantizeLinear"), "it is quantised")
    require(channels * len(starts) <= _MOST_GATHERED, "it has too many channels")
    require(max(block) <= new.target.engine.max_stride, "its step is too long for a Conv")
    copies = one_hot(channels, block).reshape(channels, *block, channels, *block)
    weight = np.concatenate([copies[:, row, column] for row, column in starts])
    return new.conv(x, weight, window=Window.plain(block, block))


@rule("Concat")
def focus_to_conv(node: ir.Node, new: Builder) -> Replacement:
    """Write strided Slices joined along the channels, as in YOLO's Focus, as a one-hot Conv."""
    first = producer(node.inputs[0], "Slice")
    if first is None or len(shape(node.outputs[0])) != 4 or axis_of(node) != 1:
        return None
    if all(part.step == 1 for part in slice_ranges(first)[2:]):
        return None
    starts, steps = zip(*(_phase(part, operand(first)) for part in operands(node)))
    return _select(operand(first), starts, steps[0], new)  # Parts of one size have one step.


@rule("SpaceToDepth")
def space_to_depth_to_conv(node: ir.Node, new: Builder) -> Replacement:
    """Write a SpaceToDepth as a one-hot Conv."""
    require(argument(node, "mode", "DCR") == "DCR", "it keeps each channel's pixels together")
    block = (argument(node, "blocksize"),) * 2
    return _select(operand(node), list(np.ndindex(block)), block, new)
