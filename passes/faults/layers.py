"""Single nodes, respelled so that a compiler's importer reads them as the standard does."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ...irgraph.intervals import interval
from ...irgraph.kinds import RESHAPES
from ...irgraph.query import (
    argument,
    attribute_key,
    constant,
    dtype,
    is_constant,
    is_float,
    is_op,
    operand,
    operands,
    optional_operand,
    producer,
    rank,
    readers,
    shape,
    use_count,
    used_once,
)
from ...irgraph.schemas import signature_of
from ...irgraph.steps import rounding_matters
from ...irgraph.views import Conv, permutation, reduced_axes, softmax_axes
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from .caps import cap_is_kept
from .operands import stored_factors


def _defaults(node: ir.Node) -> dict[str, Any]:
    """The standard's defaults, with those that it gives only in words."""
    known = signature_of(node)
    found = dict(known.defaults) if known else {}
    if is_op(node, "MaxPool", "AveragePool"):
        return {"strides": [1] * len(argument(node, "kernel_shape"))}
    if is_op(node, "ReduceMax") and known and "axes" in known.attributes:
        return {"axes": reduced_axes(node)}
    if is_op(node, "ConvTranspose"):
        return {"kernel_shape": Conv.of(node).kernel}
    return {"perm": permutation(node)} if is_op(node, "Transpose") else found


def is_omitted(node: ir.Node, name: str) -> bool:
    """Whether the node's opset has this attribute or input, and the node does not give it."""
    known = signature_of(node)
    if known is not None and name in known.inputs:
        return optional_operand(node, known.inputs.index(name)) is None
    return known is not None and name in known.attributes and name not in node.attributes


@constraint()
def stated_defaults(node: ir.Node, *, settings: Mapping[str, str]) -> str | None:
    """Settings whose default the compiler gets wrong are written out."""
    missing = [name for name in settings[node.op_type].split() if is_omitted(node, name)]
    return f"it leaves out {' and '.join(missing)}" if missing else None


@rule(mends=stated_defaults)
def state_defaults(node: ir.Node, new: Builder) -> Replacement:
    """Write out the settings that a node leaves to their defaults."""
    omitted = {name: value for name, value in _defaults(node).items() if is_omitted(node, name)}
    return new.like(node, **omitted) if omitted else None


def silu_product(sigmoid: ir.Node) -> ir.Node | None:
    """The Mul of this Sigmoid's result by its input."""
    products = readers(sigmoid.outputs[0], "Mul") if is_op(sigmoid, "Sigmoid") else []
    return next((mul for mul in products if sigmoid.inputs[0] in mul.inputs), None)


@constraint("Sigmoid", reads_consumers=True)
def unshared_silu_gate(node: ir.Node) -> str | None:
    """The Sigmoid in x * Sigmoid(x) has no other reader."""
    return "it has one" if silu_product(node) and not used_once(node.outputs[0]) else None


def _are_equal(a: ir.Value | None, b: ir.Value | None) -> bool:
    return a is b or (
        is_constant(a) and is_constant(b) and np.array_equal(constant(a), constant(b))
    )


def _has_twin(node: ir.Node | None) -> bool:
    """Whether another node computes the same. The compiler's importer would merge the two."""
    return node is not None and any(
        twin is not node
        and twin.graph is node.graph
        and attribute_key(twin) == attribute_key(node)
        and len(twin.inputs) == len(node.inputs)
        and all(map(_are_equal, twin.inputs, node.inputs))
        for x in operands(node)
        if not is_constant(x)
        for twin in readers(x, node.op_type)
    )


@constraint("Sigmoid", "Tanh", "Sqrt", "Log")
def unshared_curve_input(node: ir.Node) -> str | None:
    """Sigmoid, Tanh, Sqrt and Log overwrite their input, so nothing else reads it."""
    if silu_product(node) is not None and used_once(node.outputs[0]):
        return None
    x = operand(node)
    while used_once(x) and (reshape := producer(x, *RESHAPES)) is not None:
        x = operand(reshape)
    # The old readers of what a proposal reads may be those that it replaces.
    is_shared = use_count(x) > 1 and (node.graph is not None or x.graph is None)
    is_shared = is_shared or (node.graph is not None and _has_twin(x.producer()))
    return "its input has another reader" if is_shared and not is_constant(x) else None


@rule(mends=(unshared_curve_input, unshared_silu_gate, cap_is_kept))
def copy_curve_input(node: ir.Node, new: Builder) -> Replacement:
    """Give a node a copy of its input, by LeakyRelus that cancel, which compilers keep."""
    x = operand(node)
    # Equal copies would be merged, and so be shared again.
    taken = {argument(other, "alpha") for other in readers(x, "LeakyRelu")}
    slope = next(2.0**-power for power in itertools.count() if 2.0**-power not in taken)
    copy = new.op("LeakyRelu", x, alpha=slope)
    return new.like(node, {0: copy if slope == 1 else new.op("LeakyRelu", copy, alpha=1 / slope)})


