"""Recurrent layers over a fixed length, written out step by step with shared weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import RECURRENT
from ...irgraph.query import (
    Declined,
    argument,
    dtype,
    operand,
    optional_operand,
    require,
    shape,
    use_count,
)
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from ..limits.arithmetic import plain_recurrence, single_lstm_batch
from ..simplify.control_flow import require_room

_Activation = Callable[[ir.Value], ir.Value]
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_NODES_PER_GATE = 5
# How many of alpha and beta each takes from the layer's lists.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), 0),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), 1),
    "HardSigmoid": 2,
}


def _activations(node: ir.Node, directions: int, new: Builder) -> Iterator[_Activation]:
    known = {name.lower(): name for name in _PARAMETERS}
    lists = {name: list(argument(node, f"activation_{name}") or ()) for name in ("alpha", "beta")}
    given = node.attributes.get_strings("activations") or _USUAL[node.op_type] * directions
    for name in given:
        if (op_type := known.get(name.lower())) is None:
            raise Declined(f"it has the activation {name}")
        taken = list(lists)[: _PARAMETERS[op_type]]
        require(all(lists[key] for key in taken), f"it leaves out the parameters of its {name}")
        settings = {key: lists[key].pop(0) for key in taken}
        yield lambda x, op=op_type, given=settings: new.op(op, x, **given)  # type: ignore[misc]


class _Cell:
    """One direction of a layer. States are [batch, hidden, 1, 1], so that products are Convs."""

    def __init__(
        self, node: ir.Node, x: ir.Value, side: int, activations: list[_Activation], new: Builder
    ) -> None:
        self.node, self.side, self.activations, self.new = node, side, activations, new
        self.hidden = shape(node.inputs[2])[2]
        gates = _GATES[node.op_type]
        self._inputs = new.conv(x, self._weight(1, 0, gates), self._vector(3, 0, gates))
        # A GRU's last gate has a product of its own, since the reset gate may come before it.
        spans = [(0, 2), (2, 3)] if node.op_type == "GRU" else [(0, gates)]
        self._recurrences = [
            (self._weight(2, a, b), self._vector(3, gates + a, gates + b)) for a, b in spans
        ]
        peepholes = [self._vector(7, gate, gate + 1) for gate in range(3)]
        self._peepholes = [p and new.reshape(p, (self.hidden, 1, 1)) for p in peepholes]

    def _gates(self, start: int, stop: int) -> range:
        return range(start * self.hidden, stop * self.hidden)

    def _vector(self, position: int, start: int, stop: int) -> ir.Value | None:
        value, rows = optional_operand(self.node, position), self._gates(start, stop)
        if value is None:
            return None
        part = self.new.slice(value, {0: range(self.side, self.side + 1), 1: rows})
        return self.new.reshape(part, (len(rows),))

    def _weight(self, position: int, start: int, stop: int) -> ir.Value:
        kept = {0: range(self.side, self.side + 1), 1: self._gates(start, stop)}
        part = self.new.slice(operand(self.node, position), kept)
        return self.new.reshape(part, (*shape(part)[1:], 1, 1))

    def _input(self, time: int, start: int, stop: int) -> ir.Value:
        return self.new.slice(self._inputs, {1: self._gates(start, stop), 2: range(time, time + 1)})

    def _gate(self, values: ir.Value, index: int) -> ir.Value:
        return self.new.slice(values, {1: self._gates(index, index + 1)})

    def _activate(self, index: int, x: ir.Value) -> ir.Value:
        if clip := argument(self.node, "clip"):
            x = self.new.op("Clip", x, min=-clip, max=clip)
        return self.activations[index](x)

    def step(self, time: int, h: ir.Value, c: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The hidden and the cell state after this step."""
        op, kind = self.new.op, self.node.op_type
        gates = 2 if kind == "GRU" else _GATES[kind]
        sums = op("Add", self.new.conv(h, *self._recurrences[0]), self._input(time, 0, gates))
        if kind == "RNN":
            return self._activate(0, sums), c
        return (self._gru(time, sums, h), c) if kind == "GRU" else self._lstm(sums, c)

    def _gru(self, time: int, sums: ir.Value, h: ir.Value) -> ir.Value:
        op, gates = self.new.op, self._activate(0, sums)
        update, reset = self._gate(gates, 0), self._gate(gates, 1)
        if argument(self.node, "linear_before_reset"):
            memory = op("Mul", reset, self.new.conv(h, *self._recurrences[1]))
        else:
            memory = self.new.conv(op("Mul", reset, h), *self._recurrences[1])
        fresh = self._activate(1, op("Add", memory, self._input(time, 2, 3)))
        return op("Add", op("Mul", op("Sub", 1.0, update), fresh), op("Mul", update, h))

    def _lstm(self, sums: ir.Value, c: ir.Value) -> tuple[ir.Value, ir.Value]:
        op = self.new.op

        def gate(index: int, cell: ir.Value) -> ir.Value:
            total, peephole = self._gate(sums, index), self._peepholes[index]
            return self._activate(
                0, op("Add", total, op("Mul", cell, peephole)) if peephole else total
            )

        enter = gate(0, c)
        keep = op("Sub", 1.0, enter) if argument(self.node, "input_forget") else gate(2, c)
        c = op("Add", op("Mul", keep, c), op("Mul", enter, self._activate(1, self._gate(sums, 3))))
        return op("Mul", gate(1, c), self.activations[2](c)), c


