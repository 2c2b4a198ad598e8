"""Split, Concat and Resize move bytes and compute nothing. The Convs round them can do without."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import ARITHMETIC, UNARY
from ...irgraph.query import (
    Array,
    Declined,
    axis_of,
    is_constant,
    is_op,
    operand,
    operands,
    producer,
    readers,
    shape,
    use_count,
    used_once,
)
from ...irgraph.views import Conv, Resize, slice_ranges, split_ranges
from ...rewrite.rule import Builder, Replacement, rule
from ..following import Forms, elementwise, follow, is_per_channel
from .costs import Results, faster, fastest

_LONGEST_ACTIVATION = 6  # Nodes.
_MOST_PARTS = 8


def _dense_conv(node: ir.Node | None) -> Conv | None:
    is_stored = node is not None and all(map(is_constant, operands(node)[1:]))
    return conv if node and is_stored and (conv := Conv.of(node)).group == 1 else None


def _activated_conv(value: ir.Value) -> Conv | None:
    """The Conv whose result this is, after any element-wise nodes."""
    for _ in range(_LONGEST_ACTIVATION):
        node = producer(value, "PRelu", *UNARY, *ARITHMETIC)
        if node is not None:
            value = min(operands(node), key=is_constant)
    return _dense_conv(producer(value, "Conv"))


def _channel_cuts(whole: ir.Value) -> dict[ir.Value, range]:
    """The channels that each reader takes, if all of them only cut the channels."""
    cuts, found = readers(whole, "Split", "Slice"), dict[ir.Value, range]()
    for cut in cuts if len(cuts) == use_count(whole) else ():
        if is_op(cut, "Split") and axis_of(cut) == 1:
            found |= dict(zip(cut.outputs, split_ranges(cut)))
        elif is_op(cut, "Slice") and cut.inputs[0] is whole:
            batch, found[cut.outputs[0]], *pixels = slice_ranges(cut)
            if [batch, *pixels] != [range(size) for size in shape(whole)[:1] + shape(whole)[2:]]:
                return {}
        else:
            return {}
    return found


def _with_filters(
    conv: Conv, whole: ir.Value, pick: Callable[..., Array], new: Builder
) -> ir.Value | None:
    """A Conv's activated result `whole`, with the channels that `pick(data, axis=...)` gives."""
    start = conv.node.outputs[0]

    def own(data: Array) -> Array | None:
        return pick(data, axis=1) if is_per_channel(data) else None

    def step(reader: ir.Node, forms: Forms) -> Sequence[ir.Value] | None:
        is_inner = whole not in reader.inputs and shape(reader.outputs[0]) == shape(start)
        return elementwise(reader, forms, new, own) if is_inner else None

    weight, bias = (pick(data, axis=0) for data in (conv.weight(), conv.bias()))
    exits = follow(start, new.conv(like=conv, weight=weight, bias=bias), step).exits
    return exits[whole] if list(exits) == [whole] else None


@rule("Split", "Slice")
def split_the_filters(node: ir.Node, new: Builder) -> Replacement:
    """Write a Conv whose channels are then cut apart as a Conv for each part."""
    whole = operand(node)
    conv = _activated_conv(whole)
    cuts = {} if conv is None else _channel_cuts(whole)
    if conv is None or not 0 < len(cuts) <= _MOST_PARTS or not all(cuts.values()):
        return None
    results = {}
    for old, kept in cuts.items():
        if (part := _with_filters(conv, whole, partial(np.take, indices=kept), new)) is None:
            return None
        results[old] = part
    return faster(results, new)


def _joined_input(node: ir.Node) -> tuple[Conv, list[ir.Value], list[Array]] | None:
    """A dense Conv, the parts of the Concat that it alone reads, and its weights for each."""
    concat = producer(node.inputs[0], "Concat")
    if concat is None or axis_of(concat) != 1 or not used_once(concat.outputs[0]):
        return None
    if (conv := _dense_conv(node)) is None or len(concat.inputs) > _MOST_PARTS:
        return None
    edges = np.cumsum([shape(part)[1] for part in operands(concat)])[:-1]
    return conv, operands(concat), np.split(conv.weight(), edges, 1)


