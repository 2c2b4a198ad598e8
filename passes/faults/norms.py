"""Normalisation layers in the forms that a compiler fuses correctly, or leaves alone."""

from __future__ import annotations

import onnx_ir as ir

from ...irgraph.patterns import WrittenNorm, normalization_ending_at
from ...irgraph.query import (
    Shape,
    argument,
    is_constant,
    is_op,
    operand,
    other_operand,
    producer,
    scalar,
    shape,
    sole_reader,
)
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from .layer_norm import as_rows, no_bare_norm_of_maps


def _without_leading_ones(sizes: Shape) -> Shape:
    return sizes[next((axis for axis, size in enumerate(sizes) if size != 1), len(sizes)) :]


def _gain_shapes(norm: WrittenNorm) -> list[Shape]:
    """The shapes of the constant gain and bias that follow, without their leading ones."""
    found, value = [], norm.nodes[-1].outputs[0]
    for op_type in ("Mul", "Add"):
        node = sole_reader(value, op_type)
        if node is not None and is_constant(factor := other_operand(node, value)):
            found.append(_without_leading_ones(shape(factor)))
            value = node.outputs[0]
    return found


def _has_odd_gain(norm: WrittenNorm) -> bool:
    spanned = _without_leading_ones(shape(norm.x)[norm.axes[0] :])
    return any(sizes != spanned for sizes in _gain_shapes(norm))


@constraint("Div", reads_consumers=True)
def norm_gain_fits(node: ir.Node) -> str | None:
    """The gain and bias after a written-out LayerNorm have the shape that it normalises."""
    norm = normalization_ending_at(node)
    if norm is None or not norm.is_over_last_axes or not _has_odd_gain(norm):
        return None
    is_instance_norm = norm.axes == [2, 3] and all(s[1:] == (1, 1) for s in _gain_shapes(norm))
    return None if is_instance_norm else f"they have the shapes {_gain_shapes(norm)}"


@rule("Div", mends=(norm_gain_fits, no_bare_norm_of_maps))
def part_norm_from_gain(node: ir.Node, new: Builder) -> Replacement:
    """Normalise a reshaped tensor, so that a Reshape keeps the gain out of the fused layer."""
    norm = normalization_ending_at(node)
    if norm is None:
        return None
    rows = as_rows(norm.x, norm.axes[0], new)
    centred = new.op("Sub", rows, new.reduce("ReduceMean", rows, [-1]))
    variance = new.reduce("ReduceMean", new.op("Pow", centred, 2.0), [-1])
    deviation = new.op("Sqrt", new.op("Add", variance, norm.epsilon))
    return new.reshape(new.op("Div", centred, deviation), shape(node.outputs[0]))


@constraint("Div", reads_consumers=True)
def fusable_norm(node: ir.Node) -> str | None:
    """A written-out norm that squares by Pow is fused, so it is a LayerNorm that the chip has."""
    norm = normalization_ending_at(node)
    if norm is None or not is_op(norm.square, "Pow"):
        return None
    if argument(norm.nodes[0], "axes") == [1]:
        return "it normalises the channels"
    if norm.is_over_last_axes and not 1 <= norm.axes[0] <= 3:
        return f"it starts at axis {norm.axes[0]}"
    if norm.is_over_last_axes and () in _gain_shapes(norm):
        return "its gain or bias is one number"
    return None


@rule("Div", mends=fusable_norm)
def square_by_multiplying(node: ir.Node, new: Builder) -> Replacement:
    """Square by Mul in a written-out norm, which keeps the compiler from fusing it."""
    norm = normalization_ending_at(node)
    if norm is None:
        return None
    centred = operand(norm.square)
    return {norm.square.outputs[0]: new.op("Mul", centred, centred)}


def inverted_root(value: ir.Value | None) -> ir.Value | None:
    """The root, if `value` is 1 / Sqrt(mean + epsilon)."""
    inverse = producer(value, "Reciprocal", "Div")
    if inverse is None or (is_op(inverse, "Div") and scalar(inverse.inputs[0]) != 1):
        return None
    root = producer(inverse.inputs[-1], "Sqrt")
    add = None if root is None else producer(root.inputs[0], "Add")
    is_of_mean = add is not None and any(producer(term, "ReduceMean") for term in add.inputs)
    return inverse.inputs[-1] if is_of_mean else None


@constraint("Mul")
def rms_norm_divides(node: ir.Node) -> str | None:
    """A written-out RMSNorm divides by its root."""
    if any(map(is_constant, node.inputs)) or not any(map(inverted_root, node.inputs)):
        return None
    return "it multiplies by the reciprocal"


@rule("Mul", mends=rms_norm_divides)
def divide_by_root(node: ir.Node, new: Builder) -> Replacement:
    """Divide by a norm's root, where the graph multiplies by its reciprocal."""
    for index in (1, 0):
        if (root := inverted_root(node.inputs[index])) is not None:
            if (source := root.producer()) is not None:
                new.relies_on(source)  # A root is never negative.
            return new.op("Div", operand(node, 1 - index), root)
    return None
