"""Normalisation layers, written as PyTorch writes them for older opsets."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    argument,
    axis_of,
    dtype,
    operand,
    optional_operand,
    rank,
    require,
    shape,
    used_outputs,
)
from ...irgraph.schemas import opset_of
from ...targets.target import OPERATOR
from ..api import Builder, Replacement, rule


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


@rule("GroupNormalization", mends=OPERATOR)
def group_norm_as_instance_norm(node: ir.Node, new: Builder) -> Replacement:
    """Write GroupNormalization as an InstanceNormalization of the groups."""
    x, groups = operand(node), argument(node, "num_groups")
    sizes = shape(x)
    rows = new.reshape(x, (sizes[0], groups, math.prod(sizes[1:]) // groups))
    is_per_group = opset_of(node) < 21
    factors = node.inputs[1:] if is_per_group else (np.ones(groups), np.zeros(groups))
    normal = new.op("InstanceNormalization", rows, *factors, epsilon=argument(node, "epsilon"))
    y = new.reshape(normal, sizes)
    if is_per_group:
        return y
    per_channel = (sizes[1], *(1 for _ in sizes[2:]))
    scale, bias = (new.reshape(operand(node, i), per_channel) for i in (1, 2))
    return new.op("Add", new.op("Mul", y, scale), bias)


@rule("LpNormalization", mends=OPERATOR)
def expand_lp_norm(node: ir.Node, new: Builder) -> Replacement:
    """Divide by the L1 or L2 norm, leaving a vector of zeros as it is."""
    x, axes = operand(node), [axis_of(node)]
    if argument(node, "p") == 1:
        norm = new.reduce("ReduceSum", new.op("Abs", x), axes)
    else:
        norm = new.op("Sqrt", new.reduce("ReduceSum", new.op("Mul", x, x), axes))
    return new.op("Div", x, new.op("Clip", norm, min=float(np.finfo(dtype(x)).tiny)))


@rule("BatchNormalization", "InstanceNormalization", mends="planar_norm")
def flatten_for_norm(node: ir.Node, new: Builder) -> Replacement:
    """Normalise a tensor of five or more axes as one of four."""
    require(used_outputs(node) == [node.outputs[0]], "its statistics are read")
    sizes = shape(node.inputs[0])
    image = new.reshape(operand(node), (*sizes[:2], math.prod(sizes[2:-1]), sizes[-1]))
    return new.reshape(new.like(node, {0: image})[0], sizes)
