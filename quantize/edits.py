"""What a user may change in a range table, and the changes that a build could not obey."""

from __future__ import annotations

import math

import numpy as np

from ..errors import InputError
from ..rewrite.integers import Integers
from .grid import TensorGrid
from .ranges import Range, Table

_LEAST = {"int8": -128, "uint8": 0}
_STEPS = 255


def check_edits(table: Table, chip: Integers) -> list[str]:
    """Refuse an edit that would have no effect. Returns notes."""
    is_trained = table.floats is None  # Written from a quantised model, for no chip.
    stale = []
    for name, entry in table.ranges.items():
        if _is_consistent(entry):
            continue
        grid = TensorGrid.over((entry.low, entry.high), chip)
        has_other_bits = not math.isclose(_step(entry), entry.scale, rel_tol=0.01)
        if entry.dtype not in _LEAST and not (is_trained and has_other_bits):
            raise InputError(
                f"In --ranges, {name!r} has the dtype {entry.dtype!r}, but npuopt quantises to 8"
                f" bits. Set it back to {grid.dtype!r}. For more precision, list it in `floats`."
            )
        is_other_type = chip.zero_points and not is_trained and entry.dtype != grid.dtype
        if is_other_type or (entry.dtype in _LEAST and _has_untouched_ends(entry)):
            raise InputError(
                f"In --ranges, {name!r} has a scale, zero_point or dtype that cannot be set: they"
                f" follow from `low` and `high`, which give {grid.scale!r}, {grid.zero_point} and"
                f" {grid.dtype!r} on this chip. Set them back, and edit `low` and `high`."
            )
        stale.append(name)
    return [
        f"In --ranges, `scale` does not match `low` and `high` for {len(stale)} tensors, such as"
        f" {first}. `low` and `high` decide."
        for first in stale[:1]
    ]


def _step(entry: Range) -> float:
    return (entry.high - entry.low) / _STEPS


def _is_consistent(entry: Range) -> bool:
    if entry.dtype not in _LEAST or not math.isclose(_step(entry), entry.scale, rel_tol=0.01):
        return False
    return abs(entry.low / entry.scale - (_LEAST[entry.dtype] - entry.zero_point)) < 0.75


def _has_untouched_ends(entry: Range) -> bool:
    """npuopt's steps are single-precision numbers, which typed ones hardly ever are."""

    def is_single(number: float) -> bool:
        with np.errstate(over="ignore"):
            return math.isclose(number, float(np.float32(number)), rel_tol=1e-12)

    step = _step(entry)
    return is_single(step) and (math.isclose(step, entry.scale) or not is_single(entry.scale))
