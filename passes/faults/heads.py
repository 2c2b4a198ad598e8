"""Operators pushed back through the Concat and the Reshapes that flatten and join some maps.

A detector's head does so before it decodes its boxes. Whatever treats each pixel on its own
can as well be done to each map, while that still has its four short axes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from ...irgraph.builder import GraphBuilder
from ...irgraph.kinds import BROADCASTING, QUANTISERS, REDUCTIONS, RESHAPES, UNARY
from ...irgraph.query import (
    Array,
    Declined,
    axis_of,
    constant,
    is_constant,
    is_op,
    operand,
    operands,
    optional_operand,
    producer,
    rank,
    require,
    shape,
)
from ...irgraph.views import (
    Conv,
    permutation,
    reduced_axes,
    slice_ranges,
    softmax_axes,
    split_ranges,
)
from ..following import linked
from .maps import Maps

# A head is shallow. Looking no further back keeps the work in step with the graph's size.
_DEEPEST = 48
_ACROSS_PIXELS = "it does not treat each pixel on its own"


def compute_per_map(node: ir.Node, new: GraphBuilder) -> dict[ir.Value, ir.Value] | None:
    """Do this node's work, and that of all its neighbours that can, on each map; join last.

    None if the node does not work on flattened maps, or if they are only being joined.
    """
    return _push_back(node, _Head(new))


def compute_in_rows(
    node: ir.Node, new: GraphBuilder, x: ir.Value, width: int
) -> dict[ir.Value, ir.Value] | None:
    """The same for a node that works on `x`, whose last axis is folded into a map of this width."""
    head, axis = _Head(new), rank(x) - 1
    grid = shape(x)[axis] // width, width
    head.found[x] = Maps(shape(x), axis, tuple(range(axis)), (grid,), (x,))
    return _push_back(node, head)


def _push_back(node: ir.Node, head: _Head) -> dict[ir.Value, ir.Value] | None:
    if not (start := head.results_of(node)):
        return None
    moved = {value for value in head.around(node) if head.found[value].is_computed}
    if not moved and (is_op(node, "Concat", *RESHAPES) or len(start[0].parts) == 1):
        return None
    moved.update(node.outputs)
    return {
        value: maps.joined(head.new)
        for value, maps in head.found.items()
        if value in moved and _is_read_outside(value, moved)
    }


def _is_read_outside(value: ir.Value, moved: set[ir.Value]) -> bool:
    return value.is_graph_output() or any(use.node.outputs[0] not in moved for use in value.uses())


class _Head:
    """The tensors near a node that can be held as maps."""

    def __init__(self, new: GraphBuilder) -> None:
        self.new = new
        self.found: dict[ir.Value, Maps] = {}
        self._tried: dict[ir.Node, Sequence[Maps]] = {}
        self._depth = 0

    def results_of(self, node: ir.Node) -> Sequence[Maps]:
        """The node's outputs as maps; nothing if they cannot be."""
        step = None if node.domain else _STEPS.get(node.op_type)
        if node not in self._tried and step and self._depth < _DEEPEST:
            self._depth += 1
            try:
                self._tried[node] = step(node, self)
            except Declined:
                self._tried[node] = ()
            self._depth -= 1
            self.found.update(zip(node.outputs, self._tried[node]))
        return self._tried.get(node, ())

    def maps(self, value: ir.Value | None) -> Maps:
        """The value as maps. Declines if it is none."""
        if value is not None and (node := value.producer()) is not None:
            self.results_of(node)
        if value not in self.found:
            raise Declined("it is not made of maps")
        return self.found[value]

    def around(self, node: ir.Node) -> set[ir.Value]:
        """The tensors of maps that are linked to this node's, by nodes that take maps."""
        nodes = linked(node.outputs, self.results_of)
        return {x for each in nodes for x in (*operands(each), *each.outputs) if x in self.found}


def _flattened(node: ir.Node) -> Maps | None:
    """The map that a Reshape flattens, with its channels first or last."""
    x, sizes = operand(node), shape(node.outputs[0])
    axis, turn = len(sizes) - 1, producer(x, "Transpose")
    if turn is not None and permutation(turn) == [0, 2, 3, 1] and sizes[:1] == shape(x)[:1]:
        x, axis = operand(turn), 1
    if len(shape(x)) != 4 or len(sizes) < 2:
        return None
    height, width = shape(x)[2:]
    if min(height, width) < 2 or sizes[axis] != height * width:
        return None
    order = tuple(each for each in range(len(sizes)) if each != axis)
    return Maps(sizes, axis, order, ((height, width),), (x,))


