"""Chains of nodes that only move data."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate

import onnx_ir as ir

from ...irgraph import facts
from ...irgraph.builder import keeps_order
from ...irgraph.kinds import RESHAPES
from ...irgraph.query import (
    NEARBY_READERS,
    argument,
    axis_of,
    constant,
    is_constant,
    is_op,
    last_reader,
    operand,
    operands,
    producer,
    shape,
    static_shape,
    used_once,
)
from ...irgraph.views import permutation, slice_ranges
from ...rewrite.rule import Builder, Replacement, rule


def _is_reshape(node: ir.Node | None) -> bool:
    if node is None or not static_shape(node.inputs[0]) or static_shape(node.outputs[0]) is None:
        return False
    return node.op_type != "Transpose" or keeps_order(shape(node.inputs[0]), permutation(node))


@rule(*RESHAPES, "Transpose")
def merge_reshapes(node: ir.Node, new: Builder) -> Replacement:
    """Reshape once where the graph reshapes twice."""
    first = producer(node.inputs[0], *RESHAPES, "Transpose")
    if first is None or not _is_reshape(first) or not _is_reshape(node):
        return None
    return new.reshape(operand(first), shape(node.outputs[0]))


@rule("Reshape")
def state_reshape(node: ir.Node, new: Builder) -> Replacement:
    """Write out a Reshape's sizes where it copies them (0) or sets `allowzero`."""
    sizes, target = static_shape(node.outputs[0]), node.inputs[1]
    if sizes is None or 0 in sizes or not is_constant(target):
        return None
    if not argument(node, "allowzero") and constant(target).all():
        return None
    return new.reshape(operand(node), sizes)


@rule("Transpose")
def merge_transposes(node: ir.Node, new: Builder) -> Replacement:
    """Transpose once, or not at all, where the graph transposes twice."""
    first = producer(node.inputs[0], "Transpose")
    if first is None:
        return None
    inner = permutation(first)
    return new.transpose(operand(first), [inner[axis] for axis in permutation(node)])


def _is_fixed(cut: ir.Node) -> bool:
    return static_shape(cut.inputs[0]) is not None and all(map(is_constant, operands(cut)[1:]))


@rule("Slice")
def merge_slices(node: ir.Node, new: Builder) -> Replacement:
    """Slice once where the graph slices a slice."""
    first = producer(node.inputs[0], "Slice")
    if first is None or not _is_fixed(first) or not _is_fixed(node):
        return None
    kept = {}
    for axis, (outer, inner) in enumerate(zip(slice_ranges(first), slice_ranges(node))):
        step = outer.step * inner.step
        start = outer[inner[0]] if inner else 0
        kept[axis] = range(start, start + step * len(inner), step)
    return new.slice(operand(first), kept)


def _part_of(concat: ir.Node, cut: ir.Node, new: Builder) -> ir.Value | None:
    """What the Slice takes, if that lies within one input of the Concat."""
    if not is_op(cut, "Slice") or cut.inputs[0] is not concat.outputs[0] or not _is_fixed(cut):
        return None
    axis, kept = axis_of(concat), dict(enumerate(slice_ranges(cut)))
    if not facts.PART_STARTS[concat]:
        sizes = (shape(part)[axis] for part in operands(concat))
        facts.PART_STARTS[concat] = tuple(accumulate(sizes, initial=0))
    starts, wanted = facts.PART_STARTS[concat], kept[axis]
    if not wanted:
        return None
    index = bisect_right(starts, wanted[0]) - 1
    start, stop = starts[index : index + 2]
    is_whole_or_alone = len(wanted) == stop - start or used_once(concat.outputs[0])
    if not (start <= wanted[-1] < stop and is_whole_or_alone):
        return None
    within = range(wanted.start - start, wanted.stop - start, wanted.step)
    return new.slice(operand(concat, index), kept | {axis: within})


@rule("Slice")
def slice_of_concat(node: ir.Node, new: Builder) -> Replacement:
    """Take a part of a Concat from where it came, if it lies within one input."""
    concat = producer(node.inputs[0], "Concat")
    if concat is None or (part := _part_of(concat, node, new)) is None:
        return None
    if len(concat.inputs) <= NEARBY_READERS:
        return part
    # Each check runs the whole Concat, so the Slices of a wide one go together, once all can.
    last = last_reader(concat.outputs[0])
    if is_op(last, "Slice") and not _is_fixed(last):
        return None
    others = (use.node for use in concat.outputs[0].uses() if use.node.graph is node.graph)
    parts = {cut.outputs[0]: part if cut is node else _part_of(concat, cut, new) for cut in others}
    return {old: value for old, value in parts.items() if value is not None}
