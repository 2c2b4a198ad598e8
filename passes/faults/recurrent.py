"""Recurrent layers in the forms that a compiler's importer knows."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.intervals import interval
from ...irgraph.kinds import MOVES
from ...irgraph.query import (
    Array,
    argument,
    constant,
    dtype,
    operand,
    optional_operand,
    producer,
    require,
    shape,
    use_count,
)
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ..decompose.recurrent import unroll_recurrence

_SATURATED = 16  # From here on a Sigmoid or a Tanh is flat in single precision.


def _require_whole_sequences(node: ir.Node) -> None:
    require(optional_operand(node, 4) is None, "its sequences have their own lengths")
    require(not argument(node, "layout"), "its batch axis comes first")


@constraint("GRU", "LSTM")
def no_skipped_recurrent_inputs(node: ir.Node) -> str | None:
    """A recurrent layer that has a later input also has its bias and initial hidden state."""
    for position, name in ((3, "bias"), (5, "initial hidden state")):
        if any(node.inputs[position + 1 :]) and node.inputs[position] is None:
            return f"it has no {name}"
    return None


@rule("GRU", "LSTM", mends=no_skipped_recurrent_inputs)
def give_skipped_inputs(node: ir.Node, new: Builder) -> Replacement:
    """Give zeros to a recurrent layer that skips its bias or its initial hidden state."""
    directions, rows, _ = shape(node.inputs[2])
    zeros = {3: np.zeros((directions, 2 * rows))}
    if (cell := optional_operand(node, 6)) is not None:
        zeros[5] = np.zeros(shape(cell))
    skipped = [position for position in zeros if node.inputs[position] is None]
    return new.like(node, {i: new.constant(zeros[i], dtype(node.inputs[0])) for i in skipped})


@constraint("GRU", "LSTM")
def forward_recurrence(node: ir.Node) -> str | None:
    """A recurrent layer runs forward, or both ways."""
    return "it runs in reverse" if argument(node, "direction") == "reverse" else None


@rule("GRU", "LSTM", mends=forward_recurrence)
def run_forward_on_reversed(node: ir.Node, new: Builder) -> Replacement:
    """Run a reverse layer forward, on the reversed sequence."""
    _require_whole_sequences(node)
    backwards = {0: range(shape(node.inputs[0])[0])[::-1]}
    history, *states = new.like(node, {0: new.slice(operand(node), backwards)}, direction="forward")
    return [None if history.name == "" else new.slice(history, backwards), *states]


@constraint("GRU", reads_consumers=True)
def gru_history_is_read(node: ir.Node) -> str | None:
    """A GRU's first output is read."""
    return "only its last state is" if not use_count(node.outputs[0]) else None


@rule("GRU", mends=gru_history_is_read)
def take_state_from_history(node: ir.Node, new: Builder) -> Replacement:
    """Take a GRU's last state from its first output."""
    _require_whole_sequences(node)
    whole = ir.Node("", "GRU", node.inputs, dict(node.attributes), version=node.version)
    history = new.adopt(whole)[0]
    steps, directions = shape(history)[:2]
    ends = [0] if argument(node, "direction") == "reverse" else [steps - 1, 0][:directions]
    states = [
        new.slice(history, {0: range(end, end + 1), 1: range(side, side + 1)})
        for side, end in enumerate(ends)
    ]
    return [None, new.reshape(new.concat(states, 1), shape(node.outputs[1]))]


def _magnitude(value: ir.Value | None) -> float:
    """The most that an input or a state of a recurrent layer can hold."""
    if value is None:
        return 0
    while mover := producer(value, *MOVES):
        value = operand(mover)
    layer = producer(value, "GRU", "LSTM")
    if layer is None or argument(layer, "activations") or value in layer.outputs[2:]:
        return interval(value).magnitude
    return max(1, _magnitude(optional_operand(layer, 5)) if layer.op_type == "GRU" else 0)


def _biases(node: ir.Node) -> list[Array]:
    """Those of the input's product and of the state's, each [directions, gates]."""
    directions, rows, _ = shape(node.inputs[2])
    given = optional_operand(node, 3)
    both = constant(given) if given else np.zeros((directions, 2 * rows), dtype(node.inputs[0]))
    return np.split(both, 2, axis=1)


def _reach(weights: Array, bias: Array, magnitude: float) -> float:
    """The most that a product and its bias can add to a gate."""
    if magnitude == np.inf:
        return magnitude
    return float((np.abs(weights).sum(axis=2) * magnitude + np.abs(bias)).max())


def _state_reach(node: ir.Node) -> float:
    state = max(1, _magnitude(optional_operand(node, 5)))
    return _reach(constant(node.inputs[2]), _biases(node)[1], state)


@constraint("GRU", advice="Export one step, and loop on the host.")
def max_gru_gate(node: ir.Node, limit: int) -> str | None:
    """The inputs of a GRU's gates cannot pass {limit}, whatever the model is given."""
    reach = _reach(constant(node.inputs[1]), _biases(node)[0], _magnitude(node.inputs[0]))
    reach += _state_reach(node)
    if reach <= limit:
        return None
    return "nothing bounds them" if reach == np.inf else f"they can reach {reach:.0f}"


@rule("GRU", mends=max_gru_gate)
def clip_gate_inputs(node: ir.Node, new: Builder) -> Replacement:
    """Weigh a GRU's input before it, and clip that where the gates are flat. Or else unroll it."""
    state, limit = _state_reach(node), new.target.limit(max_gru_gate) or 0
    bound = np.floor(limit - state)
    if bound < state + _SATURATED or argument(node, "activations"):
        return unroll_recurrence.propose(node, new)
    weights, (input_bias, state_bias) = constant(node.inputs[1]), _biases(node)
    directions, rows, features = weights.shape
    product = new.op("MatMul", operand(node), weights.reshape(-1, features).T)
    clipped = new.op("Clip", new.op("Add", product, input_bias.ravel()), -bound, bound)
    picks = np.eye(directions * rows, dtype=weights.dtype).reshape(directions, rows, -1)
    bias = np.hstack([np.zeros_like(input_bias), state_bias])
    return new.like(node, {0: clipped, 1: new.constant(picks), 3: new.constant(bias)})
