"""Single nodes that a compiler's importer misreads, or whose code it generates wrongly."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ..irgraph.kinds import RESHAPES
from ..irgraph.query import (
    argument,
    axis_of,
    constant,
    is_constant,
    operand,
    optional_operand,
    producer,
    rank,
    shape,
    use_count,
    used_once,
)
from ..irgraph.schemas import signature_of
from ..irgraph.views import Resize
from .advice import ON_HOST
from .constraint import Constraint, constraint
from .fusion_faults import silu_product


def stating(settings: Mapping[str, str]) -> Constraint:
    """The constraint that each of these operators has these space-separated settings given."""

    @constraint(*settings)
    def stated_defaults(node: ir.Node) -> str | None:
        """Settings whose default the compiler gets wrong are written out."""
        missing = [name for name in settings[node.op_type].split() if is_omitted(node, name)]
        return f"it leaves out {' and '.join(missing)}" if missing else None

    return stated_defaults


def is_omitted(node: ir.Node, name: str) -> bool:
    """Whether the node's opset has this attribute or input, and the node does not give it."""
    known = signature_of(node)
    if known is not None and name in known.inputs:
        return optional_operand(node, known.inputs.index(name)) is None
    return known is not None and name in known.attributes and name not in node.attributes


@constraint("Max", "Min")
def two_operands(node: ir.Node) -> str | None:
    """Max and Min have two inputs."""
    return f"it has {len(node.inputs)}" if len(node.inputs) > 2 else None


@constraint("Pow", advice=ON_HOST)
def small_integer_pow(node: ir.Node) -> str | None:
    """Pow goes by way of a logarithm, so a whole exponent other than 1 or 2 is written with Mul."""
    powers = np.unique(constant(node.inputs[1]))
    whole = powers[powers == np.rint(powers)]
    if whole.size and powers.tolist() not in ([1], [2]):
        return f"it raises a base that may be negative to the power {whole[-1]:g}"
    return None


@constraint("Sigmoid", "Tanh", "Sqrt", "Log")
def unshared_curve_input(node: ir.Node) -> str | None:
    """Sigmoid, Tanh, Sqrt and Log overwrite their input, so nothing else reads it."""
    if silu_product(node) is not None and used_once(node.outputs[0]):
        return None
    x = operand(node)
    while used_once(x) and (reshape := producer(x, *RESHAPES)) is not None:
        x = operand(reshape)
    return "its input has another reader" if use_count(x) > 1 and not is_constant(x) else None


@constraint("Gather", "GatherElements")
def indices_from_the_front(node: ir.Node) -> str | None:
    """Constant indices are not negative."""
    return "it has negative ones" if (constant(node.inputs[1]) < 0).any() else None


@constraint("Gather")
def flat_gather_indices(node: ir.Node) -> str | None:
    """A Gather along a later axis has indices with at most one axis."""
    count = rank(node.inputs[1])
    return f"they have {count}" if count > 1 and axis_of(node) else None


@constraint("Resize", "Upsample")
def exact_resize(node: ir.Node) -> str | None:
    """A nearest Resize rounds down or repeats each element, and a linear one is not asymmetric."""
    resize = Resize.of(node)
    if resize.mode == "linear":
        return "it is linear and asymmetric" if resize.coordinates == "asymmetric" else None
    if resize.mode != "nearest" or (resize.coordinates, resize.rounding) == ("asymmetric", "floor"):
        return None
    has_one_whole_factor = len(set(resize.scales[2:])) == 1 and resize.scales[-1] % 1 == 0
    is_centred = resize.coordinates.endswith("half_pixel") and resize.rounding.startswith("round")
    if has_one_whole_factor and is_centred:
        return None
    return f"it has {resize.coordinates} coordinates and rounds by {resize.rounding}"


@constraint("Gemm")
def plain_gemm(node: ir.Node) -> str | None:
    """A Gemm transposes and scales only constant weights, and its bias is a constant row."""
    if argument(node, "transA"):
        return "it sets transA"
    if not is_constant(node.inputs[1]) and (
        argument(node, "transB") or argument(node, "alpha") != 1
    ):
        return "it transposes or scales computed weights"
    bias, columns = optional_operand(node, 2), shape(node.outputs[0])[1]
    if bias is None or (is_constant(bias) and shape(bias) in ((columns,), (1, columns))):
        return None
    return f"its bias has the shape {list(shape(bias))}" if is_constant(bias) else "C is computed"


@constraint("MatMul")
def ranked_left_factor(node: ir.Node) -> str | None:
    """A matrix that multiplies a batch of matrices from the left has as many axes as they do."""
    left, right = shape(node.inputs[0]), shape(node.inputs[1])
    if 2 <= len(left) < len(right) and math.prod(right[:-2]) > 1:
        return f"it multiplies {list(left)} by {list(right)}"
    return None


@constraint("LayerNormalization")
def plain_layer_norm(node: ir.Node) -> str | None:
    """LayerNormalization spans one axis, the second to fourth, with a gain for each element."""
    axis, sizes = axis_of(node), shape(node.inputs[0])
    if not 1 <= axis <= 3 or sum(size > 1 for size in sizes[axis:]) > 1:
        return f"it starts at axis {axis} of {list(sizes)}"
    for factor in filter(None, node.inputs[1:]):
        if shape(factor) != sizes[axis:]:
            return f"its gain or bias has the shape {list(shape(factor))}"
    return None


@constraint("GRU", advice="Export it with linear_before_reset=1, as PyTorch does.")
def reset_after_linear(node: ir.Node) -> str | None:
    """A GRU sets linear_before_reset."""
    return None if argument(node, "linear_before_reset") else "it does not"


@constraint("GRU", "LSTM")
def forward_recurrence(node: ir.Node) -> str | None:
    """A recurrent layer runs forward, or both ways."""
    return "it runs in reverse" if argument(node, "direction") == "reverse" else None


@constraint("GRU", "LSTM")
def no_skipped_recurrent_inputs(node: ir.Node) -> str | None:
    """A recurrent layer that has a later input also has its bias and initial hidden state."""
    for position, name in ((3, "bias"), (5, "initial hidden state")):
        if any(node.inputs[position + 1 :]) and node.inputs[position] is None:
            return f"it has no {name}"
    return None


@constraint("GRU", reads_consumers=True)
def gru_history_is_read(node: ir.Node) -> str | None:
    """A GRU's first output is read."""
    return "only its last state is" if not use_count(node.outputs[0]) else None
