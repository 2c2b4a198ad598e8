"""Splits that a compiler would try to move into the layer before them."""

from __future__ import annotations

import onnx_ir as ir

from ...irgraph.query import axis_of, is_op, operand, readers, shape
from ...irgraph.views import slice_ranges, split_ranges
from ..api import Builder, Replacement, rule


@rule("Split", "Slice", mends="four_axis_split")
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
