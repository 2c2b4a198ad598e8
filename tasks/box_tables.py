"""A detector's outputs as tables with a row for each anchor, and the cells that rows belong to."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..irgraph.query import Array
from .clues import Clues, is_fraction
from .shipping import Spec, field

_STRIDES = (4, 8, 16, 32, 64, 128)
_PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


@dataclass(frozen=True)
class Table:
    """Some columns of an output. `values` has the rows of all the samples, one after another."""

    place: Spec
    count: int | None  # The rows of one sample. None if that depends on what is found.
    values: Array
    stride: int | None = None  # Known if the output is a map.

    @property
    def name(self) -> str:
        """The output's."""
        return str(self.place["output"])

    @property
    def width(self) -> int:
        """The number of columns."""
        return int(self.place["width"])

    def __getitem__(self, columns: slice) -> Table:
        first, last, _ = columns.indices(self.width)
        start = self.place["start"] + first * self.place["column"]
        place = self.place | {"start": start, "width": last - first}
        return replace(self, place=place, values=self.values[:, columns])

    def rows(self, first: int, count: int) -> Table:
        """These rows of each sample."""
        place = self.place | {"start": self.place["start"] + first * self.place["row"]}
        values = self.values.reshape(-1, self.count or 1, self.width)[:, first : first + count]
        return Table(place, count, values.reshape(-1, self.width))

    @property
    def is_fraction(self) -> bool:
        """Whether it could hold probabilities."""
        return self.width > 0 and is_fraction(self.values)

    @property
    def is_whole(self) -> bool:
        """Whether it could hold classes."""
        return bool(np.array_equal(self.values, self.values.round().clip(-1, 1e5)))

    @property
    def is_sparse(self) -> bool:
        """Whether these are probabilities, and most rows see nothing."""
        return self.is_fraction and bool(np.mean(self.values.max(axis=1) > 0.35) < 0.3)

    @property
    def are_sparse_logits(self) -> bool:
        """Whether a Sigmoid would make it sparse."""
        return self.width > 0 and bool(np.mean(self.values.max(axis=1) > -0.6) < 0.3)


@dataclass(frozen=True)
class Layout:
    """How to read boxes. It cannot ship if that takes numbers that are not in the model."""

    spec: Spec
    by: str
    can_ship: bool = True


def tables_of(clues: Clues) -> Iterator[Table]:
    """Each free output that can be read as rows."""
    for name in clues.free:
        arrays = [sample[name] for sample in clues.samples]
        shapes = {x.shape for x in arrays}
        if arrays[0].dtype.kind not in "fiu" or not all(np.isfinite(x).all() for x in arrays):
            continue
        shape = max(shapes, key=math.prod)
        is_open = len(shapes) > 1 or not math.prod(shape) or name in clues.open_outputs
        sizes = [size for size in shape if size != 1]
        stride, channels_last = (None, False) if is_open else _stride_of_map(clues, shape)
        if stride:
            width = shape[-1] if channels_last else shape[1]
        elif is_open:
            width, channels_last = shape[-1] if len(shape) > 1 and 0 < shape[-1] < 64 else 1, True
            width = width if all(x.shape[-1:] == (width,) for x in arrays) else 1
        elif len(sizes) == 2 and (len(shape) < 4 or sizes[1] < 8):
            # A detector has more anchors than numbers for each, but a list may be short.
            is_level = len(clues.free) >= 4 and stride_of(clues.picture, sizes[0]) is not None
            channels_last = sizes[0] >= sizes[1] or sizes[1] in (4, 5, 6, 7) or is_level
            width = sizes[1] if channels_last else sizes[0]
        elif len(sizes) == 1:
            width, channels_last = 1, True
        else:
            continue
        count = None if is_open else math.prod(shape) // width
        rows = [x.reshape(-1, width) if channels_last else x.reshape(width, -1).T for x in arrays]
        place = (
            field(name, width, row=width) if channels_last else field(name, width, 1, count or 0)
        )
        yield Table(place, count, np.concatenate(rows).astype(np.float32), stride)


def _stride_of_map(clues: Clues, shape: Sequence[int]) -> tuple[int | None, bool]:
    """And whether its channels are last."""
    if len(shape) == 4 and clues.picture:
        for stride in _STRIDES:
            columns, rows = cells_at(clues.picture, stride)
            if (rows, columns) in (tuple(shape[2:]), tuple(shape[1:3])):
                return stride, (rows, columns) != tuple(shape[2:])
    return None, False


def cells_at(picture: tuple[int, int], stride: int) -> tuple[int, int]:
    """The columns and rows of a map."""
    return math.ceil(picture[0] / stride), math.ceil(picture[1] / stride)


def stride_of(picture: tuple[int, int] | None, count: int | None, repeats: int = 1) -> int | None:
    """The stride of the map that has so many anchors."""
    fits = (x for x in _STRIDES if picture and count == repeats * math.prod(cells_at(picture, x)))
    return next(fits, None)


def pyramid(picture: tuple[int, int], count: int | None, repeats: int = 1) -> Sequence[int]:
    """The strides of maps that have so many anchors together. Empty if none do."""
    for strides in _PYRAMIDS:
        if repeats * sum(math.prod(cells_at(picture, stride)) for stride in strides) == count:
            return strides
    return ()


def level(unit: Sequence[float], grid: Spec | None, tables: dict[str, Table]) -> Spec:
    """One level of a decoder's description."""
    places = {key: table.place for key, table in tables.items() if table.width}
    return {"count": tables["box"].count, "unit": list(unit), "grid": grid, **places}


def grid(picture: tuple[int, int], stride: int, offset: float, repeats: int = 1) -> Spec:
    """Where each row's anchor is."""
    columns = cells_at(picture, stride)[0]
    return {"columns": columns, "stride": stride, "repeats": repeats, "offset": offset}


def split_levels(
    picture: tuple[int, int], anchors: dict[int, int], offset: float, tables: dict[str, Table]
) -> list[Spec]:
    """The levels of tables that join several maps. `anchors` has those in a cell, by stride."""
    levels, first = [], 0
    for stride, repeats in anchors.items():
        count = repeats * math.prod(cells_at(picture, stride))
        parts = {key: table.rows(first, count) for key, table in tables.items() if table.width}
        levels.append(level((stride, stride), grid(picture, stride, offset, repeats), parts))
        first += count
    return levels


def describe(clues: Clues, coding: str, levels: list[Spec], **more: Any) -> Spec:
    """A decoder's description, with the usual settings."""
    assert clues.picture is not None
    fields = [x for each in levels for x in each.values() if isinstance(x, dict) and "output" in x]
    outputs = dict.fromkeys([*(x["output"] for x in fields), more.get("prototypes")])
    classes = levels[0]["scores"]["width"] - (more.get("background") is not None)
    return {
        "task": "boxes",
        "outputs": [name for name in outputs if name is not None],
        "names": clues.all_names or None if "class" in levels[0] else clues.names(classes),
        "input": list(clues.picture),
        "coding": coding,
        "bins": 1,
        "activation": "none",
        "background": None,
        "root": False,
        "threshold": 0.25,
        "iou": 0.45,
        "most": 300,
        "point_size": 2,
        "prototypes": None,
        "levels": levels,
    } | more