@constraint("GRU", advice="Export it with a batch of 1.")
def single_two_way_gru_batch(node: ir.Node) -> str | None:
    """A GRU that runs both ways has a batch of 1."""
    batch = shape(node.inputs[0])[0 if argument(node, "layout") else 1]
    is_hit = batch != 1 and argument(node, "direction") == "bidirectional"
    return f"its batch is {batch}" if is_hit else None


@rule("LSTM", "GRU", mends=(single_lstm_batch, single_two_way_gru_batch))
def split_lstm_batch(node: ir.Node, new: Builder) -> Replacement:
    """Run an LSTM or a GRU once for each item of the batch, on the same weights."""
    require(not new.breaks(node, plain_recurrence), "it is not the usual cell")
    batch = shape(node.inputs[0])[1]
    require_room(new, 4 * batch)
    results = []
    for item in range(batch):
        given = {i: value for i in (0, 5, 6) if (value := optional_operand(node, i))}
        parts = {i: new.slice(value, {1: range(item, item + 1)}) for i, value in given.items()}
        results.append(new.like(node, parts))
    return [
        new.concat(parts, 2 if position == 0 else 1) if use_count(old) else None
        for position, (old, parts) in enumerate(zip(node.outputs, zip(*results)))
    ]


@constraint("GRU", advice="Export it with linear_before_reset=1, as PyTorch does.")
def reset_after_linear(node: ir.Node) -> str | None:
    """A GRU sets linear_before_reset."""
    return None if argument(node, "linear_before_reset") else "it does not"


@constraint("GRU")
def no_single_step_gru(node: ir.Node) -> str | None:
    """A GRU of one step, as in a streaming model, is written out: its own gates overflow."""
    steps = shape(node.inputs[0])[argument(node, "layout") or 0]
    return "it has one step" if steps == 1 else None


@rule(*RECURRENT, mends=(OPERATOR, plain_recurrence, reset_after_linear, no_single_step_gru))
def unroll_recurrence(node: ir.Node, new: Builder) -> Replacement:
    """Write out each step of a GRU, RNN or LSTM over a fixed length. The steps share weights."""
    require(optional_operand(node, 4) is None, "its sequences have their own lengths")
    is_batch_first, direction = argument(node, "layout"), argument(node, "direction")
    x = new.transpose(operand(node), [0, 2, 1] if is_batch_first else [1, 2, 0])
    (batch, _, steps), (sides, _, hidden) = shape(x), shape(node.inputs[2])
    require(steps and batch, "it is empty")
    require_room(new, steps * sides * _GATES[node.op_type] * _NODES_PER_GATE)
    x = new.reshape(x, (*shape(x), 1))
    activations, each = list(_activations(node, sides, new)), len(_USUAL[node.op_type])

    def initial(position: int, side: int) -> ir.Value:
        value = optional_operand(node, position)
        if value is None:
            return new.constant(np.zeros((batch, hidden, 1, 1), dtype(x)))
        part = new.slice(value, {int(bool(is_batch_first)): range(side, side + 1)})
        return new.reshape(part, (batch, hidden, 1, 1))

    results = []
    for side in range(sides):
        cell = _Cell(node, x, side, activations[side * each : (side + 1) * each], new)
        h, c, history = initial(5, side), initial(6, side), {}
        for time in range(steps)[:: -1 if side or direction == "reverse" else 1]:
            h, c = cell.step(time, h, c)
            history[time] = h
        results.append((_join([history[time] for time in range(steps)], new), h, c))

    # Each result is now [batch, hidden, time, direction].
    y, *states = (new.concat(parts, 3) for parts in zip(*results))
    order = [0, 2, 3, 1] if is_batch_first else [2, 3, 0, 1]
    last = (batch, sides, hidden) if is_batch_first else (sides, batch, hidden)
    return [new.transpose(y, order), *(new.reshape(new.transpose(s, order), last) for s in states)]


def _join(steps: list[ir.Value], new: Builder) -> ir.Value:
    """The steps side by side, a few at a time, since compilers limit a Concat's inputs."""
    while len(steps) > 1:
        steps = [new.concat(steps[start : start + 16], 2) for start in range(0, len(steps), 16)]
    return steps[0]
