"""DeformConv: it samples the map once for each tap, and weighs the samples."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.query import argument, dtype, operand, optional_operand, rank, require, shape
from ...irgraph.views import Window
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from ..contrib.parts import standard


def _grid(node: ir.Node, groups: int, new: Builder) -> ir.Value:
    """GridSample's points, as [batch * groups, taps * rows, columns, 2]."""
    offsets, kernel = operand(node, 2), shape(node.inputs[1])[2:]
    (batch, channels, rows, columns), taps = shape(offsets), math.prod(kernel)
    strides, gaps = (np.array(argument(node, x) or (1, 1)) for x in ("strides", "dilations"))
    begin = np.array((argument(node, "pads") or (0, 0))[:2])
    sizes = np.array(shape(node.inputs[0])[2:])
    # Each of these has y and x on its last axis, as the offsets do. GridSample wants x first.
    tap_places = np.indices(kernel).reshape(2, taps, 1, 1).transpose(1, 2, 3, 0) * gaps
    pixels = tap_places + np.indices((rows, columns)).transpose(1, 2, 0) * strides - begin
    at_rest = ((2 * pixels + 1) / sizes - 1)[..., ::-1].transpose(0, 3, 1, 2)
    at_rest = np.tile(at_rest.reshape(1, 2 * taps, rows, columns), (1, groups, 1, 1))
    swap = np.kron(np.eye(channels // 2), np.diag(2 / sizes)[::-1])
    moved = new.conv(offsets, swap[:, :, None, None].astype(dtype(offsets)))
    points = new.op("Add", moved, at_rest.astype(dtype(offsets)))
    pairs = new.reshape(points, (batch * groups * taps, 2, rows, columns))
    return new.reshape(
        new.transpose(pairs, [0, 2, 3, 1]), (batch * groups, taps * rows, columns, 2)
    )


@rule("DeformConv", mends=OPERATOR)
def deform_by_sampling(node: ir.Node, new: Builder) -> Replacement:
    """Write DeformConv as one GridSample and a 1x1 Conv."""
    x, weight = operand(node), operand(node, 1)
    require(rank(x) == 4, "its map is not 2-D")
    (batch, channels, *sizes), (_, _, rows, columns) = shape(x), shape(node.inputs[2])
    (filters, depth, *kernel), groups = shape(weight), argument(node, "offset_group", 1)
    taps = math.prod(kernel)
    maps = new.reshape(x, (batch * groups, channels // groups, *sizes))
    grid = _grid(node, groups, new)
    samples = standard(new, "GridSample", maps, grid, padding_mode="zeros", align_corners=0)
    if (mask := optional_operand(node, 4)) is not None:
        samples = new.op(
            "Mul", samples, new.reshape(mask, (batch * groups, 1, taps * rows, columns))
        )
    return new.conv(
        new.reshape(samples, (batch, channels * taps, rows, columns)),
        new.reshape(weight, (filters, depth * taps, 1, 1)),
        optional_operand(node, 3),
        window=Window.plain((1, 1)),
        group=argument(node, "group", 1),
    )
