"""The INT8 trap: very different ranges under one scale, in a Concat or in an output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ..irgraph.kinds import RESHAPES
from ..irgraph.names import origin
from ..irgraph.query import (
    Array,
    is_constant,
    is_float,
    is_op,
    operand,
    operands,
    producer,
    static_shape,
)
from ..report.record import warning
from ..verify.inputs import Sample
from ..verify.interpreter import interpret
from ..verify.runtime import CannotRun

_STEPS = 255
# Three bits. Boxes leave the scores beside them 4 steps in a picture of 64 pixels, and none at 640.
_FEWEST_STEPS = 8
_MOVERS = (*RESHAPES, "Identity", "Slice", "Split", "Transpose")
_LEAST_CHANNEL = 32  # Elements. The range of a smaller slice is mostly chance.


@dataclass(frozen=True)
class Trap:
    """A node whose one INT8 scale leaves a part of its result almost no steps."""

    node: ir.Node
    start: ir.Node  # The first node that must stay in floats for that part to survive.
    reason: str  # What happens, with the measured ranges.

    def warning(self, cure: str) -> str:
        """A note for the report."""
        where = f"{origin(self.node)} ({self.node.op_type})"
        return warning(f"{where} loses its small values in INT8: {self.reason}. {cure}")


@dataclass
class _Seen:
    """A tensor's range, which holds zero as a quantiser's does, and those of its channels."""

    low: float = 0.0
    high: float = 0.0
    channels: dict[int, tuple[Array, Array]] = field(default_factory=dict)  # By axis.

    @property
    def width(self) -> float:
        return self.high - self.low

    def __str__(self) -> str:
        return f"{self.low:.3g} to {self.high:.3g}"

    def widen(self, data: Array, by_channel: bool) -> None:
        finite = np.isfinite(data)
        self.low = float(data.min(initial=self.low, where=finite))
        self.high = float(data.max(initial=self.high, where=finite))
        for axis in {1, data.ndim - 1} if by_channel and finite.all() else ():
            if data.shape[axis] > 1 and data.size >= _LEAST_CHANNEL * data.shape[axis]:
                rows = np.moveaxis(data, axis, 0).reshape(data.shape[axis], -1)
                ends = rows.min(axis=1), rows.max(axis=1)
                low, high = self.channels.get(axis, ends)
                self.channels[axis] = np.minimum(low, ends[0]), np.maximum(high, ends[1])


def find_traps(graph: ir.Graph, samples: Sequence[Sample]) -> list[Trap]:
    """Run the samples through the graph, and judge by what really reaches each place."""
    joins = [node for node in graph if is_op(node, "Concat") and is_float(node.outputs[0])]
    maps = [v for v in graph.outputs if is_float(v) and len(static_shape(v) or ()) > 2]
    seen = _watch(graph, [value for node in joins for value in operands(node)], maps, samples)
    traps = {node: trap for node in joins if (trap := _in_concat(node, seen))}
    for value in maps:
        node = _moved_from(value).producer()
        if node is not None and node not in traps and (reason := _flattening(value, seen[value])):
            parts = operands(node) if is_op(node, "Concat") else []
            squashes = (producer(_moved_from(part), "Sigmoid") for part in parts)
            traps[node] = Trap(node, next(filter(None, squashes), node), reason)
    return list(traps.values())


def _moved_from(value: ir.Value) -> ir.Value:
    while mover := producer(value, *_MOVERS):
        value = operand(mover)
    return value


def _in_concat(node: ir.Node, seen: Mapping[ir.Value, _Seen]) -> Trap | None:
    parts = [value for value in operands(node) if seen[value].width]
    # A constant, such as a class token, holds no result that could be lost.
    computed = [value for value in parts if not is_constant(value)]
    if not computed:
        return None
    joined = _Seen(min(seen[v].low for v in parts), max(seen[v].high for v in parts))
    narrow = min(computed, key=lambda value: seen[value].width)
    steps = _STEPS * seen[narrow].width / joined.width
    if steps >= _FEWEST_STEPS:
        return None
    # The compilers give a Sigmoid steps of 1/510 or 1/255, however little of 0 to 1 it reaches.
    is_faint = _STEPS * seen[narrow].width < _FEWEST_STEPS
    start = producer(_moved_from(narrow), "Sigmoid") if is_faint else None
    share = "less than one" if steps < 1 else f"{steps:.0f}"
    reason = (
        f"it puts {narrow.name} ({seen[narrow]}) into a tensor that spans {joined}, so one INT8"
        f" scale leaves it {share} of {_STEPS} steps"
    )
    return Trap(node, start or node, reason)


def _flattening(output: ir.Value, seen: _Seen) -> str | None:
    for axis, (low, high) in sorted(seen.channels.items()):
        flat = int(np.sum((high > low) & (_STEPS * (high - low) < seen.width)))
        if flat * 10 >= len(low):
            return (
                f"{output.name} spans {seen}, so one INT8 scale leaves {flat} of its {len(low)}"
                f" channels (axis {axis}) less than one of {_STEPS} steps"
            )
    return None


def _watch(
    graph: ir.Graph, whole: list[ir.Value], by_channel: list[ir.Value], samples: Sequence[Sample]
) -> dict[ir.Value, _Seen]:
    seen = {value: _Seen() for value in (*whole, *by_channel)}

    def widen(value: ir.Value, data: Array) -> Array:
        if value in seen:
            seen[value].widen(data, value in by_channel)
        return data

    for sample in samples if seen else ():
        feeds = {value: sample[str(value.name)] for value in graph.inputs}
        with suppress(CannotRun):  # What ran up to there still counts.
            interpret(graph, feeds, by_channel, disturb=widen, stood_in=set())
    return seen
