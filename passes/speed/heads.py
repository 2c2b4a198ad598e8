"""A detector's head, which decodes its boxes in many small layers that leave the lanes idle."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import RESHAPES
from ...irgraph.query import (
    Array,
    Shape,
    axis_of,
    is_constant,
    is_op,
    operand,
    operands,
    producer,
    rank,
    readers,
    require,
    shape,
    sole_reader,
    used_once,
)
from ...irgraph.views import Conv, slice_ranges, split_ranges
from ...rewrite.rule import Builder, Replacement, rule
from ..faults.heads import compute_per_map
from ..following import Forms, follow
from ..fuse.layers import AFFINE, Affine
from .costs import faster

_MOST_CHANNELS = 256  # Of the map that a linear region starts from.


@rule("Softmax", "Sigmoid")
def decode_each_map(node: ir.Node, new: Builder) -> Replacement:
    """Decode a detector's boxes on each of its maps, before they are flattened and joined."""
    if not producer(node.inputs[0], "Concat", "Split", "Slice", "Transpose", *RESHAPES):
        return None
    results = compute_per_map(node, new)
    # What follows a Softmax over bins is collapsed next, so that form is not judged as it is.
    return results if results is None or _sums_bins(node) else faster(results, new)


def _sums_bins(softmax: ir.Node) -> bool:
    """Whether a Conv reads this Softmax's result, as where it gives each side of a box."""
    value = softmax.outputs[0]
    turn = sole_reader(value, "Transpose")
    return is_op(softmax, "Softmax") and bool(
        sole_reader(turn.outputs[0] if turn else value, "Conv")
    )


@dataclass(frozen=True)
class _WeightedSum:
    """A map that is, at each pixel, a weighted sum of another's channels, plus a constant."""

    matrix: Array  # [batch, channels, all channels of the source]
    offset: Array  # [batch, channels, height, width], or with 1x1 pixels if they are all alike.

    def cut(self, axis: int, kept: range) -> _WeightedSum:
        return _WeightedSum(self.matrix.take(kept, axis), self.offset.take(kept, axis))

    def through(self, conv: Conv) -> _WeightedSum:
        weight = conv.weight()[:, :, 0, 0]
        matrix, offset = (
            np.einsum("oc,nc...->no...", weight, x) for x in (self.matrix, self.offset)
        )
        return _WeightedSum(matrix, offset + conv.bias()[:, None, None])


def _is_stored_pointwise(node: ir.Node) -> bool:
    is_stored = is_op(node, "Conv") and all(map(is_constant, operands(node)[1:]))
    return is_stored and Conv.of(node).is_pointwise


def _linear_results(
    node: ir.Node, given: Sequence[_WeightedSum], pixels: Shape
) -> Sequence[_WeightedSum] | None:
    """What the node makes of its computed inputs, if that is linear too."""
    first, sizes = given[0], shape(node.outputs[0])
    if len(sizes) != 4 or sizes[2:] != pixels:
        return None
    if is_op(node, *RESHAPES):
        offset = first.offset.reshape(*sizes[:2], *first.offset.shape[2:])
        return [_WeightedSum(first.matrix.reshape(*sizes[:2], -1), offset)]
    if is_op(node, "Split") and axis_of(node) < 2:
        return [first.cut(axis_of(node), part) for part in split_ranges(node)]
    if is_op(node, "Slice"):
        batch, channels, *kept = slice_ranges(node)
        is_whole = kept == [range(size) for size in pixels]
        return [first.cut(0, batch).cut(1, channels)] if is_whole else None
    if is_op(node, "Concat") and axis_of(node) < 2 and len(given) == len(node.inputs):
        grid = np.broadcast_shapes(*(each.offset.shape[2:] for each in given))
        offsets = [np.broadcast_to(each.offset, each.offset.shape[:2] + grid) for each in given]
        matrix = np.concatenate([each.matrix for each in given], axis_of(node))
        return [_WeightedSum(matrix, np.concatenate(offsets, axis_of(node)))]
    if any(each.offset.shape[:2] != sizes[:2] for each in given):
        return None
    if is_op(node, "Add", "Sub") and len(given) == 2:
        sign, second = 1 if is_op(node, "Add") else -1, given[1]
        return [
            _WeightedSum(first.matrix + sign * second.matrix, first.offset + sign * second.offset)
        ]
    affine = Affine.of(node) if node.op_type in AFFINE else None
    if affine is None or affine.is_mask:
        return None
    scale = np.broadcast_to(affine.scale, sizes)[:, :, :1, :1]
    if (affine.scale != scale).any():
        return None
    return [_WeightedSum(first.matrix * scale[..., 0], first.offset * scale + affine.shift)]