def _reshape(node: ir.Node, head: _Head) -> list[Maps]:
    if source := _flattened(node):
        return [source]
    maps, sizes = head.maps(node.inputs[0]), shape(node.outputs[0])
    require(maps.lies_as(sorted(maps.order)) and len(sizes) > 1, "it would need a Transpose")
    before = math.prod(maps.sizes[: maps.axis])
    for axis, size in enumerate(sizes):
        if size == maps.sizes[maps.axis] and math.prod(sizes[:axis]) == before:
            order = tuple(each for each in range(len(sizes)) if each != axis)
            return [replace(maps, sizes=sizes, axis=axis, order=order)]
    raise Declined(_ACROSS_PIXELS)


def _transpose(node: ir.Node, head: _Head) -> list[Maps]:
    maps, perm = head.maps(node.inputs[0]), permutation(node)
    order = tuple(map(perm.index, maps.order))
    return [replace(maps, sizes=shape(node.outputs[0]), axis=perm.index(maps.axis), order=order)]


def _alike(values: Sequence[ir.Value | None], head: _Head) -> tuple[Maps, dict[int, Maps]]:
    """The largest of the computed inputs, and each of them in its order of axes, by position."""
    given = {i: head.maps(x) for i, x in enumerate(values) if x is not None and not is_constant(x)}
    require(given, "it reads only constants")
    lead = max(given.values(), key=lambda maps: math.prod(maps.sizes))
    for maps in given.values():
        is_alike = (len(maps.sizes), maps.axis) == (len(lead.sizes), lead.axis)
        require(is_alike and maps.lies_as(lead.order), "its inputs lie in different orders")
    return lead, {index: replace(maps, order=lead.order) for index, maps in given.items()}


def _concat(node: ir.Node, head: _Head) -> list[Maps]:
    (lead, given), axis, sizes = _alike(node.inputs, head), axis_of(node), shape(node.outputs[0])
    require(len(given) == len(node.inputs), "it joins a constant")
    if axis == lead.axis:
        grids = tuple(grid for maps in given.values() for grid in maps.grids)
        parts = tuple(part for maps in given.values() for part in maps.parts)
        is_computed = any(maps.is_computed for maps in given.values())
        return [Maps(sizes, axis, lead.order, grids, parts, is_computed)]
    require(all(maps.grids == lead.grids for maps in given.values()), "its inputs' maps differ")
    columns = zip(*(maps.along(axis, head.new) for maps in given.values()))
    return [lead.holding([head.new.concat(column, 1) for column in columns], sizes)]


def _elementwise(node: ir.Node, head: _Head) -> list[Maps]:
    (lead, given), new = _alike(node.inputs, head), head.new
    sizes = shape(node.outputs[0])
    require(len(sizes) == len(lead.sizes), "a constant adds axes")
    result = replace(lead, sizes=sizes)
    channels, inputs = result.channels, {}
    for index, maps in given.items():
        require(maps.grids == lead.grids, "its inputs' maps differ")
        batch = maps.around(channels, (1, 1))[0]
        require(batch in (1, result.around(channels, (1, 1))[0]), "it broadcasts part of a batch")
        inputs[index] = maps.along(channels, new)
    for index, value in enumerate(node.inputs):
        if is_constant(value) and shape(value):
            require(constant(value).size == 1 or node.op_type in BROADCASTING, _ACROSS_PIXELS)
            inputs[index] = [new.constant(part) for part in _spread(constant(value), result)]
    parts = [new.like(node, dict(zip(inputs, each)))[0] for each in zip(*inputs.values())]
    return [result.holding(parts, sizes)]


def _spread(data: Array, result: Maps) -> list[Array]:
    """A constant operand for each part, no larger than it must be."""
    data = data.reshape((1,) * (len(result.sizes) - data.ndim) + data.shape)
    place = result.order.index(result.channels)
    batch = [result.sizes[axis] for axis in result.order[:place]]
    parts = []
    for part in result.cut(data):
        if (part == part.flat[0]).all():  # Such as a scale's stride.
            parts.append(np.asarray(part.flat[0]))
            continue
        if math.prod(part.shape[:place]) > 1:
            part = np.broadcast_to(part, (*batch, *part.shape[place:]))
        parts.append(part.reshape(-1, part.shape[place], *part.shape[-2:]))
    return parts


