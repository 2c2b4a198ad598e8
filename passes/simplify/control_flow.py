"""Branches and loops whose course is known ahead of time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...irgraph.inline import inline
from ...irgraph.loops import keeps_going
from ...irgraph.query import (
    Declined,
    argument,
    constant,
    is_constant,
    operands,
    optional_operand,
    rank,
    require,
    shape,
)
from ...irgraph.schemas import opset_of
from ...irgraph.shapes import Provenance, source_of
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from ...verify.interpreter import evaluate
from ...verify.runtime import CannotRun


@rule("If", mends=OPERATOR)
def inline_if(node: ir.Node, new: Builder) -> Replacement:
    """Replace an If on a constant by the branch that it takes."""
    require(is_constant(node.inputs[0]), "its condition depends on the data")
    branch = "then_branch" if constant(node.inputs[0]).all() else "else_branch"
    return inline(node.attributes[branch].as_graph(), [], new)


def require_room(new: Builder, nodes: int) -> None:
    """Decline an unrolling that would make more nodes than the limit."""
    limit = new.max_unroll
    require(nodes <= limit, f"it would unroll to over {limit} nodes; raise --limit max_unroll=N")


def stack(steps: Sequence[ir.Value], axis: int, new: Builder) -> ir.Value:
    """The tensors joined along a new axis."""
    return new.concat([new.op("Unsqueeze", step, axes=[axis]) for step in steps], axis)


def worked_out(value: ir.Value, new: Builder) -> ir.Value:
    """A counter or a condition as a constant, so that each step does not compute it all again."""
    if is_constant(value) or source_of(value) is not Provenance.CONSTANTS:
        return value
    try:
        (data,) = evaluate([value])
    except CannotRun as error:
        raise Declined(f"its body cannot be evaluated: {error}") from None
    return new.constant(data) if isinstance(data, np.ndarray) and data.size <= 64 else value


@rule("Loop", mends=OPERATOR)
def unroll_loop(node: ir.Node, new: Builder) -> Replacement:
    """Write out each step of a Loop whose trip count is constant. The steps share weights."""
    body, limit = node.attributes["body"].as_graph(), optional_operand(node, 0)
    require(limit is None or is_constant(limit), "its trip count depends on the data")
    trips = new.max_unroll + 1 if limit is None else int(constant(limit).item())
    goes_on = optional_operand(node, 1) or new.constant(True)
    runs_to_the_end = keeps_going(body)
    state = list(node.inputs[2:])
    history: list[list[ir.Value]] = []
    weights: dict[ir.Value, ir.Value] = {}
    while len(history) < trips:
        require(is_constant(goes_on), "when it stops depends on the data")
        if not constant(goes_on).all():
            break
        require_room(new, (trips if runs_to_the_end else len(history) + 1) * max(1, len(body)))
        counter = new.constant(np.full((1,) * len(body.inputs[0].shape or ()), len(history)))
        condition, *results = inline(body, [counter, goes_on, *state], new, weights)
        goes_on = worked_out(condition, new)
        state = [worked_out(value, new) for value in results[: len(state)]]
        history.append(results[len(state) :])
    require(history or len(node.outputs) == len(state), "it never runs")
    return [*state, *(stack(steps, 0, new) for steps in zip(*history))]


@rule("Scan", mends=OPERATOR)
def unroll_scan(node: ir.Node, new: Builder) -> Replacement:
    """Write out each step of a Scan over a fixed length. The steps share weights."""
    require(opset_of(node) >= 9, "it is the batched Scan of opset 8")
    body, count = node.attributes["body"].as_graph(), argument(node, "num_scan_inputs")
    state, sources = operands(node)[:-count], operands(node)[-count:]
    given_axes = argument(node, "scan_input_axes") or [0] * count
    axes = [axis % rank(source) for axis, source in zip(given_axes, sources)]
    backwards = argument(node, "scan_input_directions") or [0] * count
    length = shape(sources[0])[axes[0]]
    require(length, "it never runs")
    require_room(new, length * (len(body) + 2 * count))
    history: list[list[ir.Value]] = []
    weights: dict[ir.Value, ir.Value] = {}
    for step in range(length):
        items = []
        for source, axis, is_reversed in zip(sources, axes, backwards):
            index, sizes = length - 1 - step if is_reversed else step, shape(source)
            item = new.slice(source, {axis: range(index, index + 1)})
            items.append(new.reshape(item, sizes[:axis] + sizes[axis + 1 :]))
        results = inline(body, [*state, *items], new, weights)
        state = results[: len(state)]
        history.append(results[len(state) :])
    produced = len(history[0])
    out_axes = argument(node, "scan_output_axes") or [0] * produced
    prepends = argument(node, "scan_output_directions") or [0] * produced
    return state + [
        stack(steps[::-1] if prepend else steps, axis, new)
        for steps, axis, prepend in zip(zip(*history), out_axes, prepends)
    ]
