"""Maps with fewer channels than the chip has lanes: keep blocks of pixels in the channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import ARITHMETIC
from ...irgraph.query import (
    Array,
    Shape,
    axis_of,
    constant,
    is_constant,
    is_op,
    operand,
    operands,
    readers,
    require,
    shape,
)
from ...irgraph.views import Conv, Window, slice_ranges
from ...rewrite.rule import Builder, Replacement, rule
from ..faults.rows import max_cpu_gate
from ..faults.transposed import no_transposed_bias
from ..following import Forms, elementwise, follow, is_per_channel
from .branches import with_fewer_groups
from .costs import fastest, precisions, time_between

_UNPACKED = (1, 1)
_SMALLEST_MAP = 1024  # Pixels. On a smaller one there is too little to gain.
_MOST_WEIGHTS = 500_000  # Of one packed layer, before its kernel changes.


class _Choice(Enum):
    """A departure from the plain way, in which blocks last until strides use them up."""

    UNPACK = "at the first 1x1 Conv that fills the lanes by itself"
    GO_ON = "past a strided Conv whose result is narrow too"


@dataclass
class _Packing:
    """One way to pack the layers from a Conv on."""

    block: Shape  # Of the first Conv's result.
    lanes: int
    choice: _Choice | None = None
    met: list[_Choice] = field(default_factory=list)  # Those that would have made a difference.

    def takes(self, choice: _Choice) -> bool:
        """Whether to depart in this way, at a place where that is possible."""
        self.met += [] if choice in self.met else [choice]
        return choice is self.choice


def _block(old: ir.Value, packed: ir.Value) -> Shape:
    """The pixels that each pixel of `packed` holds. Those of one channel are neighbours."""
    return tuple(before // after for before, after in zip(shape(old)[2:], shape(packed)[2:]))


def _is_stored(node: ir.Node) -> bool:
    """Whether this is a Conv of maps, with stored weights and no dilation."""
    if not is_op(node, "Conv", "ConvTranspose") or not all(map(is_constant, operands(node)[1:])):
        return False
    conv = Conv.of(node)
    return conv.window.dilations == (1, 1) and (conv.group == 1 or not conv.is_transposed)


def _is_small(conv: Conv, source: Shape, block: Shape) -> bool:
    return conv.group * math.prod(shape(conv.node.inputs[1]) + source + block) <= _MOST_WEIGHTS


def routes_between(window: Window, source: Shape, block: Shape) -> tuple[list[Array], Shape]:
    """For each axis, which phase and tap of a packed input each phase of a packed result reads
    with each of the window's taps; and the padding before the packed input."""
    routes, begin = [], []
    for taps, stride, pad, old, out in zip(
        window.kernel, window.strides, window.begin, source, block
    ):
        begin.append(-(-pad // old))
        last = ((out - 1) * stride + taps - 1 - pad) // old
        route = np.zeros((out, taps, old, begin[-1] + last + 1))
        for phase, tap in itertools.product(range(out), range(taps)):
            place, within = divmod(phase * stride + tap - pad, old)
            route[phase, tap, within, place + begin[-1]] = 1
        routes.append(route)
    return routes, tuple(begin)


def _packed_conv(conv: Conv, x: ir.Value, block: Shape, new: Builder) -> ir.Value | None:
    """The Conv on a packed input, giving its result in blocks of this size."""
    source, window = _block(conv.x, x), conv.window
    output = shape(conv.node.outputs[0])[2:]
    if any(n % b or b * s % a for n, b, s, a in zip(output, block, window.strides, source)):
        return None
    if not _is_small(conv, source, block):
        return None
    routes, begin = routes_between(window, source, block)
    dense = with_fewer_groups(conv.weight(), conv.group, 1)
    weight = np.einsum("oihw,phay,qwbx->opqiabyx", dense, *routes, optimize=True)
    kernel, sizes = weight.shape[-2:], shape(x)[2:]
    strides = tuple(b * s // a for b, s, a in zip(block, window.strides, source))
    wanted = tuple(n // b for n, b in zip(output, block))
    packed = Window(kernel, strides, (1, 1), begin, (0, 0)).covering(sizes, wanted)
    if packed.output(sizes) != wanted:
        return None
    bias = np.repeat(conv.bias(), math.prod(block))
    return new.conv(x, weight.reshape(len(bias), -1, *kernel), bias, window=packed)


def _packed_deconv(conv: Conv, x: ir.Value, new: Builder) -> ir.Value | None:
    """A ConvTranspose whose taps do not overlap, as a 1x1 Conv that leaves larger blocks."""
    spread = tuple(size * taps for size, taps in zip(shape(conv.x)[2:], conv.kernel))
    if conv.window != Window.plain(conv.kernel, conv.kernel):
        return None
    source = _block(conv.x, x)
    if shape(conv.node.outputs[0])[2:] != spread or not _is_small(conv, source, source):
        return None
    weight = np.einsum("iohw,pa,qb->ophqwiab", conv.weight(), *map(np.eye, source))
    bias = np.repeat(conv.bias(), math.prod(source + conv.kernel))
    return new.conv(x, weight.reshape(len(bias), -1, 1, 1), bias)


def _unpacking_conv(conv: Conv, x: ir.Value, new: Builder) -> ir.Value:
    """A 1x1 Conv on a packed input, as a ConvTranspose that puts each pixel back in its place."""
    block = _block(conv.x, x)
    phases = np.eye(math.prod(block)).reshape(-1, *block)
    weight = np.einsum("oi,phw->ipohw", conv.weight()[:, :, 0, 0], phases)
    weight = weight.reshape(-1, conv.out_channels, *block)
    spread = partial(new.op, "ConvTranspose", x, weight, kernel_shape=block, strides=block)
    if new.target.has(no_transposed_bias):
        return new.op("Add", spread(), conv.bias()[:, None, None])
    return spread(conv.bias())


def _conv_on_blocks(conv: Conv, x: ir.Value, plan: _Packing, new: Builder) -> ir.Value | None:
    """A strided Conv gives smaller blocks unless its result is narrow too, and so ends packing."""
    block = _block(conv.x, x)
    if conv.is_transposed:
        return _packed_deconv(conv, x, new)
    if conv.is_pointwise and conv.out_channels >= plan.lanes and plan.takes(_Choice.UNPACK):
        return _unpacking_conv(conv, x, new)
    rows, columns = (b // math.gcd(b, s) for b, s in zip(block, conv.window.strides))
    is_narrow = (rows, columns) != block and conv.out_channels * rows * columns * 2 <= plan.lanes
    if is_narrow and plan.takes(_Choice.GO_ON):
        columns *= 2
    return _packed_conv(conv, x, (rows, columns), new)


def _on_blocks(
    node: ir.Node, forms: Forms, plan: _Packing, new: Builder
) -> Sequence[ir.Value] | None:
    """A node on packed inputs."""
    inputs = [value for value in operands(node) if value in forms]
    blocks = {_block(value, forms[value]) for value in inputs}
    block, x = blocks.pop(), forms[inputs[0]]
    if blocks or block == _UNPACKED or len(shape(node.outputs[0])) != 4:
        return None
    count = math.prod(block)
    if _is_stored(node):
        result = _conv_on_blocks(Conv.of(node), x, plan, new)
        return None if result is None else [result]
    if is_op(node, "BatchNormalization") and inputs == [operand(node)] and len(node.outputs) == 1:
        factors = (new.constant(np.repeat(constant(each), count)) for each in operands(node)[1:])
        return new.like(node, dict(enumerate([x, *factors])))
    if is_op(node, "Concat") and axis_of(node) == 1 and len(inputs) == len(node.inputs):
        return [new.concat([forms[value] for value in inputs], 1)]
    if is_op(node, "Split") and axis_of(node) == 1 and len(inputs) == 1:
        parts = [shape(value)[1] * count for value in node.outputs]
        return new.multi("Split", len(parts), x, split=parts, axis=1)
    if is_op(node, "Slice") and inputs == [operand(node)]:
        batch, channels, *pixels = slice_ranges(node)
        if channels.step == 1 and pixels == [range(size) for size in shape(inputs[0])[2:]]:
            return [
                new.slice(x, {0: batch, 1: range(channels.start * count, channels.stop * count)})
            ]

    def repeated(data: Array) -> Array | None:
        return np.repeat(data, count, 1) if is_per_channel(data) else None

    return elementwise(node, forms, new, repeated)


def _unpacked(old: ir.Value, packed: ir.Value, new: Builder) -> ir.Value:
    """The pixels back in their places, by a DepthToSpace or a Transpose, whichever is faster."""
    (height, width), (batch, channels, *_) = _block(old, packed), shape(old)
    if (height, width) == _UNPACKED:
        return packed
    is_spread = any(shape(node.outputs[0])[1] > 1 for node in readers(old, *ARITHMETIC))
    is_long = math.prod(shape(old)[2:]) > (new.target.limit(max_cpu_gate) or math.inf)
    require(not (channels == 1 and is_spread and is_long), "it would leave too large a gate")
    blocks = new.reshape(packed, (batch * channels, height, width, *shape(packed)[2:]))
    ways = [new.reshape(new.transpose(blocks, [0, 3, 1, 4, 2]), shape(old))]
    if height == width:
        ways.append(new.op("DepthToSpace", packed, blocksize=height, mode="CRD"))
    return min(ways, key=lambda way: time_between(packed, way, new.target))


def _packed_from(conv: Conv, plan: _Packing, new: Builder) -> dict[ir.Value, ir.Value] | None:
    """Pack the Conv, its twins, and what follows them. A Concat may then join their results."""
    sizes, first = shape(conv.node.outputs[0]), list[ir.Value | None]()

    def step(node: ir.Node, forms: Forms) -> Sequence[ir.Value] | None:
        if node is conv.node and conv.is_transposed:
            packed = _packed_deconv(conv, conv.x, new)
        elif node.inputs[0] is conv.x and is_op(node, "Conv") and _is_stored(node):
            is_twin = shape(node.outputs[0]) == sizes and not conv.is_transposed
            packed = _packed_conv(Conv.of(node), conv.x, plan.block, new) if is_twin else None
        else:
            return _on_blocks(node, forms, plan, new)
        first.extend([packed] if node is conv.node else [])
        return None if packed is None else [packed]

    exits = follow(conv.x, conv.x, step).exits
    if not any(first):
        return None
    return {old: _unpacked(old, value, new) for old, value in exits.items() if old is not conv.x}


@rule("Conv", "ConvTranspose")
def pack_pixels(node: ir.Node, new: Builder) -> Replacement:
    """Run narrow layers on blocks of pixels, so that their activations fill the lanes."""
    conv, output = Conv.of(node), shape(node.outputs[0])
    lanes = max(map(new.target.engine.lanes, precisions(new.target)))
    parts = [shape(part)[1] for part in _first_split(node.outputs[0])]
    room = lanes // min([conv.out_channels, *parts])
    is_narrow = room >= 2 or conv.is_transposed  # The latter multiplies zeros.
    if not is_narrow or math.prod(output[2:]) < _SMALLEST_MAP or not _is_stored(node):
        return None
    candidates = []
    for block in [(1, 2), (2, 2)] if room >= 4 and not conv.is_transposed else [(1, 2)]:
        plain = _Packing(block, lanes)
        candidates.append(_packed_from(conv, plain, new))
        candidates += [_packed_from(conv, _Packing(block, lanes, each), new) for each in plain.met]
    require(any(candidates), "its result does not divide into blocks")
    return fastest(candidates, new)


def _first_split(value: ir.Value) -> Sequence[ir.Value]:
    """The parts that a Conv's result is split into, after an activation of up to two nodes."""
    for _ in range(3):
        found = readers(value)
        if not found or is_op(found[-1], "Split"):
            return found[-1].outputs if found and axis_of(found[-1]) == 1 else ()
        value = found[-1].outputs[0]
    return ()
