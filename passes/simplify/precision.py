"""Moving arithmetic to float32. Casts keep the types of the model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ...irgraph import facts
from ...irgraph.kinds import QUANTISERS
from ...irgraph.query import (
    is_op,
    is_random,
    is_tensor,
    operand,
    operands,
    producer,
    require,
    subgraphs,
)
from ...irgraph.steps import require_free_rounding, rounding_matters
from ...rewrite.constraint import Constraint
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR, Target
from ..limits.tensors import no_float16, no_float64

_FLOAT = ir.DataType.FLOAT
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_DOUBLE = (ir.DataType.DOUBLE,)


def _is_due(node: ir.Node, new: Builder, limit: Constraint, kinds: tuple[ir.DataType, ...]) -> bool:
    """An operator that the target lacks moves too, so that its parts are never built in 16 bits."""
    if new.breaks(node, limit):
        return True
    is_plain = not node.domain and node.op_type not in QUANTISERS and not subgraphs(node)
    tensors = operands(node) if all(map(is_tensor, (*operands(node), *node.outputs))) else []
    return is_plain and new.target.has(limit) and any(value.dtype in kinds for value in tensors)


def _in_float32(node: ir.Node, new: Builder, kinds: tuple[ir.DataType, ...]) -> Replacement:
    require(not subgraphs(node), "it has a subgraph")
    require(not is_random(node) and not is_op(node, "BitCast"), "its type decides its values")
    require(all(is_tensor(v) for v in (*node.inputs, *node.outputs) if v), "it handles a sequence")
    inputs = {}
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype in kinds:
            cast = producer(value, "Cast")
            inputs[index] = new.cast(value if cast is None else _before(cast, value), _FLOAT)
    require(inputs, "it makes its own values")
    named_types = {
        name: int(_FLOAT)
        for name in ("stash_type", "dtype", "output_dtype", "precision", "softmax_precision")
        if node.attributes.get_int(name) in kinds
    }
    results = []
    for old, value in zip(node.outputs, new.like(node, inputs, **named_types)):
        if old.dtype in kinds and old.dtype is not None and old.name != "":
            value.dtype = value.dtype or _FLOAT
            value = new.cast(value, old.dtype)
            facts.RESTORES_TYPE[new.nodes[-1]] = True
        results.append(value)
    return results


def _before(cast: ir.Node, value: ir.Value) -> ir.Value:
    """Rounding between two float32 nodes would only lose accuracy, and cost two Casts."""
    source = operand(cast)
    may_skip = source.dtype is _FLOAT and not rounding_matters(value)
    return source if may_skip or value.dtype is ir.DataType.DOUBLE else value


@rule(mends=(no_float16, OPERATOR))
def widen_float16(node: ir.Node, new: Builder) -> Replacement:
    """Run a float16 or bfloat16 node in float32."""
    return _in_float32(node, new, _HALVES) if _is_due(node, new, no_float16, _HALVES) else None


@rule(mends=(no_float64, OPERATOR))
def narrow_float64(node: ir.Node, new: Builder) -> Replacement:
    """Run a float64 node in float32."""
    return _in_float32(node, new, _DOUBLE) if _is_due(node, new, no_float64, _DOUBLE) else None


def require_no_float64(old: ir.Node, nodes: Sequence[ir.Node], target: Target) -> None:
    """Taking a float64 node apart gains nothing, and the standard's definitions lose its digits."""

    def is_double(node: ir.Node) -> bool:
        is_plain = not is_op(node, "Cast", "Identity") and not subgraphs(node)
        return is_plain and any(is_tensor(v) and v.dtype in _DOUBLE for v in operands(node))

    if target.has(no_float64) and is_double(old):
        require(not any(map(is_double, nodes)), "its parts would be float64 too; try --float32")


@rule("Cast")
def drop_round_trip(node: ir.Node, new: Builder) -> Replacement:
    """Hand a widened node's result straight to a Cast to float32."""
    first = producer(node.inputs[0], "Cast")
    if first is None or not facts.RESTORES_TYPE[first] or node.outputs[0].dtype is not _FLOAT:
        return None
    if first.outputs[0].dtype in _HALVES:
        require_free_rounding(node.outputs[0])
    return operand(first)
