"""Convs that spend their time on padding, or on results that are then cut off."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    Array,
    constant,
    is_constant,
    is_op,
    operand,
    producer,
    require,
    shape,
    used_once,
)
from ...irgraph.views import Conv, Window, slice_ranges
from ...rewrite.rule import Builder, Replacement, rule
from ..decompose.tiles import live_taps, tile
from ..following import Forms, elementwise, follow, is_per_channel
from .costs import faster

_MOST_TAPS = 25  # Each becomes up to four layers.


@rule("Conv")
def drop_dead_taps(node: ir.Node, new: Builder) -> Replacement:
    """Drop the rows and columns of a kernel that only ever read padding."""
    conv = Conv.of(node)
    if not any(conv.window.pads):
        return None
    sizes, output = shape(conv.x)[2:], shape(node.outputs[0])[2:]
    live = live_taps(conv.window, sizes, output)
    if tuple(map(len, live)) == conv.kernel:
        return None
    require(all(live), "it reads only padding")
    kept, window = tile(conv.window, sizes, output, live)
    require(is_constant(node.inputs[1]), "its weight is computed")
    weight = new.slice(operand(node, 1), dict(enumerate(live, 2)))
    return new.conv(new.slice(conv.x, kept), weight, like=conv, window=window)


@rule("Slice")
def crop_by_padding_less(node: ir.Node, new: Builder) -> Replacement:
    """Pad a Conv less where a Slice cuts its border off, as in a causal convolution."""
    source = producer(node.inputs[0], "Conv")
    if source is None:
        return None
    kept, whole = slice_ranges(node), shape(source.outputs[0])
    if kept[:2] != [range(size) for size in whole[:2]]:
        return None
    require(used_once(source.outputs[0]), "the Conv's output is also read elsewhere")
    require(all(part and part.step == 1 for part in kept), "it skips positions")
    conv = Conv.of(source)
    window, sizes, wanted = conv.window, shape(conv.x)[2:], tuple(map(len, kept[2:]))
    begin = tuple(p - part[0] * s for p, part, s in zip(window.begin, kept[2:], window.strides))
    window = replace(window, begin=begin).covering(sizes, wanted)
    require(min(begin) >= 0 and window.output(sizes) == wanted, "it cuts more than the padding")
    return new.conv(like=conv, window=window)


def _overlap(size: int, count: int, offset: int) -> range:
    """Which of `count` outputs find input, not padding, `offset` positions on."""
    return range(max(-offset, 0), min(count, size - offset))


@rule("Conv")
def shift_dilated_taps(node: ir.Node, new: Builder) -> Replacement:
    """Write a widely dilated Conv as a 1x1 Conv for each tap, on just the pixels it reaches."""
    conv = Conv.of(node)
    window = conv.window
    if max(window.dilations) == 1 or math.prod(conv.kernel) == 1:
        return None
    require(max(window.strides) == 1, "it has a stride")
    require(math.prod(conv.kernel) <= _MOST_TAPS, "it has too many taps")
    sizes, output = shape(conv.x)[2:], shape(node.outputs[0])[2:]
    require(is_constant(node.inputs[1]), "its weight is computed")
    bias, taps = conv.bias(), []
    for tap in itertools.product(*map(range, conv.kernel)):
        offsets = [t * gap - pad for t, gap, pad in zip(tap, window.dilations, window.begin)]
        reached = list(map(_overlap, sizes, output, offsets))
        if all(reached):
            taps.append((tap, offsets, reached))
    require(taps, "it reads only padding")
    taps.sort(key=lambda each: -math.prod(map(len, each[2])))
    covers_all = tuple(map(len, taps[0][2])) == output

    terms: list[ir.Value] = []
    for tap, offsets, reached in taps:
        read = [range(part.start + by, part.stop + by) for part, by in zip(reached, offsets)]
        term = new.conv(
            new.slice(conv.x, dict(enumerate(read, 2))),
            new.slice(operand(node, 1), {axis: range(t, t + 1) for axis, t in enumerate(tap, 2)}),
            bias if covers_all and not terms else None,
            group=conv.group,
        )
        before = [part.start for part in reached]
        after = [count - part.stop for count, part in zip(output, reached)]
        is_whole = not any(before + after)
        terms.append(term if is_whole else new.op("Pad", term, pads=[0, 0, *before, 0, 0, *after]))
    result = new.total(terms)
    if bias.any() and not covers_all:
        result = new.op("Add", result, bias.reshape(-1, *(1 for _ in output)))
    return faster({node.outputs[0]: result}, new)


def _on_rows(conv: Conv, x: ir.Value, new: Builder) -> ir.Value | None:
    """A 1-D Conv on a signal that is folded into rows, if all its taps fall in one column."""
    window, width = conv.window, shape(x)[3]
    lengths = (*window.dilations, *window.pads)
    if window.strides != (1,) or any(n % width for n in lengths):
        return None
    if not is_constant(conv.node.inputs[1]):
        return None
    gap, begin, end = (length // width for length in lengths)
    upright = Window((*conv.kernel, 1), (1, 1), (gap, 1), (begin, 0), (end, 0))
    return new.conv(x, constant(conv.node.inputs[1])[..., None], like=conv, window=upright)


@rule("Conv")
def fold_signal_into_rows(node: ir.Node, new: Builder) -> Replacement:
    """Fold the input of a widely dilated 1-D Conv into rows, so that its taps are neighbours."""
    conv, engine = Conv.of(node), new.target.engine
    if len(conv.kernel) != 1 or (width := conv.window.dilations[0]) == 1:
        return None
    if width <= engine.max_dilation and max(conv.window.pads) <= engine.max_pad:
        return None
    batch, channels, length = shape(conv.x)
    require(length % width == 0, "its length is no multiple of its dilation")
    rows = _on_rows(conv, new.reshape(conv.x, (batch, channels, length // width, width)), new)
    require(rows is not None, "its stride, padding or computed weight does not suit rows")
    assert rows is not None

    def per_channel(data: Array) -> Array | None:
        return np.expand_dims(data, -1) if is_per_channel(data) else None

    def step(reader: ir.Node, forms: Forms) -> Sequence[ir.Value] | None:
        if is_op(reader, "Conv") and reader.inputs[0] in forms:
            result = _on_rows(Conv.of(reader), forms[operand(reader)], new)
            return None if result is None else [result]
        is_signal = len(shape(reader.outputs[0])) == 3
        return elementwise(reader, forms, new, per_channel) if is_signal else None

    exits = follow(node.outputs[0], rows, step).exits
    return {old: new.reshape(value, shape(old)) for old, value in exits.items()}
