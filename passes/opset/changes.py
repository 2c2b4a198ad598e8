"""Where an operator's meaning or vocabulary changed between opsets.

A function here either builds the replacement, or adjusts `settings` for the general rule.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ...irgraph.kinds import POOLS, REDUCTIONS
from ...irgraph.query import (
    argument,
    constant,
    dtype,
    is_constant,
    is_random,
    operand,
    optional_operand,
    rank,
    require,
    shape,
    static_shape,
    use_count,
)
from ...irgraph.schemas import opset_of
from ...irgraph.views import Pad, Resize, reduced_axes, softmax_axes, split_ranges
from ...rewrite.rule import Builder, Replacement
from ..fuse.layers import Affine

Settings = dict[str, Any]

_PAIRS = (
    ("Pad", "value", "constant_value"),
    ("TopK", "k", "K"),
    ("BatchNormalization", "mean", "input_mean"),
    ("BatchNormalization", "var", "input_var"),
)
RENAMED = {(op, a): b for op, a, b in _PAIRS} | {(op, b): a for op, a, b in _PAIRS}

# Attribute values that an older schema has no word for, with the opset that brought them.
_NEWER_REDUCTIONS = {("reduction", "max"): 18, ("reduction", "min"): 18}
NEWER_VALUES: dict[str, dict[tuple[str, str], int]] = {
    "Pad": {("mode", "wrap"): 19},
    "ScatterND": _NEWER_REDUCTIONS,
    "ScatterElements": _NEWER_REDUCTIONS,
}


def _softmax(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """Before opset 13 it spans every axis from `axis` on, and `axis` defaults to 1."""
    settings["axis"] = argument(node, "axis")
    if (opset_of(node) < 13) == (new.opset < 13):
        return None
    if settings["axis"] == -1 and operand(node).shape is None:
        return None
    return new.softmax(operand(node), softmax_axes(node), node.op_type)


def _resize(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """Opset 11 added coordinate modes, 13 made inputs optional, and 18 added `axes`."""
    require(new.opset >= 11, "Resize has one coordinate mode before opset 11")
    coordinates = argument(node, "coordinate_transformation_mode")
    require(coordinates != "half_pixel_symmetric" or new.opset >= 19, f"{coordinates} is newer")
    require(coordinates != "tf_half_pixel_for_nn" or new.opset < 13, f"{coordinates} was removed")
    for name in ("roi", "scales", "sizes"):
        value = settings.get(name)
        if isinstance(value, ir.Value) and static_shape(value) == (0,):
            del settings[name]
    if coordinates != "tf_crop_and_resize":
        settings.pop("roi", None)
    if opset_of(node) < 11:
        return _old_resize(node, settings["scales"], new)
    keeps_aspect = argument(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
    if new.opset < 18 and ("axes" in settings or keeps_aspect or argument(node, "antialias")):
        resize = Resize.of(node)
        require("roi" not in settings or "axes" not in settings, "it crops some of the axes")
        if resize.mode == "nearest" or min(resize.scales) >= 1:
            settings.pop("antialias", None)
        for name in ("axes", "keep_aspect_ratio_policy"):
            settings.pop(name, None)
        if resize.keeps_aspect:
            require(resize.has_exact_sizes, "its sizes are rounded to keep the aspect ratio")
        if "sizes" in settings:
            settings["sizes"] = list(resize.after)
        else:
            settings["scales"] = np.array(resize.scales, np.float32)
    return None


def _old_resize(node: ir.Node, scales: ir.Attr | ir.Value, new: Builder) -> ir.Value:
    """Before opset 11, nearest rounded down on an axis that grows and up on one that shrinks."""
    x, mode = operand(node), argument(node, "mode").replace("bilinear", "linear")
    steps = {"floor": scales.value if isinstance(scales, ir.Attr) else scales}
    if node.op_type == "Resize" and mode == "nearest":
        factors = np.array(argument(node, "scales"), np.float32)
        if factors.min() < 1:
            steps = {"ceil": factors.clip(max=1)}
            steps |= {"floor": factors.clip(min=1)} if factors.max() > 1 else {}
    for rounding, step in steps.items():
        placement = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        x = new.op("Resize", x, scales=step, mode=mode, **placement)
    return x


def _split(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """Opset 18 allows a shorter last part, and wants to be told the number of parts."""
    settings.pop("num_outputs", None)
    if "split" not in settings and (static_shape(node.inputs[0]) or opset_of(node) >= 18):
        settings["split"] = [len(part) for part in split_ranges(node)]
    elif "split" not in settings and new.opset >= 18:
        settings["num_outputs"] = len(node.outputs)
    return None


def _reduce(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """With `noop_with_empty_axes`, no axes means none; before that, it meant all."""
    if not argument(node, "noop_with_empty_axes"):
        return None
    axes = optional_operand(node, 1)
    if axes is not None and not is_constant(axes):
        return None
    del settings["noop_with_empty_axes"]
    if reduced_axes(node):
        return None
    x = operand(node)  # The element-wise part still applies, as over one more axis of size 1.
    return new.op(node.op_type, new.reshape(x, (*shape(x), 1)), axes=[rank(x)], keepdims=0)


def _pad(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """The value became a scalar input, and `axes` came at opset 18."""
    if "axes" in settings and new.opset < 18:
        pad = Pad.of(node)
        del settings["axes"]
        settings["pads"] = pad.begin + pad.end
    return None


def _pool(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """Dilations came late, and dilations of 1 say nothing."""
    if set(argument(node, "dilations") or [1]) == {1}:
        settings.pop("dilations", None)
    return None


def _reshape(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """`allowzero` matters only if a size is zero."""
    if is_constant(node.inputs[1]) and constant(node.inputs[1]).all():
        settings.pop("allowzero", None)
    return None


def _dropout(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """In inference its settings mean nothing, and its mask keeps everything."""
    if is_random(node):
        return None
    x = operand(node)
    if len(node.outputs) == 1 or not use_count(node.outputs[1]):
        return x
    require(opset_of(node) >= 12, "its mask is not defined in inference")
    return [x, new.constant(np.ones(shape(x), bool))]


def _cast(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """These settings concern 8-bit floats, which older opsets refuse by type."""
    if "FLOAT8" not in str(node.outputs[0].dtype):
        for name in ("saturate", "round_mode"):
            settings.pop(name, None)
    return None


def _quantiser(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """Per-axis scales came at opset 13, with no change in the inputs."""
    _cast(node, settings, new)
    if (kind := argument(node, "output_dtype")) and new.opset < 21:
        del settings["output_dtype"]
        if node.op_type == "DequantizeLinear":
            require(kind == operand(node, 1).dtype, "its result has another type than its scale")
        elif optional_operand(node, 2) is None:  # Before, only the zero point told the type.
            settings["y_zero_point"] = np.zeros(shape(node.inputs[1]), dtype(node.outputs[0]))
    if new.opset < 13:
        require(shape(node.inputs[1]) in ((), (1,)), "per-channel scales need opset 13")
        settings.pop("axis", None)
    return None


def _grid_sample(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """Opset 20 renamed the modes, and allows more than two spatial axes."""
    mode = argument(node, "mode").removeprefix("bi")
    require(
        new.opset >= 20 or rank(node.inputs[0]) == 4, "only 2-D sampling is older than opset 20"
    )
    settings["mode"] = mode if new.opset >= 20 or mode == "nearest" else f"bi{mode}"
    return None


def _roi_align(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """Opset 16 shifts boxes by half a pixel unless it is told not to."""
    name = "coordinate_transformation_mode"
    mode = argument(node, name, "output_half_pixel")
    settings[name] = None if new.opset < 16 and mode == "output_half_pixel" else mode
    require(new.opset >= 16 or settings[name] is None, "half_pixel needs opset 16")
    return None


def _scatter(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """It was renamed at opset 11."""
    return new.op("ScatterElements", *node.inputs, axis=argument(node, "axis"))


def _dft(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """The default axis changed at opset 20."""
    settings["axis"] = argument(node, "axis", -2)
    return None


def _pow(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """Before opset 12 the exponent has the base's type."""
    kind = operand(node).dtype
    if new.opset < 12 and kind is not None and kind.is_floating_point():
        settings["Y"] = new.cast(operand(node, 1), kind)
    return None


