"""The clamp that a quantiser applies at the ends of its range.

Quantisers drop a Relu or Clip and let the range do its work, and training adapts to whatever
saturates. The file does not say which ends matter, so by default all are kept that can bite.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from ...irgraph.edit import Splicer
from ...irgraph.kinds import RESHAPES, operators
from ...irgraph.query import is_op, operand, optional_operand, scalar
from .scales import Grid

Ends = tuple[float, float]

_UNBOUNDED = (-math.inf, math.inf)
_FIXED = {
    "Sigmoid": (0.0, 1.0),
    "HardSigmoid": (0.0, 1.0),
    "Softmax": (0.0, 1.0),
    "Tanh": (-1.0, 1.0),
}
# Their results lie between the extremes of their first input and 0.
_WITHIN = RESHAPES | operators("""
    AveragePool DepthToSpace Expand Gather GlobalAveragePool GlobalMaxPool Identity MaxPool
    ReduceMax ReduceMean ReduceMin Slice SpaceToDepth Split Tile Transpose
""")


def bounds(value: ir.Value, depth: int = 16) -> Ends:
    """An interval that surely holds the value."""
    node = value.producer()
    if node is None or node.domain or depth == 0:
        return _UNBOUNDED
    if node.op_type in _FIXED:
        return _FIXED[node.op_type]
    if node.op_type == "Concat":
        lows, highs = zip(*(bounds(v, depth // 2) for v in node.inputs if v is not None))
        return min(lows), max(highs)
    nearest = node.op_type == "Resize" and node.attributes.get_string("mode", "") != "cubic"
    if node.op_type in _WITHIN or (nearest and "extrapolation_value" not in node.attributes):
        low, high = bounds(operand(node), depth - 1)
        return min(low, 0.0), max(high, 0.0)
    if node.op_type == "Relu":
        return 0.0, max(bounds(operand(node), depth - 1)[1], 0.0)
    if node.op_type == "Clip":
        least, most = (
            node.attributes.get_float(name, scalar(optional_operand(node, index)))
            for name, index in (("min", 1), ("max", 2))
        )
        return -math.inf if least is None else least, math.inf if most is None else most
    return _UNBOUNDED


def _looks_chosen(end: float, step: float) -> bool:
    """A clamp that bit during calibration leaves its own bound, such as 1 or 6, as the end."""
    return abs(end - round(2 * end) / 2) <= 0.51 * step


def clamp(x: ir.Value, grid: Grid, new: Splicer, *, keep_saturation: bool) -> ir.Value:
    """`x` within the ends of the grid, in as few nodes as will do."""
    lows, highs = grid.ends()
    low, high, step = float(lows.min()), float(highs.max()), float(grid.scale.min())
    least, most = bounds(x)
    # Passing an end by one step is no more than rounding: a sigmoid's grid ends at 255/256.
    below, above = least < low - 1.01 * step, most > high + 1.01 * step
    if not keep_saturation:
        below &= x.producer() is not None and _looks_chosen(low, step)
        above &= x.producer() is not None and _looks_chosen(high, step)
    if not below and not above:
        return x
    if low == 0 and not above:
        return new.op("Relu", x)
    source = x.producer()
    if source is not None and is_op(source, "Relu"):
        x, low = operand(source), max(low, 0.0)  # One Clip does both.
    return new.op("Clip", x, min=low, max=high)
