"""Types and shapes, inferred one node at a time so that a rewrite costs only its own size."""

from __future__ import annotations

from collections.abc import Hashable
from enum import IntEnum
from typing import Any

import onnx
import onnx_ir as ir

from . import facts
from .kinds import POOLS, QUANTISERS
from .query import (
    Declined,
    attribute_key,
    is_op,
    is_random,
    is_tensor,
    operands,
    reads,
    shape,
    static_shape,
    subgraphs,
)
from .schemas import Signature, opset_of, signature_of
from .views import Conv, Pool

# Constants up to this size can decide a shape, so inference is shown their values.
_SETTING_SIZE = 128
_Inferred = list[tuple[ir.TypeProtocol | None, tuple[int | None, ...] | None]]
_cache: dict[Hashable, _Inferred] = {}


class Provenance(IntEnum):
    """What a value is computed from."""

    CONSTANTS = 0
    QUANTISED_CONSTANTS = 1
    INPUTS = 2


# What it is computed from; None for the model's inputs.
SOURCE: facts.Fact[ir.Value, Provenance | None] = facts.Fact(None)


def source_of(value: ir.Value) -> Provenance:
    """Whether the value could be worked out ahead of time."""
    if value.const_value is not None:
        return Provenance.CONSTANTS
    found = SOURCE[value]
    return Provenance.INPUTS if found is None else found


def refresh(node: ir.Node) -> None:
    """Bring what is known of the node's outputs up to date with its inputs."""
    source = max(map(source_of, reads(node)), default=Provenance.CONSTANTS)
    if source is not Provenance.INPUTS:
        if node.domain or is_random(node):
            source = Provenance.INPUTS
        elif node.op_type in QUANTISERS:
            source = Provenance.QUANTISED_CONSTANTS
        for value in node.outputs:
            SOURCE[value] = source
    if any(v.name != "" and (v.type is None or static_shape(v) is None) for v in node.outputs):
        infer(node)


def infer(node: ir.Node) -> None:
    """Set the types and shapes of the node's outputs, as far as they can be known."""
    known = signature_of(node)
    if known is None:
        return
    inferred = _control_flow(node) if subgraphs(node) else _standard(node, known)
    for value, (kind, dims) in zip(node.outputs, inferred):
        if kind is not None:
            value.type = kind
        if dims is not None and static_shape(value) is None:
            value.shape = ir.Shape(dims)
    if node.op_type in POOLS or node.op_type == "ConvTranspose":
        _correct_window_sizes(node)


def _correct_window_sizes(node: ir.Node) -> None:
    """onnx's inference and the runtimes disagree on some windows; the runtimes decide."""
    try:
        sizes = shape(node.inputs[0])
        if node.op_type == "ConvTranspose":
            conv = Conv.of(node)
            window, extra = conv.window, node.attributes.get_ints("output_padding") or [0] * 9
            grown = zip(sizes[2:], window.strides, window.spans, extra, window.begin, window.end)
            dims = (conv.out_channels, *((n - 1) * s + k + x - b - e for n, s, k, x, b, e in grown))
        elif (pool := Pool.of(node)).ceil_mode:
            dims = (sizes[1], *pool.window.output(sizes[2:], ceil=True))
        else:
            return
    except Declined:
        return
    for value in node.outputs:
        value.shape = ir.Shape((sizes[0], *dims))


def _dims(value: ir.Value) -> tuple[int | None, ...] | None:
    if value.shape is None or not is_tensor(value):
        return None
    return tuple(size if type(size) is int else None for size in value.shape.dims)


def _control_flow(node: ir.Node) -> _Inferred:
    graphs = subgraphs(node)
    for graph in graphs:
        for inner in graph:
            infer(inner)
    if is_op(node, "If"):
        return [_either(a, b) for a, b in zip(graphs[0].outputs, graphs[1].outputs)]
    results = graphs[0].outputs[is_op(node, "Loop") :]
    return [(value.type, None) for value in results] if is_op(node, "Loop", "Scan") else []


def _either(a: ir.Value, b: ir.Value) -> tuple[ir.TypeProtocol | None, Any]:
    first, second = _dims(a), _dims(b)
    if first is None or second is None or len(first) != len(second):
        return a.type, None
    return a.type, tuple(x if x == y else None for x, y in zip(first, second))


def _standard(node: ir.Node, known: Signature) -> _Inferred:
    _borrow_types(node, known)
    if any(value.type is None for value in operands(node)):
        return []
    key = (
        node.op_type,
        node.domain,
        known.since,
        attribute_key(node),
        len(node.outputs),
        tuple(None if v is None else (_type_key(v), _dims(v), _setting(v)) for v in node.inputs),
    )
    if key not in _cache:
        if len(_cache) > 50_000:
            _cache.clear()
        _cache[key] = _ask_onnx(node, known)
    return _cache[key]


def _type_key(value: ir.Value) -> Hashable:
    return value.dtype if is_tensor(value) else repr(value.type)


def _setting(value: ir.Value) -> bytes | None:
    tensor = value.const_value
    if tensor is None or len(tensor.shape) > 1 or tensor.size > _SETTING_SIZE:
        return None
    return None if tensor.dtype is ir.DataType.STRING else tensor.tobytes()


def _borrow_types(node: ir.Node, known: Signature) -> None:
    """After a custom operator a type is unknown, but a Conv's weight, say, gives it away."""
    for index, value in enumerate(node.inputs):
        if value is not None and value.type is None:
            for other_index, other in enumerate(node.inputs):
                if (
                    other
                    and other.type
                    and (known.type_variable(other_index) == known.type_variable(index))
                ):
                    value.type = other.type


def anonymous_proto(node: ir.Node) -> onnx.NodeProto:
    """The node with inputs named i0, i1, ... and outputs named o0, o1, ..."""
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if v is None else f"i{i}" for i, v in enumerate(node.inputs))
    proto.output.extend("" if v.name == "" else f"o{i}" for i, v in enumerate(node.outputs))
    for attribute in node.attributes.values():
        ir.serde.serialize_attribute_into(proto.attribute.add(), attribute)
    return proto


def type_proto(value: ir.Value) -> onnx.TypeProto:
    """The value's type and shape as ONNX stores them."""
    proto = onnx.TypeProto()
    if value.type is not None:
        ir.serde.serialize_type_into(proto, value.type)
        if (dims := _dims(value)) is not None:
            ir.serde.serialize_shape_into(proto, ir.Shape(dims))
    return proto


def _ask_onnx(node: ir.Node, known: Signature) -> _Inferred:
    given = {f"i{i}": value for i, value in enumerate(node.inputs) if value is not None}
    data = {
        name: ir.serde.serialize_tensor(value.const_value)
        for name, value in given.items()
        if value.const_value is not None and _setting(value) is not None
    }
    try:
        found = onnx.shape_inference.infer_node_outputs(
            known.schema,
            anonymous_proto(node),
            {name: type_proto(value) for name, value in given.items()},
            data,
            opset_imports=[onnx.helper.make_opsetid(node.domain, opset_of(node))],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return []  # onnxruntime will say what is wrong, if the node is ever run.
    inferred: _Inferred = []
    for index in range(len(node.outputs)):
        proto = found.get(f"o{index}", onnx.TypeProto())
        kind, dims = ir.serde.deserialize_type_proto_for_type(proto), None
        if proto.tensor_type.HasField("shape"):
            sizes = proto.tensor_type.shape.dim
            dims = tuple(d.dim_value if d.HasField("dim_value") else None for d in sizes)
        inferred.append((kind, dims))
    return inferred
