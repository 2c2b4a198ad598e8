"""Constraints of a toolkit that takes a quantised model only as QLinear layers."""

from __future__ import annotations

import onnx_ir as ir

from ...irgraph.kinds import operators
from ...irgraph.query import is_constant, is_float, operands, producer, readers, shape
from ...rewrite.constraint import constraint

INTEGER_LAYERS = operators("""
    QLinearConv QLinearMatMul com.microsoft.QLinearAdd com.microsoft.QLinearLeakyRelu
    com.microsoft.QLinearMul com.microsoft.QLinearSigmoid
""")
_DEQUANTIZE = "Pass --dequantize to get a float graph and the trained ranges."


@constraint("QuantizeLinear", "DequantizeLinear", advice=_DEQUANTIZE, reads_consumers=True)
def no_quantiser_pairs(node: ir.Node) -> str | None:
    """A quantised model has QLinear layers, and no float layers between Q/DQ pairs."""
    if node.op_type == "QuantizeLinear":
        is_paired = bool(readers(node.outputs[0], "DequantizeLinear"))
    else:
        is_paired = is_constant(node.inputs[0]) or bool(producer(node.inputs[0], "QuantizeLinear"))
    return "it is in the Q/DQ style" if is_paired else None


@constraint(*sorted(INTEGER_LAYERS), "QuantizeLinear", "DequantizeLinear", advice=_DEQUANTIZE)
def per_tensor_scales(node: ir.Node) -> str | None:
    """A quantised tensor has one scale."""
    is_plain = all(set(shape(x)) <= {1} for x in operands(node)[1:] if is_float(x))
    return None if is_plain else "it has one for each channel"


@constraint("QLinearConv", advice=_DEQUANTIZE)
def max_integer_kernel(node: ir.Node, limit: int) -> str | None:
    """A QLinearConv, which is never split, has two axes of at most {limit} taps."""
    kernel = shape(node.inputs[3])[2:]
    is_fit = len(kernel) == 2 and max(kernel) <= limit
    return None if is_fit else f"its kernel is {'x'.join(map(str, kernel))}"
