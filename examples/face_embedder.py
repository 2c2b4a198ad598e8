"""Writes a small face embedder with random weights, in the form that PyTorch exports.

It has what stops such models on RK1808: unfolded BatchNorms, a 9x9 depthwise kernel, a flatten that
is driven by Shape, a Gemm, and an opset that is too new.

    python examples/face_embedder.py face_embedder.onnx
"""

import sys
from pathlib import Path

import numpy as np
import onnx

GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
face_embedder (float[batch, 3, 36, 36] face) => (float[batch, 64] embedding)
<int64[1] first = {0}, int64[1] rest = {-1}>
{
    stem = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (face, stem_w)
    stem_bn = BatchNormalization (stem, stem_gamma, stem_beta, stem_mean, stem_var)
    stem_out = PRelu (stem_bn, stem_slope)
    body = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (stem_out, body_w)
    body_bn = BatchNormalization (body, body_gamma, body_beta, body_mean, body_var)
    body_out = PRelu (body_bn, body_slope)
    pool = Conv <group = 32> (body_out, pool_w)
    pool_bn = BatchNormalization (pool, pool_gamma, pool_beta, pool_mean, pool_var)
    sizes = Shape (pool_bn)
    count = Gather (sizes, first)
    flat_shape = Concat <axis = 0> (count, rest)
    flat = Reshape (pool_bn, flat_shape)
    head = Gemm <transB = 1> (flat, head_w)
    embedding = BatchNormalization (head, head_gamma, head_beta, head_mean, head_var)
}
"""
WEIGHTS = {"stem": (16, 3, 3, 3), "body": (32, 16, 3, 3), "pool": (32, 1, 9, 9), "head": (64, 32)}


def face_embedder() -> onnx.ModelProto:
    model, random = onnx.parser.parse_model(GRAPH), np.random.default_rng(0)
    needed = {name for node in model.graph.node for name in node.input}
    for layer, shape in WEIGHTS.items():
        arrays = {
            "w": random.normal(0, np.prod(shape[1:]) ** -0.5, shape),
            "slope": random.uniform(0.1, 0.3, (shape[0], 1, 1)),
            **{name: random.uniform(0.5, 1.5, shape[0]) for name in ("gamma", "var")},
            **{name: random.normal(0, 0.2, shape[0]) for name in ("beta", "mean")},
        }
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(array.astype(np.float32), f"{layer}_{name}")
            for name, array in arrays.items()
            if f"{layer}_{name}" in needed
        )
    for node in model.graph.node:
        node.name = node.output[0]
    return model


if __name__ == "__main__":
    path = Path(sys.argv[1] if sys.argv[1:] else "face_embedder.onnx")
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(face_embedder(), path)
