"""The time of a layer that RKNN's compiler has built, from its row in the compiler's table."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from ....irgraph.query import Shape
from .load import Load, kilobytes, stored_channels, with_lookup
from .nodes import RockchipCost, gather_rate

_HAS_LOOKUP = re.compile("Elu|Gelu|Mish|Sigmoid|Softplus|Swish|Tanh")
_STAYS_ON_ONE_CORE = re.compile(f"Transpose|{_HAS_LOOKUP.pattern}")
_BY_ELEMENT = {
    "exNorm": "norm",
    "exSoftmax13": "softmax",
    "Softmax": "softmax",
    "Transpose": "transposed",
    "Reshape": "reshaped",
    "exWindow": "reshaped",
}


class Row(NamedTuple):
    """What the table says of one layer."""

    op: str
    on_cpu: bool
    width: int  # Bytes for each element.
    inputs: tuple[Shape, ...]
    output: Shape
    cycles: int  # Of the multipliers.
    read_kb: float


def row_time(row: Row, chip: RockchipCost) -> float:
    """The layer's microseconds on a board."""
    if row.op in ("InputOperator", "OutputOperator"):
        return chip.pace * chip.output_rate * row.read_kb
    if row.on_cpu:
        cpu = chip.cpu_rates
        rates = {
            "Gather": gather_rate(_picked(row), cpu),
            "Pad": cpu.pad,
            "Resize": cpu.copy,
            "Reshape": chip.rates.load.reshaped,
        }
        return chip.pace * rates.get(row.op, cpu.other) * math.prod(row.output) / 1000
    is_shared = row.op.startswith(("Conv", "Add")) and not _STAYS_ON_ONE_CORE.search(row.op)
    time = 0 if _moves_nothing(row) else chip.pace * chip.rates.microseconds(_load(row))
    return time / chip.shared_speed if is_shared else time


def _picked(row: Row) -> int:
    """The elements of one row of a Gather's table, or 1 if it does not pick whole rows."""
    rest = row.inputs[0][1:] if row.inputs else ()
    return math.prod(rest) if rest and row.output[-len(rest) :] == rest else 1


def _moves_nothing(row: Row) -> bool:
    if row.op != "Reshape" or not len(row.inputs[0]) == len(row.output) == 4:
        return False
    (_, before, *old), (_, after, *new) = row.inputs[0], row.output
    lane = stored_channels(row.width)
    return math.prod(old) == math.prod(new) and not before % lane and not after % lane


def _load(row: Row) -> Load:
    written = row.read_kb if row.op == "Split" else kilobytes(row.output, row.width)
    load = Load(moved_kb=row.read_kb + written, kcycles=row.cycles / 1000)
    if _HAS_LOOKUP.search(row.op):
        load = with_lookup(load, row.output, row.width)
    if row.op.startswith("Conv"):
        return load._replace(deep_kcycles=load.kcycles * row.inputs[1][1] * row.width / 1024)
    if row.op == "exSDPAttention":
        (heads, _, *queries), (_, _, *keys) = row.inputs[:2]
        return load._replace(heads=heads, softmax=heads * math.prod(queries + keys) / 1000)
    if row.op in _BY_ELEMENT:
        return load._replace(**{_BY_ELEMENT[row.op]: math.prod(row.output) / 1000})
    return load._replace(pooled_kb=row.read_kb) if row.op.endswith("Pool") else load
