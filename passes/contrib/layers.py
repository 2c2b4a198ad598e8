"""Convolutions, products and activations, with what onnxruntime fused into them."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    argument,
    operand,
    optional_operand,
    rank,
    require,
    scalar,
    shape,
)
from ...irgraph.schemas import opset_of
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from .parts import contrib, plus, silu, standard

_WINDOW = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
# The settings of an activation, in the order that `activation_params` lists them.
_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Clip": ("min", "max")}
_SCALED = {"ScaledTanh": "Tanh", "ParametricSoftplus": "Softplus"}


def _settings(node: ir.Node, *names: str) -> dict[str, ir.Attr]:
    return {name: node.attributes[name] for name in names if name in node.attributes}


def _scaled_curve(op_type: str, x: ir.Value, alpha: float, beta: float, new: Builder) -> ir.Value:
    return new.op("Mul", new.op(_SCALED[op_type], new.op("Mul", x, beta)), alpha)


def _activate(node: ir.Node, x: ir.Value, new: Builder) -> ir.Value:
    """Apply the activation that the node names, if it names one."""
    op_type = argument(node, "activation")
    if not op_type:
        return x
    listed, names = argument(node, "activation_params", []), _PARAMETERS.get(op_type, ())
    require(len(listed) <= len(names), f"the parameters of its {op_type} are not known")
    settings = dict(zip(names, listed)) | {
        name: argument(node, f"activation_{name}")
        for name in ("alpha", "beta", "gamma", "axis")
        if f"activation_{name}" in node.attributes
    }
    if op_type in _SCALED:
        return _scaled_curve(op_type, x, settings["alpha"], settings["beta"], new)
    if op_type == "Softmax":
        return new.softmax(x, [settings.get("axis", -1) % rank(x)])
    return standard(new, op_type, x, **settings)


@contrib("FusedConv", "NhwcConv", "NhwcFusedConv")
def unfuse_conv(node: ir.Node, new: Builder) -> Replacement:
    """Write a fused or channels-last convolution as a Conv, an Add and an activation."""
    x, weight = operand(node), operand(node, 1)
    last, is_channels_last = rank(x) - 1, node.op_type != "FusedConv"
    to_front = [0, last, *range(1, last)]
    x = new.transpose(x, to_front) if is_channels_last else x
    weight = new.transpose(weight, to_front) if node.op_type == "NhwcConv" else weight
    y = new.op("Conv", x, weight, optional_operand(node, 2), **_settings(node, *_WINDOW))
    y = new.transpose(y, [0, *range(2, last + 1), 1]) if is_channels_last else y
    return _activate(node, plus(new, y, optional_operand(node, 3)), new)


@contrib("FusedGemm")
def unfuse_gemm(node: ir.Node, new: Builder) -> Replacement:
    """Write FusedGemm as a Gemm and an activation."""
    settings = _settings(node, "alpha", "beta", "transA", "transB")
    return _activate(node, new.op("Gemm", *node.inputs, **settings), new)


def _factor(node: ir.Node, side: str, new: Builder) -> ir.Value:
    x = operand(node, "AB".index(side))
    order = list(range(rank(x)))
    if argument(node, f"transBatch{side}"):  # Its rows come first, before the batch axes.
        order = [*order[1:-1], order[0], order[-1]]
    if argument(node, f"trans{side}"):
        order[-2:] = order[-2:][::-1]
    return new.transpose(x, order)


@contrib("FusedMatMul", "TransposeMatMul", "FusedMatMulActivation")
def unfuse_matmul(node: ir.Node, new: Builder) -> Replacement:
    """Write FusedMatMul as Transposes, a MatMul and a Mul."""
    y = new.op("MatMul", _factor(node, "A", new), _factor(node, "B", new))
    alpha = argument(node, "alpha", 1.0)
    return _activate(node, y if alpha == 1 else new.op("Mul", y, alpha), new)


@contrib("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "GemmFastGelu", "BiasSplitGelu")
def unfuse_gelu(node: ir.Node, new: Builder) -> Replacement:
    """Write each of the fused Gelus as its parts."""
    x, bias = operand(node), optional_operand(node, 1)
    if node.op_type == "QuickGelu":
        return silu(x, new, argument(node, "alpha", 1.702))
    if node.op_type == "GemmFastGelu":
        x, bias = new.op("MatMul", x, bias), optional_operand(node, 2)
    x = plus(new, x, bias)
    if node.op_type == "BiasSplitGelu":
        half = shape(x)[-1] // 2
        kept, gate = (new.slice(x, {-1: range(start, start + half)}) for start in (0, half))
        return new.op("Mul", kept, standard(new, "Gelu", gate))
    return standard(new, "Gelu", x, approximate="tanh" if "Fast" in node.op_type else None)


def _bias_for_rows(node: ir.Node, new: Builder) -> ir.Value:
    """BiasSoftmax's bias in a shape that broadcasts: it has the first or the last axes."""
    sizes, bias = shape(node.inputs[0]), operand(node, 1)
    axis, count = argument(node, "axis", 1) % len(sizes), math.prod(shape(bias))
    ones = (1,) * len(sizes)
    if argument(node, "is_inner_broadcast"):
        shapes = [sizes[:cut] + ones[cut:axis] + sizes[axis:] for cut in range(axis + 1)]
    else:
        shapes = [ones[:cut] + sizes[cut:] for cut in range(axis + 1)]
    fitting = [each for each in shapes if math.prod(each) == count]
    require(fitting, "its bias does not broadcast")
    return new.reshape(bias, fitting[0])


