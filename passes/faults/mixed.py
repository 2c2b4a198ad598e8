"""Quantised graphs in which some layers compute in floats."""

from __future__ import annotations

import onnx_ir as ir

from ...irgraph.kinds import WEIGHTED
from ...irgraph.query import is_op, operands, optional_operand, producer, readers
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule

_RECTIFIERS = ("Relu", "Clip")


def _has_integer_weights(node: ir.Node) -> bool:
    return is_op(node, *WEIGHTED) and bool(producer(optional_operand(node, 1), "DequantizeLinear"))


def _is_quantised(value: ir.Value) -> bool:
    after = [each.outputs[0] for each in readers(value, *_RECTIFIERS)]
    return any(readers(each, "QuantizeLinear") for each in (value, *after))


def _shared(node: ir.Node) -> list[ir.Value]:
    if (
        is_op(node, "QuantizeLinear")
        or _has_integer_weights(node)
        or _is_quantised(node.outputs[0])
    ):
        return []
    sources = [x for x in operands(node) if producer(x, "DequantizeLinear")]
    return [x for x in sources if any(map(_has_integer_weights, readers(x)))]


@constraint(reads_consumers=True)
def own_dequantizer(node: ir.Node) -> str | None:
    """A layer in floats does not share a DequantizeLinear with a layer in integers."""
    return f"both read {shared[0].name}" if (shared := _shared(node)) else None


@rule(mends=own_dequantizer)
def round_again(node: ir.Node, new: Builder) -> Replacement:
    """Give a layer in floats a Q/DQ pair of its own, which changes no number."""
    inputs: dict[int, ir.Value] = {}
    for x in _shared(node):
        source = x.producer()
        assert source is not None
        new.relies_on(source)
        settings = operands(source)[1:]
        axis = source.attributes.get_int("axis")
        integers = new.op("QuantizeLinear", x, *settings, axis=axis)
        again = new.op("DequantizeLinear", integers, *settings, axis=axis)
        inputs |= {index: again for index, each in enumerate(node.inputs) if each is x}
    return new.like(node, inputs)