@rule("Conv")
def fold_shortcut_into_weights(node: ir.Node, new: Builder) -> Replacement:
    """Where a Conv reads both x and x + y from a Concat, let it read x and y."""
    concat = producer(node.inputs[0], "Concat")
    if concat is None or not any(producer(part, "Add") for part in concat.inputs):
        return None
    if (found := _joined_input(node)) is None:
        return None
    conv, parts, weights = found
    for index, part in enumerate(parts):
        add = producer(part, "Add") if used_once(part) else None
        for x, y in (operands(add), operands(add)[::-1]) if add else ():
            if x in parts and shape(x) == shape(y) == shape(part):
                weights[parts.index(x)] = weights[parts.index(x)] + weights[index]
                joined = new.concat([*parts[:index], y, *parts[index + 1 :]], 1)
                result = new.conv(joined, np.concatenate(weights, 1), like=conv)
                return faster({node.outputs[0]: result}, new)
    return None


def _enlarged(part: ir.Value) -> ir.Node | None:
    """The Resize that only repeats the pixels of a smaller map to give this one."""
    node = producer(part, "Resize") if used_once(part) else None
    if node is None or not all(map(is_constant, operands(node)[1:])):
        return None
    resize = Resize.of(node)
    repeats = resize.mode == "nearest" and resize.coordinates != "tf_crop_and_resize"
    is_spatial = min(resize.axes, default=0) >= 2 and not resize.keeps_aspect
    return node if repeats and is_spatial else None


def _resized_like(resize: ir.Node, x: ir.Value, new: Builder) -> ir.Value:
    """The same Resize on a map with other channels."""
    if len(resize.inputs) < 4 or resize.inputs[3] is None or resize.attributes.get("axes"):
        return new.like(resize, {0: x})[0]
    sizes = new.constant([*shape(x)[:2], *shape(resize.outputs[0])[2:]])
    return new.like(resize, {0: x, 3: sizes})[0]


@rule("Conv")
def convolve_before_joining(node: ir.Node, new: Builder) -> Replacement:
    """Write a 1x1 Conv of a Concat as a sum of two Convs, one of them before its part's Resize."""
    if not producer(node.inputs[0], "Concat") or not Conv.of(node).is_pointwise:
        return None
    if (found := _joined_input(node)) is None:
        return None
    conv, parts, weights = found

    def apart(index: int) -> Results | None:
        resize = _enlarged(parts[index])
        if resize is None:
            return None
        first = _resized_like(resize, new.conv(operand(resize), weights[index]), new)
        rest = [at for at in range(len(parts)) if at != index]
        x = new.concat([parts[at] for at in rest], 1)
        second = new.conv(x, np.concatenate([weights[at] for at in rest], 1), conv.bias())
        return {node.outputs[0]: new.op("Add", second, first)}

    if len(parts) < 2 or not any(map(_enlarged, parts)):
        return None
    return fastest(map(apart, range(len(parts))), new)


def _with_spare_filters(conv: Conv, part: ir.Value, order: Array, new: Builder) -> ir.Value | None:
    """Spare channels must widen no range: they are zeros, or repeat activated channels."""
    if part is not conv.node.outputs[0]:
        return _with_filters(conv, part, partial(np.take, indices=order), new)
    weight, bias = conv.weight()[order], conv.bias()[order]
    weight[conv.out_channels :] = bias[conv.out_channels :] = 0
    return new.conv(like=conv, weight=weight, bias=bias)


@rule("Concat")
def pad_the_parts(node: ir.Node, new: Builder) -> Replacement:
    """Give the Convs before a Concat whole groups of filters. Those after it ignore the extra."""
    parts, joined = operands(node), node.outputs[0]
    after = [_dense_conv(each) for each in readers(joined, "Conv")]
    if axis_of(node) != 1 or len(after) != use_count(joined) or not all(after):
        return None
    widths, group = [shape(part)[1] for part in parts], new.target.engine.channel_group
    if len(parts) > _MOST_PARTS or not any(width % group for width in widths[:-1]):
        return None
    orders = [np.arange(width + -width % group) % width for width in widths[:-1]]
    padded = []
    for part, order in zip(parts, orders):
        conv = _activated_conv(part) if used_once(part) else None
        if len(order) == shape(part)[1]:
            padded.append(part)
        elif conv and (wider := _with_spare_filters(conv, part, order, new)):
            padded.append(wider)
        else:
            raise Declined("a part does not come from a dense Conv alone")
    x = new.concat([*padded, parts[-1]], 1)
    starts = np.cumsum([0, *map(len, orders)])
    places = np.concatenate([start + np.arange(width) for start, width in zip(starts, widths)])
    results = {}
    for conv in filter(None, after):
        weight = np.zeros((conv.out_channels, shape(x)[1], *conv.kernel))
        weight[:, places] = conv.weight()
        results[conv.node.outputs[0]] = new.conv(x, weight, like=conv)
    return faster(results, new)
