"""Pictures with their channels last, as TensorFlow's models take them and as cameras give them."""

from __future__ import annotations

import onnx_ir as ir

from .kinds import QUANTISERS
from .query import is_op, operand, operands, scalar, static_shape
from .views import permutation

TO_CHANNELS_FIRST = [0, 3, 1, 2]
TO_CHANNELS_LAST = [0, 2, 3, 1]
_CHANNELS = (1, 3, 4)


def is_channels_last_picture(value: ir.Value) -> bool:
    """Whether the value is an input of the model in the shape [batch, height, width, colours]."""
    sizes = static_shape(value) or ()
    is_picture = len(sizes) == 4 and sizes[3] in _CHANNELS and sizes[1] not in _CHANNELS
    return is_picture and value.is_graph_input()


def converts_type(node: ir.Node) -> bool:
    """Whether the node only gives each element another type, whatever the order of the axes."""
    is_per_tensor = all(scalar(value) is not None for value in operands(node)[1:])
    return is_op(node, "Cast", *QUANTISERS) and is_per_tensor


def turns_picture(node: ir.Node) -> bool:
    """Whether the node puts an input picture's channels first. A runtime can do that for free."""
    if not is_op(node, "Transpose", "Reshape"):
        return False
    x = operand(node)
    while (source := x.producer()) is not None and converts_type(source):
        x = operand(source)
    if not is_channels_last_picture(x):
        return False
    if node.op_type == "Transpose":
        return permutation(node) == TO_CHANNELS_FIRST
    batch, height, width, channels = static_shape(x) or ()
    return channels == 1 and static_shape(node.outputs[0]) == (batch, 1, height, width)
