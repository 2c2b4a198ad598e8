"""Element-wise layers, each of which costs a pass over the whole map."""

from __future__ import annotations

import math

import onnx_ir as ir

from ...irgraph.patterns import is_part_of_gelu, with_scalar
from ...irgraph.query import (
    constant,
    is_constant,
    is_float,
    operand,
    operands,
    other_operand,
    producer,
    require,
    shape,
    sole_reader,
    used_once,
)
from ...irgraph.steps import require_free_rounding
from ...irgraph.views import Conv, clip_bounds
from ...rewrite.rule import Builder, Replacement, rule
from ..fuse.affine import as_batchnorm
from ..fuse.layers import Affine, scaled
from .costs import faster
from .layouts import Moves

_LARGEST_SHIFT = 1000


@rule("Mul")
def restore_hard_swish(node: ir.Node, new: Builder) -> Replacement:
    """Write x * clip(x + 3, 0, 6) as six times a HardSwish, which fuses into the Conv before it."""
    for gate in operands(node):
        clip, x = producer(gate, "Clip"), other_operand(node, gate)
        shifted = None if clip is None else clip.inputs[0]
        if clip is None or with_scalar(producer(shifted, "Add"), 3) is not x or not is_float(x):
            continue
        require(clip_bounds(clip) == (0, 6), "its Clip has other bounds than 0 and 6")
        require(used_once(gate) and used_once(shifted), "a part of it is also read elsewhere")
        require(shape(x) == shape(node.outputs[0]), "it broadcasts its input")
        if new.opset >= 14 and new.target.runs_on_npu("HardSwish"):
            return new.op("Mul", new.op("HardSwish", x), 6.0)
        ramp = new.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)
        return new.op("Mul", new.op("Mul", x, ramp), 6.0)
    return None


@rule("HardSigmoid", "HardSwish", "Relu", "Sigmoid", "Tanh")
def activate_before_moving(node: ir.Node, new: Builder) -> Replacement:
    """Apply an activation to a Conv's map before that is moved, so that the two fuse."""
    moves = Moves.ending_at(operand(node))
    if not moves.nodes or not producer(moves.source, "Conv"):
        return None
    require(moves.is_private and used_once(operand(node)), "the map is also read elsewhere")
    return faster({node.outputs[0]: moves.on(new.like(node, {0: moves.source})[0], new)}, new)


@rule("Add")
def add_one_to_the_gate(node: ir.Node, new: Builder) -> Replacement:
    """Write x + x * gate as x * (gate + 1), where the gate is smaller than x."""
    for term in operands(node):
        product, x = producer(term, "Mul"), other_operand(node, term)
        if product is None or x not in product.inputs or not is_float(x):
            continue
        gate = other_operand(product, x)
        require(used_once(term), "the product is also read elsewhere")
        require(math.prod(shape(gate)) < math.prod(shape(x)), "the gate is as large as the map")
        return new.op("Mul", x, new.op("Add", gate, 1.0))
    return None


@rule("Conv")
def scale_after_shifting(node: ir.Node, new: Builder) -> Replacement:
    """Fold the scale of x * a + b into the padded Conv that reads it, which leaves x + b / a."""
    add = producer(node.inputs[0], "Add")
    shift = Affine.of(add)
    scale = None if shift is None else Affine.of(producer(shift.x, "Mul"))
    if shift is None or scale is None or not is_constant(node.inputs[1]):
        return None
    require(used_once(node.inputs[0]) and used_once(shift.x), "its input is also read elsewhere")
    require(scale.scale.size == 1, "its scale is not one number")
    require(shape(scale.x) == shape(node.inputs[0]), "it broadcasts its input")
    factor = scale.scale.item()
    is_tame = math.isfinite(factor) and abs(shift.shift).max() < _LARGEST_SHIFT * abs(factor)
    require(is_tame, "the shift would be too large for 16 bits")
    weight = scaled(constant(node.inputs[1]), factor)
    return new.conv(new.op("Add", scale.x, shift.shift / factor), weight, like=Conv.of(node))


@rule("Add")
def scale_and_shift_at_once(node: ir.Node, new: Builder) -> Replacement:
    """Write x * a + b on a map, where no Conv can take it in, as one BatchNormalization."""
    shift = Affine.of(node)
    scale = None if shift is None else Affine.of(producer(shift.x, "Mul"))
    if shift is None or scale is None or len(shape(node.outputs[0])) != 4:
        return None
    if not used_once(shift.x) or scale.is_mask or shift.is_mask or is_part_of_gelu(node):
        return None
    reader = sole_reader(node.outputs[0], "Conv")
    if reader is not None and scale.scale.size == 1:
        return None  # That Conv takes the scale.
    require_free_rounding(node.outputs[0])
    both = as_batchnorm(Affine(scale.x, scale.scale, shift.shift), shape(node.outputs[0]), new)
    return faster({node.outputs[0]: both}, new)
