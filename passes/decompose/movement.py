"""Operators that only move data, by indices that are known ahead of time."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    Array,
    Declined,
    argument,
    constant,
    dtype,
    is_constant,
    is_op,
    operand,
    operands,
    producer,
    require,
    shape,
    used_once,
)
from ...irgraph.views import (
    Conv,
    Pad,
)
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import CPU_OPERATOR, OPERATOR
from ...verify.interpreter import interpret
from ...verify.runtime import CannotRun
from ..limits.tensors import (
    depth_first_depth_to_space,
    depth_first_space_to_depth,
    plain_pad,
    unexpanded_batch,
    unpadded_batch,
    zero_pad_value,
    zeros_before_conv,
)
from .selection import FILL, Routing, broadcast, route, take

# The inputs that hold data. The others hold indices.
_DATA_INPUTS = {
    **dict.fromkeys(("GatherND", "GatherElements", "ReverseSequence", "Compress"), (0,)),
    **dict.fromkeys(("ScatterND", "ScatterElements", "Scatter"), (0, 2)),
    "MaxUnpool": (0,),
    "TensorScatter": (0, 1),
}
_COMBINERS = {"add": ("Add", 0), "mul": ("Mul", 1), "max": ("Max", -np.inf), "min": ("Min", np.inf)}
_EXACT_IN_FLOAT32 = 1 << 24
_MOST_COPIES = 64


@constraint("Pad")
def max_padded_axis(node: ir.Node, limit: int) -> str | None:
    """A Pad gives a height and width of at most {limit}."""
    sizes = shape(node.outputs[0])
    return f"it gives {list(sizes)}" if max(sizes[-2:], default=0) > limit else None


_NO_PAD = (zero_pad_value, zeros_before_conv, max_padded_axis)  # These leave no Pad at all.


def _trace(node: ir.Node, sources: list[ir.Value]) -> tuple[Array, Array]:
    """Run the node on numbered elements, to see which source and index each result has."""
    starts = np.cumsum([1, *(math.prod(shape(x)) for x in sources)])
    require(starts[-1] < _EXACT_IN_FLOAT32, "it is too large")
    feeds = {
        x: np.arange(start, stop, dtype=np.float32).reshape(shape(x))
        for x, start, stop in zip(sources, starts, starts[1:])
    }
    try:
        numbers = interpret([node], feeds, node.outputs)[0].astype(np.int64)
    except CannotRun as error:
        raise Declined(f"it cannot be evaluated: {error}") from None
    require(numbers.size and numbers.ndim, "its result is empty or a scalar")
    which = np.searchsorted(starts, numbers, side="right") - 1
    return which, numbers - starts[which]


@rule(*_DATA_INPUTS, mends=(OPERATOR, CPU_OPERATOR))
def route_by_constant_indices(node: ir.Node, new: Builder) -> Replacement:
    """Write a gather or scatter with constant indices as Slices and a Concat, or one Gather."""
    positions = _DATA_INPUTS[node.op_type]
    indices = [v for i, v in enumerate(node.inputs) if v is not None and i not in positions]
    require(all(map(is_constant, indices)), "its indices depend on the data")
    sources = list(dict.fromkeys(operand(node, position) for position in positions))
    reduction = argument(node, "reduction", "none")
    if reduction == "none":
        result = route(Routing(sources, *_trace(node, sources), np.zeros(())), new)
    else:
        result = _combine(node, reduction, new)
    is_gather = any(is_op(each, "Gather") for each in new.nodes)
    require(not is_gather or new.breaks(node, OPERATOR), "its indices form no regular pattern")
    return result


def _combine(node: ir.Node, reduction: str, new: Builder) -> ir.Value:
    """A scatter that accumulates: spread the updates over a neutral ground, and combine once."""
    data, updates = operand(node), operand(node, 2)
    require(data is not updates and dtype(data).kind == "f", "it accumulates in an unusual way")
    new.like(node, reduction=None)
    which, index = _trace(new.nodes[-1], [data, updates])
    require((which == 1).sum() == math.prod(shape(updates)), "it updates an element twice")
    op_type, neutral = _COMBINERS[reduction]
    spread = Routing([updates], np.where(which == 1, 0, FILL), index, np.asarray(neutral))
    return new.op(op_type, data, route(spread, new))


def _repeat(x: ir.Value, axis: int, times: int, new: Builder) -> ir.Value:
    """Copies side by side. Many are made eight at a time, since compilers limit a Concat."""
    if times <= 8:
        return new.concat([x] * times, axis)
    bulk = _repeat(new.concat([x] * 8, axis), axis, times // 8, new)
    return new.concat([bulk, *[x] * (times % 8)], axis)


@rule("Tile", mends=(OPERATOR, CPU_OPERATOR))
def tile_as_concat(node: ir.Node, new: Builder) -> Replacement:
    """Write Tile as a Concat of copies on each axis, or as an Expand of one element."""
    x, repeats = operand(node), constant(node.inputs[1]).tolist()
    require(0 not in repeats, "its result is empty")
    for axis, times in enumerate(repeats):
        # RKNN merges nested Concats, and runs out of memory on thousands of inputs.
        if (
            times > _MOST_COPIES
            and axis
            and shape(x)[axis] == 1
            and new.target.runs_on_npu("Expand")
        ):
            x = broadcast(x, (*shape(x)[:axis], times, *shape(x)[axis + 1 :]), new)
        else:
            x = _repeat(x, axis, times, new)
    return x


@rule("Expand", mends=unexpanded_batch)
def expand_batch_as_concat(node: ir.Node, new: Builder) -> Replacement:
    """Repeat the batch axis by Concat, and leave the other axes to Expand."""
    x, (batch, *rest) = operand(node), shape(node.outputs[0])
    require(batch, "its result is empty")
    item = new.reshape(x, (1,) * (1 + len(rest) - len(shape(x))) + shape(x))
    return _repeat(broadcast(item, (1, *rest), new), 0, batch, new)


@rule("Pad", mends=(plain_pad, unpadded_batch, *_NO_PAD))
def pad_by_concat(node: ir.Node, new: Builder) -> Replacement:
    """Crop by Slice, and add by Concat whatever padding the target's Pad cannot."""
    pad, sizes = Pad.of(node), shape(node.inputs[0])
    kept = [range(max(-b, 0), n + min(e, 0)) for n, b, e in zip(sizes, pad.begin, pad.end)]
    require(all(kept), "it crops everything")
    x = new.slice(pad.x, dict(enumerate(kept)))
    begin, end = ([max(amount, 0) for amount in amounts] for amounts in (pad.begin, pad.end))
    is_known = pad.mode != "wrap" and not new.breaks(node, *_NO_PAD)
    by_hand = range(len(sizes)) if not is_known else range(new.target.has(unpadded_batch))
    for axis in by_hand:
        x = _pad_axis(x, axis, (begin[axis], end[axis]), pad, new)
        begin[axis] = end[axis] = 0
    if not any(begin + end):
        return x
    return new.op("Pad", x, begin + end, pad.fill if pad.fill else None, mode=pad.mode)


