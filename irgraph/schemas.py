"""What the ONNX standard says of an operator at an opset, in a form that is quick to ask."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema


@dataclass(frozen=True)
class Signature:
    """One version of one operator."""

    schema: OpSchema
    since: int
    deprecated: bool
    inputs: tuple[str, ...]
    input_types: tuple[str, ...]  # Type variables, such as "T".
    output_types: tuple[str, ...]
    required_inputs: int
    attributes: dict[str, ir.AttributeType]
    defaults: dict[str, Any]
    allowed_types: dict[str, frozenset[str]]

    def type_variable(self, index: int) -> str:
        """The type variable of an input; the last formal input may be variadic."""
        return self.input_types[min(index, len(self.input_types) - 1)]


@cache
def signature(op_type: str, opset: int, domain: str = "") -> Signature | None:
    """The operator as `opset` defines it, or None if it has no such operator."""
    try:
        schema = onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None
    defaults = {
        name: onnx.helper.get_attribute_value(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    return Signature(
        schema=schema,
        since=schema.since_version,
        deprecated=schema.deprecated,
        inputs=tuple(formal.name for formal in schema.inputs),
        input_types=tuple(formal.type_str for formal in schema.inputs),
        output_types=tuple(formal.type_str for formal in schema.outputs),
        required_inputs=schema.min_input,
        attributes={name: ir.AttributeType(int(a.type)) for name, a in schema.attributes.items()},  # type: ignore[call-overload]
        defaults={k: v.decode() if isinstance(v, bytes) else v for k, v in defaults.items()},
        allowed_types={
            **{f.type_str: frozenset([f.type_str]) for f in (*schema.inputs, *schema.outputs)},
            **{c.type_param_str: frozenset(c.allowed_type_strs) for c in schema.type_constraints},
        },
    )


def opset_of(node: ir.Node) -> int:
    """The opset that this node is spelled in. Nodes may differ until the model's is settled."""
    assert node.version is not None, f"{node.name} has no opset"
    return node.version


def signature_of(node: ir.Node) -> Signature | None:
    """The node's operator, or None for one that the standard does not define."""
    return signature(node.op_type, opset_of(node), node.domain)


def type_text(kind: ir.TypeProtocol) -> str:
    """A type as schemas write it, such as "tensor(float)"."""
    if isinstance(kind, ir.SequenceType):
        return f"seq({type_text(kind.elem_type)})"
    if isinstance(kind, ir.OptionalType):
        return f"optional({type_text(kind.elem_type)})"
    return f"tensor({str(kind.dtype).lower()})"
