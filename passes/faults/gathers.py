"""Gathers side by side, which a compiler takes for copies of one."""

from __future__ import annotations

import math

import onnx_ir as ir

from ...irgraph.query import axis_of, is_constant, operand, rank, readers, shape
from ...irgraph.regions import ancestors, place_of
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule


def _parallel(node: ir.Node) -> list[ir.Node]:
    """The Gathers by computed indices along this axis of this computed tensor, in order."""
    x = operand(node)
    if is_constant(x) or is_constant(node.inputs[1]):
        return []
    found = [
        each for each in readers(x, "Gather") if each.inputs[0] is x and each.graph is not None
    ]
    alike = [x for x in found if not is_constant(x.inputs[1]) and axis_of(x) == axis_of(node)]
    return sorted(alike, key=place_of)


@constraint("Gather", reads_consumers=True)
def no_parallel_gathers(node: ir.Node) -> str | None:
    """Only one Gather reads an axis of a computed tensor by computed indices."""
    count = len({each.inputs[1] for each in _parallel(node)})
    return f"{count} do" if count > 1 else None


def _needs(gather: ir.Node, others: list[ir.Node]) -> bool:
    """Whether its indices are computed from the result of one of the others."""
    start = place_of(others[0])
    earlier = ancestors([operand(gather, 1)], lambda value: place_of(value.producer()) < start)
    return not set(others).isdisjoint(earlier)


@rule("Gather", mends=no_parallel_gathers)
def gather_once(node: ir.Node, new: Builder) -> Replacement:
    """Join the indices of parallel Gathers, gather once, and cut the result apart."""
    x, axis, every = operand(node), axis_of(node), _parallel(node)
    group = [each for each in every if not _needs(each, every)]
    if node not in group:  # It cannot wait for the others, so it reads through one more axis.
        deeper = new.op("Gather", new.reshape(x, (1, *shape(x))), operand(node, 1), axis=axis + 1)
        return new.reshape(deeper, shape(node.outputs[0]))
    if len(group) < 2:
        return None
    indices = [new.cast(operand(each, 1), ir.DataType.INT64) for each in group]
    if len({shape(each)[1:] for each in indices}) > 1 or not all(map(rank, indices)):
        indices = [new.reshape(each, [math.prod(shape(each))]) for each in indices]
    joined = new.op("Gather", x, new.concat(indices, 0), axis=axis)
    lengths = [shape(each)[0] for each in indices]
    parts = new.multi("Split", len(group), joined, axis=axis, split=lengths)
    olds = [each.outputs[0] for each in group]
    return {old: new.reshape(part, shape(old)) for old, part in zip(olds, parts)}
