"""Nodes that compute what an earlier node already has."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from ...irgraph.kinds import QUANTISERS
from ...irgraph.query import (
    attribute_key,
    constant,
    is_constant,
    is_random,
    operands,
    readers,
    require,
    used_outputs,
)
from ...irgraph.regions import place_of
from ...rewrite.rule import Builder, Replacement, rule

_COMPARED_BY_VALUE = 4096  # Elements. Larger weights are equal only if they are shared.


def _input_key(value: ir.Value | None) -> Hashable:
    tensor = None if value is None else value.const_value
    if tensor is None or tensor.size > _COMPARED_BY_VALUE or tensor.dtype is ir.DataType.STRING:
        return value
    return (tensor.dtype, tensor.shape.dims, tensor.tobytes())


def _may_be_equal(a: ir.Value | None, b: ir.Value | None) -> bool:
    """Quick to ask, and enough to tell apart the layers of a wide graph."""
    if a is b or not (is_constant(a) and is_constant(b)):
        return a is b
    return bool(constant(a).flat[:2].tobytes() == constant(b).flat[:2].tobytes())


def _key(node: ir.Node) -> Hashable:
    outputs = tuple(value.name == "" for value in node.outputs)
    return (node.version, outputs, attribute_key(node), tuple(map(_input_key, node.inputs)))


def _can_share(node: ir.Node, twin: ir.Node, new: Builder) -> bool:
    """Whether the target's limits let the readers of both nodes read the same tensors."""
    ours, theirs = ([r for value in each.outputs for r in readers(value)] for each in (node, twin))
    if sorted(each.op_type for each in ours) == sorted(each.op_type for each in theirs):
        return True  # Most likely the readers merge next.

    def violations() -> int:
        return sum(len(new.target.violations(reader)) for reader in ours + theirs)

    before = violations()
    for value in (*used_outputs(node), *used_outputs(twin)):
        new.op("Identity", value)  # One more reader, which is dropped with the proposal's scraps.
    return violations() <= before


@rule()
def merge_duplicates(node: ir.Node, new: Builder) -> Replacement:
    """Use the result of an earlier node that has the same operator, inputs and attributes."""
    shared = next((value for value in operands(node) if not is_constant(value)), None)
    if shared is None or node.domain or node.op_type in QUANTISERS:
        return None
    for twin in readers(shared, node.op_type):
        if (
            twin.graph is node.graph
            and place_of(twin) < place_of(node)
            and all(map(_may_be_equal, twin.inputs, node.inputs))
            and _key(twin) == _key(node)
        ):
            # Two outputs of the model need a node each; an Identity would gain nothing.
            both_outputs = twin.outputs[0].is_graph_output() and node.outputs[0].is_graph_output()
            if is_random(node) or (both_outputs and node.op_type == "Identity"):
                return None
            require(_can_share(node, twin, new), "a reader needs a copy of its own")
            new.relies_on(twin)
            return twin.outputs
    return None
