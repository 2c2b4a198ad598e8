"""Which probes a region gets. The more its nodes can hide, the more kinds it needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from ..irgraph import facts
from ..irgraph.interval_bounds import Holds
from ..irgraph.intervals import holds, interval
from ..irgraph.kinds import BROADCASTING, MOVES, REDUCTIONS, UNARY, WEIGHTED, operators
from ..irgraph.query import (
    Array,
    Shape,
    axis_of,
    dtype,
    is_constant,
    is_float,
    is_op,
    operands,
    reads,
    scalar,
    static_shape,
)
from ..irgraph.shapes import Provenance, source_of
from .probes import MAGNITUDES, Trace, guess_shape, is_free, normal
from .runtime import CannotRun, Data

Probe = dict[ir.Value, Data]
ProbeShapes = Mapping[ir.Value, Shape]

_ONLY_MOVE = MOVES | {"Concat", "Pad"}
# Two polynomials that agree on noise are equal. Small noise shows their constant terms.
_POLYNOMIAL = (
    _ONLY_MOVE
    | WEIGHTED
    | operators("""
    Add AveragePool BatchNormalization GlobalAveragePool Mean Mul Neg ReduceMean ReduceSum Resize
    Sub Sum
""")
)
_POINTWISE = _POLYNOMIAL | UNARY | BROADCASTING | {"Cast", "PRelu"}
_SUMS = WEIGHTED | operators("AveragePool CumSum GlobalAveragePool ReduceMean ReduceSum")
# Any integer is valid as any input of the first, and as the first input of the second.
_TAKES_INTEGERS = (
    (BROADCASTING - {"Div", "Mod", "Pow"})
    | UNARY
    | operators("Cast CastLike Concat Einsum Gather MatMul Not")
)
_TAKES_INTEGERS_FIRST = _ONLY_MOVE | REDUCTIONS | operators("ArgMax ArgMin CumSum Div If Mod Trilu")

_ROUND_FLOATS = (0, 0, 0, 1, -1, 2, 3, -3, 6, 7, 255, -128, 0.5, -0.5, 1.5, 2.5, -2.5, 0.1, -0.7)
_INTEGERS = (0, 1, 2, 3, 5, 8, 13, 100, 255, 256, 65537, 2**24 + 1, -1, -2, -7, -129, -(2**24) - 3)
_NOT_FINITE = {
    Holds.FINITE: (),
    Holds.INFINITIES: (-math.inf, math.inf),
    Holds.NAN: (-math.inf, math.inf, math.nan),
}
_LARGEST_THRESHOLD = 1e6
_MOST_THRESHOLDS = 8
_FEW = 16  # So few elements may all have one sign.
_MIXES = 32
_FOUND = 3  # Items that a selection is given where the sample gave it none.


class ProbeSet:
    """The inputs for one pair of regions."""

    def __init__(
        self, inputs: Sequence[ir.Value], nodes: Sequence[ir.Node], trace: Trace, is_exact: bool
    ) -> None:
        """`is_exact` says that the results are wanted to the last bit."""
        self._inputs, self._trace, self._is_exact = inputs, trace, is_exact
        self._nodes = [node for node in nodes if source_of(node.outputs[0]) is Provenance.INPUTS]
        self.shapes = {value: static_shape(value) or () for value in inputs if is_free(value)}
        self._fixed = self._real([value for value in inputs if value not in self.shapes])
        # A tensor of unknown shape takes its shape from the sample, and is still probed.
        for value, data in (self._fixed or {}).items():
            if static_shape(value) is None and is_float(value) and isinstance(data, np.ndarray):
                self.shapes[value] = tuple(size or _FOUND for size in data.shape)
        self._masked = [value for value in self.shapes if interval(value).is_masked]

    @property
    def may_be_cropped(self) -> bool:
        """Whether smaller maps will do. A mask's real values come at full size."""
        return self._fixed is not None and not self._masked

    def _real(self, values: Sequence[ir.Value]) -> Probe | None:
        try:
            return dict(zip(values, self._trace.real(values))) if values else {}
        except CannotRun:
            return None

    def usual(self, shapes: ProbeShapes) -> Iterator[Probe]:
        """The probes that every check runs."""
        if (fixed := self._fixed) is None:
            return
        # No order is laid down for a sum, so only a sum of whole numbers has a last bit to keep.
        is_whole = self._is_exact and (
            any(is_op(node, *_SUMS) for node in self._nodes)
            or all(interval(value).is_whole for value in shapes)
        )
        for probe in self._floats(shapes) if shapes else [{}]:
            yield fixed | (
                {v: np.asarray(np.rint(x)) for v, x in probe.items()} if is_whole else probe
            )
        if masks := self._real(self._masked):
            for magnitude in MAGNITUDES[:2]:
                yield fixed | _noise(shapes, magnitude) | masks
        for node in self._nodes:
            if is_op(node, "If") and (condition := node.inputs[0]) in fixed:
                yield fixed | _noise(shapes, 1.0) | {condition: np.asarray(~fixed[condition])}
        for integers in self._integers(fixed):
            yield fixed | _noise(shapes, 1.0) | integers

    def users(self, shapes: ProbeShapes) -> Probe | None:
        """What the user's first sample puts there, if there is one."""
        known = {v: _tiled(x, s) for v, s in shapes.items() if (x := facts.EXCERPT[v]) is not None}
        return (
            self._fixed | _noise(shapes, 1.0) | known if known and self._fixed is not None else None
        )

    def last_resorts(self) -> Iterator[Probe]:
        """For a region that the usual probes gave only NaN, or did not run."""
        if self._fixed is not None and self.shapes:
            for magnitude in MAGNITUDES:
                yield self._fixed | _noise(self.shapes, magnitude, np.abs)
            yield self._fixed | _noise(self.shapes, 1.0, lambda x: 1 + np.abs(x))
        if everything := self._real(self._inputs):
            yield everything
        guessed = {value: static_shape(value) or guess_shape(value) for value in self._inputs}
        if all(sizes is not None and is_float(value) for value, sizes in guessed.items()):
            for magnitude in MAGNITUDES:
                yield _noise({value: sizes or () for value, sizes in guessed.items()}, magnitude)

    def _all_are(self, kinds: frozenset[str]) -> bool:
        return all(
            not node.domain
            and (node.op_type in kinds or (_divides_by_constant(node) and "Mul" in kinds))
            for node in self._nodes
        )

    def _floats(self, shapes: ProbeShapes) -> Iterator[Probe]:
        if self._all_are(_ONLY_MOVE):
            yield _noise(shapes, 1.0)
            return
        is_polynomial = self._all_are(_POLYNOMIAL) and not self._is_exact
        for magnitude in MAGNITUDES[1:] if is_polynomial else MAGNITUDES:
            yield _noise(shapes, magnitude)
        if is_polynomial:
            return
        fewest = min(max(math.prod(sizes), 1) for sizes in shapes.values())
        if fewest < _FEW or not self._all_are(_POINTWISE):
            yield _noise(shapes, 10.0, np.abs)
            yield _noise(shapes, 10.0, lambda x: -np.abs(x))
            yield {value: np.zeros(sizes, dtype(value)) for value, sizes in shapes.items()}
        near = [factor * c for c in self._thresholds() for factor in (1, -1, 2, -2, 3)]
        choices = dict.fromkeys(shapes, (*_ROUND_FLOATS, *near))
        # A Where is often there to drop these, and arithmetic in its place would keep them.
        for value in (v for n in self._nodes if is_op(n, "Where") for v in operands(n)):
            if value in choices:
                choices[value] += _NOT_FINITE[holds(value)]
        yield from _drawn(choices, shapes)

    def _takes_any_integer(self) -> bool:
        """False if an integer is a size or a divisor: a wild one could exhaust memory, or trap."""
        return all(
            is_op(node, *_TAKES_INTEGERS) or (position == 0 and is_op(node, *_TAKES_INTEGERS_FIRST))
            for node in self._nodes
            for position, value in enumerate(reads(node))
            if not is_float(value) and source_of(value) is Provenance.INPUTS
        )

    def _thresholds(self) -> list[float]:
        """The single numbers in the region, at which its behaviour may change."""
        if not self._takes_any_integer():
            return []
        pointwise = [node for node in self._nodes if is_op(node, *UNARY, *BROADCASTING)]
        numbers = [
            scalar(v) for n in pointwise for v in operands(n) if v.dtype is not ir.DataType.STRING
        ]
        numbers += [
            a.value for n in pointwise for a in n.attributes.values() if isinstance(a.value, float)
        ]
        found = [c for c in dict.fromkeys(numbers) if c and abs(c) <= _LARGEST_THRESHOLD]
        return found[:_MOST_THRESHOLDS]

    def _integers(self, fixed: Probe) -> Iterator[Probe]:
        """A sample's integers may be all ones, so they are drawn too, within their intervals."""
        shapes = {
            value: data.shape
            for value, data in fixed.items()
            if isinstance(data, np.ndarray) and data.dtype.kind in "iub"
            if source_of(value) is Provenance.INPUTS
        }
        if not shapes or not self._takes_any_integer():
            return
        tables = [
            sizes[axis_of(node)]
            for node in self._nodes
            if is_op(node, "Gather") and not is_constant(node.inputs[1])
            if (sizes := static_shape(node.inputs[0]))
        ]
        rows = min(tables, default=2**31 - 1)
        near = [int(c) + step for c in self._thresholds() for step in (-1, 0, 1)]
        choices = {}
        for value in shapes:
            known = interval(value)
            low, high = max(known.low, -rows), min(known.high, rows - 1)
            numbers = (*_INTEGERS, *near, *([low, high] if high - low < 2**31 else []))
            choices[value] = [n for n in dict.fromkeys(numbers) if low <= n <= high]
        if all(choices.values()):
            yield from _drawn(choices, shapes, lambda value: fixed[value].dtype)


