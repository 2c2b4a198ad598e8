"""Hypothesis strategies for single patterns, valid by construction."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from hypothesis import strategies as st

from ..irgraph.query import shape
from .models import ModelBuilder

OPSETS = (11, 12, 13, 17, 18, 20, 21)


def builders(opsets: Sequence[int] = OPSETS) -> st.SearchStrategy[ModelBuilder]:
    """An empty model at one of the opsets, with seeded weights."""
    return st.builds(ModelBuilder, st.sampled_from(opsets), st.integers(0, 2**16))


def shapes(
    min_rank: int = 4, max_rank: int | None = None, min_size: int = 1, max_size: int = 6
) -> st.SearchStrategy[tuple[int, ...]]:
    """Small tensor shapes; of rank `min_rank` unless `max_rank` is given."""
    sizes = st.integers(min_size, max_size)
    return st.lists(sizes, min_size=min_rank, max_size=max_rank or min_rank).map(tuple)


def add_conv(
    draw: st.DrawFn,
    net: ModelBuilder,
    x: ir.Value,
    *,
    transposed: bool = False,
    padded: bool = True,
) -> ir.Value:
    """Add a Conv on `x`, drawing its groups, kernel, strides, dilations, padding and bias."""
    _, channels, *sizes = shape(x)
    group = draw(st.sampled_from([g for g in range(1, channels + 1) if channels % g == 0]))
    filters = group * draw(st.integers(1, 3))
    kernel, strides, dilations, begin, end = [], [], [], [], []
    for size in sizes:
        most = 2 if padded and not transposed else 0
        begin.append(draw(st.integers(0, most)))
        end.append(draw(st.integers(0, most)))
        room = 9 if transposed else size + begin[-1] + end[-1]
        kernel.append(draw(st.integers(1, min(3, room))))
        dilations.append(draw(st.integers(1, 2 if 2 * kernel[-1] - 1 <= room else 1)))
        strides.append(draw(st.integers(1, 2)))
    ends = (channels, filters // group) if transposed else (filters, channels // group)
    weight = net.weight(*ends, *kernel) / np.float32(np.sqrt(channels // group * np.prod(kernel)))
    is_automatic = padded and set(dilations) == {1} and draw(st.integers(0, 4)) == 4
    is_automatic = is_automatic and all(k >= s for k, s in zip(kernel, strides))
    return net.op(
        "ConvTranspose" if transposed else "Conv",
        x,
        weight,
        net.weight(filters) if draw(st.booleans()) else None,
        group=group,
        kernel_shape=kernel if draw(st.booleans()) else None,
        strides=strides,
        dilations=dilations,
        pads=None if is_automatic else begin + end,
        auto_pad=draw(st.sampled_from(["SAME_UPPER", "SAME_LOWER"])) if is_automatic else None,
    )


def add_dense(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    """Add a Gemm, or a MatMul by a constant, on the last axis of `x`, with or without a bias."""
    inner, outer = shape(x)[-1], draw(st.integers(1, 6))
    weight = net.weight(inner, outer) / np.float32(np.sqrt(inner))
    bias = net.weight(outer) if draw(st.booleans()) else None
    if len(shape(x)) == 2 and draw(st.booleans()):
        alpha, beta = (draw(st.sampled_from([None, 0.5])) for _ in range(2))
        flips = draw(st.integers(0, 1))
        weight = weight.T if flips else weight
        return net.op("Gemm", x, weight, bias, transB=flips, alpha=alpha, beta=beta)
    product = net.op("MatMul", x, weight)
    return product if bias is None else net.op("Add", product, bias)


def add_batchnorm(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    """Add a BatchNormalization on `x`, with an epsilon that may be large enough to matter."""
    channels = shape(x)[1]
    gamma, beta, mean = (net.weight(channels) for _ in range(3))
    epsilon = draw(st.sampled_from([None, 1e-3, 0.1]))
    return net.op(
        "BatchNormalization", x, gamma, beta, mean, net.positive(channels), epsilon=epsilon
    )


@st.composite
def conv_then_batchnorm(draw: st.DrawFn) -> onnx.ModelProto:
    """A 1-D or 2-D Conv or ConvTranspose, then a BatchNormalization."""
    net = draw(builders())
    x = net.input(draw(shapes(3, 4)))
    y = add_conv(draw, net, x, transposed=draw(st.booleans()))
    return net.finish(add_batchnorm(draw, net, y))
