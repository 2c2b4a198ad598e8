"""Norms that are written as several nodes, kept within FP16 in the form that compilers fuse."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from ...irgraph import facts
from ...irgraph.patterns import normalization_ending_at
from ...irgraph.query import (
    constant,
    is_op,
    operand,
    other_operand,
    producer,
    scalar,
    used_once,
)
from ...rewrite.rule import Builder, Replacement, rule
from .overflow import is_square


@dataclass(frozen=True)
class MeanSquareNorm:
    """x / sqrt(mean(x * x) + epsilon), where a LayerNorm first centres x."""

    x: ir.Value
    epsilon: ir.Value
    nodes: tuple[ir.Node, ...]
    squares: tuple[ir.Value, ...]  # The tensors that grow with the square of x.


def norm_ending_at(last: ir.Node) -> MeanSquareNorm | None:
    """The LayerNorm or RMSNorm whose last step before any gain this is."""
    for x, factor in (last.inputs, last.inputs[::-1]) if is_op(last, "Div", "Mul") else ():
        root = _root_of(factor, inverted=is_op(last, "Mul"))
        add = producer(root[0].inputs[0], "Add") if root else None
        mean = add and next(filter(None, (producer(v, "ReduceMean") for v in add.inputs)), None)
        square = mean and operand(mean).producer()
        if not (x and add and mean and square and is_square(square) and square.inputs[0] is x):
            continue
        epsilon, inner = other_operand(add, mean.outputs[0]), (square, mean, add, *root)
        is_whole = all(used_once(node.outputs[0]) for node in inner) and scalar(epsilon) is not None
        if is_whole and (is_op(last, "Mul") or x is last.inputs[0]):
            squares = tuple(node.outputs[0] for node in inner[:3])
            if centred := normalization_ending_at(last):
                return MeanSquareNorm(centred.x, epsilon, centred.nodes, squares)
            return MeanSquareNorm(x, epsilon, (*inner, last), squares)
    return None


def _root_of(value: ir.Value | None, *, inverted: bool) -> tuple[ir.Node, ...]:
    """The nodes that make this square root, or this reciprocal of one."""
    node = producer(value, "Div", "Pow", "Reciprocal", "Sqrt")
    if node is None:
        return ()
    power = 0.5 if is_op(node, "Sqrt") else is_op(node, "Pow") and scalar(node.inputs[1])
    if power == (-0.5 if inverted else 0.5):
        return (node,)
    inverts = is_op(node, "Reciprocal") or (is_op(node, "Div") and scalar(node.inputs[0]) == 1)
    root = _root_of(node.inputs[-1], inverted=False) if inverted and inverts else ()
    return (*root, node) if root else ()


@rule("Div", "Mul")
def rescale_norm(node: ir.Node, new: Builder) -> Replacement:
    """Halve or double a norm's input until FP16 holds its squares. The result stays as it is."""
    norm = norm_ending_at(node)
    shift = math.ceil(max(facts.HALVINGS[x] for x in norm.squares) / 2) if norm else 0
    if not (norm and shift):
        return None
    epsilon = constant(norm.epsilon)
    forms = {
        norm.x: new.op("Mul", norm.x, 2.0**-shift),
        norm.epsilon: new.constant(epsilon * 4.0**-shift, epsilon.dtype),
    }
    for each in norm.nodes:
        inputs = {index: forms[x] for index, x in enumerate(each.inputs) if x in forms}
        forms[each.outputs[0]] = new.like(each, inputs)[0]
    return forms[node.outputs[0]]
