"""A quantised convolution's bias, which a converter leaves in an Add of its own."""

from __future__ import annotations

import onnx_ir as ir

from ...irgraph.query import (
    constant,
    is_constant,
    operands,
    optional_operand,
    other_operand,
    producer,
    rank,
    shape,
    used_once,
)
from ...rewrite.rule import Builder, Replacement, rule


@rule("Add")
def restore_quantised_bias(node: ir.Node, new: Builder) -> Replacement:
    """Make stored integers that are added to each channel of a convolution its bias."""
    for x in operands(node):
        conv = producer(x, "Conv", "ConvTranspose")
        source = producer(other_operand(node, x), "DequantizeLinear")
        if conv is None or source is None or not all(map(is_constant, operands(source))):
            continue
        integers, *settings = operands(source)
        per_channel = (shape(x)[1], *[1] * (rank(x) - 2))
        is_bias = shape(integers) in (per_channel, (1, *per_channel))
        if is_bias and used_once(x) and optional_operand(conv, 2) is None:
            axis = 0 if new.opset >= 13 else None
            bias = new.op("DequantizeLinear", constant(integers).ravel(), *settings, axis=axis)
            return new.like(conv, {2: bias})
    return None
