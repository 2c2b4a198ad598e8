"""Constraints on types, shapes and data movement."""

from __future__ import annotations

import onnx_ir as ir

from ...irgraph.query import (
    argument,
    is_constant,
    is_op,
    is_tensor,
    operands,
    rank,
    readers,
    shape,
    static_shape,
    used_outputs,
)
from ...irgraph.schemas import opset_of, signature_of
from ...irgraph.views import Pad, Resize
from ...rewrite.advice import ON_HOST
from ...rewrite.constraint import constraint

# Inputs that a compiler must know ahead of time, by their names in the standard.
_FIXED_INPUTS = frozenset(
    "shape axes starts ends steps pads constant_value split repeats roi scales sizes K axis".split()
)
_PLAIN_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


@constraint(
    advice="Bind the input that decides it with --input-value, or run this part on the host."
)
def static_shapes(node: ir.Node) -> str | None:
    """Every shape is fixed when the model is compiled."""
    if any(static_shape(value) is None for value in operands(node)):
        return None  # The node where shapes stop being known is the one to name.
    known = signature_of(node)
    for name, value in zip(known.inputs if known else (), node.inputs):
        if name in _FIXED_INPUTS and value is not None and not is_constant(value):
            return f"its {name} input is computed"
    if any(static_shape(value) is None and is_tensor(value) for value in used_outputs(node)):
        return "the size of its result depends on the data"
    return None


@constraint(advice="Export the model without the empty input, or run this part on the host.")
def no_empty_tensors(node: ir.Node) -> str | None:
    """Every computed tensor has at least one element."""
    for value in (*operands(node), *used_outputs(node)):
        if not is_constant(value) and 0 in (static_shape(value) or ()):
            return f"it handles one of shape {list(shape(value))}"
    return None


@constraint("LayerNormalization", advice="Export the model at opset 17.")
def within_opset(node: ir.Node) -> str | None:
    """An operator is part of the model's opset. onnxruntime writes this one into older ones."""
    return f"opset {opset_of(node)} lacks it" if signature_of(node) is None else None


def _computes_in(node: ir.Node, *kinds: ir.DataType) -> str | None:
    if not is_op(node, "Cast", "Identity"):
        for value in (*operands(node), *node.outputs):
            if value.dtype in kinds and value.dtype is not None:
                return f"it computes in {value.dtype.numpy()}"
    return None


@constraint()
def no_float16(node: ir.Node) -> str | None:
    """The model computes in float32; the compiler chooses the chip's precision."""
    return _computes_in(node, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@constraint(advice="Pass --float32 to narrow it, which is not exact.")
def no_float64(node: ir.Node) -> str | None:
    """The chip has no float64."""
    return _computes_in(node, ir.DataType.DOUBLE)


@constraint("Pad")
def plain_pad(node: ir.Node) -> str | None:
    """A Pad adds zeros, a reflection or the edge, and never crops."""
    pad = Pad.of(node)
    if pad.mode not in ("constant", "reflect", "edge"):
        return f"its mode is {pad.mode}"
    return "it crops" if min(pad.begin + pad.end, default=0) < 0 else None


@constraint("Pad")
def zero_pad_value(node: ir.Node) -> str | None:
    """A constant Pad adds zeros."""
    pad = Pad.of(node)
    return f"it adds {pad.fill:g}" if pad.mode == "constant" and pad.fill != 0 else None


@constraint("Pad", reads_consumers=True)
def zeros_before_conv(node: ir.Node) -> str | None:
    """A Pad that a Conv reads adds zeros."""
    mode = Pad.of(node).mode
    return (
        f"its mode is {mode}" if mode != "constant" and readers(node.outputs[0], "Conv") else None
    )


@constraint("Pad")
def unpadded_batch(node: ir.Node) -> str | None:
    """The batch axis is never padded."""
    pad = Pad.of(node)
    return "it pads axis 0" if any(pad.begin[:1] + pad.end[:1]) else None


@constraint("Expand")
def unexpanded_batch(node: ir.Node) -> str | None:
    """An Expand leaves the batch axis alone."""
    before, after = shape(node.inputs[0]), shape(node.outputs[0])
    first = before[0] if before and len(before) == len(after) else 1
    return f"it stretches axis 0 to {after[0]}" if after and first != after[0] else None


@constraint("Resize", "Upsample")
def plain_resize(node: ir.Node) -> str | None:
    """A Resize is nearest or linear, over the height and width of a 4-D tensor."""
    resize = Resize.of(node)
    if resize.mode not in ("nearest", "linear"):
        return f"its mode is {resize.mode}"
    if resize.antialias and resize.mode != "nearest" and min(resize.scales) < 1:
        return "it antialiases"
    if resize.keeps_aspect and not resize.has_exact_sizes:
        return "its sizes are rounded to keep the aspect ratio"
    if resize.coordinates not in _PLAIN_COORDINATES:
        return f"its coordinates are {resize.coordinates}"
    if len(resize.before) != 4 or min(resize.axes, default=2) < 2:
        return f"it scales axes {resize.axes} of {len(resize.before)}"
    return None


@constraint("Resize", "Upsample")
def whole_resize(node: ir.Node) -> str | None:
    """Scale times size is a whole number."""
    resize = Resize.of(node)
    return None if resize.has_exact_sizes else f"it scales {resize.before} by {resize.scales}"


@constraint("GridSample")
def planar_grid_sample(node: ir.Node) -> str | None:
    """GridSample reads a 4-D tensor."""
    count = rank(node.inputs[0])
    return f"its input has {count} axes" if count != 4 else None


@constraint("DepthToSpace")
def depth_first_depth_to_space(node: ir.Node) -> str | None:
    """DepthToSpace has the mode DCR."""
    return "its mode is CRD" if argument(node, "mode") == "CRD" else None


@constraint("SpaceToDepth")
def depth_first_space_to_depth(node: ir.Node) -> str | None:
    """SpaceToDepth has the mode DCR."""
    return "its mode is CRD" if argument(node, "mode") == "CRD" else None


@constraint("ArgMax", "ArgMin")
def arg_drops_axis(node: ir.Node) -> str | None:
    """ArgMax and ArgMin drop their axis."""
    return "it sets keepdims" if argument(node, "keepdims") else None


@constraint("ArgMax", "ArgMin")
def arg_takes_first(node: ir.Node) -> str | None:
    """ArgMax and ArgMin give the first of equal elements."""
    return "it sets select_last_index" if argument(node, "select_last_index") else None


@constraint("BatchNormalization", "InstanceNormalization", advice=ON_HOST)
def planar_norm(node: ir.Node) -> str | None:
    """A normalisation layer has at most four axes."""
    count = rank(node.inputs[0])
    return f"its input has {count}" if count > 4 else None
