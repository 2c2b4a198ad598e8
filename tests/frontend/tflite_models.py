"""Writes small TFLite files into a folder. It runs under the converter's Python, for the schema."""

import struct
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

TYPES = {"float32": 0, "int32": 2, "uint8": 3}
dice = np.random.default_rng(0)


def make(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


class Writer:
    def __init__(self):
        self.graph = make("SubGraph", tensors=[], operators=[], inputs=[], outputs=[])
        self.model = make("Model", version=3, subgraphs=[self.graph], operatorCodes=[])
        self.model.buffers = [make("Buffer")]

    def tensor(self, shape, dtype="float32", grid=None, data=None):
        """All have one name, as in a file that was stripped."""
        self.model.buffers.append(make("Buffer"))
        if data is not None:
            self.model.buffers[-1].data = np.frombuffer(data.astype(dtype).tobytes(), np.uint8)
        fields = {"shape": shape, "type": TYPES[dtype], "buffer": len(self.model.buffers) - 1}
        scales = grid and make("QuantizationParameters", scale=[grid[0]], zeroPoint=[grid[1]])
        self.graph.tensors.append(make("Tensor", name=b"t", quantization=scales, **fields))
        return len(self.graph.tensors) - 1

    def add(self, name, inputs, result, options=None, custom=None):
        code = getattr(schema.BuiltinOperator, "CUSTOM" if custom else name)
        codes = {"builtinCode": code, "deprecatedBuiltinCode": min(code, 127), "version": 1}
        self.model.operatorCodes.append(make("OperatorCode", **codes, customCode=custom and name))
        operator = make("Operator", inputs=inputs, outputs=[result], customOptions=custom)
        operator.opcodeIndex = len(self.model.operatorCodes) - 1
        if options:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(
                schema.BuiltinOptions, type(options).__name__[:-1]
            )
        self.graph.operators.append(operator)
        return result

    def save(self, x, y, path):
        self.graph.inputs, self.graph.outputs = [x], [y]
        path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(self.model))


def segmenter(path, custom="Convolution2DTransposeBias"):
    new = Writer()
    x = new.tensor([1, 6, 5, 3])
    y = new.add("GELU", [x], new.tensor([1, 6, 5, 3]), make("GeluOptions"))
    weight = new.tensor([2, 3, 2, 3], data=dice.standard_normal(36))
    bias = new.tensor([2], data=np.array([1, -2]))
    settings = list(struct.pack("<3i", 1, 2, 3))
    y = new.add(custom, [y, weight, bias], new.tensor([1, 18, 10, 2]), custom=settings)
    new.save(x, new.add("LOGISTIC", [y], new.tensor([1, 18, 10, 2])), path)


def quantised(path):
    new = Writer()
    x = new.tensor([1, 8, 8, 3], "uint8", (1 / 128, 128))
    weight = new.tensor([4, 3, 3, 3], "uint8", (0.002, 120), dice.integers(0, 256, 108))
    bias = new.tensor([4], "int32", (0.002 / 128, 0), np.arange(4) * 5000)
    options = make("Conv2DOptions", strideW=1, strideH=1, fusedActivationFunction=3)
    y = new.add("CONV_2D", [x, weight, bias], new.tensor([1, 8, 8, 4], "uint8", (0.01, 0)), options)
    new.save(x, y, path)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    segmenter(folder / "segmenter.tflite")
    segmenter(folder / "custom.tflite", "TransformLandmarks")
    quantised(folder / "quantised.tflite")
