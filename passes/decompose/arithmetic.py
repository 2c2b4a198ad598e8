"""Element-wise arithmetic in forms that a target lacks."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.interval_bounds import Holds
from ...irgraph.intervals import holds
from ...irgraph.query import (
    constant,
    dtype,
    is_constant,
    is_float,
    operand,
    operands,
    optional_operand,
    rank,
    require,
    scalar,
    shape,
)
from ...irgraph.steps import require_free_rounding, rounding_matters
from ...rewrite.advice import ON_HOST
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from ..limits.arithmetic import constant_clip_bounds, scalar_pow, unbroadcast_div, uniform_pow_types
from .selection import broadcast

_LARGEST_CHAIN = 64
_MOST_EXPONENTS = 4


@rule("Sum", "Mean", mends=OPERATOR)
def sum_as_adds(node: ir.Node, new: Builder) -> Replacement:
    """Write Sum and Mean as a chain of Adds."""
    total = new.total(operands(node))
    return total if node.op_type == "Sum" else new.op("Mul", total, 1 / len(node.inputs))


@constraint("Max", "Min")
def two_operands(node: ir.Node) -> str | None:
    """Max and Min have two inputs."""
    return f"it has {len(node.inputs)}" if len(node.inputs) > 2 else None


@rule("Max", "Min", mends=two_operands)
def extreme_in_pairs(node: ir.Node, new: Builder) -> Replacement:
    """Write a Max or Min of many tensors as a chain."""
    result, *others = operands(node)
    for other in others:
        result = new.op(node.op_type, result, other)
    return result


@rule("Max", "Min", mends=OPERATOR)
def extreme_as_reduction(node: ir.Node, new: Builder) -> Replacement:
    """Write Max or Min as a Clip, or as a reduction over a Concat. Neither does arithmetic."""
    values, sizes = operands(node), shape(node.outputs[0])
    if len(values) == 2 and is_float(values[0]):
        for x, other in (values, values[::-1]):
            # With no lower bound, a Clip turns a mask's -inf into the lowest finite number.
            is_safe = node.op_type == "Max" or holds(x) is Holds.FINITE
            if is_safe and (bound := scalar(other)) is not None and rank(other) <= rank(x):
                return new.op("Clip", x, **{"min" if node.op_type == "Max" else "max": bound})
    plane = (1, 1, math.prod(sizes[:-1]), math.prod(sizes[-1:]))
    planes = [new.reshape(broadcast(value, sizes, new), plane) for value in values]
    return new.reshape(new.reduce(f"Reduce{node.op_type}", new.concat(planes, 1), [1]), sizes)


@rule("Clip", mends=constant_clip_bounds)
def clip_as_extremes(node: ir.Node, new: Builder) -> Replacement:
    """Write a Clip with computed bounds as Max and Min."""
    x = operand(node)
    for position, op_type in ((1, "Max"), (2, "Min")):
        if (bound := optional_operand(node, position)) is not None:
            x = new.op(op_type, x, bound)
    return x


@rule("Div", mends=unbroadcast_div)
def multiply_by_reciprocal(node: ir.Node, new: Builder) -> Replacement:
    """Write a broadcasting Div as a Mul by the reciprocal, or store the divisor in full.

    A product would round differently, which integers and step functions do not forgive.
    """
    top, bottom = operands(node)
    if not is_float(top) or rounding_matters(node.outputs[0]):
        sizes = shape(node.outputs[0])
        require(is_float(top) or is_constant(bottom), "it divides by computed integers")
        full = (
            np.broadcast_to(constant(v), sizes) if is_constant(v) else broadcast(v, sizes, new)
            for v in (top, bottom)
        )
        return new.op("Div", *full)
    if not is_constant(bottom):
        require(new.target.supports("Reciprocal"), "the target has no Reciprocal either")
        return new.op("Mul", top, new.op("Reciprocal", bottom))
    with np.errstate(divide="ignore"):
        return new.op("Mul", top, np.asarray(1 / constant(bottom).astype(np.float64)))


@rule("Pow", mends=uniform_pow_types)
def cast_exponent(node: ir.Node, new: Builder) -> Replacement:
    """Give Pow's exponent the type of its base."""
    base, exponent = operands(node)
    require(is_float(base) and base.dtype, "its base is an integer")
    return new.op("Pow", base, new.cast(exponent, ir.DataType.from_numpy(dtype(base))))


def _uniform(value: ir.Value) -> float | None:
    numbers = np.unique(constant(value)).tolist() if is_constant(value) else []
    return float(numbers[0]) if len(numbers) == 1 else None


@constraint("Pow", advice=ON_HOST)
def small_integer_pow(node: ir.Node) -> str | None:
    """Pow goes by way of a logarithm, so a whole exponent other than 1 or 2 is written with Mul."""
    powers = np.unique(constant(node.inputs[1])).tolist()
    if len(powers) == 1 and powers[0] % 1 == 0 and powers[0] not in (1, 2):
        return f"it raises a base that may be negative to the power {powers[0]:g}"
    return None


@rule("Pow", mends=small_integer_pow)
def power_by_multiplying(node: ir.Node, new: Builder) -> Replacement:
    """Write a whole power as a chain of Muls, which is right for a negative base too."""
    base, power = operand(node), _uniform(operand(node, 1))
    require(power and power == int(power), "its exponent is not one whole number")
    require(abs(power or 0) <= _LARGEST_CHAIN, "its exponent is too large")
    result = base
    for digit in f"{int(abs(power or 0)):b}"[1:]:
        result = new.op("Mul", result, result)
        result = new.op("Mul", result, base) if digit == "1" else result
    result = result if (power or 0) > 0 else new.op("Reciprocal", result)
    return broadcast(result, shape(node.outputs[0]), new)


@constraint("Pow", advice=ON_HOST)
def scalar_whole_exponent(node: ir.Node) -> str | None:
    """A tensor of exponents goes by way of a logarithm, so it holds no whole number."""
    powers = constant(node.inputs[1])
    is_whole = powers.size > 1 and (powers == np.rint(powers)).any()
    return "it raises a base that may be negative to such a power" if is_whole else None


@rule("Pow", mends=(scalar_pow, scalar_whole_exponent))
def power_by_scalars(node: ir.Node, new: Builder) -> Replacement:
    """Write Pow with scalar exponents that are not negative, or as Exp for a constant base."""
    (base, exponent), sizes = operands(node), shape(node.outputs[0])
    require(is_float(base) and base.dtype == exponent.dtype, "its types are not one float type")
    if not is_constant(exponent):
        require(is_constant(base) and constant(base).min() > 0, "its base may be negative")
        require_free_rounding(node.outputs[0])
        return new.op("Exp", new.op("Mul", exponent, np.log(constant(base).astype(np.float64))))
    powers = np.unique(constant(exponent)).tolist()
    require(0 < len(powers) <= _MOST_EXPONENTS, "it has many different exponents")
    result = None
    for power in powers:
        term = new.op("Pow", base, abs(power))
        term = new.op("Reciprocal", term) if power < 0 else term
        result = new.op("Where", constant(exponent) == power, term, result) if result else term
    return result and broadcast(result, sizes, new)
