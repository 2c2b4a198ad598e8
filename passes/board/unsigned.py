"""Selecting Convs, kept right for a user who quantises the file with a script of their own.

A calibrator makes a result that is never negative uint8, which some chips stop at 127.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph import facts
from ...irgraph.kinds import MOVES, RESHAPES
from ...irgraph.query import (
    constant,
    is_constant,
    is_op,
    operand,
    operands,
    optional_operand,
    sole_reader,
)
from ...irgraph.regions import place_of
from ...irgraph.views import Conv
from ...rewrite.rule import Builder, Replacement, rule

_RECTIFIERS = ("Relu", "Sigmoid")
_SELECTORS = (*MOVES, "Concat", "MaxPool")


def _selects(node: ir.Node) -> bool:
    if not is_op(node, "Conv") or not is_constant(node.inputs[1]) or optional_operand(node, 2):
        return False
    return bool(np.isin(constant(node.inputs[1]), (0, 1)).all())


def _rectifiers(value: ir.Value) -> set[ir.Node]:
    """The nodes that keep the tensor from being negative, or none if it may be."""
    pending, found = [value], set[ir.Node]()
    while pending:
        node = pending.pop().producer()
        if node is None or not (is_op(node, *_RECTIFIERS, *_SELECTORS) or _selects(node)):
            return set()
        if node not in found and not is_op(node, *_RECTIFIERS):
            pending += operands(node) if is_op(node, "Concat") else [operand(node)]
        found.add(node)
    return found


@rule("Conv")
def keep_selection_whole(node: ir.Node, new: Builder) -> Replacement:
    """Give a Conv of ones and zeros a Relu, or else negate it and the Conv that reads it."""
    chip, result = new.target.integers, node.outputs[0]
    # A run in INT8 alone has its build script give the Relu, which keeps all 8 bits.
    if not (chip and chip.unsigned_needs_relu and new.target.precisions[1:] and _selects(node)):
        return None
    if sole_reader(result, "Relu") or keep_selection_whole.name in facts.LINEAGE[node][1]:
        return None
    if before := _rectifiers(operand(node)):
        new.relies_on(*sorted(before, key=place_of))
        return new.op("Relu", new.like(node)[0])
    reshape = sole_reader(result, *RESHAPES)
    reader = sole_reader(reshape.outputs[0] if reshape else result, "Conv")
    if reader is None or not is_constant(reader.inputs[1]):
        return None
    first, second = Conv.of(node), Conv.of(reader)
    x = new.conv(like=first, weight=-first.weight())
    x = new.like(reshape, {0: x})[0] if reshape else x
    return {reader.outputs[0]: new.conv(x, -second.weight(), like=second)}
