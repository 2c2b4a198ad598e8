"""Forms of an NPU operator that a compiler still gives to the CPU."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.builder import keeps_order
from ...irgraph.patterns import gelu_around
from ...irgraph.pictures import turns_picture
from ...irgraph.query import axis_of, constant, is_constant, operand, producer, rank, scalar, shape
from ...irgraph.views import Conv, Pad, Pool, Resize, permutation, reduced_axes, slice_ranges
from ...rewrite.advice import ON_HOST
from ...rewrite.constraint import constraint

_NO_ROOT = "Train with BatchNormalization in its place, or run it on the host."


@constraint("Erf", advice=ON_HOST, reads_consumers=True)
def no_lone_erf(node: ir.Node) -> str | None:
    """The NPU has Erf only inside Gelu."""
    return None if gelu_around(node) else "it stands alone"


@constraint("Div", advice=ON_HOST)
def computed_dividend(node: ir.Node) -> str | None:
    """The NPU does not divide a constant by a tensor."""
    return "its dividend is a constant" if is_constant(node.inputs[0]) else None


@constraint("Div")
def constant_divisor(node: ir.Node) -> str | None:
    """An NPU without floats divides only by constants."""
    return None if is_constant(node.inputs[1]) else "its divisor is computed"


@constraint("Max")
def no_scalar_maximum(node: ir.Node) -> str | None:
    """The NPU has no Max with a scalar."""
    return "it has one" if any(scalar(value) is not None for value in node.inputs) else None


@constraint("ReduceMax")
def channel_maximum(node: ir.Node) -> str | None:
    """The NPU has ReduceMax only over the channels."""
    axes = reduced_axes(node)
    return None if axes == [1] else f"its axes are {axes}"


@constraint("Softmax")
def channel_softmax(node: ir.Node) -> str | None:
    """The NPU has no Softmax along a map's width."""
    return "it is one" if rank(node.inputs[0]) == 4 and axis_of(node) == 3 else None


@constraint("Resize", "Upsample", advice=ON_HOST)
def whole_linear_resize(node: ir.Node) -> str | None:
    """The NPU's linear Resize multiplies or divides each size by a whole number."""
    resize = Resize.of(node)
    if resize.mode != "linear" or set(resize.before[2:]) == {1}:
        return None
    if resize.coordinates == "align_corners":
        return "it aligns the corners"
    is_whole = all(max(pair) % min(pair) == 0 for pair in zip(resize.before, resize.after))
    return None if is_whole else f"it makes {list(resize.after)} of {list(resize.before)}"


@constraint("AveragePool")
def padding_counts(node: ir.Node) -> str | None:
    """The NPU's AveragePool counts its padding."""
    pool = Pool.of(node)
    return "it leaves it out" if any(pool.window.pads) and not pool.counts_padding else None


@constraint("Slice", advice=ON_HOST)
def unstrided_slice(node: ir.Node) -> str | None:
    """The NPU's Slice has a step of 1."""
    steps = [part.step for part in slice_ranges(node) if len(part) > 1 and part.step != 1]
    return f"it has a step of {steps[0]}" if steps else None


@constraint("ConvTranspose")
def doubling_strides(node: ir.Node) -> str | None:
    """The NPU's ConvTranspose has strides of 1, 2, 4 or 8."""
    strides = Conv.of(node).window.strides
    return None if set(strides) <= {1, 2, 4, 8} else f"its strides are {list(strides)}"


@constraint("Gather", advice=ON_HOST)
def channel_gather(node: ir.Node) -> str | None:
    """The NPU gathers only channels. A run of indices is a Slice."""
    if axis_of(node) == 1 and rank(node.inputs[0]) == 4:
        return None
    is_run = is_constant(node.inputs[1]) and (np.diff(constant(node.inputs[1]).ravel()) == 1).all()
    return None if is_run else f"its axis is {axis_of(node)}"


@constraint("LayerNormalization", "InstanceNormalization", advice=_NO_ROOT)
def no_computed_statistics(node: ir.Node) -> str | None:
    """The NPU has no layer that normalises by its input's own variance."""
    return "it is one"


@constraint("Pad")
def no_reflection(node: ir.Node) -> str | None:
    """The NPU's Pad does not reflect."""
    return "it reflects" if Pad.of(node).mode == "reflect" else None


@constraint("Transpose", advice=ON_HOST)
def max_transposed_pixels(node: ir.Node, limit: int) -> str | None:
    """The NPU moves the channels of a map of at most {limit} pixels."""
    sizes, perm = shape(node.inputs[0]), permutation(node)
    if turns_picture(node) or len(sizes) != 4 or perm[1] == 1 or sizes[2] * sizes[3] <= limit:
        return None
    return f"its map is {sizes[2]}x{sizes[3]}"


@constraint("Transpose")
def no_map_transpose(node: ir.Node) -> str | None:
    """The NPU does not transpose a map."""
    sizes = shape(node.inputs[0])
    # After a Reshape it is usually part of a shuffle or of attention, which the compiler rewrites.
    if len(sizes) != 4 or producer(node.inputs[0], "Reshape") or turns_picture(node):
        return None
    return None if keeps_order(sizes, permutation(node)) else "it is one"


@constraint("Pow", advice=ON_HOST)
def npu_exponent(node: ir.Node, *, exponents: tuple[float, ...]) -> str | None:
    """The NPU has Pow only for these exponents: {exponents}."""
    power = scalar(node.inputs[1])
    if power is None:
        return "its exponent is no constant scalar"
    return None if power in exponents else f"its exponent is {power:g}"


@constraint("Gather", advice=ON_HOST)
def no_wide_indices(node: ir.Node) -> str | None:
    """The runtime's Gather takes no computed int64 indices."""
    indices = operand(node, 1)
    return (
        "its indices are int64"
        if indices.dtype is ir.DataType.INT64 and not is_constant(indices)
        else None
    )
