"""Channel shuffles, absorbed into the weights round them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import RESHAPES
from ...irgraph.query import (
    Array,
    Declined,
    Shape,
    axis_of,
    constant,
    is_constant,
    is_float,
    is_op,
    operand,
    operands,
    producer,
    readers,
    require,
    shape,
    use_count,
    used_once,
)
from ...irgraph.views import Conv, permutation, slice_ranges, split_ranges
from ...rewrite.rule import Builder, Replacement, rule
from ..following import Forms, elementwise, follow, is_per_channel
from .costs import faster
from .layouts import Moves, by_axis

_MOST_ELEMENTS = 2**22  # Of a map whose every element is traced.


def _shuffle_ending_at(value: ir.Value) -> tuple[ir.Value, Array] | None:
    """The map whose channels `value` reorders, and which of them each of its own is."""
    chain, sizes = Moves.ending_at(value), shape(value)
    if len(sizes) != 4 or shape(chain.source) != sizes or not is_float(value):
        return None
    batch, channels, pixels = by_axis(chain.runs(), (*sizes[:2], math.prod(sizes[2:])))
    in_place = [[(sizes[0], math.prod(sizes[1:]))] * (sizes[0] > 1), [(math.prod(sizes[2:]), 1)]]
    if len(channels) < 2 or batch != in_place[0] or pixels not in (in_place[1], []):
        return None
    steps = np.ix_(*(np.arange(run.size) * run.stride for run in channels))
    return chain.source, np.ravel(sum(steps)) // math.prod(sizes[2:])


def _reordered(x: ir.Value, order: Array, new: Builder) -> ir.Value:
    return new.conv(x, np.eye(len(order))[order][:, :, None, None])


def _order_of(node: ir.Node | None) -> Array | None:
    """The order of channels that a Conv gives, if it does nothing but reorder them."""
    if node is None or len(node.inputs) != 2 or not is_constant(node.inputs[1]):
        return None
    weight = constant(node.inputs[1])
    if weight.shape != (len(weight), len(weight), 1, 1) or np.count_nonzero(weight) != len(weight):
        return None
    order: Array = weight.reshape(len(weight), -1).argmax(1)
    is_exact = len(set(order)) == len(order) and (weight[range(len(order)), order] == 1).all()
    return order if is_exact and Conv.of(node).is_pointwise else None


def _unordered(value: ir.Value) -> tuple[ir.Value, Array]:
    """`value` as a tensor and an order of its channels, looking through a reordering Conv."""
    node = producer(value, "Conv")
    if node is not None and (order := _order_of(node)) is not None:
        return operand(node), order
    return value, np.arange(shape(value)[1])


def _halves(value: ir.Value) -> list[ir.Value]:
    """The two halves of the channels, if a Split or two Slices are all that reads them."""
    cuts, sizes = readers(value, "Split", "Slice"), shape(value)
    found: dict[range, ir.Value] = {}
    for cut in cuts if len(cuts) == use_count(value) else ():
        if is_op(cut, "Split"):
            found |= dict(zip(split_ranges(cut), cut.outputs)) if axis_of(cut) == 1 else {}
        elif (kept := slice_ranges(cut))[:1] + kept[2:] == [*map(range, sizes[:1] + sizes[2:])]:
            found[kept[1]] = cut.outputs[0]
    wanted = [range(sizes[1] // 2), range(sizes[1] // 2, sizes[1])]
    return [found[half] for half in wanted] if set(found) == set(wanted) else []


def _with_filters_in(order: Array, value: ir.Value, new: Builder) -> ir.Value:
    """The channels of a Conv's activated result, in another order."""
    activation = producer(value, "Relu", "LeakyRelu", "HardSwish")
    source = operand(activation) if activation else value
    node = producer(source, "Conv")
    if node is None or not used_once(value) or not used_once(source) or Conv.of(node).group > 1:
        raise Declined("its second part does not come from a dense Conv alone")
    conv = Conv.of(node)
    result = new.conv(like=conv, weight=conv.weight()[order], bias=conv.bias()[order])
    return new.like(activation, {0: result})[0] if activation else result


@rule(*RESHAPES)
def exchange_in_place(node: ir.Node, new: Builder) -> Replacement:
    """Write ShuffleNet's Concat, shuffle and Split as an exchange of channels between two maps."""
    if not (halves := _halves(node.outputs[0]) if len(shape(node.outputs[0])) == 4 else []):
        return None
    if (shuffle := _shuffle_ending_at(node.outputs[0])) is None:
        return None
    joined, order = shuffle
    concat, half = producer(joined, "Concat"), len(order) // 2
    if concat is None or [shape(part)[1] for part in operands(concat)] != [half, half]:
        return None
    require(used_once(joined), "the Concat's output is also read elsewhere")
    kept, kept_order = _unordered(operand(concat))
    # Channels of the first part stay in place. Those of the second fill the places left free.
    is_first = order < half
    places = [np.empty(half, int), np.empty(half, int)]
    filters, masks = np.empty(half, int), np.zeros((2, half))
    sides = list(zip(places, np.split(order, 2), np.split(is_first, 2)))
    for mask, (place, channels, stays) in zip(masks, sides):
        place[stays] = kept_order[channels[stays]]
        mask[place[stays]] = 1
        place[~stays] = np.flatnonzero(mask == 0)
        filters[place[~stays]] = channels[~stays] - half
    parts = kept, _with_filters_in(filters, operand(concat, 1), new)
    results = {}
    for value, place, mask in zip(halves, places, masks):
        weights = mask.reshape(-1, 1, 1, 1), 1 - mask.reshape(-1, 1, 1, 1)
        terms = [new.conv(x, weight, group=half) for x, weight in zip(parts, weights)]
        results[value] = _absorbed(value, new.total(terms), place, new)
    return faster({old: value for each in results.values() for old, value in each.items()}, new)


