"""What numbers a tensor can hold, worked out from the graph alone.

Sampling cannot show that a sum never overflows, or that no NaN ever arrives. A rule that is exact
only for some numbers asks here. Float bounds hold to within rounding.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from . import facts
from .interval_bounds import Holds, Interval, bounds_after, limits_of_type, or_unbounded
from .kinds import ABSORBING, MOVES, RECURRENT, SELECTS, STEPS, WEIGHTED, operators
from .patterns import normalization_ending_at
from .query import (
    Array,
    Declined,
    argument,
    constant,
    is_constant,
    is_float,
    is_op,
    operands,
    reads,
    scalar,
)
from .regions import ancestors

# Masks hold -1e4, -1e9 or -3.4e38: numbers from this size on stand for "left out".
SENTINEL = 9e3
INF = math.inf


# The numbers that it can hold.
INTERVAL: facts.Fact[ir.Value, Interval | None] = facts.Fact(None)
_BLURRED = Interval(is_blurred=True)  # A network that feeds a layer NaN or infinity is past saving.


def interval(value: ir.Value) -> Interval:
    """What the tensor can hold. Answers are kept, so asking about a whole graph is linear."""
    if (found := INTERVAL[value]) is not None:
        return found
    for node in ancestors([value], lambda each: each in INTERVAL or _is_from_layer(each)):
        for output in node.outputs:
            if output not in INTERVAL:
                INTERVAL[output] = _after(node, output)
    return _known(value)


def holds(value: ir.Value) -> Holds:
    """Whether the tensor may hold infinities or NaN, which multiplying by a mask would spread."""
    return interval(value).holds if is_float(value) else Holds.FINITE


def reach(graph: ir.Graph, inputs: Mapping[ir.Value, Interval]) -> dict[ir.Value, Interval]:
    """Bounds for each computed tensor, through learned layers too, given some of the inputs'."""
    found = dict(inputs)
    for node in graph:
        low, high = -INF, INF
        given = [found.get(x) or _known(x) for x in (*_data_of(node), *_limits_of(node))]
        with suppress(Declined), np.errstate(all="ignore"):
            if node.domain or not given or not is_float(node.outputs[0]):
                continue
            if is_op(node, "Conv", "Gemm", "MatMul") and given[0].magnitude < INF:
                high = _gain(node) * given[0].magnitude + sum(x.magnitude for x in given[2:])
                low = -high
            elif is_op(node, "Pow") and scalar(node.inputs[1]) == 2:
                low, high = 0, given[0].magnitude * given[0].magnitude
            else:
                low, high = bounds_after(node, given)
        found[node.outputs[0]] = Interval(*or_unbounded(float(low), float(high)))
    return found


def _gain(node: ir.Node) -> float:
    """The most by which a layer with stored weights can multiply its input's magnitude."""
    weights = np.abs(constant(node.inputs[1]))
    if is_op(node, "Conv") or argument(node, "transB"):
        sums = weights.reshape(len(weights), -1).sum(axis=1)
    else:
        sums = weights.sum(axis=max(weights.ndim - 2, 0))
    return float(sums.max(initial=0) * abs(argument(node, "alpha", 1)))


def hand_on(old: ir.Value, new: ir.Value, readers: Sequence[ir.Node]) -> None:
    """`new` has replaced `old` as an input of the readers, so what is known of either holds."""
    if (before := INTERVAL[old]) is None:
        return
    if not is_constant(new):
        INTERVAL[new] = _meet(before, INTERVAL[new] or before)
        return
    # A folded constant tells more than its nodes did. Only a changed flag goes further, and each
    # changes one way, so this stays linear.
    pending = list(readers)
    while pending:
        node = pending.pop()
        for output in node.outputs:
            if (known := INTERVAL[output]) is not None:
                now = _BLURRED if _is_from_layer(output) else _after(node, output)
                now = INTERVAL[output] = _meet(known, now)
                if replace(now, low=known.low, high=known.high) != known:
                    pending += [use.node for use in output.uses()]


