"""Convs whose weights are computed, as in trackers and in heads that predict their kernels."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..irgraph.kinds import RESHAPES
from ..irgraph.query import constant, is_constant, operand, operands, producer, used_once
from ..irgraph.shapes import Source, source_of
from ..irgraph.views import Conv
from .constraint import constraint
from .windows import sizes_text

_LONGEST_STRIDE = 15


def _has_computed_weights(node: ir.Node) -> bool:
    return source_of(operand(node, 1)) is Source.INPUTS


def has_odd_inputs(conv: Conv) -> bool:
    """Whether each filter reads an odd number of channels, short of a plain depthwise Conv."""
    is_depthwise = conv.is_depthwise and conv.out_channels == conv.group
    return conv.in_channels // conv.group % 2 == 1 and not is_depthwise


@constraint("Conv")
def plain_computed_kernel(node: ir.Node) -> str | None:
    """A computed kernel is 1x1 over an even number of channels, the one layout that is right."""
    conv = Conv.of(node)
    if not _has_computed_weights(node):
        return None
    if max(conv.kernel) > 1:
        return f"it is {sizes_text(conv.kernel)}"
    if max(conv.window.strides) > _LONGEST_STRIDE:
        return f"its strides are {sizes_text(conv.window.strides)}, which need another layout"
    return "it reads an odd number" if has_odd_inputs(conv) else None


@constraint("Conv")
def lone_computed_conv(node: ir.Node, limit: int) -> str | None:
    """A Conv with computed weights has a dilation above {limit}, so it runs alone."""
    if _has_computed_weights(node) and max(Conv.of(node).window.dilations) <= limit:
        return "it could be grouped with other layers"
    return None


@constraint("Conv")
def no_conv_beside_computed_conv(node: ir.Node) -> str | None:
    """A Conv with computed weights has no other Conv directly before or after it."""
    earlier = producer(node.inputs[0], "Conv")
    if earlier is not None and any(map(_has_computed_weights, (earlier, node))):
        return "it reads a Conv"
    return None


def path_from_computed_conv(scaling: ir.Node) -> list[ir.Node]:
    """A Conv with computed weights, and the nodes that move its result to this scaling."""
    x, *others = sorted(operands(scaling), key=is_constant)
    if not all(is_constant(other) and np.unique(constant(other)).size == 1 for other in others):
        return []
    if scaling.op_type == "Div" and x is not scaling.inputs[0]:
        return []
    path: list[ir.Node] = []
    while used_once(x) and (node := producer(x, "Conv", "Transpose", *RESHAPES)):
        path.insert(0, node)
        if node.op_type == "Conv":
            return path if _has_computed_weights(node) else []
        x = operand(node)
    return []


@constraint("Mul", "Div", "Neg")
def unscaled_computed_conv(node: ir.Node) -> str | None:
    """A Conv with computed weights is not scaled by one number, which the compiler would drop."""
    return "it scales one" if path_from_computed_conv(node) else None
