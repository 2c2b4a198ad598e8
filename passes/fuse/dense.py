"""Fully connected layers as convolutions."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import RESHAPES, UNARY
from ...irgraph.query import (
    argument,
    is_constant,
    is_float,
    is_op,
    operand,
    operands,
    optional_operand,
    producer,
    require,
    shape,
    static_shape,
    used_once,
)
from ...rewrite.rule import Builder, Replacement, rule
from .layers import Dense, along_axis, scaled


@rule("Gemm", "MatMul")
def gemm_to_conv(node: ir.Node, new: Builder) -> Replacement:
    """Write a Gemm, or a MatMul by a constant with its Add, as a Conv.

    After a Flatten it is one Conv over the whole map if the target takes that kernel.
    """
    if is_op(node, "MatMul") and not is_constant(node.inputs[1]):
        return None
    dense = Dense.with_bias(node)
    features, channels = dense.matrix.shape
    sizes, result = shape(dense.x), shape(dense.output)
    require(0 not in sizes + result, "it is empty")
    require(dense.matrix.dtype != np.float64, "runtimes have no Conv in float64")
    rows = math.prod(sizes) // features
    # Tokens would have to become the batch, or be transposed twice. Compilers do better alone.
    require(len(sizes) <= 2 or rows == sizes[0], "it is applied to each of many tokens")
    weight = dense.matrix.T if dense.alpha == 1 else scaled(dense.matrix.T, dense.alpha)
    bias = along_axis(dense.bias, (rows, channels), 1)

    x = new.transpose(dense.x, [1, 0]) if dense.transposed else dense.x
    flatten = producer(x, *RESHAPES)
    source = x if flatten is None else operand(flatten)
    image = static_shape(source) or ()
    conv = None
    # A pooled signal keeps its three axes: one compiler loops for ever on a Reshape to four.
    is_map = (len(image) == 4 and len(sizes) == 2 and image[1:3] != (1, 1)) or image[1:] == (
        features,
        1,
    )
    if is_map and image[0] == rows:
        conv = new.conv(source, weight.reshape(channels, *image[1:]), bias)
    if conv is None or new.target.violations(new.nodes[-1], proposed=True):
        pixels = new.reshape(source if image else x, (rows, features, 1, 1))
        conv = new.conv(pixels, weight.reshape(channels, features, 1, 1), bias)
    y = new.reshape(conv, result)
    return {dense.output: y if bias is not None else new.op("Add", y, np.asarray(dense.bias))}


@rule("Gemm")
def add_computed_bias(node: ir.Node, new: Builder) -> Replacement:
    """Add a Gemm's computed bias after it, so that the product can become a Conv."""
    bias, beta = optional_operand(node, 2), argument(node, "beta")
    if bias is None or is_constant(bias) or not is_constant(node.inputs[1]) or not is_float(bias):
        return None
    settings = {name: argument(node, name) for name in ("alpha", "transA", "transB")}
    product = new.op("Gemm", *node.inputs[:2], **settings)
    return new.op("Add", product, bias if beta == 1 else new.op("Mul", bias, beta))


@rule(*UNARY - {"Identity", "Erf", "Softplus"})
def activate_before_reshape(node: ir.Node, new: Builder) -> Replacement:
    """Apply an activation to a Conv's 1x1 map before it is flattened, so that the two fuse."""
    reshape = producer(node.inputs[0], *RESHAPES)
    if reshape is None or not producer(reshape.inputs[0], "Conv"):
        return None
    image = operand(reshape)
    if not used_once(image) or not used_once(reshape.outputs[0]) or set(shape(image)[2:]) != {1}:
        return None
    if not all(map(is_constant, operands(node)[1:])):
        return None
    return new.reshape(new.like(node, {0: image})[0], shape(node.outputs[0]))
