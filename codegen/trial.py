"""The tiny real compile that ends an install."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ..errors import ToolchainError
from ..rewrite.target import Target
from .backend import Backend
from .compiler import Compiler
from .request import Request


def try_toolchain(backend: Backend, target: Target, python: Path, log: Path) -> None:
    """Compile and simulate one Conv, and require the right result."""
    random = np.random.default_rng(0)
    weight = random.standard_normal((8, 8, 1, 1), np.float32)
    x = random.standard_normal((1, 8, 4, 4), np.float32)
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name in "xy"]
    conv = helper.make_node("Conv", ["x", "w"], ["y"], kernel_shape=[1, 1])
    weights = [numpy_helper.from_array(weight, "w")]
    graph = helper.make_graph([conv], "trial", ports[:1], ports[1:], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6)

    with Compiler(target, backend, python=python) as compiler:
        build = compiler.build(model, request=Request(feeds=[{"x": x}]), log=log)
    cause = build.cause or build.not_simulated
    if cause is None:
        expected = np.einsum("oc,nchw->nohw", weight[:, :, 0, 0], x)
        y = build.outputs[0]["y"]
        if y.shape != expected.shape or not np.allclose(y, expected, rtol=0, atol=0.05):
            cause = "its simulator gave the wrong result"
    if cause:
        raise ToolchainError(
            f"{backend.title} is installed but fails on a tiny model: {cause}. The log is {log}."
        )
