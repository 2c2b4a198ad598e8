"""Tiny models for the compiler tests."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

node = helper.make_node


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


def model_of(nodes, feeds, outputs, weights=None, opset=13):
    """Inputs take their types and shapes from `feeds`, and outputs from a run."""

    def port(name, array):
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, element, array.shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [port(*item) for item in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs)],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in (weights or {}).items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=7)
    results = run(model, feeds)
    del model.graph.output[:]
    model.graph.output.extend(port(name, results[name]) for name in outputs)
    return model


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds)))


def conv(source, weight, result, name="", size=1):
    return node("Conv", [source, weight], [result], name, kernel_shape=[size] * 2)


def small_net(channels_last=False):
    """Two Convs on a 3x12x12 image."""
    nodes = [
        conv("nchw" if channels_last else "x", "w1", "a", "/stem/Conv", 3),
        node("Relu", ["a"], ["b"], "/stem/Relu"),
        conv("b", "w2", "y", "/head/Conv"),
    ]
    if channels_last:
        nodes.insert(0, node("Transpose", ["x"], ["nchw"], perm=[0, 3, 1, 2]))
    x = normal(1, 12, 12, 3) if channels_last else normal(1, 3, 12, 12)
    weights = {"w1": normal(16, 3, 3, 3, seed=1) / 5, "w2": normal(8, 16, 1, 1, seed=2) / 4}
    return model_of(nodes, {"x": x}, ["y"], weights), {"x": x}


def between_convs(middle, weights=None, size=10, opset=13):
    """`middle` reads "a" and writes "b"."""
    x = normal(1, 16, size, size)
    ends = {"w1": normal(16, 16, 1, 1, seed=1) / 4, "w2": normal(16, 16, 1, 1, seed=2) / 4}
    nodes = [conv("x", "w1", "a"), *middle, conv("b", "w2", "y")]
    return model_of(nodes, {"x": x}, ["y"], ends | (weights or {}), opset), {"x": x}


def pictures(count, shape=(1, 3, 12, 12)):
    random = np.random.default_rng(7)
    return [{"x": random.integers(0, 256, shape).astype(np.float32)} for _ in range(count)]


def error(got, expected):
    assert got.shape == expected.shape
    gap = got.astype(np.float64) - expected
    return np.linalg.norm(gap) / np.linalg.norm(expected.astype(np.float64))
