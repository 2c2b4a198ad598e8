"""What recognition may look at: the graph's last operators, its metadata, and a few samples."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from ..irgraph.kinds import DATA_DEPENDENT, WEIGHTED
from ..irgraph.query import Array, static_shape

Outputs = Mapping[str, Array]  # Of one sample, by name. It may hold the sample's inputs too.

_LEAST_SIDE = 8
_ROUNDING = 1e-3


@dataclass
class Clues:
    """The evidence on one model. Each of `samples` has a batch of 1."""

    model: ir.Model
    samples: Sequence[Outputs]
    free: list[str]  # The outputs that no task has claimed yet.
    made_up: bool
    asked: bool = False  # Whether the user named the task that is being sought.

    def stacks(self, kinds: str = "f") -> Iterator[tuple[str, Array]]:
        """The free outputs of these numpy kinds and one shape, with the samples along axis 0."""
        for name in list(self.free):
            arrays = [sample[name] for sample in self.samples]
            is_regular = len({x.shape for x in arrays}) == 1 and arrays[0].size
            if is_regular and name not in self.open_outputs and arrays[0].dtype.kind in kinds:
                stack = np.stack(arrays)
                if np.isfinite(stack).all():
                    yield name, stack

    @cached_property
    def open_outputs(self) -> list[str]:
        """Those whose size may depend on what is found."""
        graph = self.model.graph
        if not any(node.op_type in DATA_DEPENDENT - {"If"} for node in graph):
            return []
        return [str(value.name) for value in graph.outputs if static_shape(value) is None]

    def ends_in(self, output: str, *op_types: str) -> bool:
        """Whether one of these is among the last trained layers, or comes after them."""
        pending = [value for value in self.model.graph.outputs if value.name == output]
        visited = set()
        while pending:
            node = pending.pop().producer()
            if node is None or node in visited:
                continue
            if node.op_type in op_types:
                return True
            visited.add(node)
            if node.op_type not in WEIGHTED:
                pending += [value for value in node.inputs if value is not None]
        return False

    def is_squashed(self, output: str) -> bool:
        """Whether the graph makes probabilities of some of its numbers."""
        return self.ends_in(output, "Sigmoid", "HardSigmoid", "Softmax")

    def input_shape(self, value: ir.Value) -> Sequence[int]:
        """Empty if neither the samples nor the graph tell it."""
        given = self.samples[0].get(str(value.name))
        return given.shape if given is not None else static_shape(value) or ()

    @cached_property
    def picture(self) -> tuple[int, int] | None:
        """The width and height of the first input that could be a picture."""
        for shape in map(self.input_shape, self.model.graph.inputs):
            if len(shape) == 4 and min(shape[1], shape[3]) <= 4:
                height, width = shape[2:] if shape[1] <= 4 else shape[1:3]
                if min(height, width) >= _LEAST_SIDE:
                    return width, height
        return None

    @cached_property
    def takes_tokens(self) -> bool:
        """Whether an input is of whole numbers, and is no picture."""
        types = [value.dtype for value in self.model.graph.inputs]
        return ir.DataType.INT64 in types or ir.DataType.INT32 in types

    def takes(self, pattern: str) -> bool:
        """Whether an input has such a name."""
        return any(named(str(value.name), pattern) for value in self.model.graph.inputs)

    def mask_of(self, steps: int) -> str | None:
        """The input that tells which of so many steps are real, if the samples hold it."""
        for name in (str(value.name) for value in self.model.graph.inputs):
            masks = [sample[name] for sample in self.samples if name in sample]
            is_binary = masks and all(x.size == steps and np.isin(x, (0, 1)).all() for x in masks)
            if is_binary and named(name, "mask") and all(x.flat[0] or x.flat[-1] for x in masks):
                return name
        return None

    def literal(self, key: str) -> Any:
        """A Python literal in the metadata, as Ultralytics writes them. None if there is none."""
        try:
            return ast.literal_eval(self.model.metadata_props.get(key, ""))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return None

    @cached_property
    def all_names(self) -> list[str]:
        """The classes' names: Ultralytics' `names`, or the lines of PaddleOCR's `character`."""
        names = self.literal("names")
        if isinstance(names, dict | list):
            return [str(name) for name in (names.values() if isinstance(names, dict) else names)]
        lines = self.model.metadata_props.get("character", "").removesuffix("\n")
        return lines.split("\n") if lines else []

    def names(self, count: int) -> list[str] | None:
        """The classes' names, if there are so many."""
        return self.all_names if len(self.all_names) == count else None


def named(name: str, pattern: str) -> bool:
    """Whether the name holds one of these words, in any case."""
    return re.search(pattern, name, re.IGNORECASE) is not None


def is_fraction(values: Array) -> bool:
    """Whether all lie from 0 to 1."""
    return bool(values.min(initial=0) >= -_ROUNDING and values.max(initial=0) <= 1 + _ROUNDING)


def sums_to_one(scores: Array, axis: int) -> bool:
    """Whether these are the probabilities of classes along this axis."""
    return is_fraction(scores) and np.allclose(scores.sum(axis=axis), 1, atol=1e-2)


def long_axes(stack: Array) -> list[int]:
    """The sizes over 1 of an output's own axes."""
    return [size for size in stack.shape[1:] if size > 1]


def as_maps(stack: Array, picture: tuple[int, int] | None) -> tuple[Array, bool] | None:
    """As [samples, channels, rows, columns], and whether the output has its channels last.

    None unless the output is a map in the proportions of the picture.
    """
    if picture is None or stack.ndim not in (3, 4, 5):
        return None
    if stack.ndim < 5:
        is_single = stack.ndim == 3 or stack.shape[1] == 1
        options = [(stack.reshape(len(stack), 1, *stack.shape[-2:]), False)] if is_single else []
    elif stack.shape[1] == 1:
        options = [(stack[:, 0], False), (np.moveaxis(stack[:, 0], 3, 1), True)]
    else:
        return None
    for maps, channels_last in options:
        rows, columns = maps.shape[2:]
        slack = max(picture) / max(rows, columns) + max(picture) / 50
        if min(rows, columns) > 1 and abs(columns * picture[1] / rows - picture[0]) <= slack:
            return maps, channels_last
    return None
