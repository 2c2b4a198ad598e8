"""Chains of sound nodes that a compiler's own fusion rules crash on, or fuse into something else."""

from __future__ import annotations

import onnx_ir as ir

from ..irgraph.attention import attention_ending_at
from ..irgraph.kinds import RESHAPES
from ..irgraph.query import is_constant, is_op, operand, producer, rank, readers, shape
from .constraint import constraint


@constraint("Split", "Slice")
def four_axis_split(node: ir.Node) -> str | None:
    """The reshaped result of a 1x1 Conv is split as a 4-D tensor."""
    x = operand(node)
    reshape = producer(x, *RESHAPES)
    conv = None if reshape is None else producer(reshape.inputs[0], "Conv")
    if conv is None or rank(x) >= 4 or set(shape(conv.inputs[1])[2:]) != {1}:
        return None
    if is_op(node, "Slice") and len(readers(x, "Slice")) < 2:
        return None  # Only several Slices are merged into a Split.
    return f"its input has {rank(x)} axes"


@constraint("MatMul")
def plain_attention(node: ir.Node) -> str | None:
    """Attention is Softmax(Q x K) x V."""
    attention = attention_ending_at(node)
    if attention is None:
        return None
    if attention.side or attention.is_transposed:
        return "the weights are on the right" if attention.side else "the weights are transposed"
    if len(attention.batch) > 1 and sum(size > 1 for size in attention.batch) <= 1:
        return "rank"
    return None
