"""A Slice whose start is computed and whose length is not, as a decoder reads its positions."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import RESHAPES
from ...irgraph.query import (
    argument,
    constant,
    is_constant,
    is_float,
    is_op,
    operand,
    operands,
    producer,
    rank,
    require,
    shape,
)
from ...rewrite.rule import Builder, Replacement, rule
from ..limits.tensors import static_shapes

_DEPTH = 8


class _Index(NamedTuple):
    """An element of a computed tensor, plus a number. Or the number alone."""

    source: tuple[ir.Value, int] | None
    offset: int


def _indices(value: ir.Value, new: Builder, depth: int = _DEPTH) -> list[_Index]:
    """Each element of a short list of integers, traced back through additions of constants."""
    if is_constant(value):
        return [_Index(None, number) for number in constant(value).ravel().tolist()]
    count = math.prod(shape(value))
    opaque = [_Index((value, place), 0) for place in range(count)]
    node = producer(value, "Add", "Sub", "Cast", "Concat", *RESHAPES)
    if node is None or not depth or is_float(node.inputs[0]):
        return opaque
    if is_op(node, "Concat"):
        found = [index for x in operands(node) for index in _indices(x, new, depth - 1)]
        found = found if rank(value) == 1 else opaque
    elif is_op(node, "Add", "Sub"):
        x, number = operands(node)
        if is_constant(x) and is_op(node, "Add"):
            x, number = number, x
        if not is_constant(number) or math.prod(shape(x)) != count:
            return opaque
        added = np.broadcast_to(constant(number), shape(value)).ravel().tolist()
        sign = 1 if is_op(node, "Add") else -1
        found = [
            _Index(index.source, index.offset + sign * more)
            for index, more in zip(_indices(x, new, depth - 1), added)
        ]
    else:
        found = _indices(operand(node), new, depth - 1)
    new.relies_on(node)
    return found


@rule("Slice", mends=static_shapes)
def slice_by_gather(node: ir.Node, new: Builder) -> Replacement:
    """Write a Slice of a fixed length from a computed start as a Gather.

    The two are equal while the Slice stays inside its tensor, as its fixed shape needs.
    """
    x, starts, ends = operands(node)[:3]
    pairs = list(zip(_indices(starts, new), _indices(ends, new)))
    require(all(a.source == b.source for a, b in pairs), "its length depends on the data")
    axes, steps = argument(node, "axes") or range(len(pairs)), argument(node, "steps")
    for place, (axis, (start, end)) in enumerate(zip(axes, pairs)):
        step = steps[place] if steps else 1
        if start.source is None:
            bounds = {"starts": [start.offset], "ends": [end.offset], "steps": [step]}
            x = new.op("Slice", x, axes=[axis], **bounds)
            continue
        offsets = range(0, end.offset - start.offset, step)
        require(offsets and abs(offsets[-1]) < shape(x)[axis], "it is empty, or always cut short")
        first = new.cast(new.slice(starts, {0: range(place, place + 1)}), ir.DataType.INT64)
        indices = first if len(offsets) == 1 else new.op("Add", first, np.array(offsets))
        x = new.op("Gather", x, indices, axis=axis % rank(x))
    return x
