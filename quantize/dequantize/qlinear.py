"""Operators that compute on integers, written out as float operators between DQ and Q nodes."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from ...irgraph.edit import Splicer
from ...irgraph.query import Declined, operand, optional_operand
from ...passes.contrib.packed import as_matmul
from .constants import Constants
from .scales import cannot

# The float operator, and how many (tensor, scale, zero point) triples lead the inputs.
_PLAIN = {
    "QLinearAdd": ("Add", 2),
    "QLinearMul": ("Mul", 2),
    "QLinearSigmoid": ("Sigmoid", 1),
    "QLinearLeakyRelu": ("LeakyRelu", 1),
    "QLinearAveragePool": ("AveragePool", 1),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", 1),
}
_DYNAMIC_READERS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}


def expand(model: ir.Model, new: Splicer) -> None:
    constants = Constants(model)
    for node in list(model.graph.all_nodes()):
        new.anchor = node
        if node.domain not in ("", "com.microsoft"):
            continue
        if node.op_type == "DynamicQuantizeLinear":
            _dynamic(node, new, constants)
        elif node.op_type == "MatMulNBits":
            try:
                new.replace(node.outputs[0], as_matmul(node, new))
            except Declined as reason:
                raise cannot(node, str(reason)) from None
        elif node.op_type.startswith("QLinear") or node.op_type == "QGemm":
            new.replace(node.outputs[0], _Expansion(node, new, constants).result())
        elif node.domain and node.op_type.startswith(("DynamicQuant", "MatMulInteger", "QAtt")):
            raise cannot(node, "onnxruntime fused it, and it has no float form here")


class _Expansion:
    def __init__(self, node: ir.Node, new: Splicer, constants: Constants) -> None:
        self.node, self.new, self.constants = node, new, constants
        self.settings: dict[str, Any] = dict(node.attributes)
        layout = self.settings.pop("channels_last", None)
        if layout is not None and layout.value:
            raise cannot(node, "onnxruntime moved its channels last when it optimised the model")

    def read(self, index: int, axis: int = 1) -> ir.Value:
        # In the form of opset 13, whatever the model's is: the node is soon gone again.
        inputs = self.node.inputs[index : index + 3]
        return self.new.adopt(ir.node("DequantizeLinear", inputs, {"axis": axis}, version=13))[0]

    def write(self, result: ir.Value, index: int) -> ir.Value:
        if optional_operand(self.node, index) is None:
            return result  # QGemm can return floats.
        scale, zero = operand(self.node, index), optional_operand(self.node, index + 1)
        if zero is None:  # Then the result has the first input's type.
            first = optional_operand(self.node, 2) or operand(self.node)
            zero = self.new.constant(0, (first.dtype or ir.DataType.UINT8).numpy())
        return self.new.op("QuantizeLinear", result, scale, zero)

    def bias(self, index: int, factor: float = 1.0) -> list[ir.Value]:
        """An int32 bias, whose scale is the product of the data's and the weight's."""
        if optional_operand(self.node, index) is None:
            return []
        values = [operand(self.node, i) for i in (index, 1, 4)]
        if not all(map(self.constants.has, values)):
            raise cannot(self.node, "its bias or a scale is computed from the input")
        bias, data, weight = map(self.constants.get, values)
        real = bias.astype(np.float64) * data.reshape(()) * weight.reshape(-1) * factor
        return [self.new.constant(real, data.dtype)]

    def result(self) -> ir.Value:
        kind, new, settings = self.node.op_type, self.new, self.settings
        if kind in _PLAIN:
            op_type, count = _PLAIN[kind]
            inputs = [self.read(3 * index) for index in range(count)]
            return self.write(new.op(op_type, *inputs, **settings), 3 * count)
        if kind == "QLinearConv":
            inputs = [self.read(0), self.read(3, axis=0), *self.bias(8)]
            return self.write(new.op("Conv", *inputs, **settings), 6)
        if kind == "QLinearMatMul":
            return self.write(new.op("MatMul", self.read(0, -2), self.read(3, -1)), 6)
        if kind == "QGemm":
            by_row = self.node.attributes.get_int("transB", 0)
            bias = self.bias(6, self.node.attributes.get_float("alpha", 1.0))
            inputs = [self.read(0), self.read(3, axis=0 if by_row else 1)]
            if not bias and new.opset < 11:
                bias = [new.constant([0], np.float32)]
            return self.write(new.op("Gemm", *inputs, *bias, **settings), 7)
        if kind == "QLinearConcat":
            parts = [self.read(index) for index in range(2, len(self.node.inputs), 3)]
            return self.write(new.op("Concat", *parts, **settings), 0)
        if kind == "QLinearWhere":
            return self.write(new.op("Where", self.node.inputs[0], self.read(1), self.read(4)), 7)
        if kind == "QLinearSoftmax":
            return self.write(self.softmax(), 3)
        raise cannot(self.node, "it has no float form here")

    def softmax(self) -> ir.Value:
        """The node says which opset's meaning of `axis` it has, and that may not be the model's."""
        axis, opset = (self.node.attributes.get_int(n, d) for n, d in (("axis", -1), ("opset", 13)))
        if (opset < 13) != (self.new.opset < 13) and axis != -1:
            raise cannot(self.node, f"it follows opset {opset}, and the model {self.new.opset}")
        return self.new.op("Softmax", self.read(0), axis=axis)


def _dynamic(node: ir.Node, new: Splicer, constants: Constants) -> None:
    """Dynamic quantisation has no trained range: take the floats themselves, at a scale of 1."""
    integers, scale, zero = node.outputs
    source = operand(node)
    readers = dict.fromkeys(use.node for use in (*integers.uses(), *zero.uses()))
    if any(value.is_graph_output() for value in node.outputs):
        raise cannot(node, "its integers are an output of the model")
    for reader in readers:
        new.anchor = reader
        if reader.op_type == "DequantizeLinear" and list(reader.inputs) == list(node.outputs):
            new.replace(reader.outputs[0], source)
            continue
        if reader.op_type not in _DYNAMIC_READERS:
            raise cannot(node, f"{reader.op_type} reads its integers")
        if any(use.node.op_type != "Cast" for use in reader.outputs[0].uses()):
            raise cannot(reader, "its result is used as integers")
        inputs = [_centred(reader, index, new, constants) for index in (0, 1)]
        settings = dict(reader.attributes)
        result = new.op(_DYNAMIC_READERS[reader.op_type], *inputs, **settings)
        new.replace(reader.outputs[0], result)
        # Both operands may be dynamic; the second must not meet this reader again.
        for index in range(len(reader.inputs)):
            reader.replace_input_with(index, None)
    new.anchor = node
    new.replace(scale, new.constant(1, np.float32))


def _centred(reader: ir.Node, index: int, new: Splicer, constants: Constants) -> ir.Value:
    value, zero = operand(reader, index), optional_operand(reader, index + 2)
    source = value.producer()
    if source is not None and source.op_type == "DynamicQuantizeLinear":
        return operand(source)
    if not constants.has(value) or (zero is not None and not constants.has(zero)):
        raise cannot(reader, "an operand is neither a weight nor dynamically quantised")
    weight = constants.get(value).astype(np.float32)
    offset = np.zeros(()) if zero is None else constants.get(zero)
    if reader.op_type == "ConvInteger":
        offset = offset.reshape(-1, *[1] * (weight.ndim - 1))
    return new.constant(weight - offset, np.float32)
