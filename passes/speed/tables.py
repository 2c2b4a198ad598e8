"""Look-ups in small tables."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.query import axis_of, constant, is_constant, is_float, operand, rank, require
from ...rewrite.rule import Builder, Replacement, rule
from .costs import faster

_MOST_ROWS = 256


@rule("Gather")
def look_up_by_product(node: ir.Node, new: Builder) -> Replacement:
    """Look up a one-hot row on the CPU, and multiply it by a short, wide table on the NPU."""
    stored, indices = operand(node), operand(node, 1)
    if not is_constant(stored) or is_constant(indices) or not is_float(stored):
        return None
    table = constant(stored)
    if table.ndim != 2 or axis_of(node) or len(table) > min(_MOST_ROWS, table.shape[1] // 2):
        return None
    require(rank(indices) > 0, "it takes one row")
    require(np.isfinite(table).all(), "its table is not finite")
    rows = new.op("Gather", new.constant(np.eye(len(table), dtype=table.dtype)), indices, axis=0)
    return faster({node.outputs[0]: new.op("MatMul", rows, stored)}, new)
