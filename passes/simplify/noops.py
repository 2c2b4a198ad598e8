"""Nodes, inputs and outputs that change nothing."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.builder import keeps_order
from ...irgraph.kinds import POOLS, RECURRENT, REDUCTIONS, RESHAPES
from ...irgraph.query import (
    Declined,
    argument,
    axis_of,
    constant,
    dtype,
    is_constant,
    is_op,
    is_random,
    operand,
    operands,
    optional_operand,
    producer,
    require,
    shape,
    static_shape,
    use_count,
    used_outputs,
)
from ...irgraph.views import Pad, Pool, Resize, clip_bounds, permutation, reduced_axes, slice_ranges
from ...rewrite.rule import Builder, Replacement, rule

_PLAIN_REDUCTIONS = REDUCTIONS & {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"}
_KEEPS_VALUES = RESHAPES | {"Expand", "Tile", "Split", "Concat", "Sum", "Mean", "Max", "Min"}


def _changes_nothing(node: ir.Node) -> bool:
    x, y = operand(node), node.outputs[0]
    if is_op(node, "Identity"):
        return True
    if is_op(node, "Dropout"):
        return not is_random(node) and used_outputs(node) == [y]
    if is_op(node, "Cast", "CastLike"):
        return dtype(x) == dtype(y)
    if is_op(node, "Clip"):
        low, high = clip_bounds(node)
        return low in (None, -math.inf) and high in (None, math.inf)
    if is_op(node, "Relu"):
        clip = producer(x, "Clip")
        if clip is not None:
            low, high = clip_bounds(clip)
            return low is not None and low >= 0 and (high is None or high >= 0)
        return producer(x, "Relu") is not None
    if is_op(node, "Transpose"):
        perm = permutation(node)
        return perm == sorted(perm) or (shape(x) == shape(y) and keeps_order(shape(x), perm))
    if is_op(node, "Pad"):
        return not any(argument(node, "pads"))
    if shape(x) != shape(y):
        return False
    if is_op(node, "Sum", "Mean", "Max", "Min", "Concat"):
        return len(node.inputs) == 1
    if is_op(node, "Slice"):
        return all(part.step > 0 or len(part) == 1 for part in slice_ranges(node))
    if is_op(node, "Resize", "Upsample"):
        resize = Resize.of(node)
        return not resize.axes and not resize.coordinates.startswith("tf_")
    if is_op(node, "MaxPool", "AveragePool"):
        window = Pool.of(node).window
        return set(window.kernel + window.strides) == {1} and used_outputs(node) == [y]
    if is_op(node, "Gather"):
        size = shape(x)[argument(node, "axis")]
        return np.array_equal(constant(node.inputs[1]) % max(size, 1), np.arange(size))
    if node.op_type in _PLAIN_REDUCTIONS:
        return all(shape(x)[axis] == 1 for axis in reduced_axes(node))
    return len(node.outputs) == 1


@rule(
    *_KEEPS_VALUES,
    *_PLAIN_REDUCTIONS,
    *"Identity Dropout Cast CastLike Clip Relu Transpose Pad Slice Resize Upsample".split(),
    *"MaxPool AveragePool Gather".split(),
)
def drop_identity(node: ir.Node, new: Builder) -> Replacement:
    """Remove a node whose result is its input."""
    try:
        if not _changes_nothing(node):
            return None
    except Declined:
        return None  # Most such nodes do something, so an unknown shape is nothing to report.
    if (earlier := producer(node.inputs[0], "Relu", "Clip")) and is_op(node, "Relu"):
        new.relies_on(earlier)
    return operand(node)


@rule("Add", "Sub", "Mul", "Div", "Pow")
def drop_neutral_operand(node: ir.Node, new: Builder) -> Replacement:
    """Remove the addition of zeros, and multiplication by ones."""
    neutral = 0 if node.op_type in ("Add", "Sub") else 1
    for index in (1, 0) if node.op_type in ("Add", "Mul") else (1,):
        value, other = node.inputs[index], operand(node, 1 - index)
        if is_constant(value) and constant(value).size and constant(value).flat[0] == neutral:
            keeps_shape = static_shape(other) == (static_shape(node.outputs[0]) or ())
            if (keeps_shape or shape(value) == ()) and (constant(value) == neutral).all():
                return other
    return None


@rule("Concat")
def drop_empty_parts(node: ir.Node, new: Builder) -> Replacement:
    """Leave empty tensors out of a Concat."""
    axis = argument(node, "axis")
    parts = [v for v in operands(node) if (sizes := static_shape(v)) is None or sizes[axis]]
    return new.concat(parts, axis) if 0 < len(parts) < len(node.inputs) else None


@rule("Split")
def drop_empty_splits(node: ir.Node, new: Builder) -> Replacement:
    """Leave the empty parts out of a Split. A compiler may take all its parts for constants."""
    if any(static_shape(part) is None for part in node.outputs):
        return None
    axis = axis_of(node)
    full = [part for part in node.outputs if shape(part)[axis]]
    if len(full) in (0, len(node.outputs)):
        return None
    lengths = [shape(part)[axis] for part in full]
    parts = new.multi("Split", len(full), operand(node), axis=axis, split=lengths)
    empty = {x: new.constant(np.zeros(shape(x), dtype(x))) for x in node.outputs if x not in full}
    return empty | dict(zip(full, parts))


@rule("MaxPool", "LayerNormalization")
def drop_unused_outputs(node: ir.Node, new: Builder) -> Replacement:
    """Drop optional outputs that nothing reads, such as a MaxPool's indices."""
    if len(node.outputs) == 1 or any(map(use_count, node.outputs[1:])):
        return None
    attributes = [a for a in node.attributes.values() if a.name != "storage_order"]
    return new.adopt(ir.Node("", node.op_type, node.inputs, attributes, version=node.version))


