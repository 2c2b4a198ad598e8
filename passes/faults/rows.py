"""A long last axis, traded for the two axes of a map."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import ARITHMETIC, REDUCTIONS, RESHAPES, UNARY
from ...irgraph.patterns import untransposed
from ...irgraph.query import (
    axis_of,
    dtype,
    is_float,
    is_op,
    operand,
    operands,
    producer,
    rank,
    require,
    shape,
    used_once,
)
from ...irgraph.views import (
    reduced_axes,
    slice_ranges,
    softmax_axes,
    split_ranges,
)
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ..decompose.tiles import largest_divisor
from .cuts import TILE_MARGIN, max_cut_width
from .heads import compute_in_rows, compute_per_map
from .pieces import is_bias

_ALIGNED = 16
_ALWAYS_ON_NPU = (
    *("Add", "AveragePool", "Clip", "Conv", "HardSigmoid", "LeakyRelu", "MaxPool"),
    *("Mul", "Relu", "Sigmoid", "Sub", "Tanh"),
)


def _width(length: int) -> int:
    """The width of the squarest map with so many elements."""
    return largest_divisor(length, math.isqrt(length))


@constraint("Softmax")
def max_softmax_width(node: ir.Node, limit: int) -> str | None:
    """A Softmax over an inner axis has a last axis of at most {limit}, Transposes aside.

    The compiler moves the axes before it into the batch, and a Concat there is not tiled.
    """
    x, order = untransposed(operand(node))
    is_inner = rank(x) - 1 not in [order[axis] for axis in softmax_axes(node)]
    return f"its input is {list(shape(x))}" if is_inner and shape(x)[-1] > limit else None


@rule(mends=(max_softmax_width, max_cut_width))
def push_back_to_maps(node: ir.Node, new: Builder) -> Replacement:
    """Work on each map before the maps are flattened and joined, as in a detector's head."""
    return compute_per_map(node, new)


@rule(mends=max_softmax_width)
def fold_into_rows(node: ir.Node, new: Builder) -> Replacement:
    """Fold a long last axis into rows, for the nodes that treat each place on it alike."""
    x, _ = untransposed(operand(node))
    return compute_in_rows(node, new, x, _width(shape(x)[-1]))


@constraint("InstanceNormalization")
def max_norm_line(node: ir.Node, limit: int) -> str | None:
    """An InstanceNormalization of one line has at most {limit} elements on it."""
    length = shape(node.inputs[0])[-1]
    return f"it has {length}" if _is_line(operand(node)) and length > limit else None


