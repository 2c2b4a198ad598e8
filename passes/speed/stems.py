"""Convs on few channels, which leave most lanes idle: gather neighbouring pixels into channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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
from ...targets.engine import Engine
from ..api import Builder, Replacement, rule

_FEW_CHANNELS = 16
_MOST_GATHERED = 128  # Channels. A one-hot weight grows with their square.
_WORTH_A_LAYER = 0.8  # The extra layer also costs traffic, so it must win by more than usual.


@dataclass(frozen=True)
class _Axis:
    """One axis of a Conv, as a gathering Conv and then a shorter one."""

    gather: tuple[int, ...]  # A Window's fields: taps, stride, dilation, and both pads.
    rest: tuple[int, ...]
    lead: int  # Zero taps put before the kernel, to line it up with the blocks.


def _ways_to_gather(window: Window, axis: int, size: int, engine: Engine) -> Iterator[_Axis]:
    taps, stride = window.kernel[axis], window.strides[axis]
    count = window.output((size,) * len(window.kernel))[axis]
    for block, step in itertools.product(range(1, engine.max_stride + 1), repeat=2):
        blocks = -(-taps // block)
        if block > taps or step > block or stride % step or (blocks > 1 and block % step):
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


@rule("Conv")
def gather_pixels(node: ir.Node, new: Builder) -> Replacement:
    """Write a stem or a patch embedding as a one-hot Conv and a Conv with fewer taps."""
    conv, engine = Conv.of(node), new.target.engine
    if conv.in_channels > _FEW_CHANNELS or conv.group > 1 or max(conv.kernel) == 1:
        return None
    require(len(conv.kernel) <= 2 and max(conv.window.dilations) == 1, "it is dilated or 3-D")
    weight, source = constant(node.inputs[1]), shape(conv.x)

    def cycles(axes: Sequence[_Axis]) -> float:
        gather, rest = _windows(axes)
        channels = conv.in_channels * math.prod(gather.kernel)
        if not conv.in_channels < channels <= _MOST_GATHERED:
            return math.inf
        gathered = (source[0], channels, *gather.output(source[2:]))
        first = engine.conv(source, channels, gather)
        return first + engine.conv(gathered, conv.out_channels, rest)

    ways = [_ways_to_gather(conv.window, axis, n, engine) for axis, n in enumerate(source[2:])]
    best = min(itertools.product(*ways), key=cycles, default=None)
    limit = _WORTH_A_LAYER * engine.conv(source, conv.out_channels, conv.window)
    require(best and cycles(best) <= limit, "it would be no faster on this target")
    assert best is not None
    gather, rest = _windows(best)
    gathered = new.conv(conv.x, one_hot(conv.in_channels, gather.kernel), window=gather)
    return new.conv(gathered, _regrouped(weight, best), like=conv, window=rest)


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
    require(len(set(steps)) == 1, "its Slices have different steps")
    return _select(operand(first), starts, steps[0], new)


@rule("SpaceToDepth")
def space_to_depth_to_conv(node: ir.Node, new: Builder) -> Replacement:
    """Write a SpaceToDepth as a one-hot Conv."""
    require(argument(node, "mode", "DCR") == "DCR", "it keeps each channel's pixels together")
    block = (argument(node, "blocksize"),) * 2
    return _select(operand(node), list(np.ndindex(block)), block, new)
