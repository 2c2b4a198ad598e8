"""onnxruntime's fused attention, as PyTorch writes it out."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    Array,
    argument,
    constant,
    dtype,
    is_constant,
    operand,
    optional_operand,
    rank,
    require,
    scalar,
    shape,
)
from ...rewrite.rule import Builder, Replacement
from ..decompose.selection import take
from .parts import contrib, plus
from .positions import join_heads, rotate, split_heads

_USUAL_FILTER = -10_000.0
# Settings of GroupQueryAttention that are written out here, or that change nothing without others.
_GROUPED_SETTINGS = {
    *"num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved".split(),
    "qk_norm_epsilon",
}
_GROUPED_DEFAULTS = {"causal": (1,), "smooth_softmax": (0, -1)}


def _scores(node: ir.Node, query: ir.Value, key: ir.Value, new: Builder) -> ir.Value:
    scale = argument(node, "scale") or 1 / math.sqrt(shape(query)[-1])
    return new.op("Mul", new.op("MatMul", query, new.transpose(key, [0, 1, 3, 2])), scale)


def _attend(scores: ir.Value, value: ir.Value, new: Builder) -> ir.Value:
    return join_heads(new.op("MatMul", new.softmax(scores, [3]), value), new)


def _age(queries: int, keys: int) -> Array:
    """How far each key lies before each query. The queries are the last of the keys."""
    return np.arange(keys - queries, keys)[:, None] - np.arange(keys)


def _padding(mask: ir.Value, sizes: Sequence[int], new: Builder) -> ir.Value:
    """1 for each of the scores that an integer mask hides, and 0 for the others."""
    batch, _, queries, keys = sizes
    numbers, given = new.cast(mask, ir.DataType.FLOAT), shape(mask)
    if len(given) > 1:
        require(given[1:] in ((keys,), (queries, keys)), "its mask has an unusual shape")
        shown = new.reshape(numbers, (given[0], 1, math.prod(given[1:-1]), keys))
        return new.op("Sub", 1.0, new.op("Clip", shown, min=0.0, max=1.0))
    require(given[0] in (batch, 2 * batch), "its mask has an unusual shape")
    ends, *starts = (
        new.reshape(new.slice(numbers, {0: range(first, first + batch)}), (batch, 1, 1, 1))
        for first in range(0, given[0], batch)
    )
    places = np.arange(keys, dtype=np.float32).reshape(1, 1, 1, keys)
    outside = new.op("Sub", places + 1, ends)
    for start in starts:
        outside = new.op("Max", outside, new.op("Sub", start, places))
    return new.op("Clip", outside, min=0.0, max=1.0)


def _masked(
    node: ir.Node, scores: ir.Value, mask: ir.Value | None, bias: ir.Value | None, new: Builder
) -> ir.Value:
    """The scores with their bias, and with the penalty on padding and on later tokens."""
    sizes, penalty, kind = shape(scores), None, scores.dtype or ir.DataType.FLOAT
    if mask is not None:
        hidden = new.cast(_padding(mask, sizes, new), kind)
        penalty = new.op("Mul", hidden, argument(node, "mask_filter_value", _USUAL_FILTER))
    if argument(node, "unidirectional") and sizes[2] > 1:
        is_later, lowest = _age(*sizes[2:]) < 0, np.finfo(dtype(scores)).min
        future = new.constant(np.where(is_later, lowest, 0), dtype(scores))
        penalty = (
            future if penalty is None else plus(new, new.op("Mul", penalty, ~is_later), future)
        )
    return plus(new, scores, plus(new, penalty, bias) if penalty or bias else None)


def _after_past(past: ir.Value | None, fresh: ir.Value, new: Builder) -> ir.Value:
    return fresh if past is None or 0 in shape(past) else new.concat([past, fresh], 2)


def _columns(x: ir.Value, widths: Sequence[int], new: Builder) -> list[ir.Value]:
    """Consecutive parts of the last axis."""
    stops = np.cumsum(widths).tolist()
    return [new.slice(x, {-1: range(stop - width, stop)}) for stop, width in zip(stops, widths)]


@contrib("Attention")
def unfuse_attention(node: ir.Node, new: Builder) -> Replacement:
    """Write Attention as three projections, two MatMuls and a Softmax."""
    x, weight = operand(node), operand(node, 1)
    bias, mask, past, score_bias = (optional_operand(node, index) for index in range(2, 6))
    require(not argument(node, "do_rotary"), "it rotates its queries, as only a GPU's kernel does")
    require(not argument(node, "past_present_share_buffer"), "it writes into its past")
    widths = argument(node, "qkv_hidden_sizes") or [shape(weight)[1] // 3] * 3
    biases = [None] * 3 if bias is None else _columns(bias, widths, new)
    query, key, value = (
        split_heads(plus(new, new.op("MatMul", x, part), shift), argument(node, "num_heads"), new)
        for part, shift in zip(_columns(weight, widths, new), biases)
    )
    if past is not None and 0 not in shape(past):
        key, value = (
            _after_past(new.reshape(new.slice(past, {0: range(i, i + 1)}), shape(past)[1:]), y, new)
            for i, y in enumerate((key, value))
        )
    output = _attend(
        _masked(node, _scores(node, query, key, new), mask, score_bias, new), value, new
    )
    if shape(key) != shape(value):
        return output
    return [output, new.reshape(new.concat([key, value], 0), (2, *shape(key)))]


def _unpacked(packed: ir.Value, new: Builder) -> list[ir.Value]:
    """The parts of [batch, tokens, heads, parts, channels], each with its heads side by side."""
    batch, tokens, heads, count, channels = shape(packed)
    rows = new.reshape(packed, (batch, tokens, heads, count * channels))
    parts = _columns(rows, [channels] * count, new)
    return [new.reshape(part, (batch, tokens, heads * channels)) for part in parts]


@contrib("MultiHeadAttention")
def unfuse_multi_head_attention(node: ir.Node, new: Builder) -> Replacement:
    """Write MultiHeadAttention as two MatMuls and a Softmax."""
    bias, mask, score_bias, *pasts = (optional_operand(node, index) for index in range(3, 8))
    require(not any(node.inputs[8:]), "it writes into its past")
    given = [x for x in node.inputs[:3] if x is not None]
    parts = [part for x in given for part in (_unpacked(x, new) if rank(x) == 5 else [x])]
    heads = argument(node, "num_heads")
    widths = [shape(x)[-1] * (heads if rank(x) == 4 else 1) for x in parts]
    biases = [None] * 3 if bias is None else _columns(bias, widths, new)
    # A key or a value that is already split into heads has had its bias.
    query, key, value = (
        x if rank(x) == 4 else split_heads(plus(new, x, shift), heads, new)
        for x, shift in zip(parts, biases)
    )
    is_self = shape(key)[2] == shape(query)[2]
    require(is_self or not argument(node, "unidirectional"), "it is causal over other tokens")
    key, value = (_after_past(past, x, new) for past, x in zip(pasts, (key, value)))
    scores = _masked(node, _scores(node, query, key, new), mask, score_bias, new)
    return [_attend(scores, value, new), key, value]


def _require_plain_groups(node: ir.Node, length: int) -> None:
    for name in node.attributes.keys() - _GROUPED_SETTINGS:
        require(argument(node, name) in _GROUPED_DEFAULTS.get(name, (0, "NONE")), f"it sets {name}")
    require(not any(node.inputs[9:]), "it has inputs after its rotation's tables")
    last_places, total = node.inputs[5:7]
    require(
        is_constant(last_places) and scalar(total) == length,
        "how much of its past counts depends on the data; bind the mask with --input-value",
    )
    require((constant(last_places) == length - 1).all(), "some of its tokens are padding")


@contrib("GroupQueryAttention")
def unfuse_grouped_attention(node: ir.Node, new: Builder) -> Replacement:
    """Write GroupQueryAttention, on a sequence of fixed length, as two MatMuls and a Softmax."""
    heads, groups = argument(node, "num_heads"), argument(node, "kv_num_heads")
    parts, counts = [x for x in node.inputs[:3] if x is not None], (heads, groups, groups)
    if len(parts) == 1:
        parts = _columns(parts[0], [shape(parts[0])[2] // sum(counts) * n for n in counts], new)
    query, key, value = (split_heads(x, count, new) for x, count in zip(parts, counts))
    pasts, tokens = node.inputs[3:5], shape(query)[2]
    length = tokens + (0 if pasts[0] is None else shape(pasts[0])[2])
    _require_plain_groups(node, length)
    if argument(node, "do_rotary"):
        tables = operand(node, 7), operand(node, 8)
        places = new.constant(np.arange(length - tokens, length)[None])
        interleaved = bool(argument(node, "rotary_interleaved"))
        query, key = (rotate(x, *tables, places, interleaved, new) for x in (query, key))
    key, value = (_after_past(past, x, new) for past, x in zip(pasts, (key, value)))
    shared = np.arange(heads) // (heads // groups)
    scores = _scores(node, query, take(key, 1, shared, new), new)
    if cap := argument(node, "softcap"):
        scores = new.op("Mul", new.op("Tanh", new.op("Mul", scores, 1 / cap)), cap)
    age, window = _age(tokens, length), argument(node, "local_window_size", -1)
    is_hidden = (age < 0) | (age >= (length if window < 0 else window))
    scores = new.op("Add", scores, np.where(is_hidden, np.finfo(dtype(scores)).min, 0))
    return [_attend(scores, take(value, 1, shared, new), new), key, value]