def _meet(a: Interval, b: Interval) -> Interval:
    low, high = or_unbounded(max(a.low, b.low), min(a.high, b.high))
    flags = (a.is_whole or b.is_whole, a.is_masked or b.is_masked, a.is_blurred or b.is_blurred)
    return Interval(low, high, min(a.holds, b.holds), *flags)


def _is_learned_layer(node: ir.Node | None) -> bool:
    """Whether the node has stored weights, and they are not the small fractions of a filter."""
    if node is None or not is_op(node, *WEIGHTED, *RECURRENT) or not is_float(node.inputs[1]):
        return False
    if not is_constant(node.inputs[1]):
        return False
    return node.op_type in RECURRENT or not _is_whole(constant(node.inputs[1]), steps=256)


def _is_from_layer(value: ir.Value) -> bool:
    return _is_learned_layer(value.producer())


def _is_whole(data: Array, steps: int = 1) -> bool:
    """Whether all are multiples of 1 / `steps`. Most weights give themselves away at once."""
    parts = (data.flat[:64], data)
    with np.errstate(all="ignore"):
        return all((part * steps == np.rint(part * steps)).all() for part in parts)


def _of_type(value: ir.Value) -> Interval:
    if is_float(value):
        return Interval(holds=Holds.INFINITIES)  # An input may be a mask.
    if value.dtype is None:
        return Interval()
    return Interval(*limits_of_type(value.dtype.numpy()), is_whole=True)


def _of_constant(value: ir.Value) -> Interval:
    data = constant(value)
    if not data.size or value.dtype is ir.DataType.STRING or data.dtype.kind == "c":
        return Interval(0, 0, is_whole=True)
    if not is_float(value):
        return Interval(int(data.min()), int(data.max()), is_whole=True)
    data = data if data.dtype.kind == "f" else data.astype(np.float32)
    low, high = float(data.min()), float(data.max())
    if math.isnan(low):
        return Interval(holds=Holds.NAN, is_masked=True)
    worst = Holds.FINITE if max(-low, high) < INF else Holds.INFINITIES
    return Interval(low, high, worst, _is_whole(data), max(-low, high) >= SENTINEL)


def _known(value: ir.Value) -> Interval:
    if (found := INTERVAL[value]) is not None:
        return found
    if _is_from_layer(value):
        found = _BLURRED
    else:
        found = _of_constant(value) if is_constant(value) else _of_type(value)
    INTERVAL[value] = found
    return found


# Their results are rounded as the runtime sees fit. Log and Exp are exact at round numbers.
_BLURRING = RECURRENT | operators("""
    Acos Acosh Asin Asinh Atan Atanh Cos Cosh DequantizeLinear Einsum Erf Gelu GroupNormalization
    InstanceNormalization LayerNormalization LogSoftmax LRN MeanVarianceNormalization Mish
    ReduceLogSum ReduceLogSumExp RMSNormalization Sigmoid Sin Sinh Softmax Softplus Swish Tan Tanh
""")
_KEEPS_WHOLE = operators("""
    Abs Add Cast CastLike Clip Conv ConvTranspose CumSum MatMul Mod Mul Neg ReduceL1 ReduceProd
    ReduceSum ReduceSumSquare Relu Sub Sum Trilu
""")
_MAKES_NO_NAN = operators("""
    Abs Add AveragePool Cast Ceil Celu Clip Elu Floor Gelu GlobalAveragePool HardSwish LeakyRelu
    Mish Mul Neg PRelu Pad ReduceMean ReduceSum Relu Resize Round Selu Sign Softplus Sub Sum Trilu
""")


def _data_of(node: ir.Node) -> list[ir.Value]:
    """The inputs whose numbers reach the result: no index, shape or setting."""
    if is_op(node, "Where"):
        return operands(node)[1:]
    if is_op(node, *MOVES, *SELECTS, "Resize", "CastLike", "Trilu", "CumSum", "Clip"):
        return operands(node) if is_op(node, "Concat", "Max", "Min") else operands(node)[:1]
    return (
        [v for v in reads(node) if is_float(v) or not is_float(node.inputs[0])]
        if node.inputs
        else []
    )


