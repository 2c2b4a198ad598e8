"""Layers that exporters write as several nodes, and that vendor compilers put together again."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from .query import (
    Declined,
    is_op,
    operand,
    other_operand,
    producer,
    rank,
    scalar,
    sole_reader,
    used_once,
)
from .views import permutation, reduced_axes


def _is_about(value: ir.Value | None, number: float) -> bool:
    found = scalar(value)
    return found is not None and math.isclose(found, number, rel_tol=2e-7)


def with_scalar(node: ir.Node | None, number: float) -> ir.Value | None:
    """The other input of an Add or Mul, if one input is this number."""
    if node is not None and len(node.inputs) == 2:
        for value in node.inputs:
            if value is not None and _is_about(value, number):
                return other_operand(node, value)
    return None


@dataclass(frozen=True)
class Gelu:
    """x * (1 + erf(x / sqrt(2))) / 2, in any order of its factors."""

    x: ir.Value
    nodes: tuple[ir.Node, ...]
    is_pytorch_form: bool  # Div, Erf, Add, Mul by x, Mul by a half.
    gain: float = 1.0  # What Erf's input is off by, where the root was rounded, as in float16.

    @property
    def output(self) -> ir.Value:
        """The activation's result."""
        return self.nodes[-1].outputs[0]


def gelu_around(erf: ir.Node | None) -> Gelu | None:
    """The Gelu that this Erf is a part of."""
    if erf is None or not is_op(erf, "Erf") or not used_once(erf.inputs[0]):
        return None
    inner, add = producer(erf.inputs[0], "Div", "Mul"), sole_reader(erf.outputs[0], "Add", "Sum")
    if inner is None or add is None or with_scalar(add, 1) is None:
        return None
    x, root = operand(inner), operand(inner, 1)
    if inner.op_type == "Mul" and scalar(root) is None:
        x, root = root, x
    gain = math.sqrt(2) * (scalar(root) or math.inf) ** (-1 if inner.op_type == "Div" else 1)
    first = sole_reader(add.outputs[0], "Mul")
    if first is None or not abs(gain - 1) < 0.01:
        return None
    gain = 1.0 if abs(gain - 1) <= 2e-7 else gain
    factor, second = other_operand(first, add.outputs[0]), sole_reader(first.outputs[0], "Mul")
    halved = producer(factor, "Mul")
    if halved is not None and with_scalar(halved, 0.5) is x:
        return Gelu(x, (inner, erf, add, halved, first), False, gain)
    if second is None:
        return None
    last = other_operand(second, first.outputs[0])
    if factor is x and _is_about(last, 0.5):
        is_usual = is_op(inner, "Div") and is_op(add, "Add") and gain == 1
        return Gelu(x, (inner, erf, add, first, second), is_usual, gain)
    if last is x and _is_about(factor, 0.5):
        return Gelu(x, (inner, erf, add, first, second), False, gain)
    return None


def is_part_of_gelu(node: ir.Node) -> bool:
    """Whether the node is in a spelled-out Gelu, which compilers recognise by its constants."""
    if gelu_around(sole_reader(node.outputs[0], "Erf")):
        return True
    recent = [node]
    for _ in range(3):
        recent = [
            p for each in recent for p in each.predecessors() if is_op(p, "Mul", "Add", "Erf")
        ]
        if any((gelu := gelu_around(each)) and node in gelu.nodes for each in recent):
            return True
    return False


def is_in_mish(softplus: ir.Node) -> bool:
    """Whether this Softplus is the one in x * tanh(softplus(x))."""
    tanh = sole_reader(softplus.outputs[0], "Tanh")
    product = None if tanh is None else sole_reader(tanh.outputs[0], "Mul")
    return product is not None and softplus.inputs[0] in product.inputs


@dataclass(frozen=True)
class WrittenNorm:
    """(x - mean) / sqrt(variance + epsilon), before any scale and bias."""

    x: ir.Value
    axes: list[int]
    epsilon: float
    square: ir.Node  # A Pow as PyTorch writes it, or a Mul.
    nodes: tuple[ir.Node, ...]

    @property
    def is_over_last_axes(self) -> bool:
        """True for a LayerNorm; false for its channels-first cousin."""
        count = rank(self.x)
        return self.axes == list(range(count - len(self.axes), count))


def normalization_ending_at(div: ir.Node) -> WrittenNorm | None:
    """The expanded LayerNorm whose division this is."""
    if not is_op(div, "Div"):
        return None
    centred, root = producer(div.inputs[0], "Sub"), producer(div.inputs[1], "Sqrt")
    add = None if root is None else producer(root.inputs[0], "Add")
    if centred is None or root is None or add is None:
        return None
    variance = producer(add.inputs[0], "ReduceMean") or producer(add.inputs[1], "ReduceMean")
    mean = producer(centred.inputs[1], "ReduceMean")
    if variance is None or mean is None or mean.inputs[0] is not centred.inputs[0]:
        return None
    epsilon = scalar(other_operand(add, variance.outputs[0]))
    square = producer(variance.inputs[0], "Pow", "Mul")
    if epsilon is None or square is None or square.inputs[0] is not centred.outputs[0]:
        return None
    second = square.inputs[1]
    if not (scalar(second) == 2 if square.op_type == "Pow" else second is square.inputs[0]):
        return None
    try:
        axes = reduced_axes(mean)
        keeps_axes = all(node.attributes.get_int("keepdims", 1) for node in (mean, variance))
        if not axes or axes != reduced_axes(variance) or not keeps_axes:
            return None
    except Declined:
        return None
    nodes = (mean, centred, square, variance, add, root, div)
    return WrittenNorm(operand(mean), axes, epsilon, square, nodes)


def untransposed(x: ir.Value) -> tuple[ir.Value, list[int]]:
    """The tensor before any Transposes that give `x`, and which of its axes each of x's is."""
    order = list(range(rank(x)))
    while (turn := producer(x, "Transpose")) is not None:
        x, order = operand(turn), [permutation(turn)[axis] for axis in order]
    return x, order
