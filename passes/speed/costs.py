"""Comparing two forms of a computation on the target's engine."""

from __future__ import annotations

import math
from collections.abc import Iterable

import onnx_ir as ir

from ...irgraph.kinds import RESHAPES, UNARY, operators
from ...irgraph.query import is_constant, is_op, operands, producer, rank, require, shape
from ...irgraph.views import Conv, Window
from ...targets.engine import Engine
from ..api import Builder

CURVES = operators("Sigmoid Tanh Erf Gelu Exp Softplus Mish Elu Selu Swish")
_COPIES = operators("Slice Split Concat Pad DepthToSpace SpaceToDepth")
# The engine is only a model, so a rewrite must win by this much.
CLEAR_GAIN = 0.9


def cycles(node: ir.Node, engine: Engine) -> float:
    """Roughly what one node costs."""
    results = [shape(value) for value in node.outputs]
    if is_op(node, "Conv", "ConvTranspose"):
        conv = Conv.of(node)
        if not conv.is_transposed:
            return engine.conv(shape(conv.x), conv.out_channels, conv.window, conv.group)
        # It runs as a Conv on an input with zeros between its pixels.
        batch, _, *sizes = results[0]
        spread = (batch, conv.in_channels, *(n + k - 1 for n, k in zip(sizes, conv.kernel)))
        return engine.conv(spread, conv.out_channels, Window.plain(conv.kernel), conv.group)
    if is_op(node, "MatMul", "Gemm"):
        rows, columns = math.prod(results[0][:-1]), math.prod(results[0][-1:])
        return engine.matmul(rows, shape(node.inputs[0])[-1], columns)
    if is_op(node, "Transpose"):
        return 2 * engine.transfer(*results)  # What stands round it goes through memory anyway.
    if node.op_type in _COPIES:
        # Maps that would have stayed on the chip must first be stored, and then loaded again.
        return (4 if engine.keeps_maps_on_chip else 2) * engine.transfer(*results)
    if node.op_type in RESHAPES:
        return 0
    own = engine.curve(results[0]) if node.op_type in CURVES and rank(node.outputs[0]) > 2 else 0
    if node.op_type in UNARY and producer(node.inputs[0], "Conv", "ConvTranspose"):
        return own
    inputs = [shape(value) for value in operands(node) if not is_constant(value)]
    return own + engine.passing(*inputs, *results)


def require_faster(old: Iterable[ir.Node], new: Builder, ratio: float = CLEAR_GAIN) -> None:
    """Decline unless what has been built takes at most `ratio` of the time of the `old` nodes."""
    engine = new.target.engine
    before = sum(cycles(node, engine) for node in dict.fromkeys(old))
    after = sum(cycles(node, engine) for node in new.nodes)
    require(after <= ratio * before, "it would be no faster on this target")
