"""A tensor that is filled in place, box by box, as a stereo network's cost volume is.

Exporters write each assignment as scatters among Slices and Transposes. Running them all on
numbered elements shows where each element of the result comes from, however they are spelled.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from ...irgraph import facts
from ...irgraph.kinds import RESHAPES
from ...irgraph.query import (
    Array,
    argument,
    constant,
    dtype,
    is_constant,
    is_op,
    operand,
    operands,
    producer,
    readers,
    shape,
    sole_reader,
    static_shape,
)
from ...irgraph.regions import ancestors, place_of
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import CPU_OPERATOR, OPERATOR
from ...verify.interpreter import interpret
from .selection import broadcast

_SCATTERS = ("ScatterND", "ScatterElements")
_VIEWS = (*RESHAPES, "Transpose")
_Box = tuple[range, ...]  # The indices on each axis.
# It belongs to a chain that fills no boxes, so asking again would only cost time.
_IS_IRREGULAR: facts.Fact[ir.Node, bool] = facts.Fact(False)


@dataclass(frozen=True)
class _Block:
    """A tensor's elements, in their order, fill this box."""

    box: _Box
    data: ir.Value


def _data_of(node: ir.Node) -> list[ir.Value]:
    return [operand(node), operand(node, 2)] if is_op(node, *_SCATTERS) else [operand(node)]


def _only_moves(node: ir.Node) -> bool:
    if not is_op(node, *_SCATTERS, *_VIEWS, "Slice", "Gather") or not static_shape(node.outputs[0]):
        return False
    settings = [x for x in operands(node) if x not in _data_of(node)]
    return argument(node, "reduction", "none") == "none" and all(map(is_constant, settings))


def _chain(first: ir.Node) -> list[ir.Node]:
    """The moves from this scatter to the last that it leads to, with the Transposes round them."""
    reached, pending = {first}, [first]
    while pending:
        found = [
            x for x in readers(pending.pop().outputs[0]) if x not in reached and _only_moves(x)
        ]
        reached.update(found)
        pending += found
    end = max((node for node in reached if is_op(node, *_SCATTERS)), key=place_of).outputs[0]
    while (turn := sole_reader(end, "Transpose")) is not None:
        end = turn.outputs[0]

    def is_source(value: ir.Value) -> bool:
        node = value.producer()
        return node is None or not (node in reached or (is_op(node, *_VIEWS) and _only_moves(node)))

    return list(ancestors([end], is_source))


def _uniform(value: ir.Value, new: Builder) -> float | None:
    """The one number that the tensor holds throughout, if it is stored or a repeat of that."""
    if is_constant(value):
        data = constant(value)
        return data.flat[0].item() if (data == data.flat[0]).all() else None
    node = producer(value, "Expand", "Slice", *_VIEWS)
    if node is None:
        return None
    new.relies_on(node)
    return _uniform(operand(node), new)


def _box_of(numbers: Array, start: int, stop: int) -> _Box | None:
    """Where the numbers from `start` to `stop` lie, if they fill a box in their order."""
    is_own, axes = (numbers >= start) & (numbers < stop), range(numbers.ndim)
    hits = [np.flatnonzero(is_own.any(tuple(x for x in axes if x != axis))) for axis in axes]
    if not hits[0].size:
        return None
    box = tuple(range(each[0], each[-1] + 1) for each in hits)
    found = numbers[tuple(slice(axis.start, axis.stop) for axis in box)].ravel()
    return box if np.array_equal(found, np.arange(start, stop)) else None


def _layout(chain: list[ir.Node], new: Builder) -> tuple[ir.Value | Array, list[_Block]] | None:
    """The ground, which is a tensor or one number, and the blocks that lie on it."""
    made = {node.outputs[0] for node in chain}
    sources = list(dict.fromkeys(x for node in chain for x in _data_of(node) if x not in made))
    ends = np.cumsum([0, *(math.prod(shape(x)) for x in sources)]).tolist()
    if ends[-1] >= 2**31 or len(set(ends)) < len(ends):
        return None
    spans = dict(zip(sources, pairwise(ends)))
    feeds = {x: np.arange(*spans[x], dtype=np.int32).reshape(shape(x)) for x in sources}
    [numbers] = interpret(chain, feeds, chain[-1].outputs)
    blocks = [_Block(box, x) for x in sources if (box := _box_of(numbers, *spans[x]))]
    is_left = np.ones(numbers.shape, bool)
    for block in blocks:
        is_left[tuple(slice(axis.start, axis.stop) for axis in block.box)] = False
    left = numbers[is_left]
    grounds = [sources[at - 1] for at in np.unique(np.searchsorted(ends, left, side="right"))]
    fills = {_uniform(x, new) for x in grounds}
    if len(fills) <= 1 and None not in fills:
        return np.array(next(iter(fills), 0), dtype(sources[0])), blocks
    [ground, *others] = grounds
    is_in_place = shape(ground) == numbers.shape and (feeds[ground][is_left] == left).all()
    return (ground, blocks) if is_in_place and not others else None


def _assemble(box: _Box, ground: ir.Value | Array, blocks: list[_Block], new: Builder) -> ir.Value:
    """That part of the result."""
    blocks = [
        block
        for block in blocks
        if all(x.start < y.stop and y.start < x.stop for x, y in zip(box, block.box))
    ]
    if not blocks:
        if isinstance(ground, ir.Value):
            return new.slice(ground, dict(enumerate(box)))
        return broadcast(ground, tuple(map(len, box)), new)
    cuts = {}
    for axis, whole in enumerate(box):
        edges = {end for block in blocks for end in (block.box[axis].start, block.box[axis].stop)}
        if inside := sorted(end for end in edges if end in whole[1:]):
            cuts[axis] = inside
    if not cuts:
        [block] = blocks
        within = [range(x.start - y.start, x.stop - y.start) for x, y in zip(box, block.box)]
        return new.slice(new.reshape(block.data, [*map(len, block.box)]), dict(enumerate(within)))
    # The axis on which the fewest blocks are cut through.
    axis = min(cuts, key=lambda at: sum(cut in x.box[at][1:] for x in blocks for cut in cuts[at]))
    edges_in_order = [box[axis].start, *cuts[axis], box[axis].stop]
    slabs = [(*box[:axis], range(*ends), *box[axis + 1 :]) for ends in pairwise(edges_in_order)]
    return new.concat([_assemble(slab, ground, blocks, new) for slab in slabs], axis)


@rule(*_SCATTERS, mends=(OPERATOR, CPU_OPERATOR))
def fill_by_concat(node: ir.Node, new: Builder) -> Replacement:
    """Write a chain of scatters that fill boxes of a tensor as Concats of the boxes."""
    if _IS_IRREGULAR[node] or not _only_moves(node):
        return None
    chain = _chain(node)
    result = chain[-1].outputs[0]
    if (layout := _layout(chain, new)) is None:
        for each in chain:
            _IS_IRREGULAR[each] = True
        return None
    return {result: _assemble(tuple(map(range, shape(result))), *layout, new)}
