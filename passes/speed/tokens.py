"""Linear layers as Convs, for chips that multiply matrices one row at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from ...irgraph.query import (
    Array,
    Shape,
    is_constant,
    is_float,
    is_op,
    operand,
    rank,
    require,
    shape,
)
from ...rewrite.rule import Builder, Replacement, rule
from ..following import Forms, elementwise, follow
from ..fuse.layers import Dense, along_axis, scaled
from .costs import faster
from .layouts import Moves, rearranged

_FEWEST_ROWS = 8  # With fewer, reading the weights takes all the time in either form.
_MOST_AXES = 6


def _as_image(sizes: Shape) -> Shape:
    """Tokens as the batch, height and width of a map, with the features last."""
    if len(sizes) == 4:
        return sizes
    return (math.prod(sizes[:-2]), sizes[-2], 1, sizes[-1])


def _has_matrix(node: ir.Node) -> bool:
    weight = node.inputs[1]
    is_stored = is_constant(weight) and is_float(weight) and rank(weight) == 2
    return is_stored and not node.attributes.get_int("transA", 0)


def _as_conv(dense: Dense, x: ir.Value, new: Builder) -> ir.Value:
    weight = dense.matrix.T if dense.alpha == 1 else scaled(dense.matrix.T, dense.alpha)
    bias = along_axis(dense.bias, shape(dense.output), rank(dense.output) - 1)
    require(bias is not None, "its bias differs from row to row")
    return new.conv(x, weight[:, :, None, None], bias)


@rule("MatMul", "Gemm")
def tokens_to_conv(node: ir.Node, new: Builder) -> Replacement:
    """Write linear layers on tokens as 1x1 Convs, with one pair of Transposes round a whole MLP."""
    if not _has_matrix(node):
        return None
    dense, sizes = Dense.of(node), shape(node.inputs[0])
    require(math.prod(sizes[:-1]) >= _FEWEST_ROWS and sizes[-1], "it has few rows")
    grid = _as_image(sizes)[:-1]

    def to_map(data: Array) -> Array | None:
        if data.size == data.shape[-1]:
            return data.reshape(1, -1, 1, 1)
        is_whole = data.shape[:-1] == sizes[:-1]
        return data.reshape(*grid, -1).transpose(0, 3, 1, 2) if is_whole else None

    def step(reader: ir.Node, forms: Forms) -> Sequence[ir.Value] | None:
        if shape(reader.outputs[0])[:-1] != sizes[:-1]:
            return None
        if is_op(reader, "MatMul", "Gemm") and _has_matrix(reader):
            return [_as_conv(Dense.of(reader), forms[operand(reader)], new)]
        return elementwise(reader, forms, new, to_map)

    image = new.transpose(new.reshape(dense.x, (*grid, sizes[-1])), [0, 3, 1, 2])
    followed = follow(dense.output, _as_conv(dense, image, new), step)
    results = {
        old: new.reshape(new.transpose(value, [0, 2, 3, 1]), shape(old))
        for old, value in followed.exits.items()
    }
    return faster(results, new)


@rule("Transpose")
def merge_transposes_across_reshapes(node: ir.Node, new: Builder) -> Replacement:
    """Transpose once, or not at all, where Reshapes stand between two Transposes."""
    nodes = Moves.ending_at(node.outputs[0]).nodes
    transposes = [index for index, each in enumerate(nodes) if is_op(each, "Transpose")]
    if len(transposes) < 2:
        return None
    first = transposes[-2]
    chain = Moves(operand(nodes[first]), nodes[first:])
    runs = chain.runs()
    require(len(runs) <= _MOST_AXES, "one Transpose would have too many axes")
    return rearranged(chain.source, runs, shape(node.outputs[0]), new)
