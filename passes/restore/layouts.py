"""The Transposes that a converter from channels-last leaves among element-wise nodes."""

from __future__ import annotations

import onnx_ir as ir

from ...irgraph.pictures import TO_CHANNELS_FIRST, is_channels_last_picture
from ...irgraph.query import is_constant, is_op, operand, operands, require, used_once
from ...irgraph.views import Pad, permutation
from ...rewrite.rule import Builder, Replacement, rule
from ..speed.regions import takes_any_order, turned, turned_region


@rule("Transpose")
def cancel_transposes(node: ir.Node, new: Builder) -> Replacement:
    """Drop the Transposes into and out of a group of nodes that works in any order of axes."""
    results = turned_region(node, new)
    return None if any(is_op(each, "Transpose") for each in new.nodes) else results


def _is_preparation(node: ir.Node) -> bool:
    computed = [value for value in operands(node) if not is_constant(value)]
    if len(computed) != 1 or len(node.outputs) != 1:
        return False
    return is_op(node, "Pad") or takes_any_order(node, 4)


@rule("Transpose")
def turn_picture_first(node: ir.Node, new: Builder) -> Replacement:
    """Transpose a channels-last picture before it is scaled or padded, so that those steps fold."""
    x, steps = operand(node), list[ir.Node]()
    while (step := x.producer()) is not None and _is_preparation(step):
        steps.insert(0, step)
        [x] = (value for value in operands(step) if not is_constant(value))
    if not steps or not is_channels_last_picture(x) or permutation(node) != TO_CHANNELS_FIRST:
        return None
    require(all(used_once(step.outputs[0]) for step in steps), "the picture is also read as it is")
    old, x = x, new.transpose(x, TO_CHANNELS_FIRST)
    for step in steps:
        if is_op(step, "Pad"):
            pad = Pad.of(step)
            amounts = [side[axis] for side in (pad.begin, pad.end) for axis in TO_CHANNELS_FIRST]
            x = new.op("Pad", x, amounts, pad.fill or None, mode=pad.mode)
        else:
            [x] = turned(step, {step.inputs.index(old): x}, TO_CHANNELS_FIRST, new)
        old = step.outputs[0]
    return x
