"""A pool whose window is too wide, as a chain of narrower pools."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import onnx_ir as ir

from ...irgraph.query import require, shape
from ...irgraph.views import Window
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import Target
from ..limits.windows import max_pool_per_stride, sizes_text, window_of
from .pools import average_by_conv, plain_pool, pool_like
from .tiles import even_parts, largest_divisor, live_taps, tile


@constraint("MaxPool", "AveragePool")
def max_pool_padding(node: ir.Node, limit: int) -> str | None:
    """A pool pads by at most {limit} on each side."""
    most = max(window_of(node).pads)
    return f"it pads by {most}" if most > limit else None


# A window pads by less than its width, so a limit on the padding is met by the same means.
_WIDTH_LIMITS = (max_pool_per_stride, max_pool_padding)


class _Link(NamedTuple):
    """One pool of a chain, on one axis."""

    taps: int = 1
    stride: int = 1
    begin: int = 0
    end: int = 0


def _widest(target: Target, size: int | None) -> int:
    limits = (*map(target.limit, _WIDTH_LIMITS), size)
    return min(filter(None, limits))


def _blocks(link: _Link, widest: int) -> list[_Link]:
    """Pool whole blocks first, for as long as the windows are made of them."""
    common = math.gcd(link.taps, link.stride) if not (link.begin or link.end) else 1
    block = largest_divisor(common, widest)
    if link.taps <= widest or block == 1:
        return [link]
    return [_Link(block, block), *_blocks(_Link(link.taps // block, link.stride // block), widest)]


def _overlapping(link: _Link, widest: int) -> list[_Link]:
    """Maxima of maxima: the reach adds up. The padding is shared out in proportion to it."""
    if link.taps <= widest:
        return [link]
    require(widest > 1, "its map is one element wide")
    reach, links = link.taps - 1, []
    for part in even_parts(range(reach), widest - 1):
        begin, end = (
            math.ceil(pad * part.stop / reach) - math.ceil(pad * part.start / reach)
            for pad in (link.begin, link.end)
        )
        links.append(_Link(len(part) + 1, 1, begin, end))
    return [*links[:-1], links[-1]._replace(stride=link.stride)]


@constraint("MaxPool")
def pool_within_map(node: ir.Node) -> str | None:
    """A MaxPool's window is no larger than its map, unless each window covers all of the map."""
    window, sizes = window_of(node), shape(node.inputs[0])[2:]
    lasts = [(n - 1) * step for n, step in zip(shape(node.outputs[0])[2:], window.strides)]
    for size, taps, begin, last in zip(sizes, window.kernel, window.begin, lasts):
        if taps > size and (taps - begin < size or last > begin):
            return f"it pools {sizes_text(window.kernel)} of a {sizes_text(sizes)} map"
    return None


@rule("MaxPool", "AveragePool", mends=(*_WIDTH_LIMITS, pool_within_map))
def chain_pools(node: ir.Node, new: Builder) -> Replacement:
    """Write a pool whose window is too wide as a chain of narrower ones, or as a box Conv."""
    pool = plain_pool(node)
    window = pool.floor_window()
    require(max(window.dilations) == 1, "it is dilated")
    if node.op_type == "AveragePool":  # Averages of overlapping averages would weigh the middle.
        return average_by_conv(pool, new)
    sizes, output = shape(pool.x)[2:], shape(node.outputs[0])[2:]
    kept, window = tile(window, sizes, output, live_taps(window, sizes, output))
    x, fits_map = new.slice(pool.x, kept), new.target.has(pool_within_map)
    chains = []
    for size, *numbers in zip(sizes, window.kernel, window.strides, window.begin, window.end):
        widest = _widest(new.target, size if fits_map else max(window.kernel))
        *first, last = _blocks(_Link(*numbers), widest)
        chains.append(first + _overlapping(last, widest))
    for links in itertools.zip_longest(*chains, fillvalue=_Link()):
        kernel, strides, begin, end = zip(*links)
        step = Window(kernel, strides, window.dilations, begin, end)
        x = pool_like(pool, x, step, new)
    return x