@rule(*RECURRENT, "Pad")
def drop_default_inputs(node: ir.Node, new: Builder) -> Replacement:
    """Drop inputs that say what is assumed anyway: full sequence lengths, or a Pad's axes."""
    if is_op(node, "Pad"):
        if optional_operand(node, 3) is None:
            return None
        pad = Pad.of(node)
        return new.like(node, {1: new.constant(pad.begin + pad.end), 3: None})
    lengths, peepholes = optional_operand(node, 4), optional_operand(node, 7)
    if is_constant(peepholes) and not constant(peepholes).any():
        return new.like(node, {7: None})
    if not is_constant(lengths):
        return None
    steps = shape(node.inputs[0])[1 if argument(node, "layout") else 0]
    require((constant(lengths) == steps).all(), "some sequences are shorter than the input")
    return new.like(node, {4: None})


@rule(*POOLS)
def settle_ceil_mode(node: ir.Node, new: Builder) -> Replacement:
    """Keep a `ceil_mode` pool from having a last window that starts past the data.

    Runtimes leave that window out, but before opset 22 the standard's formula counts it.
    """
    if not argument(node, "ceil_mode"):
        return None
    pool, sizes = Pool.of(node), shape(node.inputs[0])[2:]
    window, result = pool.window, shape(node.outputs[0])[2:]
    exact = window.covering(sizes, result)
    end, kept = list(window.end), {}
    for axis, count in enumerate(result):
        reach = (count - 1) * window.strides[axis] + window.spans[axis] - window.begin[axis]
        if reach < sizes[axis] + end[axis]:
            end[axis], kept[axis + 2] = exact.end[axis], range(min(reach, sizes[axis]))
    if not kept:
        return None
    if not pool.overhangs:
        return new.like(node, ceil_mode=None)
    require(used_outputs(node) == [node.outputs[0]], "its indices are read")
    return new.like(node, {0: new.slice(pool.x, kept)}, pads=[*window.begin, *end], auto_pad=None)


@rule("Cast")
def merge_casts(node: ir.Node, new: Builder) -> Replacement:
    """Skip a Cast that loses nothing, when another follows it."""
    first = producer(node.inputs[0], "Cast")
    if first is None or node.outputs[0].dtype is None or operand(first).dtype is None:
        return None
    source, middle = dtype(first.inputs[0]), dtype(first.outputs[0])
    # numpy calls int64 to float64 safe, though it rounds.
    widens = np.can_cast(source, middle) and (source.itemsize < 8 or source == middle)
    last = dtype(node.outputs[0])
    if not widens or not {source.kind, middle.kind, last.kind} <= set("biuf"):
        return None
    if source.kind != middle.kind == "f" and last.kind in "iu" and not np.can_cast(source, last):
        return None  # An integer wraps around where a float does not.
    return new.cast(operand(first), node.outputs[0].dtype)
