"""Several Convs that one Conv can stand for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    Array,
    Shape,
    is_constant,
    is_float,
    operands,
    other_operand,
    producer,
    require,
    shape,
    sole_reader,
    static_shape,
    used_once,
)
from ...irgraph.views import Conv, Pad, Window
from ...rewrite.cost import Convolution
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import Target
from ..fuse.layers import Affine, along_axis
from .costs import CLEAR_GAIN, conv_time, faster, fastest

_MOST_TERMS = 8
_MOST_MERGED_WEIGHTS = 50_000  # Beyond this, a dense layer's rounding in INT8 outweighs its gain.


def stored_conv(value: ir.Value | None) -> Conv | None:
    """The Conv with constant weights that computes `value` for a single reader."""
    node = producer(value, "Conv")
    if node is None or not used_once(value) or not all(map(is_constant, operands(node)[1:])):
        return None
    return Conv.of(node)


def common_window(windows: Sequence[Window], sizes: Shape, output: Shape) -> Window:
    """The smallest window that has every tap of the others, which must share their strides."""
    require(len({window.strides for window in windows}) == 1, "their strides differ")
    kernel, gaps, begin = [], [], []
    for axis in range(len(sizes)):
        places = {
            tap * window.dilations[axis] - window.begin[axis]
            for window in windows
            for tap in range(window.kernel[axis])
        }
        gaps.append(math.gcd(*(place - min(places) for place in places)) or 1)
        kernel.append((max(places) - min(places)) // gaps[-1] + 1)
        begin.append(-min(places))
    window = Window(tuple(kernel), windows[0].strides, tuple(gaps), tuple(begin), tuple(begin))
    return window if window.output(sizes) == output else window.covering(sizes, output)


def within(weight: Array, own: Window, common: Window) -> Array:
    """A weight with zeros at the further taps of a common window."""
    places = [
        (np.arange(taps) * gap - pad + common_pad) // common_gap
        for taps, gap, pad, common_pad, common_gap in zip(
            own.kernel, own.dilations, own.begin, common.begin, common.dilations
        )
    ]
    result = np.zeros(weight.shape[:2] + common.kernel)
    result[np.ix_(*map(np.arange, weight.shape[:2]), *places)] = weight
    return result


def with_fewer_groups(weight: Array, group: int, fewer: int) -> Array:
    """The same filters for `fewer` groups, with zeros for the channels that they do not read."""
    joined = group // fewer
    blocks = weight.reshape(fewer, joined, -1, *weight.shape[1:])
    result = np.einsum("gjo...,jk->gjok...", blocks, np.eye(joined, dtype=weight.dtype))
    return np.asarray(result.reshape(len(weight), -1, *weight.shape[2:]))


@dataclass(frozen=True)
class _Branch:
    """A term of a sum, as a Conv."""

    weight: Array
    bias: Array
    window: Window
    group: int

    @classmethod
    def of(cls, term: ir.Value, x: ir.Value) -> _Branch | None:
        """The term as a Conv on `x`, if it is one, or `x` itself, or `x` scaled and shifted."""
        if term is not x and (conv := stored_conv(term)):
            return cls(conv.weight(), conv.bias(), conv.window, conv.group)
        affine = Affine(x, np.ones(()), np.zeros(())) if term is x else Affine.of(term.producer())
        sizes = shape(term)
        if affine is None or affine.is_mask or shape(x) != sizes:
            return None
        scale, shift = (along_axis(data, sizes, 1) for data in (affine.scale, affine.shift))
        if scale is None or shift is None or not (term is x or used_once(term)):
            return None
        ones = (1,) * (len(sizes) - 2)
        return cls(scale.reshape(-1, 1, *ones), shift, Window.plain(ones), sizes[1])


def _terms(add: ir.Node) -> list[ir.Value]:
    """The terms of a tree of Adds."""
    terms, pending = list[ir.Value](), operands(add)
    while pending:
        value = pending.pop(0)
        inner = producer(value, "Add") if used_once(value) else None
        if inner and len(terms) + len(pending) + 2 <= _MOST_TERMS:
            pending[:0] = operands(inner)
        else:
            terms.append(value)
    return terms


@rule("Add")
def merge_parallel_convs(node: ir.Node, new: Builder) -> Replacement:
    """Merge summed Convs, BatchNorms and shortcuts of one tensor into one Conv, as RepVGG does."""
    output, terms = static_shape(node.outputs[0]), _terms(node)
    convs = [conv for term in terms if (conv := stored_conv(term))]
    if not convs or output is None or any(static_shape(term) != output for term in terms):
        return None
    widest = max(convs, key=lambda conv: math.prod(conv.kernel))
    related = [term for term in terms if _may_read(term, widest.x)]
    found = {term: _Branch.of(term, widest.x) for term in related if len(related) > 1}
    branches = [branch for term in terms if (branch := found.get(term))]
    if len(branches) < 2:
        return None
    window = common_window([each.window for each in branches], shape(widest.x)[2:], output[2:])
    require(window.kernel == widest.kernel, "no branch has all the taps of the others")
    group = math.gcd(*(each.group for each in branches))
    require(group == widest.group, "the largest kernel would have to read more channels")
    weight = sum(
        within(with_fewer_groups(each.weight, each.group, group), each.window, window)
        for each in branches
    )
    bias = np.sum([each.bias for each in branches], axis=0)
    merged = new.conv(widest.x, np.asarray(weight), bias, window=window, group=group)
    return new.total([merged, *(term for term in terms if not found.get(term))])


def _may_read(term: ir.Value, x: ir.Value) -> bool:
    node = term.producer()
    return is_float(term) and (term is x or (node is not None and x in node.inputs))


@rule("Conv")
def merge_conv_chain(node: ir.Node, new: Builder) -> Replacement:
    """Merge a 1x1 Conv into the Conv before it, if no activation stands between them."""
    first = stored_conv(node.inputs[0])
    if first is None or not (second := Conv.of(node)).is_pointwise or first.group > 1:
        return None
    matrix = second.weight().reshape(second.out_channels, -1)
    per_filter = first.in_channels * math.prod(first.kernel)
    stored = first.out_channels * (per_filter + second.out_channels)
    require(second.out_channels * per_filter <= 2 * stored, "the weights would more than double")
    weight = np.tensordot(matrix, first.weight(), 1)
    result = new.conv(like=first, weight=weight, bias=matrix @ first.bias() + second.bias())
    return faster({node.outputs[0]: result}, new)


def _shortcut_of(result: ir.Value, x: ir.Value) -> ir.Node | None:
    """The Add that alone reads `result`, if it adds `x`, perhaps with zeros after its channels."""
    add = sole_reader(result, "Add")
    term = None if add is None else other_operand(add, result)
    if term is None or static_shape(term) != shape(result):
        return None
    if term is not x and (pad := producer(term, "Pad")) and (view := Pad.of(pad)).adds_zeros:
        is_longer = not any(view.begin) and shape(view.x)[2:] == shape(term)[2:]
        term = view.x if is_longer and shape(view.x)[0] == shape(term)[0] else term
    return add if term is x else None


@rule("Conv")
def merge_separable(node: ir.Node, new: Builder) -> Replacement:
    """Write a narrow depthwise Conv, the 1x1 Conv after it and their shortcut as one Conv."""
    first = stored_conv(node.inputs[0])
    if first is None or not first.is_depthwise or not (second := Conv.of(node)).is_pointwise:
        return None
    count = second.out_channels * first.in_channels * math.prod(first.kernel)
    require(count <= _MOST_MERGED_WEIGHTS, "it would have too many weights")
    matrix, window = second.weight().reshape(second.out_channels, -1), first.window
    weight = np.tensordot(matrix, with_fewer_groups(first.weight(), first.group, 1), 1)
    merged = partial(new.conv, first.x, bias=matrix @ first.bias() + second.bias(), window=window)
    candidates = [{node.outputs[0]: merged(weight)}]
    is_centred = set(window.strides + window.dilations) == {1} and all(
        0 <= before < taps for before, taps in zip(window.begin, window.kernel)
    )
    if is_centred and (add := _shortcut_of(node.outputs[0], first.x)):
        same = np.eye(*weight.shape[:2]).reshape(weight.shape[:2] + (1,) * len(first.kernel))
        shortcut = within(same, Window.plain(same.shape[2:]), window)
        candidates.insert(0, {add.outputs[0]: merged(weight + shortcut)})
    return fastest(candidates, new)


def fastest_groups(conv: Convolution, target: Target) -> int:
    """How many groups to join a Conv's into: the most of those that are about the fastest."""
    if conv.is_depthwise:
        return conv.group
    times = {
        count: conv_time(conv._replace(group=count), target)
        for count in range(1, conv.group + 1)
        if conv.group % count == 0
    }
    return max(count for count in times if (1 - CLEAR_GAIN) * times[count] <= min(times.values()))


@rule("Conv")
def widen_groups(node: ir.Node, new: Builder) -> Replacement:
    """Join narrow groups into ones that fill the lanes, with zeros between them."""
    conv = Conv.of(node)
    if conv.group == 1 or conv.is_depthwise:
        return None
    group = fastest_groups(Convolution.of(node), new.target)
    require(group < conv.group, "fewer groups would be no faster")
    weight = with_fewer_groups(conv.weight(), conv.group, group)
    return new.conv(like=conv, weight=weight, group=group)
