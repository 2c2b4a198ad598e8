"""A chain of element-wise nodes on one tensor, as the function of a number that it computes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    Array,
    argument,
    constant,
    is_constant,
    is_float,
    is_op,
    operands,
    static_shape,
    use_count,
)
from ...irgraph.regions import place_of
from ...irgraph.views import clip_bounds

_LONGEST = 16
_MAGNITUDES = np.concatenate([np.arange(0, 10, 1 / 16), np.geomspace(1e-6, 1e12, 73)])
erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x: Array) -> Array:
    """In a form that cannot overflow."""
    result: Array = np.exp(-np.logaddexp(0, -x))
    return result


def elu(x: Array, alpha: float) -> Array:
    """As ONNX defines it."""
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


_LINEAR: Mapping[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
}
_PLAIN: Mapping[str, Callable[..., Array]] = {
    **_LINEAR,
    "Abs": np.abs,
    "Equal": np.equal,
    "Erf": erf,
    "Exp": np.exp,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": lambda *terms: reduce(np.maximum, terms),
    "Min": lambda *terms: reduce(np.minimum, terms),
    "Not": np.logical_not,
    "PRelu": lambda x, slope: np.where(x > 0, x, slope * x),
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": sigmoid,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Tanh": np.tanh,
    "Where": np.where,
}
# Not LeakyRelu, which workarounds use as a copy that compilers keep.
ELEMENTWISE = (*_PLAIN, "Cast", "Clip", "Elu")


def _evaluate(node: ir.Node, inputs: list[Array]) -> Array:
    x = inputs[0]
    if node.op_type == "Cast":
        return x.astype(float)
    if node.op_type == "Clip":
        low, high = clip_bounds(node)
        return np.clip(x, -np.inf if low is None else low, np.inf if high is None else high)
    if node.op_type == "Elu":
        return elu(x, argument(node, "alpha"))
    return _PLAIN[node.op_type](*inputs)


def _is_per_channel(value: ir.Value, count: int) -> bool:
    sizes = constant(value).shape
    return all(size == 1 for axis, size in enumerate(sizes, count - len(sizes)) if axis != 1)


def _is_link(node: ir.Node | None, sizes: tuple[int, ...]) -> bool:
    """Whether the node computes each element from that element and its channel's constants."""
    if node is None or not is_op(node, *ELEMENTWISE) or static_shape(node.outputs[0]) != sizes:
        return False
    computed = [value for value in operands(node) if not is_constant(value)]
    if not computed or any(static_shape(value) != sizes for value in computed):
        return False
    if node.op_type == "Cast":
        return computed[0].dtype is ir.DataType.BOOL and is_float(node.outputs[0])
    if node.op_type == "Clip" and computed != [node.inputs[0]]:
        return False
    if node.op_type == "Equal" and node.inputs[0] is not node.inputs[1]:
        return False  # Only JAX's test for NaN. Sampling would miss any other.
    stored = [value for value in operands(node) if is_constant(value)]
    return all(is_float(value) and _is_per_channel(value, len(sizes)) for value in stored)


@dataclass(frozen=True)
class Curve:
    """Nodes, in order, that nothing else reads until the last, and whose one input is `x`."""

    x: ir.Value
    nodes: tuple[ir.Node, ...]

    @classmethod
    def ending_at(cls, last: ir.Node) -> Iterator[Curve]:
        """Each such chain of several nodes that is not just linear, the shortest first."""
        sizes = static_shape(last.outputs[0])
        if sizes is None or not is_float(last.outputs[0]) or not _is_link(last, sizes):
            return
        nodes = [last]
        while len(nodes) < _LONGEST:
            read = [x for node in nodes for x in operands(node) if not is_constant(x)]
            sources = [x for x in dict.fromkeys(read) if x.producer() not in nodes]
            is_bent = any(node.op_type not in _LINEAR for node in nodes)
            is_spelled = len(nodes) > 1 or last.op_type == "Max"
            if len(sources) == 1 and is_spelled and is_bent and is_float(sources[0]):
                yield cls(sources[0], tuple(reversed(nodes)))
            private = [x.producer() for x in sources if use_count(x) == read.count(x)]
            links = [node for node in private if node is not None and _is_link(node, sizes)]
            if not links:
                return
            nodes.append(max(links, key=place_of))

    @cached_property
    def points(self) -> Array:
        """A column of numbers that covers every scale, and both sides of each of its constants."""
        stored = [constant(x) for node in self.nodes for x in operands(node) if is_constant(x)]
        own = np.array([abs(data.item()) for data in stored if data.size == 1], float)
        near = np.outer(own[np.isfinite(own)], [0.999, 1, 1.001, 2]).ravel()
        magnitudes = np.concatenate([_MAGNITUDES, near])
        return np.concatenate([-magnitudes, magnitudes])[:, None]

    def __call__(self, x: Array) -> Array:
        """The results for a column of numbers, in float64, with a column for each channel."""
        known = {self.x: x}
        for node in self.nodes:
            inputs = [
                constant(value).astype(float).reshape(1, -1) if is_constant(value) else known[value]
                for value in operands(node)
            ]
            known[node.outputs[0]] = _evaluate(node, inputs)
        return known[self.nodes[-1].outputs[0]]

    def at(self, x: float) -> Array:
        """Each channel's result for one number."""
        result: Array = self(np.full((1, 1), float(x)))[0]
        return result

    @cached_property
    def _results(self) -> Array:
        return self(self.points)

    def equals(self, function: Callable[[Array], Array], gain: float = 1.0) -> bool:
        """Whether it is `gain` times this function, as far as float32 constants can say so."""
        x, found = self.points, self._results / gain
        wanted = function(x)
        is_close = abs(found - wanted) <= 1e-6 * (abs(wanted) + np.minimum(abs(x), 1))
        overflows = ~np.isfinite(found) & (abs(x) > 80) & self._has_exp
        return bool((is_close | overflows).all())

    @property
    def _has_exp(self) -> bool:
        return any(node.op_type == "Exp" for node in self.nodes)
