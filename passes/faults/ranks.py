"""Layers on more axes than a compiler can bring down to four by itself."""

from __future__ import annotations

import math
from itertools import pairwise

import onnx_ir as ir

from ...irgraph.kinds import ARITHMETIC, RESHAPES
from ...irgraph.query import (
    Shape,
    axis_of,
    constant,
    is_constant,
    is_float,
    operand,
    operands,
    other_operand,
    producer,
    rank,
    readers,
    shape,
    sole_reader,
)
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule

_MAP_AXES = 4


def _padded_shapes(node: ir.Node) -> list[Shape]:
    count = rank(node.outputs[0])
    return [(1,) * (count - rank(x)) + shape(x) for x in operands(node)]


def _four_groups(node: ir.Node) -> list[list[int]] | None:
    """The long axes in four groups at most, such that each operand has all of a group or none."""
    sizes, shapes = shape(node.outputs[0]), _padded_shapes(node)
    groups = [[axis] for axis, size in enumerate(sizes) if size > 1]
    while len(groups) > _MAP_AXES:
        joinable = [
            (math.prod(sizes[axis] for axis in left + right), at)
            for at, (left, right) in enumerate(pairwise(groups))
            if all((each[left[0]] == 1) == (each[right[0]] == 1) for each in shapes)
        ]
        if not joinable:
            return None
        _, at = min(joinable)
        groups[at : at + 2] = [groups[at] + groups[at + 1]]
    return groups


@constraint(*ARITHMETIC, "Pow")
def few_axes_with_constant(node: ir.Node) -> str | None:
    """Arithmetic with a constant has four axes, or five of which the first or second is 1."""
    sizes = shape(node.outputs[0])
    if len(sizes) <= _MAP_AXES or (len(sizes) == 5 and 1 in sizes[:2]):
        return None
    has_one = sum(map(is_constant, node.inputs)) == 1
    # What needs more groups is left alone by the compiler too.
    return f"it has the shape {list(sizes)}" if has_one and _four_groups(node) is not None else None


@rule(*ARITHMETIC, "Pow", mends=few_axes_with_constant)
def compute_with_four_axes(node: ir.Node, new: Builder) -> Replacement:
    """Join neighbouring axes for arithmetic with a constant, and part them again after it."""
    groups = _four_groups(node) or []
    inputs = {}
    for index, (x, sizes) in enumerate(zip(operands(node), _padded_shapes(node))):
        joined = [math.prod(sizes[axis] for axis in group) for group in groups]
        is_number = is_constant(x) and math.prod(sizes) == 1
        inputs[index] = new.reshape(
            x, [] if is_number else [1] * (_MAP_AXES - len(groups)) + joined
        )
    return new.reshape(new.like(node, inputs)[0], shape(node.outputs[0]))


def _bias_after(product: ir.Node) -> ir.Node | None:
    add = sole_reader(product.outputs[0], "Add")
    if add is None or not is_constant(bias := other_operand(add, product.outputs[0])):
        return None
    is_row = math.prod(shape(bias)[:-1]) == 1 and rank(bias) <= rank(product.outputs[0])
    return add if is_row else None


@constraint("MatMul", reads_consumers=True)
def flat_windows(node: ir.Node) -> str | None:
    """A dense layer has four axes at most, and three if it is on windows that are then joined."""
    x, weight = operands(node)
    if is_constant(x) or not is_constant(weight) or rank(weight) != 2 or rank(x) < _MAP_AXES:
        return None
    add = _bias_after(node)
    is_joined = add is not None and shape(x)[0] > 1 and readers(add.outputs[0], *RESHAPES)
    return f"it reads {list(shape(x))}" if is_joined or rank(x) > _MAP_AXES else None


@rule("MatMul", mends=flat_windows)
def flatten_windows(node: ir.Node, new: Builder) -> Replacement:
    """Give a dense layer each window as one list of tokens."""
    x, old = operand(node), node.outputs[0]
    *windows, height, width, features = shape(x)
    tokens = new.reshape(x, (math.prod(windows), height * width, features))
    y = new.op("MatMul", tokens, operand(node, 1))
    if (add := _bias_after(node)) is not None:
        bias = other_operand(add, old)
        y, old = new.op("Add", y, new.reshape(bias, shape(bias)[-1:])), add.outputs[0]
    return {old: new.reshape(y, shape(old))}


def _spare_axis(concat: ir.Node) -> int | None:
    """An axis of size 1 that a Concat of five axes can do without, other than the batch."""
    sizes = shape(concat.outputs[0])
    spare = [
        axis for axis, size in enumerate(sizes) if size == 1 and axis not in (0, axis_of(concat))
    ]
    return spare[0] if len(sizes) == 5 and spare else None


@constraint("Concat")
def max_unsqueezed_slices(node: ir.Node, limit: int) -> str | None:
    """A 5-D Concat with a spare axis reads no tensor that more than {limit} Slices cut."""
    for part in operands(node) if _spare_axis(node) else ():
        reshape = producer(part, *RESHAPES)
        cut = producer(operand(reshape) if reshape else part, "Slice")
        if cut is not None and (count := len(readers(operand(cut), "Slice"))) > limit:
            return f"{count} cut {operand(cut).name}"
    return None


@rule("Concat", mends=max_unsqueezed_slices)
def pad_and_add(node: ir.Node, new: Builder) -> Replacement:
    """Write the Concat of a slice as a Pad of it, to which the other parts are added."""
    axis, sizes, start, terms = axis_of(node), shape(node.outputs[0]), 0, []
    for part in operands(node):
        length, amounts = shape(part)[axis], [0] * 10
        amounts[axis], amounts[5 + axis] = start, sizes[axis] - start - length
        start += length
        if not is_constant(part) or constant(part).any():
            terms.append(new.op("Pad", part, amounts))
    return new.total(terms)


@constraint("Concat", reads_consumers=True)
def max_bare_anchors(node: ir.Node, limit: int) -> str | None:
    """An output that joins flattened 5-D heads has at most {limit} rows."""
    reshapes = [producer(part, *RESHAPES) for part in operands(node)]
    joins_heads = all(each is not None and rank(operand(each)) == 5 for each in reshapes)
    rows = shape(node.outputs[0])[axis_of(node)]
    is_hit = joins_heads and node.outputs[0].is_graph_output() and is_float(node.outputs[0])
    return f"it has {rows}" if is_hit and rows > limit else None


@rule("Concat", mends=max_bare_anchors)
def end_with_a_layer(node: ir.Node, new: Builder) -> Replacement:
    """Follow the Concat by a LeakyRelu of slope 1, which the compiler keeps."""
    return new.op("LeakyRelu", new.like(node)[0], alpha=1.0)
