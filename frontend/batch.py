"""Changing the batch of a model that was exported with it written into shapes and constants."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ..errors import InputError
from ..irgraph.builder import stored
from ..irgraph.edit import Editor
from ..irgraph.kinds import BROADCASTING
from ..irgraph.names import origin
from ..irgraph.query import Array, Shape, is_op, reads
from ..verify import metric
from ..verify.inputs import made_up_samples
from ..verify.interpreter import interpret
from ..verify.runtime import CannotRun

# The constants to put in, by the number of the node and of its input.
Edits = dict[tuple[int, int], Array]
_SIZES = {"Reshape": 1, "Expand": 1, "Resize": 3}  # Which input gives the result's shape.


def changed_batches(declared: Mapping[ir.Value, object]) -> dict[ir.Value, int]:
    """The inputs whose first axis was exported with another fixed size than it has now."""
    return {
        value: size
        for value, size in declared.items()
        if isinstance(size, int) and size > 0 and value.shape and value.shape[0] != size
    }


def apply_edits(graph: ir.Graph, edits: Edits) -> None:
    """Put the constants in."""
    if not edits:
        return
    nodes, editor = list(graph), Editor(graph)
    for (number, index), array in edits.items():
        value = stored(array)
        nodes[number].replace_input_with(index, value)
        editor.store([value], origin(nodes[number]))
    editor.remove_all_dead()


def find_edits(graph: ir.Graph, exported: Mapping[ir.Value, int]) -> Edits:
    """What makes the graph compute, for each item of its new batch, what it did at the old one.

    It runs the graph at both sizes. Raises InputError if the results then differ.
    """
    changes = {(old, value.shape[0]) for value, old in exported.items() if value.shape}
    if len(changes) != 1:
        return {}
    [(old, new)] = changes
    assert isinstance(new, int)
    sample, items = next(made_up_samples(graph))[0], np.arange(new) % old
    before = {value: sample[str(value.name)] for value in graph.inputs}
    before |= {value: _varied(before[value], old) for value in exported}
    after = before | {value: before[value][items] for value in exported}
    shapes = {value: data.shape for value, data in before.items()}

    def note_shape(value: ir.Value, data: Array) -> Array:
        shapes[value] = np.shape(data)
        return data

    try:
        expected = interpret(graph, before, graph.outputs, disturb=note_shape)
    except CannotRun:
        return {}  # Its other sizes have changed too, and the usual check will name the node.
    walk = _Walk(old, new, shapes, after)
    try:
        for number, node in enumerate(graph):
            walk.run(number, node)
    except CannotRun:
        return {}
    for value, want in zip(graph.outputs, expected if walk.edits else ()):
        if not walk.keeps(value, want, items):
            raise InputError(
                f"The model's batch of {old} is built into how it computes {value.name!r}, so it"
                f" cannot become {new}. Export it again with the batch that you need."
            )
    return walk.edits


def _varied(data: Array, count: int) -> Array:
    """A batch of `count` items that all differ, made of the first one."""
    return np.stack([np.roll(data[0], 7 * item + item // 2) for item in range(count)])


def _axis_after(outer: int, batch: int, sizes: list[int]) -> int:
    """Where a Reshape puts a batch that `outer` blocks enclose. It leads in [batch * heads]."""
    axes = [(math.prod(sizes[:axis]), size) for axis, size in enumerate(sizes)]
    if outer > 1 and (outer, batch) in axes:
        return axes.index((outer, batch))
    return next((at for at, (start, size) in enumerate(axes) if start * size >= outer * batch), 0)


class _Walk:
    """Runs the nodes at the new batch, beside the shapes that they had at the old one."""

    def __init__(
        self, old: int, new: int, shapes: Mapping[ir.Value, Shape], feeds: dict[ir.Value, Array]
    ) -> None:
        self.old, self.new, self.shapes, self.data = old, new, shapes, feeds
        self.computed = set(feeds)  # What depends on the inputs.
        self.edits: Edits = {}

    def batch_axis(self, value: ir.Value | None) -> int | None:
        if value not in self.computed or value not in self.shapes:
            return None
        pairs = zip(self.shapes[value], np.shape(self.data[value]))
        return next((axis for axis, (was, now) in enumerate(pairs) if was != now), None)

    def fixed(self, value: ir.Value | None) -> Array | None:
        if value is None or value in self.computed:
            return None
        return self.data[value] if value.const_value is None else value.const_value.numpy()

    def run(self, number: int, node: ir.Node) -> None:
        inputs, changed = list(node.inputs), self.changed_constants(node)
        self.edits |= {(number, index): array for index, array in changed.items()}
        for index, array in changed.items():
            node.replace_input_with(index, stored(array))
        try:
            feeds = {value: self.data[value] for value in reads(node) if value in self.data}
            outputs = [value for value in node.outputs if value.name]
            self.data.update(zip(outputs, interpret([node], feeds, outputs)))
        finally:
            for index in changed:
                node.replace_input_with(index, inputs[index])
        if not self.computed.isdisjoint(feeds):
            self.computed.update(outputs)

    def changed_constants(self, node: ir.Node) -> dict[int, Array]:
        carrier = next((x for x in node.inputs if self.batch_axis(x) is not None), None)
        if carrier is None or (axis := self.batch_axis(carrier)) is None:
            return {}
        if is_op(node, *_SIZES):
            return self.changed_sizes(node, self.shapes[carrier], axis)
        if not is_op(node, "Concat", "MatMul", *BROADCASTING):
            return {}
        from_back, size = axis - len(self.shapes[carrier]), self.shapes[carrier][axis]
        changed = {}
        for index, value in enumerate(node.inputs):
            data = self.fixed(value)
            if data is None or data.ndim < -from_back or data.shape[from_back] != size:
                continue
            if (size > 1 or is_op(node, "Concat")) and (
                from_back < -2 or not is_op(node, "MatMul")
            ):
                wanted = np.arange(size * self.new // self.old) % size
                changed[index] = data.take(wanted, from_back)
        return changed

    def changed_sizes(self, node: ir.Node, sizes: Shape, axis: int) -> dict[int, Array]:
        index, result = _SIZES[node.op_type], list(self.shapes[node.outputs[0]])
        given = self.fixed(node.inputs[index] if index < len(node.inputs) else None)
        if given is None or len(given) != len(result) or not result:
            return {}
        if node.op_type == "Reshape":
            axis = _axis_after(math.prod(sizes[:axis]), self.old, result)
        else:
            axis += len(result) - len(sizes)
        if given[axis] <= 0 or result[axis] % self.old:
            return {}
        changed = given.copy()
        changed[axis] = result[axis] // self.old * self.new
        return {index: changed}

    def keeps(self, output: ir.Value, before: Array, items: Array) -> bool:
        """Whether each item of the batch has the result that it had."""
        axis, sizes, after = self.batch_axis(output), before.shape, self.data[output]
        if axis is not None:
            if sizes[axis] % self.old:
                return False
            by_item = before.reshape(*sizes[:axis], self.old, -1)
            before = by_item.take(items, axis).reshape(*sizes[:axis], -1, *sizes[axis + 1 :])
        return metric.compare(str(output.name), before, after, metric.MODEL_TOLERANCE).agrees
