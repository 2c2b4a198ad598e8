"""Maps with fewer channels than the chip has lanes: keep blocks of pixels in the channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    Array,
    Shape,
    axis_of,
    is_constant,
    is_op,
    operand,
    operands,
    require,
    shape,
)
from ...irgraph.views import Conv, Window, slice_ranges
from ..api import Builder, Replacement, rule
from .costs import require_faster
from .following import Forms, elementwise, follow, is_per_channel

_UNPACKED = (1, 1)
_SMALLEST_MAP = 1024  # Pixels. On a smaller one there is too little to gain.
_MOST_WEIGHTS = 500_000  # Of one packed layer, before its kernel changes.


def _block(old: ir.Value, packed: ir.Value) -> Shape:
    """The pixels that each pixel of `packed` holds. Those of one channel are neighbours."""
    return tuple(before // after for before, after in zip(shape(old)[2:], shape(packed)[2:]))


def _is_dense(node: ir.Node) -> bool:
    if not is_op(node, "Conv", "ConvTranspose") or not all(map(is_constant, operands(node)[1:])):
        return False
    conv = Conv.of(node)
    return conv.group == 1 and conv.window.dilations == (1, 1)


def _is_small(conv: Conv, source: Shape, block: Shape) -> bool:
    return math.prod(shape(conv.node.inputs[1]) + source + block) <= _MOST_WEIGHTS


def _packed_conv(conv: Conv, x: ir.Value, block: Shape, new: Builder) -> ir.Value | None:
    """The Conv on a packed input, giving its result in blocks of this size."""
    source, window = _block(conv.x, x), conv.window
    output = shape(conv.node.outputs[0])[2:]
    if any(n % b or b * s % a for n, b, s, a in zip(output, block, window.strides, source)):
        return None
    if not _is_small(conv, source, block):
        return None
    routes, begin = [], []
    for taps, stride, pad, old, out in zip(
        conv.kernel, window.strides, window.begin, source, block
    ):
        begin.append(-(-pad // old))
        last = ((out - 1) * stride + taps - 1 - pad) // old
        # Which phase and tap of the packed input each phase of the output reads with each tap.
        route = np.zeros((out, taps, old, begin[-1] + last + 1))
        for phase, tap in itertools.product(range(out), range(taps)):
            place, within = divmod(phase * stride + tap - pad, old)
            route[phase, tap, within, place + begin[-1]] = 1
        routes.append(route)
    weight = np.einsum("oihw,phay,qwbx->opqiabyx", conv.weight(), *routes, optimize=True)
    kernel, sizes = weight.shape[-2:], shape(x)[2:]
    strides = tuple(b * s // a for b, s, a in zip(block, window.strides, source))
    wanted = tuple(n // b for n, b in zip(output, block))
    packed = Window(kernel, strides, (1, 1), tuple(begin), (0, 0)).covering(sizes, wanted)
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


def _on_blocks(node: ir.Node, forms: Forms, new: Builder) -> Sequence[ir.Value] | None:
    """A node on packed inputs. A strided Conv gives smaller blocks, and so ends the packing."""
    inputs = [value for value in operands(node) if value in forms]
    blocks = {_block(value, forms[value]) for value in inputs}
    block, x = blocks.pop(), forms[inputs[0]]
    if blocks or block == _UNPACKED or len(shape(node.outputs[0])) != 4:
        return None
    count = math.prod(block)
    if _is_dense(node):
        conv = Conv.of(node)
        smaller = tuple(b // math.gcd(b, s) for b, s in zip(block, conv.window.strides))
        result = (
            _packed_deconv(conv, x, new)
            if conv.is_transposed
            else _packed_conv(conv, x, smaller, new)
        )
        return None if result is None else [result]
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
    height, width = _block(old, packed)
    require(height == width, "a layer after it cannot read blocks of pixels")
    return packed if height == 1 else new.op("DepthToSpace", packed, blocksize=height, mode="CRD")


@rule("Conv", "ConvTranspose")
def pack_pixels(node: ir.Node, new: Builder) -> Replacement:
    """Run narrow layers on blocks of pixels, so that their activations fill the lanes."""
    conv, output = Conv.of(node), shape(node.outputs[0])
    room = new.target.engine.output_lanes // conv.out_channels
    if room < 2 or math.prod(output[2:]) < _SMALLEST_MAP or not _is_dense(node):
        return None
    if conv.is_transposed:
        packed = _packed_deconv(conv, conv.x, new)
    else:
        packed = _packed_conv(conv, conv.x, (2, 2) if room >= 4 else (1, 2), new)
    require(packed is not None, "its result does not divide into blocks")
    assert packed is not None
    followed = follow(node.outputs[0], packed, lambda each, forms: _on_blocks(each, forms, new))
    results = {old: _unpacked(old, value, new) for old, value in followed.exits.items()}
    require_faster([node, *followed.nodes], new)
    return results
