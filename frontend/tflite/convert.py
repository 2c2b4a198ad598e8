"""Converts a TFLite file with tf2onnx, and records what LiteRT computes from it.

It runs under the converter's own Python, without npuopt: `python convert.py MODEL FOLDER`.
FOLDER gets model.onnx, checked.onnx (the same, with more outputs), probes.npz and
dequantised.json, or else failure.txt with the words that follow the file's name.
"""

from __future__ import annotations

import copy
import json
import math
import struct
import sys
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools import flatbuffer_utils

OPSET = 17
# The size of each, and its runs. Of hundreds of coordinates, one run leaves some still by chance.
NUDGES = {"fine": (1e-5, 4), "coarse": (2e-3, 1)}
Operator = schema.BuiltinOperator


class RefusedError(Exception):
    """Carries the words that follow the file's name."""


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")


def kind_of(model: Any, operator: Any) -> str:
    code = model.operatorCodes[operator.opcodeIndex]
    if code.customCode:
        return str(code.customCode.decode())
    return str(flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex))


def opcode(model: Any, builtin: int) -> int:
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = builtin
    model.operatorCodes.append(code)
    return len(model.operatorCodes) - 1


def add_tensor(graph: Any, name: bytes, kind: int, shape: Any, buffer: int = 0) -> int:
    tensor = schema.TensorT()
    tensor.name, tensor.type, tensor.shape, tensor.buffer = name, kind, list(shape), buffer
    graph.tensors.append(tensor)
    return len(graph.tensors) - 1


def add_buffer(model: Any, data: Any) -> int:
    buffer = schema.BufferT()
    buffer.data = np.frombuffer(data.tobytes(), np.uint8)
    model.buffers.append(buffer)
    return len(model.buffers) - 1


def packed(model: Any) -> bytes:
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def name_tensors(model: Any) -> None:
    """TFLite tells tensors apart by number, and tf2onnx by name. Ports get the first choice."""
    for number, graph in enumerate(model.subgraphs):
        graph.name = graph.name or b"graph%d" % number
        taken: set[bytes] = set()
        for index in dict.fromkeys([*graph.inputs, *graph.outputs, *range(len(graph.tensors))]):
            tensor = graph.tensors[index]
            tensor.name = tensor.name or b"tensor"
            while tensor.name in taken:
                tensor.name += b"_%d" % index
            taken.add(tensor.name)


def dequantise_outputs(model: Any) -> list[str]:
    """Have quantised outputs give real numbers, as a chip's runtime does. Returns their names."""
    graph, names = model.subgraphs[0], []
    graph.outputs = list(graph.outputs)
    for place, index in enumerate(graph.outputs):
        tensor = graph.tensors[index]
        has_scale = tensor.quantization is not None and np.any(tensor.quantization.scale)
        if has_scale and tensor.type != schema.TensorType.FLOAT32:
            real = add_tensor(graph, tensor.name, schema.TensorType.FLOAT32, tensor.shape)
            graph.tensors[real].shapeSignature = tensor.shapeSignature
            operator = schema.OperatorT()
            operator.opcodeIndex = opcode(model, Operator.DEQUANTIZE)
            operator.inputs, operator.outputs = [index], [real]
            graph.operators.append(operator)
            graph.outputs[place] = real
            names.append(tensor.name.decode())
    return names


def expose_logits(model: Any) -> None:
    """Make outputs of the logits too: on noise, a mask or a score is 0 whatever computed it."""
    graph = model.subgraphs[0]
    for each in graph.operators:
        if kind_of(model, each) in ("LOGISTIC", "SOFTMAX") and each.outputs[0] in graph.outputs:
            logits = each.inputs[0]
            is_float = graph.tensors[logits].type == schema.TensorType.FLOAT32
            if is_float and logits not in (*graph.inputs, *graph.outputs):
                graph.outputs.append(logits)


def store_densely(model: Any) -> None:
    """Have LiteRT unpack the sparse weights of a pruned model."""
    graph = model.subgraphs[0]
    unpacking = [each for each in graph.operators if kind_of(model, each) == "DENSIFY"]
    if not unpacking:
        return
    alone, part = copy.copy(model), copy.copy(graph)
    part.operators, part.inputs = unpacking, []
    part.outputs = [each.outputs[0] for each in unpacking]
    alone.subgraphs, alone.signatureDefs = [part], None
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    runtime = Interpreter(model_content=packed(alone), experimental_op_resolver_type=plain)
    runtime.allocate_tensors()
    runtime.invoke()
    for each in unpacking:
        sparse, dense = graph.tensors[each.inputs[0]], graph.tensors[each.outputs[0]]
        sparse.buffer = dense.buffer = add_buffer(model, runtime.get_tensor(each.outputs[0]))
        sparse.sparsity = None
        graph.operators.remove(each)