def _as_conv(form: _WeightedSum, source: ir.Value, sizes: Shape, new: Builder) -> ir.Value:
    offset = form.offset.reshape(1, -1, *form.offset.shape[2:])
    weight = form.matrix.reshape(offset.shape[1], -1, 1, 1)
    if (offset == offset[:, :, :1, :1]).all():
        return new.reshape(new.conv(source, weight, offset[0, :, 0, 0]), sizes)
    return new.reshape(new.op("Add", new.conv(source, weight), offset), sizes)


@rule("Conv")
def collapse_linear_layers(node: ir.Node, new: Builder) -> Replacement:
    """Write a 1x1 Conv and the cuts, sums and scalings after it as one Conv and a constant."""
    start = node.outputs[0]
    if not readers(start, "Split", "Slice", *RESHAPES) or not _is_stored_pointwise(node):
        return None
    conv = Conv.of(node)
    sizes = shape(conv.x)
    channels = math.prod(sizes[:2])
    if len(sizes) != 4 or channels > _MOST_CHANNELS or not math.prod(sizes):
        return None
    identity = np.eye(channels).reshape(*sizes[:2], channels)
    found = {start: _WeightedSum(identity, np.zeros((*sizes[:2], 1, 1))).through(conv)}

    def step(reader: ir.Node, forms: Forms) -> Sequence[ir.Value] | None:
        given = [found[x] for x in operands(reader) if x in found]
        results = _linear_results(reader, given, sizes[2:])
        found.update(zip(reader.outputs, results or ()))
        return None if results is None else reader.outputs

    followed = follow(start, start, step)
    if not any(is_op(each, "Add", "Sub") for each in followed.nodes):
        return None
    source = new.reshape(conv.x, (1, channels, *sizes[2:]))
    return faster({x: _as_conv(found[x], source, shape(x), new) for x in followed.exits}, new)


def _pieces(part: ir.Value) -> list[ir.Value]:
    """The maps that are joined along their channels, and then flattened to this tensor."""
    flatten = producer(part, "Reshape") if used_once(part) else None
    concat = None if flatten is None else producer(flatten.inputs[0], "Concat")
    if concat is None or rank(concat.outputs[0]) != 4 or axis_of(concat) != 1:
        return []
    return operands(concat) if shape(concat.outputs[0])[:2] == shape(part)[:2] else []


@rule("Concat")
def join_maps_before_channels(node: ir.Node, new: Builder) -> Replacement:
    """Join the boxes of all maps, and their scores, before joining boxes to scores."""
    if rank(node.outputs[0]) != 3 or axis_of(node) != 2 or not _pieces(operand(node)):
        return None
    maps = [_pieces(part) for part in operands(node)]
    widths = {tuple(shape(piece)[1] for piece in pieces) for pieces in maps}
    require(len(widths) == 1, "its maps are made of different parts")
    width = math.gcd(*(shape(part)[2] for part in operands(node)))

    def in_rows(piece: ir.Value) -> ir.Value:
        return new.reshape(piece, (*shape(piece)[:2], math.prod(shape(piece)[2:]) // width, width))

    columns = [new.concat([*map(in_rows, column)], 2) for column in zip(*maps)]
    joined = new.reshape(new.concat(columns, 1), shape(node.outputs[0]))
    return faster({node.outputs[0]: joined}, new)


@rule("Concat")
def join_tables_as_maps(node: ir.Node, new: Builder) -> Replacement:
    """Join an SSD head's tables as maps of one channel, so that anchors are not channels."""
    tables, (joined,) = operands(node), node.outputs
    reshapes = [reshape for table in tables if (reshape := producer(table, "Reshape"))]
    if rank(joined) != 3 or axis_of(node) != 1 or len(reshapes) < len(tables):
        return None
    group, (batch, _, width) = new.target.engine.channel_group, shape(joined)
    require(any(shape(x)[1] % group for x in tables[:-1]), "its rows fill whole groups of channels")
    maps = [new.reshape(operand(x), (batch, 1, shape(x.outputs[0])[1], width)) for x in reshapes]
    return faster({joined: new.reshape(new.concat(maps, 2), shape(joined))}, new)
