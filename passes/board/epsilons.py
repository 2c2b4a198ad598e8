"""Guards against zero that FP16 would round away."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from ...irgraph import facts
from ...irgraph.intervals import interval
from ...irgraph.kinds import RESHAPES
from ...irgraph.query import (
    constant,
    is_constant,
    is_op,
    operand,
    operands,
    optional_operand,
    producer,
    readers,
    require,
    scalar,
)
from ...rewrite.rule import Builder, Replacement, rule

_LEAST = 2.0**-24  # FP16's least positive number.
_MOVES = (*RESHAPES, "Expand", "Tile", "Transpose")
_MOST_GAIN = 128  # The root of FP16's largest number still fits.
# The inputs that may hold an epsilon. Fusing makes one the bias of the layer before it.
_EPSILON_AT = {
    **dict.fromkeys(("Add", "Max"), (0, 1)),
    **dict.fromkeys(("BatchNormalization", "Conv", "Gemm"), (2,)),
    "Clip": (1,),
}


def _lost_epsilon(node: ir.Node | None, least: float) -> float:
    """The number below `least` that this node adds or keeps its result above, or else 0."""
    if node is None or node.domain or node.op_type not in _EPSILON_AT:
        return 0
    if is_op(node, "BatchNormalization") and constant(node.inputs[3]).any():
        return 0
    for value in (optional_operand(node, index) for index in _EPSILON_AT[node.op_type]):
        if is_constant(value) and 0 < constant(value).min() <= constant(value).max() < least:
            return float(constant(value).min())
    return 0


def _floored_root(x: ir.Value, epsilon: float, new: Builder) -> tuple[ir.Value, float]:
    """The root of x, times a power of two that makes the epsilon's root a floor for the chip."""
    gain = 2.0 ** max(math.ceil(math.log2(new.target.least_fp16 / math.sqrt(epsilon))), 0)
    require(gain <= _MOST_GAIN, "FP16 does not even hold the root of its epsilon")
    root = new.op("Sqrt", x)
    root = root if gain == 1 else new.op("Mul", root, gain)
    return new.op("Clip", root, min=gain * math.sqrt(epsilon)), gain


@rule("Log")
def floor_logarithm(node: ir.Node, new: Builder) -> Replacement:
    """Keep the logarithm of x plus an epsilon above that of the epsilon, which FP16 makes 0."""
    x, moves = operand(node), list[ir.Node]()
    while mover := producer(x, *_MOVES):
        x, moves = operand(mover), [mover, *moves]
    guard = x.producer()
    epsilon = _lost_epsilon(guard, new.target.least_fp16)
    if not (guard and facts.IN_FP16[node] and epsilon):
        return None
    if new.target.least_fp16 > _LEAST:  # Its Log gives no minus infinity to clip.
        new.relies_on(guard, *moves)
        root, gain = _floored_root(operand(node), epsilon, new)
        return new.op("Mul", new.op("Add", new.op("Log", root), -math.log(gain)), 2.0)
    least = math.log(epsilon)
    floors = (scalar(x.inputs[1]) for x in readers(node.outputs[0], "Clip") if x.inputs[1:])
    if any(floor is not None and floor > least - 1e-3 for floor in floors):
        return None
    new.relies_on(guard, *moves)
    return new.op("Clip", new.like(node)[0], min=least)


@dataclass(frozen=True)
class _Quotient:
    """A tensor times `gain`, times the guard's result to a power, laid out by `moves`."""

    guard: ir.Node
    epsilon: float
    power: float
    gain: float
    moves: tuple[ir.Node, ...]


def _traced(value: ir.Value | None, power: float, least: float) -> _Quotient | None:
    """Follow a factor back through roots, reciprocals and moves to a guard that FP16 loses."""
    gain, moves = 1.0, tuple[ir.Node, ...]()
    while value is not None and (node := value.producer()) is not None:
        if epsilon := _lost_epsilon(node, least if power == -1 else _LEAST):
            return _Quotient(node, epsilon, power, gain, moves)
        value = optional_operand(node, 0)
        if is_op(node, *_MOVES):
            moves = (node, *moves)
        elif is_op(node, "Div") and (number := scalar(value)) and number > 0:
            gain, power, value = gain * number**power, -power, node.inputs[1]
        elif is_op(node, "Pow") and (exponent := scalar(node.inputs[1])) in (0.5, -0.5, -1):
            power *= exponent or 0
        elif is_op(node, "Sqrt", "Reciprocal"):
            power *= 0.5 if is_op(node, "Sqrt") else -1
        else:
            break
    return None


@rule("Div", "Mul")
def floor_divisor(node: ir.Node, new: Builder) -> Replacement:
    """Divide by the root of a divisor whose epsilon FP16 makes 0, twice if need be.

    The root of the epsilon is a number that FP16 holds, so it can be the root's floor.
    """
    sides = {1: -1} if is_op(node, "Div") else {1: 1, 0: 1}
    for side, power in sides.items() if facts.IN_FP16[node] else ():
        found = _traced(node.inputs[side], power, new.target.least_fp16)
        result = operand(node, 1 - side)
        if found is None or found.power not in (-0.5, -1) or is_constant(result):
            continue
        divisor = found.guard.outputs[0]
        require(found.power == -0.5 or interval(divisor).low >= 0, "the divisor may be negative")
        new.relies_on(*_back_to_sign(found.guard))
        root, gain = _floored_root(divisor, found.epsilon, new)
        for move in found.moves:
            root = new.like(move, {0: root})[0]
        for factor in [gain * found.gain, gain][: round(-2 * found.power)]:
            result = new.op("Div", result, root)
            result = result if factor == 1 else new.op("Mul", result, factor)
        return result
    return None


def _back_to_sign(guard: ir.Node) -> list[ir.Node]:
    """The guard, and the nodes before it that keep its input from being negative."""
    nodes = [guard]
    while not is_op(nodes[0], "Clip", "Max", "Sqrt"):
        x = min(operands(nodes[0]), key=is_constant)
        if (source := x.producer()) is None or interval(x).low < 0:
            break
        nodes.insert(0, source)
    return nodes
