"""Folding an explicit Pad into the layer that reads it."""

from __future__ import annotations

import math
from dataclasses import replace

import onnx_ir as ir

from ...irgraph.query import is_op, producer, require, used_outputs
from ...irgraph.views import Conv, Pad, Pool, Window, clip_bounds
from ...rewrite.rule import Builder, Replacement, rule


def _widened(window: Window, pad: Pad) -> Window:
    require(pad.mode == "constant", f"the Pad's mode is {pad.mode}")
    require(min(pad.begin + pad.end) >= 0, "the Pad crops")
    require(not any(pad.begin[:2] + pad.end[:2]), "the Pad adds to the batch or the channels")
    begin = tuple(own + more for own, more in zip(window.begin, pad.begin[2:]))
    end = tuple(own + more for own, more in zip(window.end, pad.end[2:]))
    return replace(window, begin=begin, end=end)


@rule("Conv")
def fold_pad_into_conv(node: ir.Node, new: Builder) -> Replacement:
    """Give a Conv the zero padding of the Pad before it. Other readers keep the Pad."""
    source = producer(node.inputs[0], "Pad")
    if source is None:
        return None
    pad, conv = Pad.of(source), Conv.of(node)
    window = _widened(conv.window, pad)
    require(pad.fill == 0, "the Pad does not add zeros")
    return new.conv(pad.x, like=conv, window=window)


def _never_below(value: ir.Value, floor: float, new: Builder) -> bool:
    if floor == -math.inf:
        return True
    source = producer(value, "Relu", "Sigmoid", "HardSigmoid", "Abs", "Exp", "Clip")
    if source is None:
        return False
    new.relies_on(source)
    low, high = clip_bounds(source) if source.op_type == "Clip" else (0, None)
    return low is not None and low >= floor and (high is None or high >= floor)


@rule("MaxPool", "AveragePool")
def fold_pad_into_pool(node: ir.Node, new: Builder) -> Replacement:
    """Give a pool the padding of the Pad before it, where that cannot change a maximum."""
    source = producer(node.inputs[0], "Pad")
    if source is None:
        return None
    pad, pool = Pad.of(source), Pool.of(node)
    window = _widened(pool.window, pad)
    require(used_outputs(node) == [node.outputs[0]], "its indices are read")
    require(not pool.overhangs, "its last window overhangs")
    fits = all(amount < taps for amount, taps in zip(window.pads, window.kernel * 2))
    require(fits and max(window.dilations) == 1, "a window would hold padding only")
    if is_op(node, "MaxPool"):
        require(_never_below(pad.x, pad.fill, new), "the padding can win at the border")
        return new.pool("MaxPool", pad.x, window)
    require(pad.fill == 0, "the Pad does not add zeros")
    require(pool.counts_padding or not any(pool.window.pads), "its own padding does not count")
    return new.pool("AveragePool", pad.x, window, count_include_pad=1)
