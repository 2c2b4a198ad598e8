"""Selection by a mask, for targets with no Where or no comparisons."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.interval_bounds import Holds
from ...irgraph.intervals import holds, interval
from ...irgraph.kinds import COMPARISONS, RESHAPES
from ...irgraph.query import (
    Array,
    Shape,
    argument,
    constant,
    dtype,
    is_constant,
    is_float,
    operand,
    operands,
    optional_operand,
    require,
    shape,
)
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from .selection import FILL, Routing, broadcast, route

_FLOAT = ir.DataType.FLOAT
_LOGIC = ("Not", "And", "Or", "Xor")
_MOVES = (*RESHAPES, "Transpose", "Expand", "Slice", "Gather", "Tile")


def step(x: ir.Value, new: Builder) -> ir.Value:
    """1 where x is above 0, and else 0. Exact however small x is."""
    return _negate(new.op("Floor", new.op("Clip", _negate(x, new), min=-1.0, max=0.0)), new)


def _negate(x: ir.Value, new: Builder) -> ir.Value:
    return new.op("Mul", x, -1.0)


def flip(mask: ir.Value, new: Builder) -> ir.Value:
    """1 where a mask of floats is 0, and 0 where it is 1."""
    return new.op("Add", _negate(mask, new), 1.0)


def _difference(a: ir.Value, b: ir.Value, new: Builder) -> ir.Value:
    """Floats with the sign of a - b."""
    if is_float(a):
        require(max(holds(a), holds(b)) < Holds.NAN, "what it compares may be NaN")
        require(min(holds(a), holds(b)) is Holds.FINITE, "it may compare two infinities")
        require(a.dtype is _FLOAT, "it does not compare float32")
    floats = new.op("Sub", new.cast(a, _FLOAT), new.cast(b, _FLOAT))
    if is_float(a) or min(interval(a).magnitude, interval(b).magnitude) < 2**24:
        return floats  # Rounding the larger one cannot bring it past the smaller.
    require(dtype(a) in (np.int32, np.int64), "it compares unsigned integers")
    # Floats lose the last digits of close numbers, and integers wrap for distant ones.
    close = new.op("Clip", new.cast(new.op("Sub", a, b), _FLOAT), min=-1.0, max=1.0)
    return new.op("Add", new.op("Mul", floats, 2.0), close)


def _compare(node: ir.Node, new: Builder) -> ir.Value:
    a, b = operands(node)
    if node.op_type == "Equal":
        return flip(step(new.op("Abs", _difference(a, b, new)), new), new)
    if node.op_type in ("Less", "GreaterOrEqual"):
        a, b = b, a
    above = step(_difference(a, b, new), new)
    return flip(above, new) if node.op_type.endswith("OrEqual") else above


def indicator(mask: ir.Value, new: Builder) -> ir.Value:
    """A boolean tensor as floats, computed without the logic that the target lacks."""
    node = mask.producer()
    if node is None or node.domain or not _needs_logic(mask, new):
        return new.cast(mask, _FLOAT)
    if node.op_type in COMPARISONS:
        return _compare(node, new)
    if node.op_type == "Cast":
        return step(new.op("Abs", _difference(operand(node), _zero_like(node, new), new)), new)
    if node.op_type in _MOVES:
        return new.like(node, {0: indicator(operand(node), new)})[0]
    first, *others = (indicator(value, new) for value in operands(node))
    if node.op_type == "Not":
        return flip(first, new)
    if node.op_type == "Xor":
        return new.op("Abs", new.op("Sub", first, others[0]))
    both = new.op("Mul", first, others[0])
    return both if node.op_type == "And" else new.op("Sub", new.op("Add", first, others[0]), both)


def _zero_like(cast: ir.Node, new: Builder) -> ir.Value:
    return new.constant(0, dtype(cast.inputs[0]))


def _needs_logic(mask: ir.Value, new: Builder) -> bool:
    node = mask.producer()
    if node is None or node.domain:
        return False
    if node.op_type in _MOVES:
        return _needs_logic(operand(node), new)
    if node.op_type == "Cast":  # A chip with no logic has no booleans either.
        return not new.target.supports("Not") and dtype(node.inputs[0]).kind != "b"
    return node.op_type in (*COMPARISONS, *_LOGIC) and not new.target.supports(node.op_type)


@rule("Cast")
def mask_as_arithmetic(node: ir.Node, new: Builder) -> Replacement:
    """Compute a mask that is cast to numbers by arithmetic, where the target has no logic."""
    mask, kind = operand(node), node.outputs[0].dtype
    if mask.dtype is not ir.DataType.BOOL or kind in (None, ir.DataType.BOOL):
        return None
    return new.cast(indicator(mask, new), kind or _FLOAT) if _needs_logic(mask, new) else None


def _select(mask: Array, x: ir.Value, y: ir.Value, sizes: Shape, new: Builder) -> ir.Value:
    if mask.all() or not mask.any():
        return broadcast(x if mask.all() else y, sizes, new)
    if is_constant(x):
        mask, x, y = ~mask, y, x
    require(dtype(x).kind in "fi", "it selects neither floats nor integers")
    if holds(x) is Holds.FINITE and (is_constant(y) or holds(y) is Holds.FINITE):
        rest = np.where(mask, 0, constant(y)) if is_constant(y) else new.op("Mul", y, ~mask)
        return new.op("Add", new.op("Mul", x, mask), rest)
    # Zero times an infinity is NaN, so these elements are moved rather than multiplied.
    which = np.broadcast_to(np.where(mask, 0, FILL if is_constant(y) else 1), sizes)
    sources = [broadcast(value, sizes, new) for value in (x, y) if not is_constant(value)]
    require(sources, "it depends on constants alone")
    index = np.arange(math.prod(sizes)).reshape(sizes)
    return route(
        Routing(sources, which, index, constant(y) if is_constant(y) else np.zeros(())), new
    )


@rule("Where")
def drop_uniform_mask(node: ir.Node, new: Builder) -> Replacement:
    """Replace Where by one of its branches, if its mask is the same everywhere."""
    mask, x, y = operands(node)
    if not is_constant(mask) or constant(mask).all() != constant(mask).any():
        return None
    return broadcast(x if constant(mask).all() else y, shape(node.outputs[0]), new)


@rule("Where", mends=OPERATOR)
def select_by_constant_mask(node: ir.Node, new: Builder) -> Replacement:
    """Write Where on a constant mask as Mul and Add, or by moving data if it may be infinite."""
    mask, x, y = operands(node)
    if not is_constant(mask):
        return None
    return _select(constant(mask), x, y, shape(node.outputs[0]), new)


@rule("Trilu", mends=OPERATOR)
def triangle_as_mask(node: ir.Node, new: Builder) -> Replacement:
    """Write Trilu as a selection by a constant mask."""
    x, given = operand(node), optional_operand(node, 1)
    sizes, diagonal = shape(x), 0 if given is None else constant(given).item()
    require(0 not in sizes, "it is empty")
    keep = np.triu if argument(node, "upper") else np.tril
    mask = keep(np.ones(sizes[-2:], bool), diagonal)
    return _select(mask, x, new.constant(0, dtype(x)), sizes, new)


def _masked(value: ir.Value, mask: ir.Value, other: ir.Value, new: Builder) -> ir.Value | None:
    """The value where `mask` is 1, and 0 where `other` is; None if that takes more than a Mul."""
    if holds(value) is Holds.FINITE:
        return new.op("Mul", new.cast(mask, value.dtype or _FLOAT), value)
    if is_constant(value) and constant(value).size == 1 and constant(value).item() == -math.inf:
        return new.reshape(new.op("Log", other), np.broadcast_shapes(shape(other), shape(value)))
    return None


@rule("Where", mends=OPERATOR)
def select_by_computed_mask(node: ir.Node, new: Builder) -> Replacement:
    """Write Where on a computed mask as arithmetic that is also right for infinities."""
    mask, x, y = operands(node)
    if is_constant(mask):
        return None
    require(dtype(x) in (np.float32, np.int32, np.int64), "it selects neither floats nor integers")
    require(holds(node.outputs[0]) < Holds.NAN, "the branch that it drops may be NaN")
    yes = indicator(mask, new)
    no = flip(yes, new)
    kept, dropped = _masked(x, yes, no, new), _masked(y, no, yes, new)
    if kept is not None and dropped is not None:
        return new.op("Add", kept, dropped)
    ceiling = new.op("Sub", new.op("Log", yes), new.op("Log", no))  # Plus or minus infinity.
    return new.op("Max", new.op("Min", x, ceiling), new.op("Min", y, _negate(ceiling, new)))
