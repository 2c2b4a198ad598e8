"""Normalisation layers, written as PyTorch writes them for older opsets."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.patterns import normalization_ending_at
from ...irgraph.query import (
    argument,
    axis_of,
    dtype,
    operand,
    optional_operand,
    rank,
    readers,
    require,
    shape,
    used_outputs,
)
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from ..contrib.parts import standard
from ..limits.tensors import planar_norm


@rule("LayerNormalization", mends=OPERATOR)
def expand_layer_norm(node: ir.Node, new: Builder) -> Replacement:
    """Write LayerNormalization in the form that compilers put together again."""
    x, bias = operand(node), optional_operand(node, 2)
    axes = list(range(axis_of(node) - rank(x), 0))
    mean = new.reduce("ReduceMean", x, axes)
    centred = new.op("Sub", x, mean)
    variance = new.reduce("ReduceMean", new.op("Pow", centred, 2.0), axes)
    deviation = new.op("Sqrt", new.op("Add", variance, argument(node, "epsilon")))
    y = new.op("Mul", new.op("Div", centred, deviation), operand(node, 1))
    return [y if bias is None else new.op("Add", y, bias), mean, new.op("Reciprocal", deviation)]


def normalise_groups(
    x: ir.Value, groups: int, factors: tuple[ir.Value, ir.Value], epsilon: float, new: Builder
) -> ir.Value:
    """A group norm of x. `factors` are its gain and its bias, for each group or each channel."""
    sizes = shape(x)
    rows = new.reshape(x, (sizes[0], groups, math.prod(sizes[1:]) // groups))
    is_per_group = shape(factors[0]) == (groups,)
    inner = factors if is_per_group else (np.ones(groups), np.zeros(groups))
    y = new.reshape(new.op("InstanceNormalization", rows, *inner, epsilon=epsilon), sizes)
    if is_per_group:
        return y
    scale, bias = (new.reshape(each, (sizes[1], *(1 for _ in sizes[2:]))) for each in factors)
    return new.op("Add", new.op("Mul", y, scale), bias)


@rule("GroupNormalization", mends=OPERATOR)
def group_norm_as_instance_norm(node: ir.Node, new: Builder) -> Replacement:
    """Write GroupNormalization as an InstanceNormalization of the groups."""
    factors, groups = (operand(node, 1), operand(node, 2)), argument(node, "num_groups")
    return normalise_groups(operand(node), groups, factors, argument(node, "epsilon"), new)


@rule("LpNormalization", mends=OPERATOR)
def expand_lp_norm(node: ir.Node, new: Builder) -> Replacement:
    """Divide by the L1 or L2 norm, leaving a vector of zeros as it is."""
    x, axes = operand(node), [axis_of(node)]
    tiny = float(np.finfo(dtype(x)).tiny)
    if argument(node, "p") == 1:
        norm = new.reduce("ReduceSum", new.op("Abs", x), axes)
        return new.op("Div", x, new.op("Clip", norm, min=tiny))
    norm = new.op("Sqrt", new.reduce("ReduceSum", new.op("Mul", x, x), axes))
    # Squares underflow, so the norm can be zero where x is not. The result is then zero too.
    has_length = new.op("Div", new.op("Clip", norm, 0.0, 1.0), new.op("Clip", norm, tiny, 1.0))
    return new.op("Mul", x, new.op("Div", has_length, new.op("Clip", norm, min=tiny)))


@rule("BatchNormalization", "InstanceNormalization", mends=planar_norm)
def flatten_for_norm(node: ir.Node, new: Builder) -> Replacement:
    """Normalise a tensor of five or more axes as one of four."""
    require(used_outputs(node) == [node.outputs[0]], "its statistics are read")
    sizes = shape(node.inputs[0])
    image = new.reshape(operand(node), (*sizes[:2], math.prod(sizes[2:-1]), sizes[-1]))
    return new.reshape(new.like(node, {0: image})[0], sizes)


@rule("Sqrt", mends=OPERATOR)
def join_written_norm(node: ir.Node, new: Builder) -> Replacement:
    """Write a spelled-out LayerNorm as one node, for a target that has that and no Sqrt."""
    norm = next(filter(None, map(normalization_ending_at, readers(node.outputs[0]))), None)
    if norm is None or not norm.is_over_last_axes:
        return None
    gain = np.ones(shape(norm.x)[norm.axes[0] :], dtype(norm.x))
    settings = {"axis": norm.axes[0], "epsilon": norm.epsilon}
    y = standard(new, "LayerNormalization", norm.x, gain, 0 * gain, **settings)
    return {norm.nodes[-1].outputs[0]: y}