def _pad_axis(x: ir.Value, axis: int, amounts: tuple[int, int], pad: Pad, new: Builder) -> ir.Value:
    sizes = shape(x)
    if pad.mode != "constant":
        return take(x, axis, np.pad(np.arange(sizes[axis]), amounts, pad.mode), new)  # type: ignore[call-overload]
    fill = np.asarray(pad.fill, dtype(x))
    before, after = (
        [broadcast(fill, (*sizes[:axis], amount, *sizes[axis + 1 :]), new)] if amount else []
        for amount in amounts
    )
    return new.concat([*before, x, *after], axis)


def _swap_channels(x: ir.Value, outer: int, new: Builder) -> ir.Value:
    """Channels numbered (outer, inner) renumbered as (inner, outer)."""
    batch, channels, *sizes = shape(x)
    source = producer(x, "Conv")
    if source and used_once(x) and all(map(is_constant, operands(source)[1:])):
        conv, order = Conv.of(source), np.arange(channels).reshape(outer, -1).T.ravel()
        if conv.group == 1:
            return new.conv(weight=conv.weight()[order], bias=conv.bias()[order], like=conv)
    grid = new.reshape(x, (batch, outer, channels // outer, math.prod(sizes)))
    return new.reshape(new.transpose(grid, [0, 2, 1, 3]), shape(x))


@rule("DepthToSpace", mends=depth_first_depth_to_space)
def reorder_before_depth_to_space(node: ir.Node, new: Builder) -> Replacement:
    """Write DepthToSpace's mode CRD as DCR, reordering the channels in the Conv before it."""
    x = _swap_channels(operand(node), shape(node.outputs[0])[1], new)
    return new.op("DepthToSpace", x, blocksize=argument(node, "blocksize"))


@rule("SpaceToDepth", mends=depth_first_space_to_depth)
def reorder_after_space_to_depth(node: ir.Node, new: Builder) -> Replacement:
    """Write SpaceToDepth's mode CRD as DCR, and reorder the channels."""
    block = argument(node, "blocksize")
    return _swap_channels(new.op("SpaceToDepth", operand(node), blocksize=block), block**2, new)
