"""onnxruntime's fused encodings of a token's position."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    Array,
    argument,
    constant,
    dtype,
    is_constant,
    operand,
    rank,
    require,
    shape,
)
from ...rewrite.rule import Builder, Replacement
from ..decompose.selection import take
from .parts import contrib


def rotate(
    x: ir.Value, cos: ir.Value, sin: ir.Value, places: ir.Value, interleaved: bool, new: Builder
) -> ir.Value:
    """Turn pairs of the channels of [batch, heads, tokens, channels] by each token's angles."""
    half, channels = shape(cos)[-1], shape(x)[-1]
    turned = np.arange(2 * half)
    pair = turned // 2 if interleaved else turned % half
    partner = turned ^ 1 if interleaved else (turned + half) % (2 * half)
    batch, tokens = shape(places)

    def angles(table: ir.Value) -> ir.Value:
        rows = new.op("Gather", table, places)
        return new.reshape(take(rows, 2, pair, new), (batch, 1, tokens, 2 * half))

    part = new.slice(x, {3: range(2 * half)})
    signed = new.op("Mul", angles(sin), np.where(partner > turned, -1, 1).astype(dtype(x)))
    crossed = new.op("Mul", take(part, 3, partner, new), signed)
    y = new.op("Add", new.op("Mul", part, angles(cos)), crossed)
    rest = [new.slice(x, {3: range(2 * half, channels)})] if channels > 2 * half else []
    return new.concat([y, *rest], 3)


def split_heads(x: ir.Value, heads: int, new: Builder) -> ir.Value:
    """[batch, tokens, heads * channels] as [batch, heads, tokens, channels]."""
    batch, tokens, width = shape(x)
    return new.transpose(new.reshape(x, (batch, tokens, heads, width // heads)), [0, 2, 1, 3])


def join_heads(x: ir.Value, new: Builder) -> ir.Value:
    """The inverse of `split_heads`."""
    batch, heads, tokens, channels = shape(x)
    return new.reshape(new.transpose(x, [0, 2, 1, 3]), (batch, tokens, heads * channels))


@contrib("RotaryEmbedding")
def unfuse_rotation(node: ir.Node, new: Builder) -> Replacement:
    """Write RotaryEmbedding as look-ups of the angles, two products and a sum."""
    x, places, cos, sin = (operand(node, index) for index in range(4))
    require(not argument(node, "is_packed_batching"), "its batch is packed")
    require(argument(node, "scale", 1.0) in (0, 1), "it sets scale, which the kernels ignore")
    is_flat = rank(x) == 3
    if is_flat:
        x = split_heads(x, argument(node, "num_heads") or shape(x)[2] // 2 // shape(cos)[1], new)
    if rank(places) < 2:  # The position of the first token.
        places = new.op("Add", places, np.arange(shape(x)[2])[None])
    y = rotate(x, cos, sin, places, bool(argument(node, "interleaved")), new)
    return join_heads(y, new) if is_flat else y


def _buckets(distance: Array, count: int, farthest: int) -> Array:
    """Near distances have a bucket each, and far ones share them on a logarithmic scale."""
    near = count // 2
    ratio = np.log(np.maximum(distance, 1).astype(np.float32) / np.float32(near))
    far = near + (ratio / np.float32(np.log(farthest / near)) * (count - near)).astype(np.int64)
    return np.where(distance < near, distance, np.minimum(far, count - 1))


@contrib("RelativePositionBias")
def tabulate_position_bias(node: ir.Node, new: Builder) -> Replacement:
    """Write T5's RelativePositionBias as a Gather by constant buckets."""
    require(all(map(is_constant, node.inputs[1:])), "its lengths are computed")
    (count, heads), farthest = shape(node.inputs[0]), argument(node, "max_distance")
    queries, keys = (constant(value).item() for value in node.inputs[1:])
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    if argument(node, "is_bidirectional"):
        buckets = _buckets(abs(ahead), count // 2, farthest) + (ahead > 0) * (count // 2)
    else:
        buckets = _buckets(np.maximum(-ahead, 0), count, farthest)
    # The table is stored head by head, whatever its shape says.
    return new.op("Gather", new.reshape(operand(node), (1, heads, count)), buckets, axis=2)
