"""Einsum as Transposes, sums and MatMuls."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from ...irgraph.query import Shape, argument, is_constant, operands, require, shape
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR

_UNNAMED = "0123456789"  # For the axes that an ellipsis covers, counted from the last.


@dataclass(frozen=True)
class _Term:
    """A tensor with one label for each axis."""

    value: ir.Value
    labels: str

    def sizes(self, labels: str) -> Shape:
        return tuple(shape(self.value)[self.labels.index(label)] for label in labels)

    def ordered(self, labels: str, new: Builder) -> ir.Value:
        return new.transpose(self.value, [self.labels.index(label) for label in labels])


def _only(labels: str, kept: str) -> str:
    return "".join(label for label in labels if label in kept)


def _without(labels: str, dropped: str) -> str:
    return "".join(label for label in labels if label not in dropped)


def _parse(equation: str, values: list[ir.Value]) -> tuple[list[str], str]:
    given, arrow, result = equation.replace(" ", "").partition("->")
    inputs = [
        text.replace("...", _UNNAMED[: len(shape(value)) - len(text) + 3][::-1])
        for text, value in zip(given.split(","), values)
    ]
    joined = "".join(inputs)
    if not arrow:
        result = "..." + "".join(sorted(c for c in joined if c.isalpha() and joined.count(c) == 1))
    return inputs, result.replace("...", _only(_UNNAMED[::-1], joined))


def _tidy(term: _Term, new: Builder) -> _Term:
    """Drop axes of size 1, which is how they broadcast, and take diagonals."""
    axes = [(label, size) for label, size in zip(term.labels, shape(term.value)) if size != 1]
    value, labels = new.reshape(term.value, [n for _, n in axes]), "".join(c for c, _ in axes)
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        pair = [labels.index(twice), labels.rindex(twice)]
        others = [axis for axis in range(len(labels)) if axis not in pair]
        value = new.transpose(value, others + pair)
        *sizes, size, _ = shape(value)
        flat = new.reshape(value, (*sizes, size * size))
        value = new.slice(flat, {len(sizes): range(0, size * size, size + 1)})
        labels = "".join(labels[axis] for axis in others) + twice
    return _Term(value, labels)


def _summed(term: _Term, needed: str, new: Builder) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return _Term(new.reduce("ReduceSum", term.value, axes, keep=False), _only(term.labels, needed))


def _product(a: _Term, b: _Term, needed: str, new: Builder) -> _Term:
    a, b = _summed(a, needed + b.labels, new), _summed(b, needed + a.labels, new)
    if is_constant(a.value):
        a, b = b, a  # Compilers take a constant on the right as a weight.
    batch, inner = _only(_only(a.labels, b.labels), needed), _without(a.labels, needed)
    rows, columns = _without(a.labels, b.labels), _without(b.labels, a.labels)
    outer = a.sizes(batch) if len(batch) <= 2 else (math.prod(a.sizes(batch)),)
    height, depth, width = map(math.prod, (a.sizes(rows), a.sizes(inner), b.sizes(columns)))
    left = new.reshape(a.ordered(batch + rows + inner, new), (*outer, height, depth))
    right = new.reshape(b.ordered(batch + inner + columns, new), (*outer, depth, width))
    product = new.op("MatMul" if inner else "Mul", left, right)
    sizes = a.sizes(batch + rows) + b.sizes(columns)
    return _Term(new.reshape(product, sizes), batch + rows + columns)


@rule("Einsum", mends=OPERATOR)
def expand_einsum(node: ir.Node, new: Builder) -> Replacement:
    """Write any Einsum as Transposes, sums and MatMuls, two operands at a time."""
    values = operands(node)
    require(all(0 not in shape(value) for value in values), "it is empty")
    inputs, wanted = _parse(argument(node, "equation"), values)
    result, *rest = (_tidy(_Term(value, labels), new) for value, labels in zip(values, inputs))
    while rest:
        term = rest.pop(0)
        result = _product(result, term, wanted + "".join(each.labels for each in rest), new)
    result = _summed(result, wanted, new)
    sizes = [result.sizes(label)[0] if label in result.labels else 1 for label in wanted]
    return new.reshape(result.ordered(_only(wanted, result.labels), new), sizes)