@contrib("BiasAdd", "BiasDropout", "BiasSoftmax")
def unfuse_bias(node: ir.Node, new: Builder) -> Replacement:
    """Write BiasAdd, BiasDropout and BiasSoftmax as Adds, and a Softmax."""
    x = operand(node)
    if node.op_type == "BiasSoftmax":
        axes = range(argument(node, "axis", 1) % rank(x), rank(x))
        return new.softmax(new.op("Add", x, _bias_for_rows(node, new)), axes)
    training = optional_operand(node, 4)
    require(training is None or scalar(training) == 0, "it drops at random")
    return plus(new, *node.inputs[:3])


@contrib("GridSample", "Trilu", "Range", "GatherND")
def restore_standard_operator(node: ir.Node, new: Builder) -> Replacement:
    """Write an operator that the standard has since adopted as the standard's."""
    inputs = list(node.inputs)
    settings = dict(node.attributes)
    if node.op_type == "Range" and optional_operand(node, 2) is None:
        return new.op("Range", *inputs[:2], 1)
    if node.op_type == "GridSample" and new.opset >= 20:
        settings["mode"] = ir.AttrString(
            "mode", argument(node, "mode", "linear").removeprefix("bi")
        )
    return standard(new, node.op_type, *inputs, **settings)


@rule("Affine", "Scale", "ImageScaler", "Crop", *_SCALED, mends=OPERATOR)
def expand_retired_operator(node: ir.Node, new: Builder) -> Replacement:
    """Write an operator that the standard dropped, and onnxruntime kept, as arithmetic."""
    x = operand(node)
    require(opset_of(node) < 10, "no runtime defines it after opset 9")
    if node.op_type in _SCALED:
        return _scaled_curve(node.op_type, x, argument(node, "alpha"), argument(node, "beta"), new)
    if node.op_type == "Crop":
        left, top, right, bottom = argument(node, "border")
        height, width = shape(x)[2:]
        height, width = argument(node, "scale") or (height - top - bottom, width - left - right)
        return new.slice(x, {2: range(top, top + height), 3: range(left, left + width)})
    if node.op_type == "Affine":
        gain, shift = argument(node, "alpha", 1.0), argument(node, "beta", 0.0)
    else:
        gain, shift = argument(node, "scale", 1.0), argument(node, "bias", 0.0)
        shift = np.reshape(shift, (-1, 1, 1)) if np.ndim(shift) else shift
    return new.op("Add", new.op("Mul", x, gain), shift)
