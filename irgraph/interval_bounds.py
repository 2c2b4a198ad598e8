"""Interval arithmetic: the bounds of each operator's result, from those of its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import onnx_ir as ir

from .kinds import MOVES, SELECTS, operators
from .query import argument, is_op, optional_operand, scalar, shape

_FIXED_BOUNDS = {
    **dict.fromkeys(operators("Sigmoid HardSigmoid Softmax Hardmax"), (0.0, 1.0)),
    **dict.fromkeys(operators("Tanh Erf Sin Cos Sign Softsign"), (-1.0, 1.0)),
    **dict.fromkeys(operators("Softplus ReduceL1 ReduceL2 ReduceSumSquare"), (0.0, math.inf)),
    **dict.fromkeys(operators("Shape Size NonZero"), (0, 2**40)),
    "LogSoftmax": (-math.inf, 0.0),
}
_RISING: dict[str, Callable[[float], float]] = {
    "Relu": lambda x: max(x, 0),
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Exp": np.exp,
    "Sqrt": lambda x: np.sqrt(max(x, 0.0)),
    "Log": lambda x: np.log(max(x, 0.0)),
}


class Holds(IntEnum):
    """The worst that a tensor may hold when the model's inputs are finite, or are masks."""

    FINITE = 0
    INFINITIES = 1
    NAN = 2


@dataclass(frozen=True)
class Interval:
    """What is known of every element of a tensor."""

    low: float = -math.inf
    high: float = math.inf
    holds: Holds = Holds.FINITE  # The bounds say nothing of NaN.
    is_whole: bool = False
    is_masked: bool = False  # A mask's huge or infinite numbers can reach it.
    # It comes from learned weights or a transcendental function. Its last digits then differ
    # between runtimes, so no model can count on its hitting a threshold exactly.
    is_blurred: bool = False

    @property
    def magnitude(self) -> float:
        """The largest absolute value."""
        return max(-self.low, self.high)

    def fits(self, kind: np.dtype[Any]) -> bool:
        """Whether these are whole numbers, each of which the type holds exactly."""
        if kind.kind == "f":
            return self.is_whole and self.magnitude <= 2 ** (np.finfo(kind).nmant + 1)
        low, high = limits_of_type(kind)
        return self.is_whole and low <= self.low and self.high <= high


def limits_of_type(kind: np.dtype[Any]) -> tuple[float, float]:
    if kind.kind in "iu":
        return np.iinfo(kind).min, np.iinfo(kind).max
    return (0, 1) if kind.kind == "b" else (-math.inf, math.inf)


def _product(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def bounds_after(node: ir.Node, given: Sequence[Interval]) -> tuple[float, float]:
    """The least and the greatest result, for data inputs within `given`. It may decline."""
    op_type, x = node.op_type, given[0]
    lows, highs = [each.low for each in given], [each.high for each in given]
    if op_type in _FIXED_BOUNDS:
        return _FIXED_BOUNDS[op_type]
    if op_type in ("Floor", "Ceil", "Round") and not x.is_whole:  # A bound may sit on a step.
        x = replace(x, low=x.low - 1e-6 * abs(x.low), high=x.high + 1e-6 * abs(x.high))
    if op_type in _RISING:
        return float(_RISING[op_type](x.low)), float(_RISING[op_type](x.high))
    if op_type in ("Max", "Min"):
        pick = max if op_type == "Max" else min
        return pick(lows), pick(highs)
    if is_op(node, *MOVES, *SELECTS, "Cast", "CastLike", "ReduceMean", "GlobalAveragePool"):
        return (0, 1) if node.outputs[0].dtype is ir.DataType.BOOL else (min(lows), max(highs))
    if op_type in ("AveragePool", "Trilu"):
        return min(x.low, 0), max(x.high, 0)
    if op_type in ("ArgMax", "ArgMin"):
        return 0, shape(node.inputs[0])[argument(node, "axis")] - 1
    if op_type == "Clip":
        return _clipped(node, given)
    if op_type == "Neg":
        return -x.high, -x.low
    if op_type == "Abs":
        return max(x.low, -x.high, 0), x.magnitude
    if op_type in ("ReduceSum", "CumSum"):
        count = math.prod(shape(node.inputs[0]))
        if op_type == "ReduceSum":
            count //= max(math.prod(shape(node.outputs[0])), 1)
        return _product((x.low, x.high), (0, count))
    if op_type == "Pow":
        return (0, math.inf) if x.low >= 0 or scalar(node.inputs[1]) == 2 else (-math.inf, math.inf)
    if op_type in ("Add", "Sum"):
        return or_unbounded(sum(lows), sum(highs))
    return _of_two(node, x, given[1]) if len(given) == 2 else (-math.inf, math.inf)


def _of_two(node: ir.Node, x: Interval, y: Interval) -> tuple[float, float]:
    if node.op_type == "Sub":
        return or_unbounded(x.low - y.high, x.high - y.low)
    if node.op_type == "Mul":
        low, high = _product((x.low, x.high), (y.low, y.high))
        return max(low, 0) if node.inputs[0] is node.inputs[1] else low, high
    if node.op_type == "Div" and (y.low > 0 or y.high < 0):
        return _product((x.low, x.high), (1 / y.high, 1 / y.low))
    if node.op_type == "Mod":
        return 0 if min(x.low, y.low) >= 0 else -y.magnitude, y.magnitude
    return -math.inf, math.inf


def or_unbounded(low: float, high: float) -> tuple[float, float]:
    """The bounds, unless they contradict each other."""
    return (low, high) if low <= high else (-math.inf, math.inf)  # Opposite infinities gave NaN.


def _clipped(node: ir.Node, given: Sequence[Interval]) -> tuple[float, float]:
    low, high, limits = given[0].low, given[0].high, iter(given[1:])
    for position, name, pick in ((1, "min", max), (2, "max", min)):
        if optional_operand(node, position) is not None:
            limit = next(limits)
            low, high = pick(low, limit.low), pick(high, limit.high)
        elif (bound := node.attributes.get_float(name)) is not None:
            low, high = pick(low, bound), pick(high, bound)
    return low, high
