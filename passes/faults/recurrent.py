"""Recurrent layers in the forms that a compiler's importer knows."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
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
