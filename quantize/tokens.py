"""The part of a graph that works on tokens, and which tokens of a sample are only padding."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..irgraph.kinds import RESHAPES
from ..irgraph.query import Array, is_constant, is_op, operand, operands, producer
from ..verify.inputs import Sample
from .linear import Linear


def among_tokens(graph: ir.Graph) -> set[ir.Node]:
    """The products over tokens, and all that joins them without touching a Conv's maps."""
    maps: set[ir.Value] = set()
    for node in graph:
        if is_op(node, "Conv", "ConvTranspose"):
            maps.update(_tensors(node))
        elif not maps.isdisjoint(operands(node)) and not _turns_or_weighs(node):
            maps.update(node.outputs)
    pending, found = list(filter(_weighs_tokens, graph)), set()
    while pending:
        node = pending.pop()
        is_outside = not maps.isdisjoint(_tensors(node)) and not _turns_or_weighs(node)
        if node in found or is_outside:
            continue
        found.add(node)
        for value in (value for value in _tensors(node) if value not in maps):
            pending += filter(None, (value.producer(), *value.consumers()))
    return found


def _tensors(node: ir.Node) -> list[ir.Value]:
    return [value for value in (*operands(node), *node.outputs) if not is_constant(value)]


def _turns_or_weighs(node: ir.Node) -> bool:
    return is_op(node, "Transpose", "MatMul", *RESHAPES)


def _weighs_tokens(node: ir.Node) -> bool:
    """Attention's own products count, and the fixed ones that decode a detector's boxes do not."""
    if not is_op(node, "MatMul") or len(node.outputs[0].shape or ()) < 3:
        return False
    linear = Linear.of(node)
    return linear.is_trained if linear else not any(map(is_constant, node.inputs))


def ends_unmasked_attention(node: ir.Node) -> bool:
    """Whether this is the product that mixes attention's values, and its scores had no mask."""
    if not is_op(node, "MatMul") or any(map(is_constant, node.inputs)):
        return False
    softmax = producer(operand(node), "Softmax")
    return softmax is not None and producer(operand(softmax), "Add", "Where") is None


def real_tokens(sample: Sample) -> Array | None:
    """True for each token, as [batch, tokens], that the sample's attention mask lets count."""
    for name, mask in sample.items():
        is_mask = name.lower().endswith("attention_mask") and np.ndim(mask) == 2
        if is_mask and np.isin(mask, (0, 1)).all() and np.any(mask):
            return np.asarray(mask != 0)
    return None


def token_rows(data: Array, real: Array | None) -> Array:
    """A row of channels for each token that is no padding."""
    is_padded = real is not None and data.shape[:-1] == real.shape
    return np.asarray(data[real]) if is_padded else data.reshape(-1, data.shape[-1])
