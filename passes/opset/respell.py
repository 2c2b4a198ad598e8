"""One node at another opset. The schemas drive it; `changes` has the operators that need care."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ...irgraph.edit import Editor, detach, propose
from ...irgraph.inline import copy_graph
from ...irgraph.query import (
    Declined,
    argument,
    constant,
    inner_nodes,
    is_constant,
    operands,
    require,
    use_count,
)
from ...irgraph.regions import number_nodes
from ...irgraph.schemas import Signature, opset_of, signature, signature_of, type_text
from ...irgraph.shapes import infer
from ...rewrite.rule import Builder, Replacement, rule
from .changes import CHANGED_MEANING, NEWER_VALUES, RENAMED


def is_spelled_alike(node: ir.Node, opset: int) -> bool:
    """Whether the node means the same at `opset` as it stands, so that nothing needs doing."""
    if not all(is_spelled_alike(inner, opset) for inner in inner_nodes(node)):
        return False
    if node.domain:
        return True
    old, new = signature_of(node), signature(node.op_type, opset)
    # onnxruntime runs some float64 operators by their definitions, which older opsets lack.
    is_double = any(value.dtype is ir.DataType.DOUBLE for value in operands(node))
    if is_double and old is not None and _has_body(old) and opset_of(node) > opset:
        return False
    return old is None or (new is not None and old.since == new.since and not new.deprecated)


def _has_body(known: Signature) -> bool:
    return bool(known.schema.has_function)  # type: ignore[attr-defined]


@rule()
def respell(node: ir.Node, new: Builder) -> Replacement:
    """Write a node as the opset that is being written spells it."""
    if is_spelled_alike(node, new.opset):
        return None
    old = signature_of(node)
    require(old is not None and not node.domain, "it is a custom operator with a subgraph")
    assert old is not None
    settings = _settings(node, old)
    copies: list[ir.Graph] = []
    try:
        for name, value in settings.items():
            if isinstance(value, ir.Attr) and value.type is ir.AttributeType.GRAPH:
                copies.append(_respell_graph(value.value, new))
                settings[name] = ir.AttrGraph(name, copies[-1])
        special = CHANGED_MEANING.get(node.op_type)
        return (special and special(node, settings, new)) or _by_schema(node, old, settings, new)
    except Declined:
        detach(inner for copy in copies for inner in copy)
        raise


def _settings(node: ir.Node, old: Signature) -> dict[str, Any]:
    """Attributes, and all inputs but the first, by name. A variadic operator keeps its inputs."""
    settings: dict[str, Any] = dict(node.attributes)
    if not _is_variadic(old):
        settings |= {name: v for name, v in zip(old.inputs[1:], node.inputs[1:]) if v is not None}
    return settings


def _is_variadic(known: Signature) -> bool:
    return known.schema.max_input > len(known.inputs)


def _by_schema(
    node: ir.Node, old: Signature, settings: dict[str, Any], new: Builder
) -> Sequence[ir.Value]:
    op_type, opset = node.op_type, new.opset
    known = signature(op_type, opset)
    if known is None or known.deprecated:
        raise Declined(f"opset {opset} has no {op_type}")
    require(not _is_variadic(old) or old.inputs[:-1] == known.inputs[:-1], "its inputs changed")
    for (name, value), since in NEWER_VALUES.get(op_type, {}).items():
        require(
            opset >= since or argument(node, name) != value, f"{name}={value} needs opset {since}"
        )

    given: dict[str, Any] = {}
    for name, value in settings.items():
        if name not in known.attributes and name not in known.inputs:
            name = RENAMED.get((op_type, name), name)
        if name in known.attributes:
            given[name] = _as_attribute(value, known.attributes[name])
        elif name in known.inputs:
            given[name] = value.value if isinstance(value, ir.Attr) else value
        elif not _says_nothing(value, old.defaults.get(name)):
            raise Declined(f"opset {opset} has no {name} for {op_type}")

    outputs = len(node.outputs)
    while (
        outputs > 1
        and not use_count(node.outputs[outputs - 1])
        and (outputs > known.schema.max_output or node.outputs[outputs - 1].name == "")
    ):
        outputs -= 1
    require(outputs <= known.schema.max_output, f"opset {opset} gives fewer outputs")
    results = new.multi(
        op_type, outputs, *(node.inputs if _is_variadic(old) else node.inputs[:1]), **given
    )
    for before, after in zip(node.outputs, results):
        after.type = after.type or before.type
    require_types(new.nodes[-1])
    return results


def _as_attribute(value: Any, kind: ir.AttributeType) -> Any:
    if not isinstance(value, ir.Value):
        return value
    data = constant(value)
    is_list = kind in (ir.AttributeType.INTS, ir.AttributeType.FLOATS)
    return (data.ravel().tolist() or None) if is_list else data.item()


def _says_nothing(value: Any, default: Any) -> bool:
    if isinstance(value, ir.Value):
        return is_constant(value) and constant(value).size == 0
    found = value.value if isinstance(value, ir.Attr) else value
    return found is None or found == default


def require_types(node: ir.Node) -> None:
    """Decline a node whose opset does not allow it the types that it has."""
    known = signature_of(node)
    assert known is not None
    variables = [known.type_variable(i) for i, value in enumerate(node.inputs) if value]
    variables += [
        known.output_types[min(i, len(known.output_types) - 1)] for i in range(len(node.outputs))
    ]
    bound: dict[str, str] = {}
    for variable, value in zip(variables, [*operands(node), *node.outputs]):
        if value.type is not None:
            text = type_text(value.type)
            mixes = bound.setdefault(variable, text) != text and node.op_type not in (
                "If",
                "Loop",
                "Scan",
            )
            require(
                text in known.allowed_types[variable] and not mixes,
                f"{node.op_type} does not take {text} at opset {opset_of(node)}",
            )


def _respell_graph(graph: ir.Graph, outer: Builder) -> ir.Graph:
    """A copy of a subgraph at the new opset. The check of its owner covers it as a whole."""
    copy = copy_graph(graph, {})
    number_nodes(copy)
    editor = Editor(copy)
    try:
        for node in copy:
            infer(node)
        for node in list(copy):
            new = Builder(outer.opset, outer.target)
            try:
                results = respell.propose(node, new) if node.graph is copy else None
            except Declined as reason:
                detach(new.nodes)
                raise Declined(f"{node.name} inside it: {reason}") from None
            if results is not None:
                pairs = zip(node.outputs, [results] if isinstance(results, ir.Value) else results)
                if proposal := propose(node, {old: value for old, value in pairs if value}, new):
                    editor.commit(proposal)
        editor.remove_all_dead()
    except Declined:
        detach(copy)
        raise
    for node in copy.all_nodes():
        node.version = node.version if node.domain else outer.opset
    return copy