def _top_k(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """The attribute `k` became a list of one number."""
    if "k" in settings and new.opset >= 10:
        settings["k"] = [argument(node, "k")]
    return None


def _gemm(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """The bias became optional at opset 11."""
    if new.opset < 11:
        settings.setdefault("C", [0])
    return None


def _batchnorm(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """Until opset 9 it could keep statistics for every position, and not just every channel."""
    if argument(node, "spatial", 1) or (affine := Affine.of(node)) is None:
        return None
    return new.op("Add", new.op("Mul", affine.x, affine.scale), affine.shift)


def _group_norm(node: ir.Node, settings: Settings, new: Builder) -> Replacement:
    """Opset 21 has a scale for each channel, where 18 had one for each group."""
    require(opset_of(node) >= 21 and new.opset >= 21, "its scale changed meaning at opset 21")
    return None


CHANGED_MEANING: dict[str, Callable[[ir.Node, Settings, Builder], Replacement]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantiser),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(POOLS, _pool),
    "BatchNormalization": _batchnorm,
    "DFT": _dft,
    "Dropout": _dropout,
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "GroupNormalization": _group_norm,
    "Pad": _pad,
    "Pow": _pow,
    "Reshape": _reshape,
    "RoiAlign": _roi_align,
    "Scatter": _scatter,
    "Split": _split,
    "TopK": _top_k,
}