def _divides_by_constant(node: ir.Node) -> bool:
    return node.op_type == "Div" and is_constant(node.inputs[1]) and is_float(node.inputs[1])


def _noise(
    shapes: ProbeShapes, magnitude: float, bend: Callable[[Array], Array] = np.asarray
) -> Probe:
    return {
        value: np.asarray(bend(normal(sizes, magnitude, salt, dtype(value))))
        for salt, (value, sizes) in enumerate(shapes.items())
    }


@cache
def _shuffles(count: int) -> Array:
    """Shuffles of the numbers below `count`, end to end, so that few draws meet every one."""
    rows = np.tile(np.arange(count, dtype=np.uint8), (10_007 // count, 1))
    return np.random.default_rng(count).permuted(rows, axis=1).ravel()


def _drawn(
    choices: Mapping[ir.Value, Sequence[float]],
    shapes: ProbeShapes,
    kind: Callable[[ir.Value], np.dtype[np.generic]] = dtype,
) -> Iterator[Probe]:
    """Enough probes for each input to hold each choice, and for a small one in many mixes."""
    counts = {value: math.prod(sizes) for value, sizes in shapes.items()}
    turns = max(-(-len(choices[value]) // max(count, 1)) for value, count in counts.items())
    for turn in range(max(turns, _MIXES if turns > 2 else 1)):
        probe = {}
        for salt, (value, count) in enumerate(counts.items()):
            order = _shuffles(len(choices[value]))
            start = (salt * 7 * len(choices[value]) + turn * count) % len(order)
            picks = np.resize(np.roll(order, -start), count)
            with np.errstate(over="ignore"):
                numbers = np.array(choices[value]).astype(kind(value))
            probe[value] = numbers[picks].reshape(shapes[value])
        yield probe


def _tiled(excerpt: Array, sizes: Shape) -> Array:
    if excerpt.ndim != len(sizes):
        return np.resize(excerpt, sizes)
    for axis, size in enumerate(sizes):
        excerpt = excerpt.take(np.arange(size), axis, mode="wrap")
    return excerpt
