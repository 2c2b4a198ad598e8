"""What a layer of a Rockchip NPU has to do, and how long that takes."""

from __future__ import annotations

import math
from typing import NamedTuple

from ....irgraph.query import Shape
from ....rewrite.cost import steps

_STORED_BYTES = 16  # Memory holds a pixel's channels in groups of this many bytes.
_LOOKUP_BYTES = 32  # A table look-up takes this many at once.
_PIXELS_AT_ONCE = 16
_FEWEST_CYCLES = 4  # For each result of a dense Conv.


class Load(NamedTuple):
    """The amounts that a layer has of each thing that takes time, or the microseconds of each."""

    moved_kb: float = 0
    looked_up_kb: float = 0
    kcycles: float = 0
    # Cycles times the kilobytes of one input pixel. Deep inputs overflow the on-chip buffer.
    deep_kcycles: float = 0
    pooled_kb: float = 0
    heads: float = 0
    # These four count thousands of elements.
    softmax: float = 0
    norm: float = 0
    transposed: float = 0
    reshaped: float = 0


class Rates(NamedTuple):
    """A chip's speed."""

    layer: float  # Microseconds for any layer.
    load: Load

    def microseconds(self, load: Load) -> float:
        """The parts of a layer overlap, so the longest counts most."""
        return self.layer + math.hypot(*(amount * rate for amount, rate in zip(load, self.load)))


class Lanes(NamedTuple):
    """The channels that the multipliers take in one cycle."""

    inputs: int
    filters: int
    depthwise: int


def stored_channels(width: int) -> int:
    """The channels in one group of memory, where an element has `width` bytes."""
    return _STORED_BYTES // width


def kilobytes(sizes: Shape, width: int, group_bytes: int = _STORED_BYTES) -> float:
    """The room that a tensor takes. A map's channels fill whole groups."""
    if len(sizes) != 4:
        return math.prod(sizes) * width / 1024
    groups = steps(sizes[1] * width, group_bytes)
    return sizes[0] * groups * group_bytes * sizes[2] * sizes[3] / 1024


def moving(width: int, *tensors: Shape) -> Load:
    """A layer that only reads and writes these tensors."""
    return Load(moved_kb=sum(kilobytes(sizes, width) for sizes in tensors))


def with_lookup(load: Load, output: Shape, width: int) -> Load:
    """The layer with an activation that needs a table."""
    return load._replace(looked_up_kb=kilobytes(output, width, _LOOKUP_BYTES))


def with_operand(load: Load, sizes: Shape, width: int) -> Load:
    """The layer with one more tensor to read."""
    return load._replace(moved_kb=load.moved_kb + kilobytes(sizes, width))


def convolving(
    source: Shape, output: Shape, taps: float, pixels: int, depth: int, width: int, lanes: Lanes
) -> Load:
    """A Conv that computes `pixels` results for each filter. A `depth` of 0 means depthwise."""
    filters = output[1]
    if depth:
        rounds = max(taps * steps(depth, lanes.inputs), _FEWEST_CYCLES)
        rounds *= steps(filters, lanes.filters)
    else:
        rounds = taps * steps(filters, lanes.depthwise)
    kcycles = output[0] * steps(pixels, _PIXELS_AT_ONCE) * _PIXELS_AT_ONCE * rounds / 1000
    # A picture's few channels are read packed.
    read = math.prod(source) * width / 1024 if source[1] in (1, 3) else kilobytes(source, width)
    weights = filters * max(depth, 1) * taps * width / 1024
    return Load(
        moved_kb=read + weights + kilobytes(output, width),
        kcycles=kcycles,
        deep_kcycles=kcycles * (depth or filters) * width / 1024 * (pixels > 1),
    )