@constraint("PRelu")
def per_channel_prelu(node: ir.Node) -> str | None:
    """PRelu has one slope, or one for each channel."""
    sizes = (1,) * (rank(node.inputs[0]) - rank(node.inputs[1])) + shape(node.inputs[1])
    varying = [axis for axis, size in enumerate(sizes) if size > 1]
    return f"its slope varies along axes {varying}" if set(varying) - {1} else None


@rule("PRelu", mends=(per_channel_prelu, stored_factors))
def prelu_by_halves(node: ir.Node, new: Builder) -> Replacement:
    """Write PRelu as the positive part of its input, plus the slope times the negative part."""
    x, slope = operand(node), operand(node, 1)
    return new.op("Add", new.op("Relu", x), new.op("Mul", new.op("Min", x, 0.0), slope))


def _is_whole(x: ir.Value) -> bool:
    product = producer(x, "Mul")
    return interval(x).is_whole or all(
        producer(f, "Floor", "Sign") for f in (product.inputs if product else [x])
    )


@constraint("Cast")
def whole_before_cast(node: ir.Node) -> str | None:
    """A Cast to integers may be dropped, so it is given whole numbers."""
    x = operand(node)
    if is_float(x) and dtype(node.outputs[0]).kind in "iu" and not _is_whole(x):
        return "it has to drop a fraction"
    return None


@rule("Cast", mends=whole_before_cast)
def truncate_before_cast(node: ir.Node, new: Builder) -> Replacement:
    """Round towards zero before a Cast to integers."""
    x = operand(node)
    x = new.cast(x, ir.DataType.FLOAT) if dtype(x).itemsize < 4 else x
    if interval(x).low >= 0:
        return new.like(node, {0: new.op("Floor", x)})
    return new.like(node, {0: new.op("Mul", new.op("Sign", x), new.op("Floor", new.op("Abs", x)))})


@constraint("ReduceMean", "ReduceSum")
def batch_reduced_alone(node: ir.Node) -> str | None:
    """A sum or mean over the first of three or more axes is over that axis alone."""
    axes = reduced_axes(node)
    is_mixed = len(axes) > 1 and axes[0] == 0 and rank(node.inputs[0]) > 2
    return f"it is over axes {axes}" if is_mixed else None


@rule("ReduceMean", "ReduceSum", mends=batch_reduced_alone)
def reduce_batch_last(node: ir.Node, new: Builder) -> Replacement:
    """Reduce the other axes first, and then the first one.

    A mean of means rounds twice. Where that matters, the reduced axes become one last axis.
    """
    x, axes = operand(node), reduced_axes(node)
    if shape(x)[0] != 1 and (not is_float(x) or rounding_matters(node.outputs[0])):
        moved = new.transpose(x, [axis for axis in range(len(shape(x))) if axis not in axes] + axes)
        rows = new.reshape(
            moved, (math.prod(shape(node.outputs[0])), math.prod(shape(x)[a] for a in axes))
        )
        return new.reshape(new.reduce(node.op_type, rows, [1]), shape(node.outputs[0]))
    y = new.reduce(node.op_type, x, axes[1:])
    y = new.reduce(node.op_type, y, [0] if shape(y)[0] != 1 else [])
    return new.reshape(y, shape(node.outputs[0]))


@constraint("Where")
def no_lone_where(node: ir.Node) -> str | None:
    """A Where chooses more than one element."""
    return "it chooses one" if set(shape(node.outputs[0])) == {1} else None


@rule("Where", mends=no_lone_where)
def choose_twice(node: ir.Node, new: Builder) -> Replacement:
    """Make a Where of one element choose between pairs, and keep the first of its result."""
    mask, x, y = (new.reshape(operand(node, index), (1, 1)) for index in range(3))
    pair = new.op("Where", mask, new.concat([x, x], 1), new.concat([y, y], 1))
    return new.reshape(new.slice(pair, {1: range(1)}), shape(node.outputs[0]))


@constraint("Softmax")
def softmax_has_choice(node: ir.Node) -> str | None:
    """A Softmax spans more than one element."""
    sizes = shape(node.inputs[0])
    return "it spans one" if all(sizes[axis] == 1 for axis in softmax_axes(node)) else None


@rule("Softmax", mends=softmax_has_choice)
def lone_softmax_is_one(node: ir.Node, new: Builder) -> Replacement:
    """Replace the Softmax of a single element by ones."""
    return new.constant(np.ones(shape(node.inputs[0])), dtype(node.inputs[0]))
