"""An If on the data, as both of its branches and a choice between their results."""

from __future__ import annotations

import math

import onnx_ir as ir

from ...irgraph.inline import inline
from ...irgraph.intervals import interval
from ...irgraph.kinds import DATA_DEPENDENT, operators
from ...irgraph.query import (
    axis_of,
    dtype,
    is_constant,
    is_float,
    is_op,
    is_random,
    operand,
    reads,
    require,
    shape,
    static_shape,
    subgraphs,
    use_count,
)
from ...irgraph.regions import ancestors
from ...irgraph.shapes import refresh
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from ..simplify.constants import fold_shape
from ..simplify.control_flow import worked_out

_INDEXES = operators("GatherElements GatherND Scatter ScatterElements ScatterND OneHot")


def _may_fail(node: ir.Node) -> bool:
    """Whether some data make the node fail. The If may be there to keep them from it."""
    if is_op(node, "Gather"):
        size, indices = shape(node.inputs[0])[axis_of(node)], interval(operand(node, 1))
        return indices.low < -size or indices.high >= size
    if is_op(node, "Div", "Mod") and not is_float(node.outputs[0]):
        divisor = interval(operand(node, 1))
        return divisor.low <= 0 <= divisor.high
    if is_op(node, *_INDEXES):
        return not is_constant(node.inputs[1])
    return bool(node.domain) or (node.op_type in DATA_DEPENDENT and node.op_type != "If")


def _is_setting(condition: ir.Value) -> bool:
    """Whether it follows from whole-number inputs of one element, such as a sample rate."""
    nodes = ancestors([condition], is_float)
    sources = [x for node in nodes for x in reads(node) if not is_constant(x)]
    return bool(sources) and not any(
        is_float(x) or (x.producer() is None and (dtype(x).kind == "b" or math.prod(shape(x)) > 1))
        for x in sources
    )


def _inline_with_shapes(branch: ir.Graph, new: Builder) -> list[ir.Value]:
    """Add the branch to `new`. Its shape arithmetic is worked out, so that its sizes are known."""
    first = len(new.nodes)
    results = inline(branch, [], new)
    known: dict[ir.Value, ir.Value] = {}
    for node in new.nodes[first:]:
        for index, value in enumerate(node.inputs):
            if value in known:
                node.replace_input_with(index, known[value])
        refresh(node)
        require(not is_random(node), "a branch draws random numbers")
        for each in (node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())):
            require(not _may_fail(each), f"its {each.op_type} may fail in the branch not taken")
        sizes = fold_shape.propose(node, new) if is_op(node, "Shape", "Size") else None
        known[node.outputs[0]] = (
            sizes if isinstance(sizes, ir.Value) else worked_out(node.outputs[0], new)
        )
    return [known.get(value, value) for value in results]


@rule("If", mends=OPERATOR)
def compute_both_branches(node: ir.Node, new: Builder) -> Replacement:
    """Write an If on the data as both branches and a Where, if their results have one shape."""
    if is_constant(node.inputs[0]):
        return None
    require(not _is_setting(operand(node)), "an input selects it, so one branch would be wasted")
    taken, other = (
        _inline_with_shapes(node.attributes[name].as_graph(), new)
        for name in ("then_branch", "else_branch")
    )
    chosen = {}
    for output, first, second in zip(node.outputs, taken, other):
        if use_count(output):
            sizes = static_shape(first)
            require(
                sizes is not None and sizes == static_shape(second), "its branches differ in shape"
            )
            condition = new.reshape(operand(node), (1,) * len(shape(first)))
            chosen[output] = _choose(condition, first, second, new)
    return chosen


def _choose(condition: ir.Value, first: ir.Value, second: ir.Value, new: Builder) -> ir.Value:
    if first.dtype is not ir.DataType.BOOL:
        return new.op("Where", condition, first, second)
    numbers = (new.cast(value, ir.DataType.FLOAT) for value in (first, second))
    return new.cast(new.op("Where", condition, *numbers), ir.DataType.BOOL)
