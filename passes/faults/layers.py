"""Single nodes, respelled so that a compiler's importer reads them as the standard does."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import REDUCTIONS
from ...irgraph.query import (
    argument,
    axis_of,
    constant,
    is_op,
    operand,
    optional_operand,
    rank,
    shape,
)
from ...irgraph.schemas import signature_of
from ...irgraph.views import Conv, permutation, reduced_axes
from ...targets.layer_faults import is_omitted
from ..api import Builder, Replacement, rule


def _defaults(node: ir.Node) -> dict[str, Any]:
    """The standard's defaults, with those that it gives only in words."""
    known = signature_of(node)
    found = dict(known.defaults) if known else {}
    if is_op(node, "MaxPool", "AveragePool"):
        return {"strides": [1] * len(argument(node, "kernel_shape"))}
    if is_op(node, "ConvTranspose"):
        return {"kernel_shape": Conv.of(node).kernel}
    return {"perm": permutation(node)} if is_op(node, "Transpose") else found


@rule(mends="stated_defaults")
def state_defaults(node: ir.Node, new: Builder) -> Replacement:
    """Write out the settings that a node leaves to their defaults."""
    if node.op_type in REDUCTIONS:
        keeps = bool(argument(node, "keepdims"))
        return new.reduce(node.op_type, operand(node), reduced_axes(node), keeps)
    omitted = {name: value for name, value in _defaults(node).items() if is_omitted(node, name)}
    return new.like(node, **omitted) if omitted else None


@rule("Sigmoid", "Tanh", "Sqrt", "Log", mends=("unshared_curve_input", "unshared_silu_gate"))
def copy_curve_input(node: ir.Node, new: Builder) -> Replacement:
    """Give an activation a copy of its input, by a LeakyRelu of slope 1, which compilers keep."""
    return new.like(node, {0: new.op("LeakyRelu", operand(node), alpha=1.0)})


@rule("Gather", "GatherElements", mends="indices_from_the_front")
def count_from_the_front(node: ir.Node, new: Builder) -> Replacement:
    """Count constant indices from the front of their axis."""
    indices, size = constant(node.inputs[1]), shape(node.inputs[0])[axis_of(node)]
    return new.like(node, {1: new.constant(np.where(indices < 0, indices + size, indices))})


@rule("Gather", mends="flat_gather_indices")
def flatten_indices(node: ir.Node, new: Builder) -> Replacement:
    """Gather by a flat list of indices, and reshape the result."""
    indices = operand(node, 1)
    flat = new.reshape(indices, [int(np.prod(shape(indices)))])
    return new.reshape(new.like(node, {1: flat})[0], shape(node.outputs[0]))


@rule("Gemm", mends="plain_gemm")
def gemm_as_matmul(node: ir.Node, new: Builder) -> Replacement:
    """Write a Gemm's transposes, factors and bias as nodes of their own."""

    def scaled(x: ir.Value, name: str) -> ir.Value:
        return x if argument(node, name) == 1 else new.op("Mul", x, argument(node, name))

    left, right = (
        new.transpose(operand(node, index), [1, 0] if argument(node, name) else [0, 1])
        for index, name in enumerate(("transA", "transB"))
    )
    product, bias = scaled(new.op("MatMul", left, right), "alpha"), optional_operand(node, 2)
    if bias is None or argument(node, "beta") == 0:
        return product
    return new.op("Add", product, scaled(bias, "beta"))


@rule("MatMul", mends="ranked_left_factor")
def rank_left_factor(node: ir.Node, new: Builder) -> Replacement:
    """Give a MatMul's left factor as many axes as its right one."""
    left, right = operand(node), operand(node, 1)
    sizes = (1,) * (rank(right) - rank(left)) + shape(left)
    return new.op("MatMul", new.reshape(left, sizes), right)
