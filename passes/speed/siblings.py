"""What stands on both sides of a Concat along the channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    Array,
    attribute_key,
    axis_of,
    is_constant,
    is_op,
    operand,
    operands,
    producer,
    require,
    shape,
    used_once,
)
from ...irgraph.views import Conv, slice_ranges, split_ranges
from ...rewrite.cost import Convolution
from ...rewrite.rule import Builder, Replacement, rule
from ..following import Forms, elementwise, follow, is_per_channel
from ..fuse.layers import AFFINE, Affine, along_axis
from .branches import common_window, fastest_groups, stored_conv, with_fewer_groups, within
from .costs import faster

_ACTIVATIONS = ("Relu", "LeakyRelu", "HardSwish", "Sigmoid", "Tanh")


def _channels_read(conv: Conv) -> tuple[ir.Value, range]:
    """The tensor that a Conv reads, past a Split of its channels, and which of them."""
    split = producer(conv.x, "Split")
    if split is None or axis_of(split) != 1 or not used_once(conv.x):
        return conv.x, range(conv.in_channels)
    return operand(split), split_ranges(split)[split.outputs.index(conv.x)]


def _group_count(convs: Sequence[Conv], ranges: Sequence[range], channels: int) -> int:
    """The groups of the one Conv that reads what these Convs read."""
    if all(part == range(channels) for part in ranges):
        require(all(conv.group == 1 for conv in convs), "they have groups")
        return 1
    is_in_order = all(left.stop == right.start for left, right in pairwise(ranges))
    require(is_in_order and sum(map(len, ranges)) == channels, "they read other channels")
    widths = {(conv.in_channels // conv.group, conv.out_channels // conv.group) for conv in convs}
    require(len(widths) == 1, "their groups differ in width")
    return sum(conv.group for conv in convs)


@rule("Concat")
def merge_sibling_convs(node: ir.Node, new: Builder) -> Replacement:
    """Write joined Convs of one tensor, or of the parts of its Split, as one Conv."""
    parts = operands(node)
    after = [each for part in parts if used_once(part) and (each := producer(part, *_ACTIVATIONS))]
    if len(after) == len(parts) and len({(a.op_type, attribute_key(a)) for a in after}) == 1:
        parts = [operand(each) for each in after]
    else:
        after = []
    convs = [conv for part in parts if (conv := stored_conv(part))]
    if len(convs) != len(parts) or len(parts) < 2 or axis_of(node) != 1:
        return None
    sources, ranges = zip(*map(_channels_read, convs))
    if len(set(sources)) > 1:
        return None
    x = sources[0]
    group = _group_count(convs, ranges, shape(x)[1])
    window = common_window([c.window for c in convs], shape(x)[2:], shape(parts[0])[2:])
    filters = [shape(conv.node.inputs[1]) for conv in convs]
    merged = sum(math.prod(each[:2]) for each in filters) * math.prod(window.kernel)
    require(merged <= 3 * sum(map(math.prod, filters)), "most of its weights would be zeros")
    weight = np.concatenate([within(conv.weight(), conv.window, window) for conv in convs])
    bias = np.concatenate([conv.bias() for conv in convs])
    fewer = fastest_groups(Convolution(shape(x), len(bias), window, group), new.target)
    result = new.conv(x, with_fewer_groups(weight, group, fewer), bias, window=window, group=fewer)
    return faster({node.outputs[0]: new.like(after[0], {0: result})[0] if after else result}, new)


def _per_channel(affine: Affine) -> tuple[Array, Array]:
    affine.require_ordinary()
    sizes = shape(affine.x)
    scale, shift = (along_axis(data, sizes, 1) for data in (affine.scale, affine.shift))
    require(scale is not None and shift is not None, "it varies along more than the channels")
    return np.asarray(scale), np.asarray(shift)


def _scaled_conv(conv: Conv, scale: Array, shift: Array, new: Builder) -> ir.Value:
    weight = np.einsum("o...,o->o...", conv.weight(), scale)
    return new.conv(like=conv, weight=weight, bias=conv.bias() * scale + shift)


def _affine_after(node: ir.Node, *op_types: str) -> tuple[Affine, ir.Node] | None:
    """The node as an affine map, and the node of these operators that it alone reads."""
    x = next((value for value in operands(node) if not is_constant(value)), None)
    before = producer(x, *op_types)
    if before is None or (affine := Affine.of(node)) is None or affine.is_mask:
        return None
    require(used_once(x), f"the {before.op_type}'s output is also read elsewhere")
    require(shape(x) == shape(node.outputs[0]), "it broadcasts its input")
    return affine, before


@rule(*AFFINE)
def fold_through_concat(node: ir.Node, new: Builder) -> Replacement:
    """Fold a BatchNorm, Mul or Add after a Concat into the Convs before it."""
    if (found := _affine_after(node, "Concat")) is None or axis_of(found[1]) != 1:
        return None
    affine, concat = found
    convs = [conv for part in operands(concat) if (conv := stored_conv(part))]
    require(len(convs) == len(concat.inputs), "not every part is a Conv that nothing else reads")
    edges = np.cumsum([conv.out_channels for conv in convs])[:-1]
    scales, shifts = (np.split(vector, edges) for vector in _per_channel(affine))
    return new.concat([_scaled_conv(*each, new) for each in zip(convs, scales, shifts)], 1)


@rule(*AFFINE)
def fold_through_split(node: ir.Node, new: Builder) -> Replacement:
    """Fold a BatchNorm, Mul or Add after a Split or Slice into the Conv before it."""
    if (found := _affine_after(node, "Split", "Slice")) is None:
        return None
    affine, cut = found
    if (conv := stored_conv(cut.inputs[0])) is None:
        return None
    if is_op(cut, "Slice"):
        channels = slice_ranges(cut)[1]
    else:
        require(axis_of(cut) == 1, "the Split does not part the channels")
        channels = split_ranges(cut)[cut.outputs.index(affine.x)]
    scale, shift = np.ones(conv.out_channels), np.zeros(conv.out_channels)
    scale[list(channels)], shift[list(channels)] = _per_channel(affine)
    parts = new.like(cut, {0: _scaled_conv(conv, scale, shift, new)})
    return {node.outputs[0] if old is affine.x else old: y for old, y in zip(cut.outputs, parts)}


@rule("Concat")
def activate_before_concat(node: ir.Node, new: Builder) -> Replacement:
    """Apply the activation after a Concat of Convs to each of them, so that they fuse."""
    parts, joined = operands(node), node.outputs[0]
    if not all(map(stored_conv, parts)) or axis_of(node) != 1:
        return None
    results, start = list[ir.Value](), 0
    for part in parts:
        channels = slice(start, start := start + shape(part)[1])

        def step(
            reader: ir.Node, forms: Forms, channels: slice = channels
        ) -> Sequence[ir.Value] | None:
            if shape(reader.outputs[0]) != shape(joined):
                return None
            return elementwise(
                reader, forms, new, lambda data: data[:, channels] if is_per_channel(data) else None
            )

        exits = follow(joined, part, step).exits
        if list(exits) == [joined]:
            return None
        require(len(exits) == 1, "more than the activation's result is read")
        results += exits.values()
    return dict.fromkeys(exits, new.concat(results, 1))
