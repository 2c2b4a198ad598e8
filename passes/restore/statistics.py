"""LayerNorm and Softmax, as Keras, Flax and JAX spell them out."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from itertools import product

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import RESHAPES
from ...irgraph.patterns import normalization_ending_at
from ...irgraph.query import (
    Array,
    constant,
    dtype,
    is_constant,
    is_float,
    is_op,
    operand,
    operands,
    other_operand,
    producer,
    rank,
    readers,
    scalar,
    shape,
)
from ...irgraph.steps import require_free_rounding
from ...irgraph.views import clip_bounds, reduced_axes
from ...rewrite.rule import Builder, Replacement, rule
from ..limits.arithmetic import unbroadcast_div

_MOST_NODES = 12
_GLOBAL = {"ReduceMean": "GlobalAveragePool", "ReduceMax": "GlobalMaxPool"}
# A sum of terms: each one's factor, by its powers of x, of the mean and of the deviation.
_Polynomial = dict[tuple[int, ...], Array]
_ONE, _X, _MEAN, _DEVIATION = (0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)


@dataclass(frozen=True)
class _Reduction:
    x: ir.Value
    axes: list[int]


def _reduction(value: ir.Value, op_type: str) -> _Reduction | None:
    """What `value` reduces, if it broadcasts against that as with `keepdims`."""
    while (expand := producer(value, "Expand")) is not None:
        value = operand(expand)
    inner = value
    while (reshape := producer(inner, *RESHAPES)) is not None:
        inner = operand(reshape)
    if (node := producer(inner, op_type, _GLOBAL.get(op_type, op_type))) is None:
        return None
    x = operand(node)
    axes = reduced_axes(node) if node.op_type == op_type else list(range(2, rank(x)))
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape(x)))
    return _Reduction(x, axes) if axes and shape(value) == kept else None


def _mean(value: ir.Value) -> _Reduction | None:
    """Like `_reduction`, for a ReduceMean or a sum over its count."""
    if (node := producer(value, "Div", "Mul")) is None:
        return _reduction(value, "ReduceMean")
    total, number = _reduction(operand(node), "ReduceSum"), scalar(node.inputs[1])
    if total is None or not number:
        return None
    count = math.prod(shape(total.x)[axis] for axis in total.axes)
    divisor = number if node.op_type == "Div" else 1 / number
    return total if math.isclose(divisor, count, rel_tol=2e-7) else None


def _squared(value: ir.Value) -> ir.Value | None:
    node = producer(value, "Mul", "Pow")
    if node is None:
        return None
    left, right = operands(node)
    return left if (left is right if node.op_type == "Mul" else scalar(right) == 2) else None


def _never_negative(value: ir.Value) -> ir.Value:
    """What `value` keeps from falling below zero by rounding, or else itself."""
    node = producer(value, "Max", "Relu", "Clip")
    if node is None or (node.op_type == "Clip" and clip_bounds(node) != (0, None)):
        return value
    rest = [x for x in operands(node) if scalar(x) != 0]
    return rest[0] if len(rest) == 1 else value


def _mean_in_variance(variance: ir.Value) -> ir.Value | None:
    """The mean of x, if this is mean((x - mean)²) or mean(x²) - mean²."""
    if (difference := producer(_never_negative(variance), "Sub")) is not None:
        squares, mean = _mean(operand(difference)), _squared(operand(difference, 1))
        x = _squared(squares.x) if squares else None
    else:
        squares = _mean(variance)
        centred = producer(_squared(squares.x), "Sub") if squares else None
        x, mean = centred.inputs if centred else (None, None)
    if squares is None or x is None or mean is None:
        return None
    return mean if _mean(mean) == _Reduction(x, squares.axes) else None


def _times(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    result: _Polynomial = {}
    for (one, factor), (other, by) in product(left.items(), right.items()):
        result = _plus(result, {tuple(a + b for a, b in zip(one, other)): factor * by})
    return result


def _plus(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    return {key: left.get(key, np.zeros(())) + right.get(key, 0) for key in left | right}


def _polynomial(
    value: ir.Value, known: dict[ir.Value, _Polynomial], depth: int
) -> _Polynomial | None:
    if value in known or is_constant(value):
        return known.get(value) or {_ONE: constant(value).astype(float)}
    node = producer(value, "Add", "Sub", "Mul", "Div", "Neg", "Reciprocal", "Expand")
    if node is None or not depth:
        return None
    inputs = operands(node)[: 1 if node.op_type == "Expand" else 2]
    terms = [found for x in inputs if (found := _polynomial(x, known, depth - 1))]
    if len(terms) < len(inputs):
        return None
    *others, last = terms
    if node.op_type in ("Sub", "Neg"):
        last = {key: -factor for key, factor in last.items()}
    if node.op_type in ("Div", "Reciprocal"):
        if len(last) > 1:
            return None
        last = {tuple(-power for power in key): 1 / factor for key, factor in last.items()}
    combine = _plus if node.op_type in ("Add", "Sub") else _times
    return combine(others[0], last) if others else last


def _norm_after(root: ir.Node, mean: ir.Value, x: ir.Value) -> tuple[ir.Value, Array, Array] | None:
    """The first tensor after the Sqrt that is gain * (x - mean) / deviation + bias, with those."""
    one = np.ones(())
    known: dict[ir.Value, _Polynomial] = {x: {_X: one}, mean: {_MEAN: one}}
    known[root.outputs[0]] = {_DEVIATION: one}
    pending = deque(readers(root.outputs[0]))
    for _ in range(_MOST_NODES):
        if not pending:
            break
        y = pending.popleft().outputs[0]
        with np.errstate(all="ignore"):
            terms = _polynomial(y, known, 6)
        if terms is None:
            continue
        pending.extend(readers(y))
        bias, gain = terms.pop(_ONE, 0 * one), terms.pop((1, 0, -1), None)
        if gain is None or set(terms) != {(0, 1, -1)} or shape(y) != shape(x):
            continue
        if not (terms[0, 1, -1] + gain).any():
            return y, gain, bias
    return None


@rule("Sqrt")
def restore_norm(node: ir.Node, new: Builder) -> Replacement:
    """Write Keras' and Flax's spellings of LayerNorm as PyTorch's, which compilers fuse."""
    add = producer(node.inputs[0], "Add")
    epsilon = next((x for x in operands(add) if scalar(x) is not None), None) if add else None
    if (
        add is None
        or epsilon is None
        or any(map(normalization_ending_at, readers(node.outputs[0])))
    ):
        return None
    if new.target.has(unbroadcast_div):
        return None  # The Div would become a Reciprocal again.
    mean = _mean_in_variance(other_operand(add, epsilon))
    if mean is None or (over := _mean(mean)) is None:
        return None
    x, axes = over.x, over.axes
    if axes not in ([1], list(range(axes[0], rank(x)))) or not (
        found := _norm_after(node, mean, x)
    ):
        return None
    y, gain, bias = found
    require_free_rounding(y)
    centred = new.op("Sub", x, new.reduce("ReduceMean", x, axes))
    variance = new.reduce("ReduceMean", new.op("Pow", centred, 2.0), axes)
    result = new.op("Div", centred, new.op("Sqrt", new.op("Add", variance, scalar(epsilon))))
    for op_type, data, neutral in (("Mul", gain, 1), ("Add", bias, 0)):
        if (data != neutral).any():
            trimmed = data.reshape(
                data.shape[next(iter(np.flatnonzero(np.array(data.shape) > 1)), 0) :]
            )
            result = new.op(op_type, result, trimmed.astype(dtype(x)))
    return {y: result}


@rule("Div")
def restore_softmax(node: ir.Node, new: Builder) -> Replacement:
    """Write exp(x - max(x)) over its own sum as a Softmax."""
    powers, total = operand(node), _reduction(operand(node, 1), "ReduceSum")
    exp = producer(powers, "Exp")
    if exp is None or total is None or total.x is not powers or not is_float(powers):
        return None
    x, axes = operand(exp), total.axes
    if len(axes) > 1 and axes != list(range(axes[0], rank(x))):
        return None
    shift = x.producer()
    if shift is not None and is_op(shift, "Sub"):
        is_peak = _reduction(operand(shift, 1), "ReduceMax") == _Reduction(operand(shift), axes)
        x = operand(shift) if is_peak else x
    require_free_rounding(node.outputs[0])
    return new.softmax(x, axes)
