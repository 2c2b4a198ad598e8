"""Chains of nodes that only move data."""

from __future__ import annotations

import onnx_ir as ir

from ...irgraph.builder import keeps_order
from ...irgraph.kinds import RESHAPES
from ...irgraph.query import (
    argument,
    axis_of,
    constant,
    is_constant,
    operand,
    operands,
    producer,
    shape,
    static_shape,
    used_once,
)
from ...irgraph.views import permutation, slice_ranges
from ..api import Builder, Replacement, rule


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


@rule("Slice")
def slice_of_concat(node: ir.Node, new: Builder) -> Replacement:
    """Take a part of a Concat from where it came, if it lies within one input."""
    concat = producer(node.inputs[0], "Concat")
    if concat is None or not _is_fixed(node):
        return None
    axis, kept = axis_of(concat), dict(enumerate(slice_ranges(node)))
    wanted, start = kept[axis], 0
    for part in operands(concat):
        size = shape(part)[axis]
        if (
            wanted
            and start <= min(wanted[0], wanted[-1])
            and max(wanted[0], wanted[-1]) < start + size
        ):
            if len(wanted) < size and not used_once(concat.outputs[0]):
                return None
            return new.slice(
                part, kept | {axis: range(wanted.start - start, wanted.stop - start, wanted.step)}
            )
        start += size
    return None
