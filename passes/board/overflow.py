"""Keeping tensors within FP16, by powers of two, which change no digit."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph import facts
from ...irgraph.kinds import RESHAPES, operators
from ...irgraph.query import (
    argument,
    constant,
    is_constant,
    is_op,
    operands,
    optional_operand,
    require,
    scalar,
    used_outputs,
)
from ...irgraph.regions import place_of
from ...irgraph.views import Pad
from ...rewrite.rule import Builder, Replacement, rule

FP16_MAX = float(np.finfo(np.float16).max)
LARGEST_SHIFT = 14  # The factor is an FP16 number too.

_PRODUCTS = operators("Conv ConvTranspose Gemm MatMul Mul")
# Scaling every input of these scales the result, as does scaling the first of the next.
_SUMS = operators("Add Clip Concat Max Min Sub")
_LINEAR = RESHAPES | operators("""
    Abs AveragePool DepthToSpace Expand Gather GlobalAveragePool GlobalMaxPool LeakyRelu MaxPool
    Neg PRelu ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Resize Slice SpaceToDepth
    Split Transpose
""")


def _is_marked(value: ir.Value | None) -> bool:
    return value is not None and facts.HALVINGS[value] != 0


def _is_computed_and_marked(value: ir.Value | None) -> bool:
    return _is_marked(value) and not is_constant(value)


def is_square(node: ir.Node | None) -> bool:
    """Whether the node multiplies a tensor by itself."""
    if node is not None and is_op(node, "Pow"):
        return scalar(node.inputs[1]) == 2
    return node is not None and is_op(node, "Mul") and node.inputs[0] is node.inputs[1]


def _touching(first: ir.Node) -> list[ir.Node]:
    """The nodes that marked tensors join to this one, in order."""
    found, pending = {first}, [first]
    while pending:
        node = pending.pop()
        for value in filter(_is_computed_and_marked, (*operands(node), *node.outputs)):
            source = value.producer()
            require(source and not value.is_graph_output(), f"{value.name} is an input or output")
            assert source is not None
            fresh = {source, *value.consumers()} - found
            found |= fresh
            pending += fresh
    return sorted(found, key=place_of)


class _Halved:
    """Rebuilds nodes on tensors that have each been halved some number of times, or doubled."""

    def __init__(self, new: Builder) -> None:
        self._new = new
        self._forms: dict[ir.Value, tuple[ir.Value, int]] = {}

    def _shift(self, value: ir.Value) -> int:
        return self._forms[value][1] if value in self._forms else facts.HALVINGS[value]

    def at(self, value: ir.Value, shift: int) -> ir.Value:
        """The tensor, halved `shift` times."""
        form, own = self._forms.get(value, (value, 0))
        if own == shift:
            return form
        if is_constant(form):
            data = constant(form)
            return self._new.constant(data.astype(np.float64) * 2.0 ** (own - shift), data.dtype)
        require(abs(own - shift) <= LARGEST_SHIFT, "it is too far past FP16's range")
        return self._new.op("Mul", form, 2.0 ** (own - shift))

    def _plan(self, node: ir.Node, wanted: int) -> tuple[dict[int, int], int]:
        """The shift of each input that has one, and that of the result."""
        shifts = {i: self._shift(x) for i, x in enumerate(node.inputs) if x is not None}
        first, doubles = shifts[0], min(wanted, *shifts.values()) < 0
        wanted = max(wanted, min(first, 0) - LARGEST_SHIFT * (2 if is_square(node) else 1))
        if is_op(node, *_SUMS):
            common = max([wanted, *filter(None, shifts.values())])
            return dict.fromkeys(shifts, common), common
        if is_op(node, *_LINEAR) or (is_op(node, "Pad") and Pad.of(node).fill == 0):
            common = max(wanted, first or wanted)
            return {0: common}, common
        power = 0.5 if is_op(node, "Sqrt") else is_op(node, "Pow") and scalar(node.inputs[1])
        if is_square(node) or power == 3:
            times = 3 if power == 3 else 2
            base = math.ceil(wanted / times) if doubles else max(first, math.ceil(wanted / times))
            return dict.fromkeys(shifts if is_op(node, "Mul") else [0], base), base * times
        if power == 0.5:
            root = math.ceil(first / 2) if doubles else max(wanted, math.ceil(first / 2))
            return {0: 2 * root}, root
        if is_op(node, *_PRODUCTS):
            return _plan_product(node, first, shifts[1], wanted)
        if is_op(node, "Div"):
            top = shifts[1] + wanted if doubles else max(first, shifts[1] + wanted)
            return {0: top, 1: shifts[1]}, top - shifts[1]
        is_norm = is_op(node, "LayerNormalization", "InstanceNormalization")
        if (is_norm or is_op(node, "Log")) and used_outputs(node) == [node.outputs[0]]:
            return {0: first}, 0
        require(doubles, f"{node.op_type} does not scale with its input")
        return {}, 0

    def rebuild(self, node: ir.Node) -> None:
        """Add the node, on inputs that keep its result within FP16."""
        shifts, result = self._plan(node, max(facts.HALVINGS[x] for x in node.outputs))
        halved: dict[ir.Value, ir.Value] = {}  # So that a square stays one.
        inputs = {}
        for index, value in enumerate(node.inputs):
            if value is not None:
                form = self.at(value, shifts.get(index, 0))
                inputs[index] = halved.setdefault(value, form) if is_op(node, "Mul") else form
        settings, first = {}, shifts.get(0, 0)
        if node.op_type.endswith("Normalization") and first:
            settings["epsilon"] = argument(node, "epsilon") / 4.0**first
        for old, value in zip(node.outputs, self._new.like(node, inputs, **settings)):
            if is_op(node, "Log") and first:
                value = self._new.op("Add", value, first * math.log(2))
            self._forms[old] = value, result
            if not _is_marked(old):
                self._forms[old] = self.at(old, 0), 0


def _plan_product(node: ir.Node, left: int, right: int, wanted: int) -> tuple[dict[int, int], int]:
    """A stored factor takes up the difference, if FP16 holds it then."""
    short = wanted - left - right
    factor = None if right else scalar(node.inputs[1])
    has_room = factor is not None and abs(factor) * 2.0**-short < FP16_MAX
    if not (has_room or min(left, right, wanted) < 0):
        short = max(short, 0)
    if is_constant(node.inputs[1]) and not right:
        right += short
    else:
        left += short
    bias = {2: left + right} if optional_operand(node, 2) else {}
    return {0: left, 1: right, **bias}, left + right


@rule()
def rescale_overflow(node: ir.Node, new: Builder) -> Replacement:
    """Halve or double the tensors that FP16 cannot hold, and restore the first ones that it can."""
    is_first = not any(map(_is_computed_and_marked, node.inputs))
    if not (is_first and any(map(_is_marked, (*node.inputs, *node.outputs)))):
        return None
    nodes, halved = _touching(node), _Halved(new)
    for each in nodes:
        halved.rebuild(each)
    ends = [value for each in nodes for value in used_outputs(each) if not _is_marked(value)]
    return {value: halved.at(value, 0) for value in ends}
