"""A Hypothesis strategy for whole networks with several branches, valid by construction."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from hypothesis import strategies as st

from ..irgraph.query import rank, shape, use_count
from ..irgraph.schemas import signature
from .models import ModelBuilder
from .strategies import OPSETS, add_batchnorm, add_conv, add_dense, builders

_Layer = Callable[[st.DrawFn, ModelBuilder, ir.Value], ir.Value]
_LARGEST = 20_000  # Elements. A larger tensor is not built upon.
_ACTIVATIONS = "Relu Sigmoid Tanh LeakyRelu Elu Selu Softplus Softsign Neg Abs HardSigmoid"
_NEWER_ACTIVATIONS = "Celu HardSwish Mish Gelu"


def _activation(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    names = f"{_ACTIVATIONS} {_NEWER_ACTIVATIONS} Clip".split()
    op_type = draw(st.sampled_from([name for name in names if signature(name, net.opset)]))
    if op_type == "Clip":
        return net.op("Clip", x, min=0.0, max=6.0)
    has_alpha = op_type in ("LeakyRelu", "Elu", "Celu", "HardSigmoid")
    return net.op(op_type, x, alpha=draw(st.sampled_from([None, 0.3])) if has_alpha else None)


def _arithmetic(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    sizes = [size if draw(st.booleans()) else 1 for size in shape(x)]
    operand = net.positive(*sizes[draw(st.integers(0, len(sizes))) :])
    return net.op(draw(st.sampled_from(["Add", "Sub", "Mul", "Div", "Max", "Min"])), x, operand)


def _softmax(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    return net.op("Softmax", x, axis=draw(st.integers(-rank(x), rank(x) - 1)))


def _reduce(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    op_type = draw(st.sampled_from(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"]))
    axes = draw(st.sets(st.integers(1, rank(x) - 1), min_size=1))
    return net.op(op_type, x, axes=sorted(axes), keepdims=1)


def _transpose(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    return net.op("Transpose", x, perm=[0, *draw(st.permutations(range(1, rank(x))))])


def _slice(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    axis = draw(st.integers(1, rank(x) - 1))
    start, step = draw(st.integers(0, shape(x)[axis] - 1)), draw(st.sampled_from([1, 2, -1]))
    return net.op("Slice", x, [start], [99 * step], [axis], [step])


def _split(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    size = shape(x)[1]
    if size < 2:
        return net.op("Identity", x)
    first = draw(st.integers(1, size - 1))
    left, right = net.multi("Split", 2, x, axis=1, split=[first, size - first])
    return net.op("Concat", _activation(draw, net, right), left, axis=1)


def _flatten_by_shape(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    batch = net.op("Gather", net.op("Shape", x), np.array([0]))
    flat = net.op("Reshape", x, net.op("Concat", batch, np.array([-1]), axis=0))
    flat.shape = ir.Shape([shape(x)[0], math.prod(shape(x)[1:])])
    return add_dense(draw, net, flat)


def _layer_norm(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    size = shape(x)[-1]
    if net.opset < 17 or size < 3:
        return _activation(draw, net, x)
    return net.op("LayerNormalization", x, net.positive(size), net.weight(size), epsilon=1e-2)


def _expanded_norm(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    axes = [draw(st.sampled_from([1, -1]))]
    centred = net.op("Sub", x, net.reduce("ReduceMean", x, axes))
    variance = net.reduce("ReduceMean", net.op("Pow", centred, 2.0), axes)
    return net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, 1e-2)))


def _expanded_gelu(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    gate = net.op("Add", net.op("Erf", net.op("Div", x, math.sqrt(2))), 1.0)
    return net.op("Mul", net.op("Mul", x, gate), 0.5)


def _attention(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    *leading, rows, columns = range(rank(x))
    keys = net.op("Transpose", net.op("Tanh", x), perm=[*leading, columns, rows])
    scores = net.op("MatMul", net.op("Sigmoid", x), keys)
    future = np.triu(np.ones(shape(scores)[-2:], bool), 1)
    hidden = np.array(draw(st.sampled_from([-1e4, -3.4e38, -np.inf])), np.float32)
    if draw(st.booleans()):
        scores = net.op("Where", future, hidden, scores)
    else:
        scores = net.op("Add", scores, np.where(future, hidden, 0))
    return net.op("MatMul", net.op("Softmax", scores, axis=-1), x)


def _shuffle(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    batch, channels, *rest = shape(x)
    if channels % 2 or draw(st.booleans()):
        order = draw(st.lists(st.integers(-channels, channels - 1), min_size=1, max_size=6))
        return net.op("Gather", x, np.array(order), axis=1)
    halves = net.op("Reshape", x, [batch, 2, -1, math.prod(rest)])
    return net.op("Reshape", net.op("Transpose", halves, perm=[0, 2, 1, 3]), shape(x))


def _repeat(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    times = [draw(st.integers(1, 2)) for _ in shape(x)]
    if draw(st.booleans()):
        return net.op("Tile", x, times)
    return net.op("Expand", x, [n if size == 1 else 1 for n, size in zip(times, shape(x))])


def _pool(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    kernel = [draw(st.integers(1, min(size, 3))) for size in shape(x)[2:]]
    op_type = draw(st.sampled_from(["MaxPool", "AveragePool"]))
    return net.op(
        op_type,
        x,
        kernel_shape=kernel,
        strides=[draw(st.integers(1, taps)) for taps in kernel],
        pads=[draw(st.integers(0, taps // 2)) for taps in kernel * 2],
        ceil_mode=draw(st.integers(0, 1)),
        count_include_pad=draw(st.integers(0, 1)) if op_type == "AveragePool" else None,
    )


def _pad(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    mode = draw(st.sampled_from(["constant", "reflect", "edge"]))
    amounts = [draw(st.integers(0, min(2, size - 1))) for size in shape(x)[2:] * 2]
    half = len(amounts) // 2
    return net.op("Pad", x, [0, 0, *amounts[:half], 0, 0, *amounts[half:]], mode=mode)


def _wide_depthwise(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    kernel = [draw(st.sampled_from([1, 3, 9, 13])) for _ in shape(x)[2:]]
    channels = shape(x)[1]
    weight = net.weight(channels, 1, *kernel) / np.float32(math.sqrt(math.prod(kernel)))
    pads = [taps // 2 for taps in kernel] * 2
    return net.op("Conv", x, weight, net.weight(channels), group=channels, pads=pads)


def _resize(draw: st.DrawFn, net: ModelBuilder, x: ir.Value) -> ir.Value:
    if rank(x) != 4:
        return _pool(draw, net, x)
    return net.op(
        "Resize",
        x,
        sizes=[*shape(x)[:2], *(draw(st.integers(2, 2 * size)) for size in shape(x)[2:])],
        mode=draw(st.sampled_from(["nearest", "linear", "cubic"])),
        coordinate_transformation_mode=draw(
            st.sampled_from(["half_pixel", "align_corners", "asymmetric"])
        ),
    )


_ANY_RANK: tuple[_Layer, ...] = (
    *(_activation, _arithmetic, add_batchnorm, _softmax, _reduce, _transpose, _slice, _split),
    *(add_dense, _layer_norm, _flatten_by_shape),
    *(_expanded_norm, _expanded_gelu, _attention, _shuffle, _repeat),
)
_SPATIAL: tuple[_Layer, ...] = (
    *(add_conv, add_conv, add_conv, add_batchnorm, _pool, _pad, _wide_depthwise, _resize),
    lambda draw, net, x: add_conv(draw, net, x, transposed=True),
    lambda draw, net, x: net.op("GlobalAveragePool", x),
    lambda draw, net, x: net.op("PRelu", x, net.weight(shape(x)[1], *[1] * (rank(x) - 2))),
)


@st.composite
def networks(
    draw: st.DrawFn, max_layers: int = 12, opsets: Sequence[int] = OPSETS
) -> onnx.ModelProto:
    """A random network of common layers, with branches that part and join, and shared tensors."""
    net = draw(builders(opsets))
    spatial = draw(st.lists(st.integers(2, 10), min_size=1, max_size=2))
    tensors = [net.input([draw(st.integers(1, 2)), draw(st.integers(1, 6)), *spatial])]
    for _ in range(draw(st.integers(1, max_layers))):
        usable = [value for value in tensors if math.prod(shape(value)) <= _LARGEST]
        x = usable[-1] if draw(st.integers(0, 2)) else draw(st.sampled_from(usable))
        partners = [v for v in tensors if v is not x and shape(v) == shape(x)]
        if partners and draw(st.integers(0, 2)) == 2:
            join = draw(st.sampled_from(["Add", "Mul", "Concat"]))
            other = draw(st.sampled_from(partners))
            tensors.append(net.op(join, x, other, axis=1 if join == "Concat" else None))
        else:
            layer = draw(st.sampled_from(_SPATIAL + _ANY_RANK if rank(x) > 2 else _ANY_RANK))
            tensors.append(layer(draw, net, x))
    return net.finish(*(v for v in tensors[1:] if not use_count(v) or draw(st.integers(0, 7)) == 7))
