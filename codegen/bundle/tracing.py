"""Following the NPU's outputs through the layers of a host part that only move them about."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import MOVES
from ...irgraph.query import Array, is_constant, operands
from ...verify.runtime import run_node

Spec = dict[str, Any]

# A decoder can apply these itself. Whether it must is found by trying.
_ACTIVATIONS = ("Sigmoid", "Softmax", "LogSoftmax", "Cast")
_MOST_EXACT = 1 << 24  # Whole numbers that float32 holds.


class Trace:
    """Numbers every element of the NPU's outputs, and knows where each number ends up.

    `places` has those numbers for each tensor that was followed. `ends` names the tensors that
    the host goes on to compute with.
    """

    def __init__(self, host: ir.Graph, outputs: Mapping[str, Array]) -> None:
        self._names = list(outputs)
        self._starts = np.cumsum([0, *(array.size for array in outputs.values())])
        self.places = {
            name: start + np.arange(array.size).reshape(array.shape)
            for start, (name, array) in zip(self._starts, outputs.items())
        }
        self.is_squashed = np.zeros(self._starts[-1], bool)  # By place: whether a Sigmoid reads it.
        self.ends: dict[str, None] = {}
        for node in host if self._starts[-1] < _MOST_EXACT else ():
            if not self._follow(node):
                self.ends |= {str(x.name): None for x in operands(node) if x.name in self.places}

    def _follow(self, node: ir.Node) -> bool:
        inputs = operands(node)
        moved = inputs if node.op_type == "Concat" else inputs[:1]
        if node.domain or not moved or not all(x.name in self.places for x in moved):
            return False
        if node.op_type in _ACTIVATIONS:
            results = [self.places[str(moved[0].name)]]
            self.is_squashed[results[0]] |= node.op_type == "Sigmoid"
        elif node.op_type in (*MOVES, "Concat") and all(map(is_constant, inputs[len(moved) :])):
            given = {x: x.const_value.numpy() for x in inputs if x.const_value is not None}
            given |= {x: self.places[str(x.name)].astype(np.float32) for x in moved}
            results = run_node(node, given)
        else:
            return False
        self.places |= {str(x.name): np.int64(y) for x, y in zip(node.outputs, results)}
        return True

    def tables(self) -> Iterator[Array]:
        """The ends as rows and columns, both ways round."""
        for name in self.ends:
            places = np.squeeze(self.places[name])
            splits = [places.shape[0], -1] if places.ndim > 1 else [-1, 1]
            if places.size and places.ndim < 4:
                yield places.reshape(-1, places.shape[-1] if places.ndim > 1 else 1)
                yield places.reshape(splits).T

    def table(self, field: Spec, count: int) -> Array | None:
        """The places of a decoder's field, if its tensor was followed."""
        if field["output"] not in self.places:
            return None
        rows, columns = np.ogrid[:count, : field["width"]]
        indices = field["start"] + rows * field["row"] + columns * field["column"]
        return np.asarray(self.places[field["output"]].ravel()[indices])

    def _output_of(self, places: Array) -> Array:
        return np.searchsorted(self._starts, places, "right") - 1

    def field(self, table: Array) -> Spec | None:
        """These places as a field of one of the NPU's outputs, if they are evenly spaced in one."""
        first = int(table[0, 0])
        row, column = (int(x[1]) - first if len(x) > 1 else 0 for x in (table[:, 0], table[0]))
        rows, columns = np.ogrid[: len(table), : table.shape[1]]
        output = int(self._output_of(table[0, 0]))
        is_even = np.array_equal(table, first + rows * row + columns * column)
        if not is_even or min(row, column) < 0 or self._output_of(table[-1, -1]) != output:
            return None
        steps = {"row": row, "column": column, "width": table.shape[1]}
        return {"output": self._names[output], "start": first - int(self._starts[output]), **steps}

    def stretches(self, tables: list[Array]) -> Iterator[slice]:
        """The runs of rows within which every table is evenly spaced, such as a stride's."""
        firsts = np.stack([table[:, 0] for table in tables], axis=1)
        outputs, start = self._output_of(firsts), 0
        while start < len(firsts):
            rest = firsts[start:] - firsts[start]
            step = rest[1] if len(rest) > 1 else 0
            goes_on = (rest == np.arange(len(rest))[:, None] * step) & (
                outputs[start:] == outputs[start]
            )
            length = len(list(itertools.takewhile(bool, goes_on.all(axis=1))))
            yield slice(start, start + length)
            start += length
