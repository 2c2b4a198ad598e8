"""The last resort for a missing operator: the standard's own definition of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import onnx_ir as ir

from ...irgraph.edit import detach
from ...irgraph.inline import function_body, inline
from ...irgraph.intervals import interval
from ...irgraph.kinds import COMPARISONS, QUANTISERS, RANDOM, REDUCTIONS
from ...irgraph.query import Declined, is_float, operand, operands, require, shape, static_shape
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from ...verify.runtime import newest_opset
from ..opset.respell import respell

_NO_GAIN = RANDOM | QUANTISERS | {"Loop"}
_DEFINED_ON_FLOATS = REDUCTIONS | {"Shrink"}


def _definition(node: ir.Node, new: Builder) -> tuple[ir.Graph | None, Sequence[ir.Value | None]]:
    """The body and its arguments. Some operators were given one only at a later opset."""
    if (body := function_body(node)) is not None:
        return body, node.inputs
    newest = Builder(newest_opset(), new.target)
    try:
        with suppress(Declined):
            if respell.propose(node, newest) is not None and len(newest.nodes) == 1:
                return function_body(newest.nodes[0]), tuple(newest.nodes[0].inputs)
    finally:
        detach(newest.nodes)
    return None, ()


@rule(mends=OPERATOR)
def expand_definition(node: ir.Node, new: Builder) -> Replacement:
    """Replace an operator that the target lacks by its function body in the ONNX standard."""
    if node.domain or node.op_type in COMPARISONS:  # Those are defined by other comparisons.
        return None
    body, inputs = _definition(node, new)
    if body is None or any(inner.op_type in _NO_GAIN for inner in body):
        return None
    is_fixed = all(static_shape(value) is not None for value in operands(node))
    asks_sizes = any(inner.op_type in ("Shape", "Size") for inner in body)
    require(is_fixed or not asks_sizes, "its shapes are not fixed")
    if node.op_type in _DEFINED_ON_FLOATS and not is_float(x := operand(node)):
        is_small = interval(x).magnitude ** 2 * math.prod(shape(x)) < 2**24
        require(
            is_small and node.op_type != "Shrink", "its definition rounds or overflows integers"
        )
    return inline(body, inputs, new)
