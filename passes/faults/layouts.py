"""Nodes that only move data, in the forms that a compiler handles correctly."""

from __future__ import annotations

import math

import onnx_ir as ir

from ...irgraph.kinds import RESHAPES, UNARY
from ...irgraph.query import (
    axis_of,
    is_op,
    operand,
    operands,
    producer,
    rank,
    readers,
    shape,
)
from ...irgraph.views import permutation, slice_ranges, split_ranges
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule

# A compiler may carry a Transpose through these, up to the next one.
_KEEPS_AXES = UNARY | {"Add", "Sub", "Mul", "Concat", "Pad", "Slice"}
_LOOK_BACK = 6
# DepthToSpace and SpaceToDepth in both modes, and Swin's merging of patches.
_SHUFFLES = {
    (0, 1, 4, 2, 5, 3),
    (0, 3, 4, 1, 5, 2),
    (0, 1, 3, 5, 2, 4),
    (0, 3, 5, 1, 2, 4),
    (0, 1, 3, 4, 2, 5),
}


@constraint("Split", "Slice")
def four_axis_split(node: ir.Node) -> str | None:
    """The reshaped result of a 1x1 Conv is split as a 4-D tensor."""
    x = operand(node)
    reshape = producer(x, *RESHAPES)
    conv = None if reshape is None else producer(reshape.inputs[0], "Conv")
    if conv is None or rank(x) >= 4 or set(shape(conv.inputs[1])[2:]) != {1}:
        return None
    if is_op(node, "Slice") and len(readers(x, "Slice")) < 2:
        return None  # Only several Slices are merged into a Split.
    return f"its input has {rank(x)} axes"


@rule("Split", "Slice", mends=four_axis_split)
def split_with_four_axes(node: ir.Node, new: Builder) -> Replacement:
    """Split a tensor while it has four axes, and drop the spare ones from the parts."""
    x = operand(node)
    sizes = shape(x)
    spare = 4 - len(sizes)
    whole = new.reshape(x, (1,) * spare + sizes)
    if is_op(node, "Split"):
        lengths = [len(part) for part in split_ranges(node)]
        parts = new.multi("Split", len(lengths), whole, axis=axis_of(node) + spare, split=lengths)
        return [new.reshape(part, shape(old)) for part, old in zip(parts, node.outputs)]
    return {
        cut.outputs[0]: new.reshape(
            new.slice(whole, dict(enumerate(slice_ranges(cut), spare))), shape(cut.outputs[0])
        )
        for cut in readers(x, "Slice")
    }


def _follows_transpose(x: ir.Value, depth: int) -> bool:
    node = producer(x, "Transpose", *RESHAPES, *_KEEPS_AXES)
    if node is None or node.op_type == "Transpose":
        return node is not None
    return depth > 0 and any(_follows_transpose(value, depth - 1) for value in operands(node))


@constraint("Transpose")
def window_partition_in_place(node: ir.Node) -> str | None:
    """A 6-D Transpose, as in a window partition, does not follow another Transpose."""
    reshape = producer(node.inputs[0], "Reshape")
    if rank(node.inputs[0]) != 6 or reshape is None or rank(reshape.inputs[0]) != 4:
        return None
    return "it follows one" if _follows_transpose(operand(reshape), _LOOK_BACK) else None


@constraint("Transpose", reads_consumers=True)
def shuffle_between_maps(node: ir.Node) -> str | None:
    """A 6-D Transpose that the compiler takes for a pixel shuffle stands between 4-D tensors."""
    before = producer(node.inputs[0], "Reshape")
    if before is None or tuple(permutation(node)) not in _SHUFFLES:
        return None
    ends = [operand(before), *(after.outputs[0] for after in readers(node.outputs[0], "Reshape"))]
    ranks = [rank(end) for end in ends]
    return f"they have {ranks} axes" if len(ranks) > 1 and set(ranks) != {4} else None


@rule("Transpose", mends=(window_partition_in_place, shuffle_between_maps))
def transpose_with_four_axes(node: ir.Node, new: Builder) -> Replacement:
    """Write a Transpose of many axes as 4-D ones, each of which swaps two blocks of axes."""
    x, wanted = operand(node), permutation(node)
    sizes, order = shape(x), sorted(wanted)
    if (reshape := producer(x, "Reshape")) is not None:
        x = operand(reshape)
    for place, axis in enumerate(wanted):
        start = stop = order.index(axis)
        if start == place:
            continue
        while stop < len(order) and order[stop] == wanted[place + stop - start]:
            stop += 1
        blocks = [order[:place], order[place:start], order[start:stop], order[stop:]]
        grouped = new.reshape(x, [math.prod(sizes[each] for each in block) for block in blocks])
        x = new.transpose(grouped, [0, 2, 1, 3])
        order = blocks[0] + blocks[2] + blocks[1] + blocks[3]
    return new.reshape(x, shape(node.outputs[0]))
