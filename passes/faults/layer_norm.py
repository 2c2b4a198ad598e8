"""LayerNormalization over the axes that a compiler's own layer handles."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.patterns import normalization_ending_at
from ...irgraph.query import (
    argument,
    axis_of,
    constant,
    dtype,
    is_constant,
    is_op,
    operand,
    operands,
    optional_operand,
    require,
    shape,
    sole_reader,
    used_outputs,
)
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule


def as_rows(x: ir.Value, axis: int, new: Builder) -> ir.Value:
    """`x` with everything from `axis` on as its last axis, in a shape that it does not have."""
    sizes = shape(x)
    rows = (1, math.prod(sizes[:axis]), math.prod(sizes[axis:]))
    return new.reshape(x, (1, *rows) if rows == sizes else rows)


def _is_bare(norm: ir.Node) -> bool:
    gain, *bias = map(constant, operands(norm)[1:])
    return bool((gain == 1).all()) and not any(each.any() for each in bias)


@constraint("LayerNormalization", "Div", reads_consumers=True)
def no_bare_norm_of_maps(node: ir.Node) -> str | None:
    """A LayerNorm over a fourth axis has a gain or a bias, or INT8 layers cannot read it."""
    if is_op(node, "LayerNormalization"):
        return "it has neither" if axis_of(node) == 3 and _is_bare(node) else None
    norm = normalization_ending_at(node)
    if norm is None or not (norm.is_over_last_axes and is_op(norm.square, "Pow")):
        return None
    after = sole_reader(node.outputs[0], "Mul")
    has_gain = after is not None and any(x.const_value is not None for x in operands(after))
    return "it has no gain" if norm.axes[0] == 3 and not has_gain else None


@constraint("LayerNormalization")
def plain_layer_norm(node: ir.Node) -> str | None:
    """LayerNormalization spans one axis, the second to fourth, with a gain for each element."""
    axis, sizes = axis_of(node), shape(node.inputs[0])
    if not 1 <= axis <= 3 or sum(size > 1 for size in sizes[axis:]) > 1:
        return f"it starts at axis {axis} of {list(sizes)}"
    for factor in filter(None, node.inputs[1:]):
        if shape(factor) != sizes[axis:]:
            return f"its gain or bias has the shape {list(shape(factor))}"
    return None


@rule("LayerNormalization", mends=(plain_layer_norm, no_bare_norm_of_maps))
def normalise_rows(node: ir.Node, new: Builder) -> Replacement:
    """Reshape the input of a LayerNormalization so that it spans the last of a few axes."""
    require(used_outputs(node) == [node.outputs[0]], "its statistics are read")
    x, axis = operand(node), axis_of(node)
    rows, spanned = as_rows(x, axis, new), shape(x)[axis:]
    gain, bias = operand(node, 1), optional_operand(node, 2)
    factors = [gain] if bias is None else [gain, bias]
    settings = {"axis": -1, "epsilon": argument(node, "epsilon")}
    if all(is_constant(factor) and shape(factor) == spanned for factor in factors):
        flat = [constant(factor).ravel() for factor in factors]
        return new.reshape(new.op(node.op_type, rows, *flat, **settings), shape(x))
    ones = np.ones(math.prod(spanned), dtype(x))
    normal = new.reshape(new.op(node.op_type, rows, ones, 0 * ones, **settings), shape(x))
    scaled = new.op("Mul", normal, gain)
    return scaled if bias is None else new.op("Add", scaled, bias)
