"""The geometry of running only some of a window's taps."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from ...irgraph.query import Shape
from ...irgraph.views import Window


def live_taps(window: Window, sizes: Shape, output: Shape) -> list[range]:
    """On each axis, the taps from the first to the last that ever reads more than padding."""
    spans = []
    for axis, size in enumerate(sizes):
        stride, gap, begin = window.strides[axis], window.dilations[axis], window.begin[axis]
        travel = (output[axis] - 1) * stride
        live = [t for t in range(window.kernel[axis]) if -travel <= t * gap - begin < size]
        spans.append(range(live[0], live[-1] + 1) if live else range(0))
    return spans


def largest_divisor(number: int, limit: int) -> int:
    """The largest divisor of `number` that is at most `limit`."""
    return max(each for each in range(1, limit + 1) if number % each == 0)


def even_parts(whole: range, longest: int) -> list[range]:
    """As few parts as will do, of nearly equal length."""
    count = -(-len(whole) // longest)
    edges = [len(whole) * index // count for index in range(count + 1)]
    return [whole[start:stop] for start, stop in pairwise(edges)]


def tile(
    window: Window, sizes: Shape, output: Shape, taps: Sequence[range]
) -> tuple[dict[int, range], Window]:
    """The part of the input, and the window on it, that applies just these taps."""
    kept, begin, end = {}, [], []
    for axis, (size, part) in enumerate(zip(sizes, taps)):
        stride, gap = window.strides[axis], window.dilations[axis]
        first = part[0] * gap - window.begin[axis]
        last = part[-1] * gap - window.begin[axis] + (output[axis] - 1) * stride
        # Less than a stride of spare input adds no output, so it needs no Slice.
        kept[axis + 2] = range(max(first, 0), size if size - 1 - last < stride else last + 1)
        begin.append(max(-first, 0))
        end.append(max(last + 1 - size, 0))
    dilations = tuple(gap if len(part) > 1 else 1 for gap, part in zip(window.dilations, taps))
    return kept, Window(tuple(map(len, taps)), window.strides, dilations, tuple(begin), tuple(end))
