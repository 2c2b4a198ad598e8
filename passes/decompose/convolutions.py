"""Convolutions in forms that a target lacks, other than kernels that are too wide."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...irgraph.query import constant, operand, optional_operand, shape
from ...irgraph.views import Conv, Window
from ...rewrite.rule import Builder, Replacement, rule
from ..limits.windows import equal_dilations, grouped_weights_are_constant, planar_conv
from .kernels import sum_of_tiles


@rule("Conv", "ConvTranspose", mends=equal_dilations)
def drop_one_dilation(node: ir.Node, new: Builder) -> Replacement:
    """Where two dilations differ, apply the taps of one axis without dilation."""
    conv = Conv.of(node)
    window = conv.window
    dilated = [axis for axis, gap in enumerate(window.dilations) if gap > 1]
    axis = min(dilated, key=window.kernel.__getitem__)
    if not conv.is_transposed:
        return sum_of_tiles(conv, [1 if i == axis else k for i, k in enumerate(conv.kernel)], new)
    weight = np.moveaxis(constant(node.inputs[1]), axis + 2, 0)
    spread = np.zeros((window.spans[axis], *weight.shape[1:]), weight.dtype)
    spread[:: window.dilations[axis]] = weight
    dilations = tuple(1 if i == axis else gap for i, gap in enumerate(window.dilations))
    dense = replace(window, dilations=dilations)
    return new.conv(weight=np.moveaxis(spread, 0, axis + 2), like=conv, window=dense)


@rule("Conv", mends=grouped_weights_are_constant)
def separate_groups(node: ir.Node, new: Builder) -> Replacement:
    """Run each group of a Conv with computed weights as a Conv of its own."""
    conv, bias = Conv.of(node), optional_operand(node, 2)
    inner, outer = conv.in_channels // conv.group, conv.out_channels // conv.group
    parts = []
    for group in range(conv.group):
        x = new.slice(conv.x, {1: range(group * inner, (group + 1) * inner)})
        filters = {0: range(group * outer, (group + 1) * outer)}
        weight = new.slice(operand(node, 1), filters)
        parts.append(new.conv(x, weight, bias and new.slice(bias, filters), window=conv.window))
    return new.concat(parts, 1)


def _planes_at(x: ir.Value, wanted: list[range], new: Builder) -> list[ir.Value]:
    """Slices of axis 1 of a 3-D tensor, with zeros wherever they reach past its ends."""
    before = max(0, -min(part[0] for part in wanted))
    after = max(0, max(part[-1] for part in wanted) + 1 - shape(x)[1])
    if before or after:
        x = new.op("Pad", x, [0, before, 0, 0, after, 0])
    return [new.slice(x, {1: range(p.start + before, p.stop + before, p.step)}) for p in wanted]


@rule("Conv", "ConvTranspose", mends=planar_conv)
def convolve_by_planes(node: ir.Node, new: Builder) -> Replacement:
    """Write a 3-D convolution as a 2-D one for each tap in depth, with depth as the batch."""
    conv = Conv.of(node)
    window, weight = conv.window, operand(node, 1)
    batch, channels, depth, *plane = shape(conv.x)
    _, filters, count, *result = shape(node.outputs[0])
    stride, gap, begin = window.strides[0], window.dilations[0], window.begin[0]
    swap, size = [0, 2, 1, *range(3, len(plane) + 3)], channels * math.prod(plane)

    x = new.reshape(new.transpose(conv.x, swap), (batch, depth, size))
    if conv.is_transposed and stride > 1:
        spaced = new.op("Pad", x, [0, 0, 0, 0, 0, (stride - 1) * size])
        x = new.reshape(spaced, (batch, depth * stride, size))
    sign, step = (-1, 1) if conv.is_transposed else (1, stride)
    starts = [sign * (tap * gap - begin) for tap in range(conv.kernel[0])]
    planes = _planes_at(x, [range(start, start + count * step, step) for start in starts], new)

    flat = Window(*(sizes[1:] for sizes in vars(window).values()))
    terms: list[ir.Value] = []
    for tap, part in enumerate(planes):
        taps = new.reshape(
            new.slice(weight, {2: range(tap, tap + 1)}), (*shape(weight)[:2], *flat.kernel)
        )
        images = new.reshape(part, (batch * count, channels, *plane))
        bias = None if terms else optional_operand(node, 2)
        terms.append(_planar(conv, images, taps, bias, flat, new))
    return new.transpose(new.reshape(new.total(terms), (batch, count, filters, *result)), swap)


def _planar(
    conv: Conv, x: ir.Value, weight: ir.Value, bias: ir.Value | None, window: Window, new: Builder
) -> ir.Value:
    if not conv.is_transposed:
        return new.conv(x, weight, bias, window=window, group=conv.group)
    extra = (conv.node.attributes.get_ints("output_padding") or [0] * len(conv.kernel))[1:]
    return new.op(
        "ConvTranspose",
        x,
        weight,
        bias,
        kernel_shape=window.kernel,
        strides=window.strides,
        dilations=window.dilations,
        pads=[max(pad, 0) for pad in window.pads],
        output_padding=[amount - min(end, 0) for amount, end in zip(extra, window.end)],
        group=conv.group,
    )
