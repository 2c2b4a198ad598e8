"""Faults with no exact way round. npuopt names the nodes, and says what to do."""

from __future__ import annotations

import math

import onnx_ir as ir

from ...irgraph.kinds import QUANTISERS, RESHAPES
from ...irgraph.query import (
    axis_of,
    dtype,
    is_constant,
    is_op,
    operands,
    rank,
    readers,
    shape,
    used_outputs,
)
from ...irgraph.views import softmax_axes
from ...rewrite.advice import ON_HOST
from ...rewrite.constraint import constraint

_UNKNOWN_TYPES = (ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)


@constraint(advice=ON_HOST, reads_consumers=True)
def max_reshaped_output(node: ir.Node, limit: int) -> str | None:
    """An output that is reshaped, or is no 4-D map, has at most {limit} elements."""
    outputs = [x for x in node.outputs if x.is_graph_output()]
    counts = [math.prod(shape(x)) for x in outputs if rank(x) != 4 or is_op(node, *RESHAPES)]
    return f"it has {max(counts):,}" if max(counts, default=0) > limit else None


@constraint("Softmax", advice=ON_HOST)
def max_softmax_classes(node: ir.Node, limit: int) -> str | None:
    """A Softmax chooses among at most {limit} classes."""
    count = math.prod(shape(node.inputs[0])[axis] for axis in softmax_axes(node))
    return f"it has {count:,}" if count > limit else None


def _is_quantised(node: ir.Node) -> bool:
    """Whether the node only moves integers on their way to a DequantizeLinear."""
    if not is_op(node, "Concat", "Transpose", *RESHAPES):
        return is_op(node, "DequantizeLinear")
    after = readers(node.outputs[0])
    return bool(after) and all(map(_is_quantised, after))


@constraint(
    reads_consumers=True,
    advice="Export the model with float inputs and outputs: the runtime converts 8-bit pictures"
    " itself.",
)
def no_short_integers(node: ir.Node) -> str | None:
    """No tensor is uint8, int16 or uint16, unless it is quantised."""
    for value in () if node.op_type in QUANTISERS else (*operands(node), *used_outputs(node)):
        if value.dtype in _UNKNOWN_TYPES and not is_constant(value) and not _is_quantised(node):
            return f"{value.name} is {dtype(value)}"
    return None


@constraint("Atanh", "Cos", "Sin", advice=f"{ON_HOST} For FP32, pass --limit no_half_sine=off.")
def no_half_sine(node: ir.Node) -> str | None:
    """There is no Sin, Cos or Atanh in FP16."""
    return "it is one"


@constraint("InstanceNormalization", "LayerNormalization", advice=ON_HOST)
def max_normalised_together(node: ir.Node, limit: int) -> str | None:
    """A norm takes its mean over at most {limit} elements."""
    first = axis_of(node) if is_op(node, "LayerNormalization") else 2
    count = math.prod(shape(node.inputs[0])[first:])
    return f"it takes {count:,}" if count > limit else None


@constraint("InstanceNormalization", advice=ON_HOST)
def max_deep_norm_map(node: ir.Node, limit: int) -> str | None:
    """An InstanceNormalization of over 12 channels has at most {limit} pixels."""
    _, channels, *sides = shape(node.inputs[0])
    is_hit = len(sides) == 2 and channels > 12 and math.prod(sides) > limit
    return f"it has {math.prod(sides):,}" if is_hit else None
