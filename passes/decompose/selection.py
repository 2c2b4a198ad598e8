"""Picking elements by constant indices: by Slice and Concat where they form runs, else Gather."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from ...irgraph.query import Array, Shape, constant, dtype, is_constant, shape
from ...rewrite.rule import Builder

MOST_RUNS = 12
_SMALL = 16_384  # Elements. A larger constant is stored once and expanded.
FILL = -1


def broadcast(x: ir.Value | Array, sizes: Shape, new: Builder) -> ir.Value:
    """`x` repeated to this shape, without swelling the file."""
    if isinstance(x, ir.Value) and not is_constant(x):
        return x if shape(x) == sizes else new.op("Expand", x, list(sizes))
    data = np.broadcast_to(constant(x) if isinstance(x, ir.Value) else x, sizes)
    for axis in range(data.ndim if data.size > _SMALL else 0):
        if (data == (first := data.take([0], axis))).all():
            data = first
    core = new.constant(data)
    return core if data.shape == sizes else new.op("Expand", core, list(sizes))


def runs(indices: Sequence[int], most: int = MOST_RUNS) -> list[range] | None:
    """The indices as evenly spaced runs, or None if that takes more than `most` of them."""
    found: list[range] = []
    for index in indices:
        last = found[-1] if found else range(0)
        if len(last) == 1 and index != last[0]:
            step = index - last[0]
            found[-1] = range(last[0], index + step, step)
        elif last and index == last[-1] + last.step:
            found[-1] = range(last.start, index + last.step, last.step)
        elif len(found) == most:
            return None
        elif len(last) == 2 and abs(last.step) > 1:
            # Two far-apart indices are a jump, and the second is more likely to start a run.
            step = index - last[1]
            tail = range(last[1], index + step, step) if step else None
            found[-1:] = [last[:1], tail] if tail else [last, range(index, index + 1)]
        else:
            found.append(range(index, index + 1))
    return found


def take(x: ir.Value, axis: int, indices: Array | Sequence[int], new: Builder) -> ir.Value:
    """The given indices of one axis, in that order."""
    parts = runs(np.asarray(indices).tolist())
    if parts is None:
        return new.op("Gather", x, np.asarray(indices, np.int64), axis=axis)
    return new.concat([new.slice(x, {axis: part}) for part in parts], axis)


@dataclass(frozen=True)
class Routing:
    """For each element of a result: the source that it comes from, and its flat index there."""

    sources: Sequence[ir.Value]
    which: Array  # A position in `sources`, or FILL.
    index: Array
    fill: Array  # Broadcasts to the result.

    def varying_axes(self) -> range:
        """The axes along which the routing varies. Along the others it merely repeats."""
        sizes, counts = self.which.shape, [math.prod(shape(x)) for x in self.sources]
        cuts = range(len(sizes))
        start = next(i for i in reversed(cuts) if self._repeats(math.prod(sizes[:i]), counts))
        outer = math.prod(sizes[:start])
        last = next(
            i for i in cuts[start:] if self._is_whole(math.prod(sizes[i + 1 :]), outer, counts)
        )
        return range(start, last + 1)

    def _repeats(self, outer: int, counts: list[int]) -> bool:
        which, index = self.which.reshape(outer, -1), self.index.reshape(outer, -1)
        if any(count % outer for count in counts) or (which != which[0]).any():
            return False
        step = np.array([*counts, 0])[which[0]] // outer
        moved = index - np.arange(outer)[:, None] * step
        return bool((((moved == index[0]) & (moved < step)) | (which == FILL)).all())

    def _is_whole(self, inner: int, outer: int, counts: list[int]) -> bool:
        which, index = (
            a.reshape(outer, -1)[0].reshape(-1, inner) for a in (self.which, self.index)
        )
        if any(count // outer % inner for count in counts) or (which != which[:, :1]).any():
            return False
        in_order = index == index[:, :1] // inner * inner + np.arange(inner)
        return bool((in_order | (which == FILL)).all())


def route(routing: Routing, new: Builder) -> ir.Value:
    """Build the result that `routing` describes. Values move untouched, NaN and infinity too."""
    sizes, varying = routing.which.shape, routing.varying_axes()
    axis, before, after = varying.start, sizes[: varying.start], sizes[varying.stop :]
    outer, inner = math.prod(before), math.prod(after)
    which = routing.which.reshape(outer, -1, inner)[0, :, 0]
    index = routing.index.reshape(outer, -1, inner)[0, :, 0] // inner
    fill = np.broadcast_to(routing.fill, sizes).astype(dtype(routing.sources[0]), copy=False)
    fill = fill.reshape(*before, -1, *after)
    views = [
        new.reshape(x, (*before, math.prod(shape(x)) // (outer * inner), *after))
        for x in routing.sources
    ]
    edges = [0, *(np.flatnonzero(np.diff(which)) + 1), len(which)]
    if len(edges) <= MOST_RUNS + 1:
        parts = [
            broadcast(fill.take(range(start, stop), axis), (*before, stop - start, *after), new)
            if which[start] == FILL
            else take(views[which[start]], axis, index[start:stop], new)
            for start, stop in pairwise(map(int, edges))
        ]
        return new.reshape(new.concat(parts, axis), sizes)
    if (is_filled := which == FILL).any():
        needed = fill.compress(is_filled, axis)
        needed = first if (needed == (first := needed.take([0], axis))).all() else needed
        index = np.where(is_filled, (np.cumsum(is_filled) - 1) % needed.shape[axis], index)
        views.append(broadcast(needed, needed.shape, new))
    offsets = np.cumsum([0, *(shape(view)[axis] for view in views[:-1])])
    return new.reshape(take(new.concat(views, axis), axis, index + offsets[which], new), sizes)
