"""Transposed convolutions in forms that a compiler gets right."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    argument,
    constant,
    is_constant,
    operand,
    optional_operand,
    rank,
    readers,
    shape,
)
from ...irgraph.views import Conv
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ..limits.windows import sizes_text


@constraint("ConvTranspose")
def explicit_transposed_padding(node: ir.Node) -> str | None:
    """A ConvTranspose gives its padding as numbers."""
    if argument(node, "output_shape"):
        return "it sets output_shape"
    return "it sets auto_pad" if argument(node, "auto_pad").startswith("SAME") else None


@rule("ConvTranspose", mends=explicit_transposed_padding)
def state_transposed_padding(node: ir.Node, new: Builder) -> Replacement:
    """Work out the padding of a ConvTranspose that has `auto_pad` or `output_shape`."""
    return new.conv(like=Conv.of(node))


@constraint("ConvTranspose", advice="Store the weights in the model.")
def unpadded_volume(node: ir.Node) -> str | None:
    """A 3-D ConvTranspose has no output_padding."""
    extra = argument(node, "output_padding") or []
    return f"it has {extra}" if len(extra) == 3 and any(extra) else None


@rule("ConvTranspose", mends=unpadded_volume)
def crop_less_at_the_end(node: ir.Node, new: Builder) -> Replacement:
    """Take output_padding off the pads at the end, with taps of zeros where those are too small."""
    conv, weight = Conv.of(node), operand(node, 1)
    window = conv.window
    end = np.subtract(window.end, argument(node, "output_padding"))
    taps = np.maximum(-(end // window.dilations), 0)
    if taps.any():
        weight = new.constant(np.pad(constant(weight), [(0, 0), (0, 0), *((0, n) for n in taps)]))
    return new.like(
        node,
        {1: weight},
        kernel_shape=shape(weight)[2:],
        pads=[*window.begin, *(end + taps * window.dilations)],
        auto_pad=None,
        output_shape=None,
        output_padding=None,
    )


@constraint("ConvTranspose", advice="Store the weights in the model.")
def ungrouped_transposed_conv(node: ir.Node) -> str | None:
    """A ConvTranspose is dense, or has one filter for each channel."""
    conv = Conv.of(node)
    is_plain = conv.group == 1 or conv.group == conv.in_channels == conv.out_channels
    return None if is_plain else f"it has {conv.group} groups"


@constraint("ConvTranspose", advice="Store the weights in the model.")
def ungrouped_volume(node: ir.Node) -> str | None:
    """A 3-D ConvTranspose has no groups."""
    conv = Conv.of(node)
    return f"it has {conv.group}" if len(conv.kernel) == 3 and conv.group > 1 else None


@rule("ConvTranspose", mends=(ungrouped_transposed_conv, ungrouped_volume))
def merge_transposed_groups(node: ir.Node, new: Builder) -> Replacement:
    """Write a grouped ConvTranspose as a dense one, with zeros between the groups."""
    conv, weight = Conv.of(node), constant(node.inputs[1])
    groups = weight.reshape(conv.group, -1, *weight.shape[1:])
    dense = np.zeros((*groups.shape[:2], conv.group, *groups.shape[2:]), weight.dtype)
    for index, block in enumerate(groups):
        dense[index, :, index] = block
    dense = dense.reshape(conv.in_channels, conv.out_channels, *conv.kernel)
    return new.conv(weight=dense, like=conv, group=1)


@constraint("ConvTranspose", advice="Store the weights in the model.")
def undilated_transposed_conv(node: ir.Node) -> str | None:
    """A ConvTranspose has no dilation."""
    dilations = Conv.of(node).window.dilations
    return f"its dilations are {sizes_text(dilations)}" if max(dilations) > 1 else None


@rule("ConvTranspose", mends=undilated_transposed_conv)
def spread_transposed_taps(node: ir.Node, new: Builder) -> Replacement:
    """Write a dilated ConvTranspose with zeros between its taps."""
    conv, weight = Conv.of(node), constant(node.inputs[1])
    spread = np.zeros((*weight.shape[:2], *conv.window.spans), weight.dtype)
    spread[tuple(slice(None, None, gap) for gap in (1, 1, *conv.window.dilations))] = weight
    dense = replace(conv.window, dilations=(1,) * len(conv.kernel))
    return new.conv(weight=spread, like=conv, window=dense)


@constraint("ConvTranspose")
def no_transposed_bias(node: ir.Node) -> str | None:
    """A 1-D or 2-D ConvTranspose leaves its bias to an Add."""
    return None if optional_operand(node, 2) is None or rank(node.inputs[1]) > 4 else "it has one"


@rule("ConvTranspose", mends=no_transposed_bias)
def add_transposed_bias_after(node: ir.Node, new: Builder) -> Replacement:
    """Add a ConvTranspose's bias in a layer of its own."""
    conv = Conv.of(node)
    per_channel = new.reshape(operand(node, 2), (conv.out_channels, *(1 for _ in conv.kernel)))
    return new.op("Add", new.conv(like=conv, bias=np.zeros(conv.out_channels)), per_channel)


@constraint("ConvTranspose")
def untied_transposed_weights(node: ir.Node) -> str | None:
    """A ConvTranspose does not share its weights with another kind of layer."""
    others = {each.op_type for each in readers(operand(node, 1))} - {"ConvTranspose"}
    return f"a {min(others)} reads them too" if others and is_constant(node.inputs[1]) else None


@rule("ConvTranspose", mends=untied_transposed_weights)
def untie_transposed_weights(node: ir.Node, new: Builder) -> Replacement:
    """Add a tap of zeros to a tied kernel. A mere copy would be merged with its twin again."""
    conv, weight = Conv.of(node), constant(node.inputs[1])
    wider = np.concatenate([weight, np.zeros_like(weight[..., :1])], axis=-1)
    end = (*conv.window.end[:-1], conv.window.end[-1] + conv.window.dilations[-1])
    return new.conv(weight=wider, like=conv, window=replace(conv.window, end=end))