def _moved_indices(node: ir.Node, indices: Array) -> list[Array] | None:
    """What a node that only moves or picks elements makes of these."""
    if is_op(node, *RESHAPES):
        return [indices.reshape(shape(node.outputs[0]))]
    if is_op(node, "Transpose"):
        return [indices.transpose(permutation(node))]
    if is_op(node, "Split"):
        return [indices.take(part, axis_of(node)) for part in split_ranges(node)]
    if is_op(node, "Slice"):
        return [indices[np.ix_(*slice_ranges(node))]]
    if is_op(node, "Gather") and is_constant(node.inputs[1]):
        return [indices.take(constant(node.inputs[1]), axis_of(node))]
    return None


@rule(*RESHAPES)
def select_halves_by_conv(node: ir.Node, new: Builder) -> Replacement:
    """Write a shuffle and the cuts after it as one-hot Convs. One merges into the next Conv."""
    x, start = operand(node), node.outputs[0]
    sizes = shape(x)
    if len(sizes) != 4 or not is_float(x) or not readers(start, "Transpose", "Gather", "Slice"):
        return None
    pixels = math.prod(sizes[2:])
    if not 0 < math.prod(sizes) <= _MOST_ELEMENTS or not _keeps_pixels(shape(start), sizes):
        return None
    places = np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)
    found = {start: places.reshape(shape(start))}

    def step(reader: ir.Node, forms: Forms) -> Sequence[ir.Value] | None:
        moved = (
            _moved_indices(reader, found[operand(reader)]) if reader.inputs[0] in found else None
        )
        found.update(zip(reader.outputs, moved or ()))
        return None if moved is None else reader.outputs

    parts, results = follow(start, start, step).exits, {}
    for part in parts if len(parts) > 1 else ():
        picked = found[part]
        if picked.ndim != 4 or not picked.size:
            return None
        order = picked[0, :, 0, 0] // pixels % sizes[1]
        if not np.array_equal(picked, places[:, order]):
            return None
        results[part] = new.conv(x, np.eye(sizes[1], dtype=np.float32)[order][:, :, None, None])
    return faster(results, new) if results else None


def _keeps_pixels(reshaped: Shape, sizes: Shape) -> bool:
    return reshaped[-2:] == sizes[2:] or reshaped[-1:] == (math.prod(sizes[2:]),)


def _absorbed(old: ir.Value, x: ir.Value, order: Array, new: Builder) -> dict[ir.Value, ir.Value]:
    """Rebuild what reads `old`, which is `x` in this order, as far as the next dense Convs."""
    stored, settled = np.argsort(order), set[ir.Value]()

    def step(node: ir.Node, forms: Forms) -> Sequence[ir.Value] | None:
        if not settled.isdisjoint(node.inputs) or len(shape(node.outputs[0])) != 4:
            return None
        if not is_op(node, "Conv"):
            return elementwise(
                node, forms, new, lambda c: c[:, stored] if is_per_channel(c) else None
            )
        if not all(map(is_constant, operands(node)[1:])):
            return None
        conv = Conv.of(node)
        if conv.group == 1:
            settled.add(node.outputs[0])
            return [new.conv(forms[conv.x], conv.weight()[:, stored], like=conv)]
        if conv.group == conv.in_channels == conv.out_channels:
            return [new.conv(forms[conv.x], conv.weight()[stored], conv.bias()[stored], like=conv)]
        return None

    exits = follow(old, x, step).exits
    return {k: v if k in settled else _reordered(v, order, new) for k, v in exits.items()}


@rule(*RESHAPES)
def absorb_shuffle(node: ir.Node, new: Builder) -> Replacement:
    """Fold a channel shuffle into the weights of the Convs that read it."""
    if (shuffle := _shuffle_ending_at(node.outputs[0])) is None:
        return None
    x, order = shuffle
    concat = producer(x, "Concat")
    if concat is not None and axis_of(concat) == 1:
        parts, orders = zip(*map(_unordered, operands(concat)))
        if list(parts) != operands(concat):
            starts = np.cumsum([0, *map(len, orders)])
            x, order = new.concat(parts, 1), np.concatenate([*map(np.add, orders, starts)])[order]
    results = _absorbed(node.outputs[0], x, order, new)
    is_left = any(_order_of(producer(value, "Conv")) is not None for value in results.values())
    require(not is_left, "something other than Convs reads it")
    return results
