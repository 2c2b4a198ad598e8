"""Sequences of tensors. Each is first written as a SequenceConstruct, which readers see through."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    Declined,
    argument,
    axis_of,
    constant,
    operand,
    operands,
    optional_operand,
    producer,
    require,
    shape,
)
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from .control_flow import require_room, stack


def _items(node: ir.Node) -> list[ir.Value]:
    source = producer(node.inputs[0], "SequenceConstruct", "SequenceEmpty")
    if source is None:
        raise Declined("the items of its sequence are not known")
    return operands(source)


def _position(node: ir.Node, items: list[ir.Value], last: int) -> int:
    index: int = np.ravel(argument(node, "position", last)).item()
    require(-len(items) <= index <= last, "its position is out of range")
    return index


@rule("SplitToSequence", mends=OPERATOR)
def split_to_tensors(node: ir.Node, new: Builder) -> Replacement:
    """Write a split into a sequence as Slices."""
    x, axis, given = operand(node), axis_of(node), optional_operand(node, 1)
    sizes = shape(x)
    parts = 1 if given is None else constant(given).tolist()
    if isinstance(parts, int):
        parts = [min(parts, sizes[axis] - start) for start in range(0, sizes[axis], parts)]
    require(parts, "the sequence is empty")
    require_room(new, len(parts))
    items, start = [], 0
    for size in parts:
        item = new.slice(x, {axis: range(start, start + size)})
        drops_axis = given is None and not argument(node, "keepdims")
        items.append(new.reshape(item, sizes[:axis] + sizes[axis + 1 :]) if drops_axis else item)
        start += size
    return new.op("SequenceConstruct", *items)


@rule("SequenceInsert", "SequenceErase", mends=OPERATOR)
def edit_sequence(node: ir.Node, new: Builder) -> Replacement:
    """Build the edited sequence directly."""
    items = _items(node)
    if node.op_type == "SequenceInsert":
        items.insert(_position(node, items, last=len(items)), operand(node, 1))
    else:
        require(len(items) > 1, "the sequence becomes empty")
        del items[_position(node, items, last=len(items) - 1)]
    return new.op("SequenceConstruct", *items)


@rule("SequenceAt", "SequenceLength", "ConcatFromSequence", mends=OPERATOR)
def read_sequence(node: ir.Node, new: Builder) -> Replacement:
    """Read the tensors of a known sequence directly."""
    items = _items(node)
    if node.op_type == "SequenceLength":
        return new.constant(len(items))
    if node.op_type == "SequenceAt":
        return items[_position(node, items, last=len(items) - 1)]
    require(items, "the sequence is empty")
    axis = argument(node, "axis")
    return stack(items, axis, new) if argument(node, "new_axis") else new.concat(items, axis)