@rule("InstanceNormalization", mends=max_norm_line)
def normalise_in_rows(node: ir.Node, new: Builder) -> Replacement:
    """Fold a long line into rows, and normalise it as a map."""
    sizes = shape(node.inputs[0])
    longest = 2 * (new.target.limit(max_norm_line) or 0)
    require(sizes[-1] <= longest, "in INT8, a map of so many pixels would not compile")
    width = _width(sizes[-1])
    rows = new.reshape(operand(node), (*sizes[:2], sizes[-1] // width, width))
    return new.reshape(new.like(node, {0: rows})[0], sizes)


def _is_line(x: ir.Value) -> bool:
    return shape(x)[-1:] == (math.prod(shape(x)[2:]),)


def _is_folded_line(x: ir.Value) -> bool:
    reshape = producer(x, *RESHAPES)
    return reshape is not None and _is_line(operand(reshape))


@constraint("InstanceNormalization")
def max_aligned_norm_map(node: ir.Node, limit: int) -> str | None:
    """An InstanceNormalization of 16n channels has at most {limit} pixels in rows of 16n.

    The same holds for rows of any width that were one line. The Transposes that the compiler
    puts round the layer are not tiled.
    """
    x = operand(node)
    sizes = shape(x)
    if len(sizes) != 4 or sizes[0] != 1 or sizes[1] % _ALIGNED or _is_line(x):
        return None
    is_hit = sizes[3] % _ALIGNED == 0 or _is_folded_line(x)
    return f"it has {sizes[2] * sizes[3]}" if is_hit and sizes[2] * sizes[3] > limit else None


@rule("InstanceNormalization", mends=max_aligned_norm_map)
def normalise_in_other_rows(node: ir.Node, new: Builder) -> Replacement:
    """Normalise a large map in rows of another width, or as the line that it was."""
    x = operand(node)
    batch, channels, *sides = shape(x)
    pixels = math.prod(sides)
    width = next(w for w in range(_width(pixels), 0, -1) if pixels % w == 0 and w % _ALIGNED)
    sides = [pixels] if _is_folded_line(x) else [pixels // width, width]
    rows = new.reshape(x, (batch, channels, *sides))
    return new.reshape(new.like(node, {0: rows})[0], shape(x))


@constraint("Relu", "LeakyRelu", "PRelu", "Clip")
def max_rectifier_width(node: ir.Node, limit: int) -> str | None:
    """A very wide rectifier follows a Conv, or its width is two factors of at most {limit}."""
    sizes = shape(node.inputs[0])
    if len(sizes) < 3 or sizes[1] == 1 or sizes[-1] <= 2 * (limit - TILE_MARGIN):
        return None
    if not is_float(node.inputs[0]) or (
        producer(node.inputs[0], "Conv") and used_once(node.inputs[0])
    ):
        return None
    folds = any(sizes[-1] % rows == 0 for rows in range(-(-sizes[-1] // limit), limit + 1))
    return None if folds else f"its width is {sizes[-1]}"


@rule("Relu", "LeakyRelu", "PRelu", "Clip", mends=max_rectifier_width)
def rectify_after_conv(node: ir.Node, new: Builder) -> Replacement:
    """Copy the input by a depthwise Conv, which the compiler tiles together with the rectifier."""
    x, (_, channels, *axes) = operand(node), shape(node.inputs[0])
    ones = np.ones((channels, 1, *(1 for _ in axes)), dtype(x))
    return new.like(node, {0: new.conv(x, ones, group=channels)})


@constraint(*UNARY - {"Identity"}, *ARITHMETIC, *REDUCTIONS, "Pow", "Concat", "Slice", "Split")
def max_elementwise_channels(node: ir.Node, limit: int) -> str | None:
    """A matrix that is computed on, reduced, cut or joined has at most {limit} columns."""
    widest = node.inputs[0] if is_op(node, "Slice", "Split", *REDUCTIONS) else node.outputs[0]
    sizes = shape(widest)
    is_long = len(sizes) == 2 and sizes[1] > limit and is_float(widest)
    return f"it has {sizes[1]}" if is_long and not is_bias(node) else None


@constraint("ReduceL2")
def max_norm_columns(node: ir.Node, limit: int) -> str | None:
    """A ReduceL2 of a matrix has at most {limit} columns."""
    sizes = shape(node.inputs[0])
    return f"it has {sizes[1]}" if len(sizes) == 2 and sizes[1] > limit else None


@rule(mends=(max_elementwise_channels, max_norm_columns))
def compute_as_one_channel(node: ir.Node, new: Builder) -> Replacement:
    """Put an axis of 1 before a long second axis, so that it no longer counts as the channels."""
    count = max(map(rank, operands(node)))

    def moved(x: ir.Value) -> ir.Value:
        batch, *rest = (1,) * (count - rank(x)) + shape(x)
        return new.reshape(x, (batch, 1, *rest))

    def later(axis: int) -> int:
        return axis + (axis > 0)

    x = operand(node)
    if is_op(node, "Slice"):
        results = [new.slice(moved(x), dict(zip((0, 2), slice_ranges(node))))]
    elif is_op(node, "Split"):
        whole, axis = moved(x), later(axis_of(node))
        results = [new.slice(whole, {axis: part}) for part in split_ranges(node)]
    elif is_op(node, "Concat"):
        results = [new.concat([*map(moved, operands(node))], later(axis_of(node)))]
    elif is_op(node, *REDUCTIONS):
        results = [new.reduce(node.op_type, moved(x), [*map(later, reduced_axes(node))])]
    else:
        inputs = {i: moved(x) for i, x in enumerate(node.inputs) if x is not None and shape(x)}
        results = list(new.like(node, inputs))
    return [new.reshape(value, shape(old)) for value, old in zip(results, node.outputs)]


@constraint("Gemm", "MatMul")
def max_cast_columns(node: ir.Node, limit: int) -> str | None:
    """A dense layer reads at most {limit} columns of an input or of a layer in floats."""
    x = operand(node)
    sizes = shape(x)
    if len(sizes) != 2 or sizes[1] <= limit or x.const_value is not None:
        return None
    while (reshape := producer(x, *RESHAPES)) is not None:
        x = operand(reshape)
    is_cast = x.producer() is None or producer(x, "Div", "LayerNormalization", "Softmax")
    return f"it reads {sizes[1]}" if is_cast else None


@rule(mends=max_cast_columns)
def copy_as_one_channel(node: ir.Node, new: Builder) -> Replacement:
    """Copy a wide matrix as one channel, so that it is turned into INT8 in that form."""
    x = operand(node)
    rows, columns = shape(x)
    copy = new.op("LeakyRelu", new.reshape(x, (rows, 1, columns)), alpha=1.0)
    return new.like(node, {0: new.reshape(copy, shape(x))})


@constraint("ReduceMean")
def max_mean_line(node: ir.Node, limit: int) -> str | None:
    """A ReduceMean over the last axis alone has at most {limit} elements on it."""
    sizes = shape(node.inputs[0])
    is_long = reduced_axes(node) == [len(sizes) - 1] and sizes[-1] > limit
    return f"it has {sizes[-1]}" if is_long else None


@rule("ReduceMean", mends=max_mean_line)
def average_line_by_pool(node: ir.Node, new: Builder) -> Replacement:
    """Take the mean of each long line by a GlobalAveragePool, which the compiler tiles."""
    *others, length = shape(node.inputs[0])
    lines = new.reshape(operand(node), (1, math.prod(others), length))
    return new.reshape(new.op("GlobalAveragePool", lines), shape(node.outputs[0]))


def _stacks_channels(gate: ir.Value) -> bool:
    """Whether this map of one channel is a map of several, reshaped."""
    reshape = producer(gate, *RESHAPES)
    if reshape is None or not rank(gate) == rank(reshape.inputs[0]) == 4:
        return False
    return shape(gate)[1] == 1 and min(shape(reshape.inputs[0])[1:]) > 1


def long_gate(product: ir.Node, limit: int) -> int | None:
    """Which input is a long one-channel map that the CPU, or stacking channels, may have made."""
    sizes = shape(product.outputs[0])
    for index, gate in enumerate(operands(product)):
        own = (1,) * (len(sizes) - rank(gate)) + shape(gate)
        # The compiler moves a channels-last Mul back through the Transposes round it.
        is_gate = len(own) > 2 and any(own[axis] < sizes[axis] for axis in (1, -1))
        if is_gate and math.prod(own[1:]) > limit:
            is_stacked = _stacks_channels(gate)
            while (reshape := producer(gate, *RESHAPES)) is not None:
                gate = operand(reshape)
            if is_stacked or (gate.producer() is not None and not producer(gate, *_ALWAYS_ON_NPU)):
                return index
    return None


@constraint("Mul")
def max_cpu_gate(node: ir.Node, limit: int) -> str | None:
    """A map from the CPU or a Reshape that multiplies every channel has at most {limit} pixels."""
    index = long_gate(node, limit)
    return None if index is None else f"it is {list(shape(node.inputs[index]))}"


@rule("Mul", mends=max_cpu_gate)
def copy_gate(node: ir.Node, new: Builder) -> Replacement:
    """Copy a long gate on the NPU, by a LeakyRelu of slope 1, so that the compiler tiles it."""
    index = long_gate(node, new.target.limit(max_cpu_gate) or 0) or 0
    gate = operand(node, index)
    if _stacks_channels(gate):  # The compiler would move a LeakyRelu back through the Reshape.
        return new.like(node, {index: new.conv(gate, np.ones((1, 1, 1, 1), dtype(gate)))})
    return new.like(node, {index: new.op("LeakyRelu", gate, alpha=1.0)})


def _long_rows(node: ir.Node, limit: int) -> int | None:
    """The axis that counts too many rows for a Softmax over the last one."""
    sizes = shape(node.inputs[0])
    if softmax_axes(node) != [len(sizes) - 1]:
        return None
    return next((axis for axis, size in enumerate(sizes[:-1]) if size > limit), None)


@constraint("Softmax")
def max_softmax_rows(node: ir.Node, limit: int) -> str | None:
    """A Softmax over the last axis has no other axis longer than {limit}."""
    return None if _long_rows(node, limit) is None else f"it reads {list(shape(node.inputs[0]))}"


@rule("Softmax", mends=max_softmax_rows)
def softmax_in_pieces(node: ir.Node, new: Builder) -> Replacement:
    """Split the rows of a Softmax, as of a detector's anchors, into equal pieces."""
    x, limit = operand(node), new.target.limit(max_softmax_rows) or 1
    axis = _long_rows(node, limit) or 0
    rows = np.arange(shape(x)[axis])
    lengths = [len(piece) for piece in np.array_split(rows, -(-len(rows) // limit))]
    pieces = new.multi("Split", len(lengths), x, axis=axis, split=lengths)
    return new.concat([new.like(node, {0: piece})[0] for piece in pieces], axis)
