"""Gathers by computed indices, as one Gather from a flattened tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...irgraph.intervals import interval
from ...irgraph.query import Array, argument, axis_of, operands, require, shape
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR

_INDEX, _FLOAT = ir.DataType.INT64, ir.DataType.FLOAT


def flat_index(
    terms: Sequence[tuple[ir.Value, int]], offsets: Array | int, new: Builder
) -> ir.Value:
    """The sum of each index times its stride, in integers: FP16 holds none above 2,048."""
    total = new.total([x if stride == 1 else new.op("Mul", x, stride) for x, stride in terms])
    return new.op("Add", total, np.asarray(offsets)) if np.any(offsets) else total


def from_the_front(indices: ir.Value, sizes: Sequence[int] | int, new: Builder) -> ir.Value:
    """The indices as int64, with the size added to the negative ones."""
    wide = new.cast(indices, _INDEX)
    if interval(indices).low >= 0:
        return wide
    # -1 for a negative index and else 0, without a comparison, which some chips lack.
    below = new.cast(new.op("Clip", new.cast(indices, _FLOAT), min=-1.0, max=0.0), _INDEX)
    return new.op("Sub", wide, new.op("Mul", below, sizes))


@rule("GatherND", mends=OPERATOR)
def gather_slices_flat(node: ir.Node, new: Builder) -> Replacement:
    """Write GatherND as one Gather of rows, by indices that count through the indexed axes."""
    x, indices = operands(node)
    sizes, first, (*places, depth) = shape(x), argument(node, "batch_dims", 0), shape(indices)
    require(0 not in (*sizes, *places, depth), "it is empty")
    batch, indexed, rest = math.prod(sizes[:first]), sizes[first:][:depth], sizes[first:][depth:]
    count, rows = math.prod(places), math.prod(indexed)
    table = new.reshape(from_the_front(indices, indexed, new), (count, depth))
    terms = [
        (new.slice(table, {1: range(axis, axis + 1)}), math.prod(indexed[axis + 1 :]))
        for axis in range(depth)
    ]
    offsets = np.arange(batch).repeat(count // batch)[:, None] * rows
    flat = new.reshape(flat_index(terms, offsets, new), (count,))
    picked = new.op("Gather", new.reshape(x, (batch * rows, math.prod(rest))), flat)
    return new.reshape(picked, (*places, *rest))


@rule("GatherElements", mends=OPERATOR)
def gather_elements_flat(node: ir.Node, new: Builder) -> Replacement:
    """Write GatherElements as one Gather, by indices that count through the whole tensor."""
    x, indices = operands(node)
    sizes, places, axis = shape(x), shape(indices), axis_of(node)
    require(0 not in (*sizes, *places), "it is empty")
    strides = [math.prod(sizes[each + 1 :]) for each in range(len(sizes))]
    ramps = np.indices(places, sparse=True)
    offsets = sum(ramps[each] * strides[each] for each in range(len(sizes)) if each != axis)
    terms = [(from_the_front(indices, sizes[axis], new), strides[axis])]
    flat = new.reshape(flat_index(terms, offsets, new), (math.prod(places),))
    return new.reshape(new.op("Gather", new.reshape(x, (math.prod(sizes), 1)), flat), places)
