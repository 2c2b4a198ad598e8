"""Constraints on convolutions and pools."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from ...irgraph.kinds import POOLS
from ...irgraph.query import argument, rank, use_count
from ...irgraph.shapes import Provenance, source_of
from ...irgraph.views import Conv, Pool, Window
from ...rewrite.constraint import constraint

_GLOBAL_POOLS = ("GlobalAveragePool", "GlobalMaxPool")


def sizes_text(sizes: Iterable[int]) -> str:
    """Such as "9x9"."""
    return "x".join(map(str, sizes))


def taps_at_stride(limit: int, stride: int) -> int:
    """The widest kernel under a limit that grows with the stride, given that for stride 1."""
    return (limit + 1) * stride - 1


def _past_strided_limit(window: Window, limit: int) -> str | None:
    if any(k > taps_at_stride(limit, s) for k, s in zip(window.kernel, window.strides)):
        return f"its kernel is {sizes_text(window.kernel)} at stride {sizes_text(window.strides)}"
    return None


@constraint("Conv")
def max_depthwise_kernel(node: ir.Node, limit: int) -> str | None:
    """A depthwise kernel has at most {limit} taps on each axis."""
    conv = Conv.of(node)
    if conv.is_depthwise and max(conv.kernel) > limit:
        return f"its kernel is {sizes_text(conv.kernel)}"
    return None


@constraint("Conv")
def max_kernel_per_stride(node: ir.Node, limit: int) -> str | None:
    """A Conv's kernel has fewer than ({limit} + 1) x stride taps on each axis."""
    return _past_strided_limit(Conv.of(node).window, limit)


@constraint("MaxPool", "AveragePool")
def max_pool_per_stride(node: ir.Node, limit: int) -> str | None:
    """A pool's window has fewer than ({limit} + 1) x stride taps on each axis."""
    return _past_strided_limit(Pool.of(node).window, limit)


@constraint("Conv", "ConvTranspose")
def planar_conv(node: ir.Node) -> str | None:
    """A convolution has one or two spatial axes."""
    axes = rank(node.inputs[1]) - 2
    return f"it has {axes} spatial axes" if axes > 2 else None


@constraint(*POOLS, *_GLOBAL_POOLS)
def planar_pool(node: ir.Node) -> str | None:
    """A pool has two spatial axes."""
    axes = rank(node.inputs[0]) - 2
    return f"it is {axes}-D" if axes != 2 else None


@constraint("Conv", "ConvTranspose")
def equal_dilations(node: ir.Node) -> str | None:
    """Dilations above 1 are equal on both axes."""
    dilations = Conv.of(node).window.dilations
    return f"its dilations are {sizes_text(dilations)}" if len(set(dilations) - {1}) > 1 else None


@constraint("Conv", advice="Store the weights in the model.")
def grouped_weights_are_constant(node: ir.Node) -> str | None:
    """A Conv with computed weights is dense or depthwise."""
    conv, weight = Conv.of(node), node.inputs[1]
    if (
        weight
        and source_of(weight) is Provenance.INPUTS
        and conv.group > 1
        and not conv.is_depthwise
    ):
        return f"it has {conv.group} groups"
    return None


@constraint("MaxPool", "AveragePool")
def undilated_pool(node: ir.Node) -> str | None:
    """A pool has no dilation."""
    dilations = argument(node, "dilations") or [1]
    return f"its dilations are {sizes_text(dilations)}" if max(dilations) > 1 else None


@constraint("MaxPool", "AveragePool")
def no_ceil_mode(node: ir.Node) -> str | None:
    """A pool rounds its output size down."""
    return "it sets ceil_mode" if argument(node, "ceil_mode") else None


@constraint("MaxPool", advice="Run the unpooling that needs them on the host.")
def no_pool_indices(node: ir.Node) -> str | None:
    """A MaxPool gives no indices."""
    if len(node.outputs) > 1 and node.outputs[1].name != "":
        return (
            "its indices are read" if use_count(node.outputs[1]) else "it lists an Indices output"
        )
    return None


def window_of(node: ir.Node) -> Window:
    """The window of a Conv or a pool, without `ceil_mode`."""
    return Conv.of(node).window if node.op_type == "Conv" else Pool.of(node).floor_window()