def as_transpose_conv(model: Any, graph: Any, operator: Any) -> None:
    """Write MediaPipe's Convolution2DTransposeBias as TFLite's own operator."""
    # Its options are the C struct TfLiteTransposeConvParams, in which 1 is SAME.
    padding, stride_w, stride_h = struct.unpack_from("<3i", bytes(operator.customOptions))
    options = schema.TransposeConvOptionsT()
    options.padding = schema.Padding.SAME if padding == 1 else schema.Padding.VALID
    options.strideW, options.strideH = stride_w, stride_h
    result = graph.tensors[operator.outputs[0]]
    sizes = add_buffer(model, np.array(result.shape, np.int32))
    shape = add_tensor(graph, result.name + b"/shape", schema.TensorType.INT32, [4], sizes)
    x, weight, bias = operator.inputs
    operator.inputs, operator.customOptions = [shape, weight, x, bias], None
    operator.opcodeIndex = opcode(model, Operator.TRANSPOSE_CONV)
    operator.builtinOptionsType = schema.BuiltinOptions.TransposeConvOptions
    operator.builtinOptions = options


def add_bias_after(model: Any, graph: Any, operator: Any) -> None:
    """tf2onnx would drop a TRANSPOSE_CONV's bias."""
    result = graph.tensors[operator.outputs[0]]
    bare = add_tensor(graph, result.name + b"/bare", schema.TensorType.FLOAT32, result.shape)
    add = schema.OperatorT()
    add.opcodeIndex = opcode(model, Operator.ADD)
    add.inputs, add.outputs = [bare, operator.inputs[3]], operator.outputs
    add.builtinOptionsType, add.builtinOptions = (
        schema.BuiltinOptions.AddOptions,
        schema.AddOptionsT(),
    )
    add.builtinOptions.fusedActivationFunction = operator.builtinOptions.fusedActivationFunction
    operator.builtinOptions.fusedActivationFunction = schema.ActivationFunctionType.NONE
    operator.inputs, operator.outputs = list(operator.inputs[:3]), [bare]
    graph.operators.insert(graph.operators.index(operator) + 1, add)


def respell(model: Any) -> None:
    """Replace what tf2onnx lacks or misreads."""
    store_densely(model)
    for graph in model.subgraphs:
        for operator in list(graph.operators):
            if kind_of(model, operator) == "Convolution2DTransposeBias":
                as_transpose_conv(model, graph, operator)
            if (
                kind_of(model, operator) == "TRANSPOSE_CONV"
                and max(operator.inputs[3:], default=-1) >= 0
            ):
                add_bias_after(model, graph, operator)


def teach_activations() -> None:
    """Give tf2onnx the activations that are newer than it."""
    from tf2onnx.handler import tfl_op

    def respelled(graph: Any, node: Any, steps: list[tuple[Any, ...]]) -> None:
        """Each step is an operator and its other inputs: numbers, or None for the node's own."""
        x = last = node.input[0]
        for index, (op_type, *others) in enumerate(steps):
            name = f"{node.name}/{index}"
            inputs = [
                x
                if other is None
                else graph.make_const(f"{name}/{at}", np.float32(other)).output[0]
                for at, other in enumerate(others)
            ]
            last = graph.make_node(op_type, [last, *inputs], name=name).output[0]
        node.type = "Identity"
        node.attr.clear()
        graph.replace_inputs(node, [last])

    class Activation:
        @classmethod
        def version_11(cls, graph: Any, node: Any, **unused: Any) -> None:
            gate: list[tuple[Any, ...]] = [("Div", math.sqrt(2)), ("Erf",)]
            if node.get_attr_value("approximate", 0):
                cubic = [("Mul", None), ("Mul", None), ("Mul", 0.044715), ("Add", None)]
                gate = [*cubic, ("Mul", math.sqrt(2 / math.pi)), ("Tanh",)]
            forms: dict[str, list[tuple[Any, ...]]] = {
                "TFL_GELU": [*gate, ("Add", 1), ("Mul", None), ("Mul", 0.5)],
                "TFL_RELU_0_TO_1": [("Clip", 0, 1)],
                "TFL_RELU_N1_TO_1": [("Clip", -1, 1)],
            }
            respelled(graph, node, forms[node.type])

    tfl_op(["TFL_GELU", "TFL_RELU_0_TO_1", "TFL_RELU_N1_TO_1"])(Activation)


