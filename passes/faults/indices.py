"""Gathers and Slices whose indices a compiler misreads."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.intervals import interval
from ...irgraph.kinds import RESHAPES
from ...irgraph.query import (
    argument,
    axis_of,
    constant,
    dtype,
    is_constant,
    is_float,
    is_op,
    operand,
    producer,
    rank,
    require,
    shape,
)
from ...irgraph.views import (
    slice_ranges,
)
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ..decompose.indexing import from_the_front
from ..decompose.resize import no_gather_resize, weighted_gathers


@constraint("Gather", "GatherElements", "GatherND")
def indices_from_the_front(node: ir.Node) -> str | None:
    """Indices are not negative. Those of which the graph says nothing are taken not to be."""
    least = interval(operand(node, 1)).low
    return "it has negative ones" if -(2**31) < least < 0 else None


@rule("Gather", "GatherElements", "GatherND", mends=indices_from_the_front)
def count_from_the_front(node: ir.Node, new: Builder) -> Replacement:
    """Count indices from the front of their axis."""
    sizes, indices = shape(node.inputs[0]), operand(node, 1)
    if is_op(node, "GatherND"):
        size = np.array(sizes[argument(node, "batch_dims", 0) :][: shape(indices)[-1]])
    else:
        size = np.array(sizes[axis_of(node)])
    if is_constant(indices):
        stored = constant(indices)
        return new.like(node, {1: new.constant(np.where(stored < 0, stored + size, stored))})
    # The Relu changes nothing, and shows that no index is negative any more.
    wrapped = new.op(
        "Relu", new.cast(from_the_front(indices, size.tolist(), new), ir.DataType.FLOAT)
    )
    require(size.max() <= 2**24, "its axis is too long to count in floats")
    return new.like(node, {1: new.cast(wrapped, ir.DataType.INT64)})


@constraint("Gather")
def flat_gather_indices(node: ir.Node) -> str | None:
    """A Gather's indices have at most one axis."""
    count = rank(node.inputs[1])
    return f"they have {count}" if count > 1 else None


@rule("Gather", mends=flat_gather_indices)
def flatten_indices(node: ir.Node, new: Builder) -> Replacement:
    """Gather by a flat list of indices, and reshape the result."""
    indices = operand(node, 1)
    flat = new.reshape(indices, [int(np.prod(shape(indices)))])
    return new.reshape(new.like(node, {1: flat})[0], shape(node.outputs[0]))


def steps_backwards(cut: ir.Node) -> bool:
    """Whether a Slice has a negative step."""
    return bool(min(argument(cut, "steps") or [1]) < 0)


@constraint("Slice")
def plain_reversal(node: ir.Node) -> str | None:
    """A Slice that steps backwards reverses all of one axis, and follows no other Slice."""
    if steps_backwards(node) and producer(node.inputs[0], "Slice"):
        return "the compiler would merge it with the one before"
    steps, is_whole = argument(node, "steps"), shape(node.outputs[0]) == shape(node.inputs[0])
    if steps_backwards(node) and not (steps == [-1] and is_whole):
        return f"its steps are {steps}"
    return None


@rule("Slice", mends=plain_reversal)
def reverse_by_gather(node: ir.Node, new: Builder) -> Replacement:
    """Write the backward steps of a Slice as Gathers."""
    kept = dict(enumerate(slice_ranges(node)))
    x = new.slice(operand(node), {axis: part for axis, part in kept.items() if part.step > 0})
    for axis, part in kept.items():
        if part.step < 0:
            x = new.op("Gather", x, np.asarray(part, np.int64), axis=axis)
    return x


@rule("Add", mends=no_gather_resize)
def gather_by_matmul(node: ir.Node, new: Builder) -> Replacement:
    """Pick the elements of a weighted Gather by a MatMul with ones and zeros."""
    picked = {}
    for gather in weighted_gathers(node):
        x, axis = operand(gather), axis_of(gather)
        require(is_float(x), "it gathers integers")
        choice = np.eye(shape(x)[axis], dtype=dtype(x))[:, constant(gather.inputs[1])]
        swap = list(range(rank(x)))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        product = new.op("MatMul", new.transpose(x, swap), choice)
        picked[gather.outputs[0]] = new.transpose(product, swap)
    return picked


@constraint("Slice")
def unstrided_after_product(node: ir.Node) -> str | None:
    """A Slice of a dense layer's columns has no step, which is lost when the two are merged."""
    x, columns = operand(node), slice_ranges(node)[-1]
    while (before := producer(x, "Add", *RESHAPES)) is not None:
        x = operand(before, int(is_constant(before.inputs[0])))
    product = producer(x, "MatMul", "Gemm")
    if product is None or not is_constant(product.inputs[1]) or len(columns) < 2:
        return None
    is_of_columns = shape(x)[-1] == shape(node.inputs[0])[-1]
    return f"its step is {columns.step}" if is_of_columns and columns.step > 1 else None


@rule("Slice", mends=unstrided_after_product)
def pick_columns_by_matmul(node: ir.Node, new: Builder) -> Replacement:
    """Pick every few columns of a dense layer's result by a MatMul with ones and zeros."""
    x, (*others, columns) = operand(node), slice_ranges(node)
    choice = np.eye(shape(x)[-1], dtype=dtype(x))[:, columns]
    return new.slice(new.op("MatMul", x, choice), dict(enumerate(others)))
