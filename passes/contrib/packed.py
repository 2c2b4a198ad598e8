"""onnxruntime's operators on weights of a few bits, which most of the hubs' q4 models have."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.builder import GraphBuilder
from ...irgraph.query import Array, argument, constant, operand, optional_operand, require
from ...rewrite.rule import Builder, Replacement
from .parts import contrib


def _unpacked(packed: Array, bits: int) -> Array:
    """The numbers in each row of bytes. A byte holds its first one in its lowest bits."""
    numbers: Array = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
    return numbers.reshape(*packed.shape[:-1], -1)


def _matrix(node: ir.Node) -> Array:
    inputs, outputs, size = (argument(node, name) for name in ("K", "N", "block_size"))
    bits, blocks = argument(node, "bits", 4), -(-inputs // size)
    require(bits in (2, 4, 8), "its weights do not have 2, 4 or 8 bits")
    whole = _unpacked(constant(node.inputs[1]).reshape(outputs, -1), bits)[:, :inputs]
    scales = constant(node.inputs[2]).reshape(outputs, blocks)
    zeros = np.full((outputs, blocks), 2 ** (bits - 1))
    if (given := optional_operand(node, 3)) is not None:
        zeros = constant(given).reshape(outputs, -1)
        zeros = _unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros
    order = optional_operand(node, 4)
    block = np.arange(inputs) // size if order is None else constant(order)[:inputs]
    real = (whole - zeros.astype(np.float32)[:, block]) * scales.astype(np.float32)[:, block]
    return np.asarray(real.T, scales.dtype)


def as_matmul(node: ir.Node, new: GraphBuilder) -> ir.Value:
    """What a MatMulNBits computes, with its weights in floats."""
    product, bias = new.op("MatMul", operand(node), _matrix(node)), optional_operand(node, 5)
    return product if bias is None else new.op("Add", product, bias)


@contrib("MatMulNBits")
def unpack_matmul(node: ir.Node, new: Builder) -> Replacement:
    """Write MatMulNBits as a MatMul by the weights that its bits stand for."""
    return as_matmul(node, new)


@contrib("GatherBlockQuantized")
def unpack_table(node: ir.Node, new: Builder) -> Replacement:
    """Write GatherBlockQuantized as a Gather from the table that its bits stand for."""
    table, scales, bits = (
        constant(node.inputs[0]),
        constant(node.inputs[2]),
        argument(node, "bits", 4),
    )
    axis, is_packed = argument(node, "quantize_axis", 1), table.dtype == np.uint8
    whole = _unpacked(table, bits) if is_packed else table
    zeros = np.full(scales.shape, 2 ** (bits - 1) if is_packed else 0)
    if (given := optional_operand(node, 3)) is not None:
        zeros = _unpacked(constant(given), bits) if is_packed else constant(given)
    block = np.arange(whole.shape[axis]) // argument(node, "block_size", 128)
    centred = whole.astype(np.float32) - zeros.astype(np.float32).take(block, axis)
    real = (centred * scales.astype(np.float32).take(block, axis)).astype(scales.dtype)
    return new.op(
        "Gather", new.constant(real), operand(node, 1), axis=argument(node, "gather_axis", 0)
    )