def _on_axis(maps: Maps, axis: int, head: _Head, operate: Callable[[ir.Value], ir.Value]) -> Maps:
    """The result of an operator that works along one axis, given to it as the channels."""
    require(axis != maps.axis, _ACROSS_PIXELS)
    parts = [operate(part) for part in maps.along(axis, head.new)]
    return maps.holding(parts, (*maps.sizes[:axis], shape(parts[0])[1], *maps.sizes[axis + 1 :]))


def _slice(node: ir.Node, head: _Head) -> list[Maps]:
    maps = head.maps(node.inputs[0])
    for axis, kept in enumerate(slice_ranges(node)):
        require(kept, "it keeps nothing")
        if kept != range(maps.sizes[axis]):
            maps = _on_axis(maps, axis, head, partial(head.new.slice, kept={1: kept}))
    return [maps]


def _split(node: ir.Node, head: _Head) -> list[Maps]:
    maps, axis = head.maps(node.inputs[0]), axis_of(node)
    lengths = [len(part) for part in split_ranges(node)]
    require(axis != maps.axis and all(lengths), _ACROSS_PIXELS)
    rows = [
        head.new.multi("Split", len(lengths), part, axis=1, split=lengths)
        for part in maps.along(axis, head.new)
    ]
    return [maps.holding(parts, shape(value)) for parts, value in zip(zip(*rows), node.outputs)]


def _gather(node: ir.Node, head: _Head) -> list[Maps]:
    maps, axis, indices = head.maps(node.inputs[0]), axis_of(node), constant(node.inputs[1])
    require(indices.ndim <= 1 and indices.size and len(maps.sizes) > 2, "it changes the axes")
    maps = _on_axis(maps, axis, head, lambda x: head.new.op("Gather", x, indices.ravel(), axis=1))
    return [maps if indices.ndim else maps.without([axis])]


def _softmax(node: ir.Node, head: _Head) -> list[Maps]:
    maps, (axis, *more) = head.maps(node.inputs[0]), softmax_axes(node)
    require(not more, "it spans several axes")
    return [_on_axis(maps, axis, head, lambda x: head.new.softmax(x, [1], node.op_type))]


def _reduce(node: ir.Node, head: _Head) -> list[Maps]:
    maps, axes, sizes = head.maps(node.inputs[0]), reduced_axes(node), shape(node.outputs[0])
    require(len(axes) == 1 and len(sizes) > 1, "it spans several axes")
    maps = _on_axis(maps, axes[0], head, lambda x: head.new.reduce(node.op_type, x, [1]))
    return [maps if maps.sizes == sizes else maps.without(axes)]


def _conv(node: ir.Node, head: _Head) -> list[Maps]:
    conv, new = Conv.of(node), head.new
    require(conv.is_pointwise, _ACROSS_PIXELS)
    maps = head.maps(conv.x)
    weight = new.reshape(operand(node, 1), (conv.out_channels, conv.in_channels, 1, 1))
    return [_on_axis(maps, 1, head, lambda x: new.conv(x, weight, optional_operand(node, 2)))]


def _matmul(node: ir.Node, head: _Head) -> list[Maps]:
    matrix, maps = constant(node.inputs[1]), head.maps(node.inputs[0])
    require(matrix.ndim <= 2 and matrix.dtype.kind == "f", "it is no layer")
    require(len(shape(node.outputs[0])) > 1, "it leaves one axis")
    weight = head.new.constant(matrix.reshape(len(matrix), -1).T[:, :, None, None])
    last = len(maps.sizes) - 1
    maps = _on_axis(maps, last, head, lambda x: head.new.conv(x, weight))
    return [maps if matrix.ndim == 2 else maps.without([last])]


_STEPS: dict[str, Callable[[ir.Node, _Head], Sequence[Maps]]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(UNARY | BROADCASTING | QUANTISERS | {"Cast", "Not"}, _elementwise),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "Transpose": _transpose,
    "Concat": _concat,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Conv": _conv,
    "MatMul": _matmul,
}
