"""Shape arithmetic and constants, worked out ahead of time."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import BROADCASTING, RESHAPES
from ...irgraph.query import (
    Array,
    Declined,
    argument,
    constant,
    is_constant,
    is_op,
    is_tensor,
    operand,
    producer,
    rank,
    readers,
    reads,
    require,
    shape,
    static_shape,
    used_outputs,
)
from ...irgraph.regions import ancestors
from ...irgraph.shapes import Provenance, source_of
from ...rewrite.rule import Builder, Replacement, rule
from ...verify.interpreter import evaluate
from ...verify.runtime import CannotRun
from ..limits.arithmetic import unbroadcast_div

# A result may have more elements than it was made from, up to these numbers.
_REPEATED = 16_384  # If it only repeats its input.
_COMPUTED = 131_072  # If it is a table, such as a position bias.
_NEEDED = 1 << 27  # If it is a layer's weight, or the target cannot compute it.
_REPEATERS = ("Expand", "Tile", "ConstantOfShape", "Concat")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization")  # These want stored weights.
_SWELLS = "its result would swell the file"


@rule("Shape", "Size")
def fold_shape(node: ir.Node, new: Builder) -> Replacement:
    """Replace Shape or Size of a tensor whose shape is fixed by the numbers."""
    if static_shape(node.inputs[0]) is None:
        return None
    sizes = shape(node.inputs[0])
    if node.op_type == "Size":
        return new.constant(math.prod(sizes), np.int64)
    return new.constant(sizes[argument(node, "start", 0) : argument(node, "end")], np.int64)


def _core(data: Array) -> Array:
    """The smallest array that broadcasts to `data`."""
    for axis in range(data.ndim):
        if data.shape[axis] > 1 and (data == (first := data.take([0], axis))).all():
            data = first
    return data


def _stored_size(node: ir.Node) -> int:
    nodes = ancestors(node.outputs, lambda _: False)
    sources = {value for each in nodes for value in reads(each)}
    return sum(value.const_value.size for value in sources if value.const_value is not None)


def _foldable_outputs(node: ir.Node) -> list[ir.Value]:
    """Random operators and quantisers never count as depending on constants alone."""
    if source_of(node.outputs[0]) is not Provenance.CONSTANTS:
        return []
    outputs = used_outputs(node)
    return outputs if all(map(is_tensor, outputs)) else []


def _expected_size(outputs: list[ir.Value]) -> int:
    return sum(math.prod(static_shape(value) or ()) for value in outputs)


def _results(outputs: list[ir.Value]) -> dict[ir.Value, Array]:
    require(_expected_size(outputs) <= _NEEDED, _SWELLS)
    try:
        results = dict(zip(outputs, evaluate(outputs)))
    except CannotRun as error:
        raise Declined(f"it cannot be evaluated: {error}") from None
    return {value: data for value, data in results.items() if isinstance(data, np.ndarray)}


def _is_refused(node: ir.Node, new: Builder) -> bool:
    return any(found.blocks for found in new.target.violations(node))


@rule()
def fold_constants(node: ir.Node, new: Builder) -> Replacement:
    """Replace a node that depends on constants alone by its result, unless that swells the file."""
    if not (outputs := _foldable_outputs(node)):
        return None
    repeats = is_op(node, *_REPEATERS)
    is_weight = any(readers(value, *_LAYERS) for value in outputs)
    allowed = max(_stored_size(node), _REPEATED if repeats or is_op(node, *RESHAPES) else _COMPUTED)
    if repeats and _expected_size(outputs) > allowed and not is_weight:
        smaller = _as_expand(node, new)
        require(smaller is not None, _SWELLS)
        return smaller
    results = _results(outputs)
    if sum(data.size for data in results.values()) > allowed and not is_weight:
        cores = {value: _core(data) for value, data in results.items()}
        if not is_op(node, "Expand") and sum(core.size for core in cores.values()) <= allowed:
            return {v: new.op("Expand", new.constant(cores[v]), results[v].shape) for v in cores}
        require(_is_refused(node, new), _SWELLS)
    return {value: new.constant(data) for value, data in results.items()}


@rule(*_REPEATERS)
def fold_refused_repeats(node: ir.Node, new: Builder) -> Replacement:
    """Store a large repeated constant in full, if the target cannot compute it in any form."""
    outputs = _foldable_outputs(node)
    if not outputs or not _is_refused(node, new):
        return None
    return {value: new.constant(data) for value, data in _results(outputs).items()}


def _as_expand(node: ir.Node, new: Builder) -> ir.Value | None:
    """ConstantOfShape, and a Tile of single elements, are Expands that targets may know."""
    if not is_op(node, "ConstantOfShape", "Tile"):
        return None
    small = _broadcast_source(node, new)
    return None if small is None else new.op("Expand", small, shape(node.outputs[0]))


def _broadcast_source(node: ir.Node, new: Builder) -> ir.Value | None:
    if node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return new.constant(np.float32(0) if fill is None else fill.numpy().reshape(()))
    if node.op_type == "Tile":
        if static_shape(node.inputs[0]) is None or not is_constant(node.inputs[1]):
            return None
        pairs = zip(shape(node.inputs[0]), constant(node.inputs[1]))
        if any(size > 1 and times != 1 for size, times in pairs):
            return None
    return operand(node)


@rule(*BROADCASTING)
def drop_broadcast(node: ir.Node, new: Builder) -> Replacement:
    """Let an element-wise operator broadcast by itself, in place of an Expand before it."""
    for index, value in enumerate(node.inputs):
        source = producer(value, "Expand", "Tile", "ConstantOfShape")
        if source is None or any(static_shape(each) is None for each in node.inputs):
            continue
        small = _broadcast_source(source, new)
        if small is None or static_shape(small) is None:
            continue
        if node.op_type == "Div" and new.target.has(unbroadcast_div) and not is_constant(small):
            continue
        others = [shape(each) for position, each in enumerate(node.inputs) if position != index]
        if np.broadcast_shapes(shape(small), *others) == shape(node.outputs[0]):
            if is_constant(small) and constant(small).size > 1:
                missing = rank(node.outputs[0]) - rank(small)
                small = new.reshape(small, (1,) * missing + shape(small))
            return new.like(node, {index: small})
    return None
