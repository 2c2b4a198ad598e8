"""Keeping tensors within FP16, by powers of two, which change no digit."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph import facts
from ...irgraph.kinds import RESHAPES, operators
from ...irgraph.query import (
    Declined,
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
_HEADROOM = 4  # For inputs that go further than the samples did.
_LARGEST_SHIFT = 14  # The factor is an FP16 number too.
_SMALLEST = float(np.finfo(np.float16).smallest_subnormal)

_PRODUCTS = operators("Conv ConvTranspose Gemm MatMul Mul")
# Scaling every input of these scales the result, as does scaling the first of the next.
_SUMS = operators("Add Concat Max Min Sub")
_LINEAR = RESHAPES | operators("""
    Abs AveragePool DepthToSpace Expand Gather GlobalAveragePool GlobalMaxPool LeakyRelu MaxPool
    Neg PRelu ReduceMax ReduceMean ReduceMin ReduceSum Relu Resize Slice SpaceToDepth Split
    Transpose
""")


def overflows(value: ir.Value | None) -> bool:
    """Whether the samples took the tensor past FP16's largest number."""
    return value is not None and facts.PEAK[value] > FP16_MAX


def _needed(value: ir.Value) -> int:
    """How many times the tensor must be halved."""
    return math.ceil(math.log2(facts.PEAK[value] * _HEADROOM / FP16_MAX)) if overflows(value) else 0


def _touching(first: ir.Node) -> list[ir.Node]:
    """The nodes that overflowing tensors join to this one, in order."""
    found, pending = {first}, [first]
    while pending:
        node = pending.pop()
        for value in filter(overflows, (*operands(node), *node.outputs)):
            source = value.producer()
            require(source and not value.is_graph_output(), f"{value.name} is an input or output")
            assert source is not None
            fresh = {source, *value.consumers()} - found
            found |= fresh
            pending += fresh
    return sorted(found, key=place_of)


class _Halved:
    """Rebuilds nodes on tensors that have each been halved some number of times."""

    def __init__(self, new: Builder) -> None:
        self._new = new
        self._forms: dict[ir.Value, tuple[ir.Value, int]] = {}

    def _shift(self, value: ir.Value) -> int:
        return self._forms.get(value, (value, 0))[1]

    def at(self, value: ir.Value, shift: int) -> ir.Value:
        """The tensor, halved `shift` times."""
        form, own = self._forms.get(value, (value, 0))
        if own == shift:
            return form
        require(abs(own - shift) <= _LARGEST_SHIFT, "it is too far past FP16's range")
        if not is_constant(form):
            return self._new.op("Mul", form, 2.0 ** (own - shift))
        data = constant(form) * np.asarray(2.0 ** (own - shift), constant(form).dtype)
        require(not 0 < np.abs(data).max() < _SMALLEST, f"{value.name} would become 0 in FP16")
        return self._new.constant(data)

    def _plan(self, node: ir.Node, wanted: int) -> tuple[dict[int, int], int]:
        """The shift of each input that has one, and that of the result."""
        shifts = [self._shift(value) for value in operands(node)]
        if is_op(node, *_SUMS):
            common = max(wanted, *shifts)
            return dict.fromkeys(range(len(shifts)), common), common
        if is_op(node, *_LINEAR) or (is_op(node, "Pad") and Pad.of(node).fill == 0):
            return {0: max(wanted, shifts[0])}, max(wanted, shifts[0])
        if is_op(node, *_PRODUCTS):
            left, right = shifts[:2]
            short = max(wanted - left - right, 0)
            if node.inputs[0] is node.inputs[1]:
                left = right = left + -(-short // 2)
            elif is_constant(node.inputs[1]):
                right += short
            else:
                left += short
            bias = {2: left + right} if optional_operand(node, 2) else {}
            return {0: left, 1: right, **bias}, left + right
        if is_op(node, "Div"):
            top = max(shifts[0], shifts[1] + wanted)
            return {0: top, 1: shifts[1]}, top - shifts[1]
        power = 0.5 if is_op(node, "Sqrt") else is_op(node, "Pow") and scalar(node.inputs[1])
        if power == 0.5:
            root = max(wanted, -(-shifts[0] // 2))
            return {0: 2 * root}, root
        if power in (2, 3):
            base = max(shifts[0], math.ceil(wanted / power))
            return {0: base}, base * int(power)
        is_norm = is_op(node, "LayerNormalization", "InstanceNormalization")
        if is_norm and not wanted and used_outputs(node) == [node.outputs[0]]:
            return {0: shifts[0]}, 0
        raise Declined(f"{node.op_type} does not scale with its input")

    def rebuild(self, node: ir.Node) -> None:
        """Add the node, on inputs that keep its result within FP16."""
        shifts, result = self._plan(node, max(map(_needed, node.outputs)))
        halved: dict[ir.Value, ir.Value] = {}  # So that a square stays one.
        inputs = {}
        for index, value in enumerate(node.inputs):
            if value is not None:
                form = self.at(value, shifts.get(index, 0))
                inputs[index] = halved.setdefault(value, form) if is_op(node, "Mul") else form
        settings = {}
        if node.op_type.endswith("Normalization"):
            settings["epsilon"] = argument(node, "epsilon") / 4 ** shifts[0]
        for old, value in zip(node.outputs, self._new.like(node, inputs, **settings)):
            self._forms[old] = value, result
            if not overflows(old):
                self._forms[old] = self.at(old, 0), 0


@rule()
def rescale_overflow(node: ir.Node, new: Builder) -> Replacement:
    """Halve tensors that pass 65,504 until they fit, and restore the first ones after that do."""
    if not any(map(overflows, node.outputs)) or any(map(overflows, node.inputs)):
        return None
    nodes, halved = _touching(node), _Halved(new)
    for each in nodes:
        halved.rebuild(each)
    ends = [value for each in nodes for value in used_outputs(each) if not overflows(value)]
    return {value: halved.at(value, 0) for value in ends}