def _limits_of(node: ir.Node) -> list[ir.Value]:
    return operands(node)[1:] if is_op(node, "Clip") else []


def _after(node: ir.Node, output: ir.Value) -> Interval:
    values = _data_of(node)
    is_data = output is node.outputs[0] or is_op(node, "Split")
    if node.domain or not values or not is_data:
        return Interval(holds=Holds.NAN) if is_float(output) else _of_type(output)
    given = [_known(value) for value in values]
    try:
        with np.errstate(all="ignore"):
            low, high = bounds_after(node, [*given, *map(_known, _limits_of(node))])
    except Declined:
        low, high = -INF, INF
    if not is_float(output):
        widest = _of_type(output)
        is_safe = widest.low <= low <= high <= widest.high and widest.magnitude < INF
        if is_safe and all(x.holds < Holds.NAN for x in given):
            return Interval(math.floor(low), math.ceil(high), is_whole=True)
        return widest
    is_step, only_picks = node.op_type in STEPS, is_op(node, *MOVES, *SELECTS)
    keeps_whole = (only_picks or node.op_type in _KEEPS_WHOLE) and all(x.is_whole for x in given)
    if is_op(node, "Clip"):
        keeps_whole &= not node.attributes and all(
            _known(bound).is_whole for bound in operands(node)
        )
    blurred = [x.is_blurred for x, value in zip(given, values) if not is_constant(value)]
    stays_blurred = bool(blurred) and (all(blurred) if only_picks else any(blurred))
    if is_op(node, *WEIGHTED) and not is_constant(values[1]):  # Weights that are yet to be folded.
        stays_blurred |= not given[1].is_whole
    found = Interval(
        low,
        high,
        _worst_after(node, given),
        keeps_whole or is_op(node, "Floor", "Ceil", "Round", "Sign", "Hardmax"),
        node.op_type not in ABSORBING and any(x.is_masked for x in given),
        not is_step and (stays_blurred or node.op_type in _BLURRING),
    )
    largest = 65504 if output.dtype is ir.DataType.FLOAT16 else 3.4e38
    if found.holds is Holds.INFINITIES and found.magnitude <= largest:
        return replace(found, holds=Holds.FINITE)
    return found


def _worst_after(node: ir.Node, given: Sequence[Interval]) -> Holds:
    worst, x = max(each.holds for each in given), given[0]
    if is_op(node, *WEIGHTED) and is_constant(node.inputs[1]):
        return Holds.FINITE
    if is_op(node, "Softmax"):  # A row that is all masked gives NaN.
        return Holds.FINITE if worst is Holds.FINITE else Holds.NAN
    if is_op(node, *ABSORBING):
        return Holds.NAN if worst is Holds.NAN else Holds.FINITE
    # Two masks of the lowest finite number add up to -inf.
    if is_op(node, "Exp") or (is_op(node, "Add", "Sum") and all(each.is_masked for each in given)):
        return max(worst, Holds.INFINITIES)
    if is_op(node, "Sqrt", "Log") and x.low >= 0:
        return worst if is_op(node, "Sqrt") or x.low > 0 else max(worst, Holds.INFINITIES)
    if is_op(node, "Pow") and scalar(node.inputs[1]) in (2, 3):
        return worst
    if is_op(node, "Reciprocal") and x.low > 0:
        return worst
    if is_op(node, "Sin", "Cos") and worst is Holds.FINITE:
        return worst
    if is_op(node, "Div"):
        if norm := normalization_ending_at(node):
            return _known(norm.x).holds
        divisor = node.inputs[1]
        is_positive = given[1].low > 0 and given[1].holds is Holds.FINITE
        if is_positive or (is_constant(divisor) and constant(divisor).all()):
            return worst
    return worst if is_op(node, *MOVES, *SELECTS, *_MAKES_NO_NAN) else Holds.NAN