def draw(port: dict[str, Any], dice: Any, signed: bool) -> Any:
    kind = np.dtype(port["dtype"])
    if kind.kind == "f":
        return (dice.standard_normal if signed else dice.random)(port["shape"]).astype(kind)
    if kind.kind in "iu" and kind.itemsize <= 2:
        return dice.integers(np.iinfo(kind).min, np.iinfo(kind).max + 1, port["shape"], kind)
    return dice.integers(0, 2, port["shape"]).astype(kind)  # Indices, which must stay in range.


def nudged(x: Any, nudge: float, dice: Any) -> Any:
    """`x` moved by a rounding error. For 8 or 16 bits, that is one step on some elements."""
    if x.dtype.kind == "f":
        return (x * (1 + nudge * dice.standard_normal(x.shape))).astype(x.dtype)
    if x.dtype.kind in "iu" and x.itemsize <= 2:
        return x ^ (dice.random(x.shape) < 100 * nudge).astype(x.dtype)
    return x


def farthest(expected: Any, runs: Any) -> Any:
    """For each element, the run's value that has moved most."""
    if expected.dtype.kind != "f" or any(x.shape != expected.shape for x in runs):
        return runs[0]
    stack = np.stack(runs)
    return np.take_along_axis(stack, np.abs(stack - expected).argmax(axis=0)[None], 0)[0]


def probe(content: bytes) -> dict[str, Any]:
    """LiteRT's results on two inputs, under keys such as "0/expected/1": probe, kind and port."""
    runtime = Interpreter(model_content=content, num_threads=1)
    runtime.allocate_tensors()
    dice, arrays = np.random.default_rng(0), dict[str, Any]()

    def run(inputs: list[Any]) -> list[Any]:
        for port, x in zip(runtime.get_input_details(), inputs):
            runtime.set_tensor(port["index"], x)
        runtime.invoke()
        return [runtime.get_tensor(port["index"]) for port in runtime.get_output_details()]

    for number, signed in enumerate((False, True)):
        inputs = [np.asarray(draw(port, dice, signed)) for port in runtime.get_input_details()]
        found = {"input": inputs, "expected": run(inputs)}
        for name, (nudge, count) in NUDGES.items():
            runs = [run([np.asarray(nudged(x, nudge, dice)) for x in inputs]) for _ in range(count)]
            found[name] = list(map(farthest, found["expected"], zip(*runs)))
        arrays |= {f"{number}/{k}/{at}": x for k, xs in found.items() for at, x in enumerate(xs)}
    return arrays


def convert(file: Path, folder: Path) -> None:
    try:
        model = flatbuffer_utils.read_model_from_bytearray(bytearray(file.read_bytes()))
        kinds = {kind_of(model, each) for graph in model.subgraphs for each in graph.operators}
    except Exception as error:
        cause = first_line(error)
        raise RefusedError(f"is truncated or damaged ({cause}). Download it again.") from None
    if "edgetpu-custom-op" in kinds:
        raise RefusedError("is compiled for an Edge TPU. Give the file that it was compiled from.")
    count = len(model.subgraphs[0].outputs)
    name_tensors(model)
    (folder / "dequantised.json").write_text(json.dumps(dequantise_outputs(model)))
    name_tensors(model)
    expose_logits(model)
    try:
        np.savez(folder / "probes.npz", **probe(packed(model)))
    except (RuntimeError, ValueError) as error:
        raise RefusedError(
            f"does not run in LiteRT ({first_line(error)}), so no conversion can be checked."
            " Export it with TFLite's built-in operators alone."
        ) from None
    respell(model)
    plain = folder / "model.tflite"
    plain.write_bytes(packed(model))

    import tf2onnx

    teach_activations()
    converted, _ = tf2onnx.convert.from_tflite(str(plain), opset=OPSET)
    left = {node.op_type for node in converted.graph.node if node.op_type.startswith("TFL_")}
    if left:
        raise RefusedError(
            f"has {', '.join(sorted(x.removeprefix('TFL_') for x in left))}, which tf2onnx cannot"
            " convert. Export the original model to ONNX instead."
        )
    converted.graph.doc_string = ""  # It holds the scratch folder's path.
    (folder / "checked.onnx").write_bytes(converted.SerializeToString())
    del converted.graph.output[count:]
    (folder / "model.onnx").write_bytes(converted.SerializeToString())


def main(file: Path, folder: Path) -> None:
    try:
        convert(file, folder)
    except RefusedError as error:
        (folder / "failure.txt").write_text(str(error), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
