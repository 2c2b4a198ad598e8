"""Constraints on activations, element-wise arithmetic and recurrent layers."""

from __future__ import annotations

import onnx_ir as ir

from ...irgraph.patterns import gelu_around, is_in_mish, normalization_ending_at
from ...irgraph.query import (
    argument,
    is_constant,
    is_random,
    optional_operand,
    rank,
    scalar,
    shape,
    sole_reader,
)
from ...rewrite.advice import ON_HOST
from ...rewrite.constraint import constraint


@constraint("Div", reads_consumers=True)
def unbroadcast_div(node: ir.Node) -> str | None:
    """Div does not broadcast, except inside PyTorch's LayerNorm and Gelu."""
    top, bottom = shape(node.inputs[0]), shape(node.inputs[1])
    if top == bottom:
        return None
    norm, gelu = normalization_ending_at(node), gelu_around(sole_reader(node.outputs[0], "Erf"))
    if gelu or (norm and norm.is_over_last_axes and norm.square.op_type == "Pow"):
        return None
    return f"it divides {list(top)} by {list(bottom)}"


@constraint("Erf", advice=ON_HOST, reads_consumers=True)
def erf_only_in_gelu(node: ir.Node) -> str | None:
    """Erf is known only inside Gelu as PyTorch writes it."""
    gelu = gelu_around(node)
    if gelu is None:
        return "it stands alone"
    return None if gelu.is_pytorch_form else "its Gelu is written another way"


@constraint("Softplus", reads_consumers=True)
def softplus_only_in_mish(node: ir.Node) -> str | None:
    """Softplus is known only inside Mish."""
    return None if is_in_mish(node) else "it stands alone"


@constraint("Elu")
def unit_elu_alpha(node: ir.Node) -> str | None:
    """Elu's alpha is 1."""
    alpha = argument(node, "alpha")
    return f"its alpha is {alpha:g}" if alpha != 1 else None


@constraint("Clip")
def constant_clip_bounds(node: ir.Node) -> str | None:
    """Clip's bounds are constants."""
    computed = any(value and not is_constant(value) for value in node.inputs[1:])
    return "a bound is computed" if computed else None


@constraint("Pow", advice=ON_HOST)
def scalar_pow(node: ir.Node) -> str | None:
    """Pow has a scalar base or a scalar exponent, which is not negative."""
    base, exponent = (scalar(value) for value in node.inputs)
    if exponent is None and base is None:
        return "neither input is a constant scalar"
    return f"its exponent is {exponent:g}" if exponent is not None and exponent < 0 else None


@constraint("Pow")
def uniform_pow_types(node: ir.Node) -> str | None:
    """Pow's base and exponent have one type."""
    base, exponent = (value and value.dtype for value in node.inputs)
    return "they differ" if base and exponent and base != exponent else None


@constraint("Softmax", "LogSoftmax")
def softmax_has_batch(node: ir.Node) -> str | None:
    """Softmax's input has at least two axes."""
    return "its input has one" if rank(node.inputs[0]) < 2 else None


@constraint("BatchNormalization", "Dropout", advice="Export the model in evaluation mode.")
def inference_mode(node: ir.Node) -> str | None:
    """Layers run in inference mode."""
    if node.op_type == "Dropout":
        return "it drops at random" if is_random(node) else None
    updates = any(value.name != "" for value in node.outputs[1:])
    return "it is in training mode" if updates or argument(node, "training_mode") else None


@constraint("LSTM", advice="Export it with a batch of 1.")
def single_lstm_batch(node: ir.Node) -> str | None:
    """An LSTM has a batch of 1."""
    batch = shape(node.inputs[0])[0 if argument(node, "layout") else 1]
    return f"its batch is {batch}" if batch != 1 else None


@constraint("LSTM", "GRU", advice="Export one step, and loop on the host.")
def plain_recurrence(node: ir.Node) -> str | None:
    """A recurrent layer has the usual gates and layout, and runs over the whole sequence."""
    usual = ["sigmoid", "tanh", "tanh"][: 2 + (node.op_type == "LSTM")]
    given = [name.lower() for name in argument(node, "activations") or usual]
    if given not in (usual, usual * 2):
        return "it has other activations"
    for name in ("clip", "input_forget", "layout"):
        if argument(node, name):
            return f"it sets {name}"
    if optional_operand(node, 7):
        return "it has peepholes"
    return "it has sequence_lens" if optional_operand(node, 4) else None
