"""Large depthwise kernels, which use one row of the multipliers where a dense Conv uses all."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...irgraph.query import is_constant, operands, require, shape
from ...irgraph.views import Conv, Window
from ...rewrite.rule import Builder, Replacement, rule
from ..decompose.kernels import longest_tiles, split_kernel, sum_of_tiles
from .branches import with_fewer_groups
from .costs import faster, precisions
from .packing import routes_between
from .stems import one_hot

_FEWEST_TAPS = 13 * 13
_BLOCK = (2, 2)
_MOST_WEIGHTS = 2_000_000  # They grow about thirtyfold.


@rule("Conv")
def depthwise_on_blocks(node: ir.Node, new: Builder) -> Replacement:
    """Write a large depthwise kernel as dense groups on 2x2 blocks, with a quarter of the taps."""
    conv = Conv.of(node)
    window, channels, count = conv.window, conv.in_channels, math.prod(_BLOCK)
    if not conv.group == channels == conv.out_channels or math.prod(conv.kernel) < _FEWEST_TAPS:
        return None
    require(window.strides == window.dilations == (1, 1), "it is strided, dilated or not 2-D")
    require(all(map(is_constant, operands(node)[1:])), "its weight is computed")
    sizes, output = shape(conv.x)[2:], shape(node.outputs[0])[2:]
    require(not any(size % 2 for size in sizes + output), "its map does not divide into blocks")
    lanes = max(map(new.target.engine.lanes, precisions(new.target)))
    groups = channels // math.gcd(channels, max(lanes // count, 1))
    # Gathering does the odd part of the padding, which saves a tap.
    odd = tuple(pad % 2 for pad in window.begin)
    even = replace(window, begin=tuple(pad - pad % 2 for pad in window.begin))
    routes, begin = routes_between(even, _BLOCK, _BLOCK)
    kernel = tuple(route.shape[-1] for route in routes)
    weights = (channels * count) ** 2 // groups * math.prod(kernel)
    require(max(kernel) <= new.target.engine.max_pad + 1, "its kernel is too large even then")
    require(weights <= _MOST_WEIGHTS, "its weights would grow too large")

    weight = np.einsum("chw,phay,qwbx->cpqabyx", conv.weight()[:, 0], *routes, optimize=True)
    weight = with_fewer_groups(weight.reshape(-1, count, *kernel), channels, groups)
    x = new.conv(conv.x, one_hot(channels, _BLOCK), window=Window(_BLOCK, _BLOCK, (1, 1), odd, odd))
    packed = Window(kernel, (1, 1), (1, 1), begin, (0, 0))
    packed = packed.covering(shape(x)[2:], tuple(size // 2 for size in output))
    y = new.conv(x, weight, np.repeat(conv.bias(), count), window=packed, group=groups)
    old = node.outputs[0]
    tiles = None  # What the kernel would otherwise become.
    if new.breaks(node, *split_kernel.mends):
        tiles = {old: sum_of_tiles(conv, longest_tiles(conv, new.target), new)}
    return faster({old: new.op("DepthToSpace", y, blocksize=2, mode="CRD")}, new, than=tiles)
