"""Reading the table of layers that a verbose build prints."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ....codegen.backend import LayerTime
from ....codegen.estimate import Estimate
from ....codegen.names import Origins
from ....report.compilation import Layer
from ....rewrite.cost import CostModel
from ..cost.nodes import RockchipCost
from ..cost.table import Row, row_time

_ROW = re.compile(
    r"^D RKNN: \[[^\]]*\] \d+ +(?P<op>\S+) +(?P<type>\S+) +(?P<place>NPU|CPU|GPU) +"
    r"(?P<inputs>\S+) +(?P<outputs>\S+) .*?"
    r"\d+/(?P<multiplying>\d+)/(?P<cycles>\d+) +"
    r"(?:\S+ +)*?(?P<traffic>\d+) +(?P<name>[A-Za-z]\S*) *$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class TableEstimate(Estimate):
    """The compiler gives cycles and no time, so its table is priced at a board's rates."""

    rows: tuple[Row, ...] = ()
    prices_cpu_layers = True

    def microseconds(self, chip: CostModel) -> float | None:
        if not isinstance(chip, RockchipCost):
            return None
        return sum(row_time(row, chip) for row in self.rows)


def _shapes(cell: str) -> tuple[tuple[int, ...], ...]:
    """Of a cell such as "(1,3,8,8),(4,3,3,3)"."""
    found = re.findall(r"\((\d+(?:,\d+)*)\)", cell)
    return tuple(tuple(map(int, sizes.split(","))) for sizes in found)


def read_layer_table(log: str, origins: Origins) -> Estimate | None:
    """The last table of the log. None if there is none."""
    layers, rows, traffic = [], [], 0
    for row in _ROW.finditer(log.rpartition("Network Layer Information Table")[2]):
        traffic += int(row["traffic"])
        kind = row["op"], row["place"] == "CPU", 1 if "INT8" in row["type"] else 2
        shapes = _shapes(row["inputs"]), next(iter(_shapes(row["outputs"])), ())
        rows.append(Row(*kind, *shapes, int(row["multiplying"]), int(row["traffic"])))
        if row["op"] not in ("InputOperator", "OutputOperator"):
            name = row["name"].partition(":")[2] or row["name"]
            cost = int(row["cycles"]), int(row["traffic"])
            layers.append(Layer(name, origins.node(name), row["op"], *cost, row["place"] == "CPU"))
    if not layers:
        return None
    return TableEstimate(
        sum(layer.cycles for layer in layers), traffic, tuple(layers), rows=tuple(rows)
    )


def read_layer_times(table: str) -> list[LayerTime]:
    """From the runtime's table of a timed run. Its releases differ in their columns."""
    rows = [line.split() for line in table.splitlines()]
    heads = next((row for row in rows if {"OpType", "Target", "Time(us)"} <= set(row)), [])
    cells = ((dict(zip(heads, row)), row[-1]) for row in rows if row and row[0].isdecimal())
    return [
        LayerTime(last.partition(":")[2] or last, x["OpType"], x["Target"], int(x["Time(us)"]))
        for x, last in cells
        if x.get("Time(us)", "").isdecimal()
    ]
