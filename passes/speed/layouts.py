"""A chain of Reshapes and Transposes, as the order in which it reads its source."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ...irgraph.kinds import RESHAPES
from ...irgraph.query import Shape, is_op, operand, producer, require, shape, used_once
from ...irgraph.views import permutation
from ...rewrite.rule import Builder

_LONGEST_CHAIN = 8


class Sweep(NamedTuple):
    """One of the nested loops that read the source: its length and its step in elements."""

    size: int
    stride: int


def _joined(runs: Iterable[Sweep]) -> list[Sweep]:
    """The same loops, as few as can be."""
    result: list[Sweep] = []
    for run in runs:
        if result and result[-1].stride == run.size * run.stride:
            result[-1] = Sweep(result[-1].size * run.size, run.stride)
        elif run.size > 1:
            result.append(run)
    return result


def by_axis(runs: Sequence[Sweep], sizes: Shape) -> list[list[Sweep]]:
    """The loops that make up each axis of a shape. Declines if an axis ends within a loop."""
    pending, axes = _joined(runs), []
    for size in sizes:
        axis: list[Sweep] = []
        while size > 1:
            run = pending.pop(0)
            taken = min(size, run.size)
            require(max(size, run.size) % taken == 0, "a Reshape cuts across transposed axes")
            axis.append(Sweep(taken, run.stride * run.size // taken))
            if taken < run.size:
                pending.insert(0, Sweep(run.size // taken, run.stride))
            size //= taken
        axes.append(axis)
    return axes


def rearranged(x: ir.Value, runs: Sequence[Sweep], sizes: Shape, new: Builder) -> ir.Value:
    """`x` read by these loops, with at most one Transpose. Only their strides' order counts."""
    runs = [run for run in runs if run.size > 1]
    stored = sorted(runs, key=lambda run: -run.stride)
    dense = {run: math.prod(r.size for r in stored[i + 1 :]) for i, run in enumerate(stored)}
    runs = _joined(Sweep(run.size, dense[run]) for run in runs)
    if len(runs) > 1:
        stored = sorted(runs, key=lambda run: -run.stride)
        extra = max(4 - len(runs), 0)  # Compilers are at home with four axes.
        x = new.reshape(x, [1] * extra + [run.size for run in stored])
        x = new.transpose(x, [*range(extra), *(extra + stored.index(run) for run in runs)])
    return new.reshape(x, sizes)


@dataclass(frozen=True)
class Moves:
    """The Reshapes and Transposes that lead from `source` to a tensor."""

    source: ir.Value
    nodes: Sequence[ir.Node]

    @classmethod
    def ending_at(cls, value: ir.Value) -> Moves:
        """The longest chain that computes `value`; it may be empty."""
        nodes: list[ir.Node] = []
        while len(nodes) < _LONGEST_CHAIN and (node := producer(value, *RESHAPES, "Transpose")):
            nodes.insert(0, node)
            value = operand(node)
        return cls(value, nodes)

    @property
    def is_private(self) -> bool:
        """Whether nothing else reads its source or its inner tensors."""
        return all(used_once(node.inputs[0]) for node in self.nodes)

    def runs(self) -> list[Sweep]:
        """The loops that read the source in the order of the chain's result."""
        require(0 not in shape(self.source), "the tensor is empty")
        runs = [Sweep(math.prod(shape(self.source)), 1)]
        for node in self.nodes:
            if is_op(node, "Transpose"):
                axes = by_axis(runs, shape(node.inputs[0]))
                runs = [run for axis in permutation(node) for run in axes[axis]]
        return _joined(runs)

    def on(self, x: ir.Value, new: Builder) -> ir.Value:
        """The same chain on another tensor of the source's shape."""
        for node in self.nodes:
            x = new.like(node, {0: x})[0]
        return x
