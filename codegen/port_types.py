"""Inputs and outputs in types that the vendors' compilers lack, or that their runtimes misread."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..frontend.normalization import Normalization
from ..irgraph.edit import Splicer
from ..irgraph.query import is_op, operands, producer, scalar

_FLOAT = ir.DataType.FLOAT


def widen_bfloat16(graph: ir.Graph) -> list[str]:
    """Make the bfloat16 ports float32, and return their names. Only Casts touch them by now."""
    narrow = [x for x in (*graph.inputs, *graph.outputs) if x.dtype is ir.DataType.BFLOAT16]
    for value in narrow:
        value.dtype = _FLOAT
        if (cast := producer(value, "Cast")) is not None:
            cast.attributes["to"] = ir.AttrInt64("to", int(_FLOAT))
    return [str(value.name) for value in narrow]


def take_real_numbers(picture: ir.Value, new: Splicer) -> Normalization | None:
    """Make a quantised input float. Returns the mean and std that turn its integers into those.

    A runtime reads what it is given as real numbers, and quantises them by the input's scale.
    """
    nodes = [use.node for use in picture.uses()]
    if not all(is_op(node, "DequantizeLinear") for node in nodes) or picture.dtype is None:
        return None
    grids = {tuple(map(scalar, operands(node)[1:])) for node in nodes}
    scale, zero, *_ = (*next(iter(grids)), 0.0)
    if len(grids) > 1 or scale is None or zero is None:
        return None
    stored_zero = new.constant(zero, picture.dtype.numpy())
    picture.dtype, new.anchor = _FLOAT, next(iter(picture.graph or ()))
    integers = new.op("QuantizeLinear", picture, scale, stored_zero)
    for node in nodes:
        node.replace_input_with(0, integers)
    mean, std = (np.full((1, 1, 1, 1), x, np.float32) for x in (zero, 1 / scale))
    return Normalization(mean, std)
