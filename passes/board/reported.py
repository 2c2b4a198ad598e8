"""Ways round the patterns that are reported wrong on a board. No board has run them."""

from __future__ import annotations

import onnx_ir as ir

from ...irgraph.interval_bounds import Holds
from ...irgraph.intervals import holds
from ...irgraph.query import (
    constant,
    is_constant,
    operand,
    optional_operand,
    producer,
    readers,
    require,
    shape,
    used_once,
)
from ...irgraph.views import Resize
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ..decompose.recurrent import unroll_recurrence
from ..decompose.resize import resize_by_weights
from .npu_forms import box_resize

_LOW_BIAS = -9  # The report's was about -10.


@constraint("Resize", "Upsample", reads_consumers=True)
def linear_resize_is_last(node: ir.Node) -> str | None:
    """A linear Resize is right only if no layer reads it."""
    is_read = Resize.of(node).mode == "linear" and readers(node.outputs[0])
    return "a layer reads it" if is_read else None


@constraint("LSTM")
def no_fused_lstm(node: ir.Node) -> str | None:
    """The NPU's own LSTM can give wrong results."""
    return "it is one"


@rule("Resize", "Upsample", "LSTM", mends=(linear_resize_is_last, no_fused_lstm))
def avoid_reported_layer(node: ir.Node, new: Builder) -> Replacement:
    """Write a linear Resize as a nearest one and a Conv, or by weights, and unroll an LSTM."""
    if node.op_type == "LSTM":
        return unroll_recurrence.propose(node, new)
    return box_resize(node, new) or resize_by_weights.propose(node, new)


@constraint("Relu")
def no_relu_on_broadcast(node: ir.Node) -> str | None:
    """A Relu can give zeros when it is fused into an Add that broadcasts a computed tensor."""
    add = producer(node.inputs[0], "Add")
    if add is None or any(map(is_constant, add.inputs)) or not used_once(add.outputs[0]):
        return None
    left, right = (list(shape(value)) for value in add.inputs)
    return None if left == right else f"it follows the sum of {left} and {right}"


@rule("Relu", mends=no_relu_on_broadcast)
def relu_as_leaky_relu(node: ir.Node, new: Builder) -> Replacement:
    """Write a Relu as a LeakyRelu with no slope, which the compiler does not fuse into an Add."""
    require(holds(operand(node)) is Holds.FINITE, "minus infinity times no slope would be NaN")
    return new.op("LeakyRelu", operand(node), alpha=0.0)


@constraint("Conv", advice="The report's INT8 build was right: use --quantize int8.")
def no_very_low_bias(node: ir.Node) -> str | None:
    """In FP16, a channel with a very low bias can come out as a constant."""
    bias = optional_operand(node, 2)
    lowest = float(constant(bias).min()) if bias else 0
    return f"it has a bias of {lowest:.3g}" if lowest <= _LOW_BIAS else None


@constraint("Conv", advice="Build in FP16, or run it on the host.")
def quantisable_weights(node: ir.Node) -> str | None:
    """A Conv with computed weights cannot be quantised."""
    return None if is_constant(node.inputs[1]) else "its weights are computed"
