"""Which axes of a tensor a Rockchip NPU keeps in its lanes, and when that has to change.

The compiler stores a token's features as a map's channels. A Reshape or Transpose that only gives
the channels another place in the shape is then free, and any other moves every element.
"""

from __future__ import annotations

import math
from itertools import accumulate, pairwise
from operator import mul

import onnx_ir as ir

from ....irgraph.kinds import POOLS, RECURRENT, RESHAPES, operators
from ....irgraph.patterns import normalization_ending_at
from ....irgraph.query import (
    Shape,
    axis_of,
    is_constant,
    is_op,
    operand,
    operands,
    producer,
    rank,
    readers,
    shape,
)
from ....irgraph.views import permutation

# The axes that lie outside the pixels in memory, such as heads, with the lanes' own axis last.
Channels = tuple[int, ...]

_CHANNELS_FIRST = POOLS | operators("""
    BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalMaxPool
    InstanceNormalization Resize SpaceToDepth
""")
_FEATURES_LAST = RECURRENT | operators("Gemm LayerNormalization MatMul RMSNormalization")
_FARTHEST = 12  # Nodes to look back over, which keeps a graph's cost linear.


def usual_channels(count: int) -> Channels:
    """Those of a tensor with `count` axes of which nothing more is known."""
    return (0, 1) if count == 4 else tuple(range(count))[-1:]


def channels_of(value: ir.Value, lane: int, reach: int = _FARTHEST) -> Channels:
    """The channel axes of a tensor. Memory holds `lane` channels together."""
    node, count = value.producer(), rank(value)
    if node is None or not reach or not node.inputs or count < 2:
        return usual_channels(count)
    if node.op_type in _CHANNELS_FIRST:
        return (0, 1)
    if norm := normalization_ending_at(node):
        return (norm.axes[-1],)
    if node.op_type in _FEATURES_LAST:
        is_attention = is_op(node, "MatMul") and not any(map(is_constant, node.inputs))
        return (*range(count - 2), count - 1) if is_attention else (count - 1,)
    if is_op(node, "Transpose", *RESHAPES):
        if (kept := kept_channels(node, lane, reach)) is not None:
            return kept
        if is_op(node, "Transpose"):
            return tuple(
                map(permutation(node).index, channels_of(operand(node), lane, reach - 1)[-1:])
            )
        return usual_channels(count)
    for each in operands(node):
        if not is_constant(each) and rank(each) == count:
            return channels_of(each, lane, reach - 1)
    return usual_channels(count) if is_constant(node.inputs[0]) else (count - 1,)


def is_shuffle(node: ir.Node) -> bool:
    """Whether this is the Transpose of ShuffleNet's channel shuffle."""
    return is_op(node, "Transpose") and permutation(node) == [0, 2, 1, 3, 4]


def as_map(value: ir.Value, lane: int) -> Shape:
    """The shape of the map that takes as much room as the tensor does."""
    sizes = shape(value)
    channels = math.prod(sizes[axis] for axis in channels_of(value, lane)[-1:])
    return 1, channels, 1, math.prod(sizes) // max(channels, 1)


def kept_channels(node: ir.Node, lane: int, reach: int = _FARTHEST) -> Channels | None:
    """The channel axes after a Reshape or Transpose. None if it has to move the elements."""
    before, after = shape(node.inputs[0]), shape(node.outputs[0])
    channels = channels_of(operand(node), lane, reach - 1)
    if not channels or not after:
        return ()
    if not is_op(node, "Transpose"):
        around = (operand(node).producer(), *readers(node.outputs[0]))
        if any(each is not None and is_shuffle(each) for each in around):
            return (0, 1)
        return _reshaped(channels, before, after, lane)
    order = permutation(node)
    pixels = [axis for axis in order if axis not in channels and before[axis] > 1]
    is_free = pixels == sorted(pixels) or _is_round_softmax(node)
    return tuple(map(order.index, channels)) if is_free else None


def _is_round_softmax(transpose: ir.Node) -> bool:
    """Before opset 13, a Softmax over the channels stands between two Transposes."""
    before, after = (
        producer(transpose.inputs[0], "Softmax"),
        readers(transpose.outputs[0], "Softmax"),
    )
    others = [producer(before.inputs[0], "Transpose")] if before else []
    others += [other for each in after for other in readers(each.outputs[0], "Transpose")]
    return any(other and permutation(other) == permutation(transpose) for other in others)


def _reshaped(channels: Channels, before: Shape, after: Shape, lane: int) -> Channels | None:
    """Where the channels are after a Reshape that does not mix them with pixels."""
    starts, edges = [1, *accumulate(before, mul)], [1, *accumulate(after, mul)]
    found: list[int] = []
    for axis, (start, stop) in enumerate(pairwise(edges)):
        spanned = [a for a in range(len(before)) if starts[a] < stop and starts[a + 1] > start]
        kinds = {a in channels for a in spanned if before[a] > 1 and stop > start}
        if len(kinds) > 1:
            return None
        found += [axis] if kinds == {True} else []
    innermost = channels[-1]
    last = [axis for axis in found if edges[axis + 1] == starts[innermost + 1]]
    if not last:  # One channel: every element has a group of memory to itself.
        is_single = math.prod(before[axis] for axis in channels[-1:]) == 1
        return ((1,) if after[1:2] == (1,) else ()) if is_single else None
    old, new = before[innermost], after[last[0]]
    is_regrouped = len(before) == len(after) == 4 and innermost == 1 and before[2:] != after[2:]
    if (old != new or is_regrouped) and (old % lane or new % lane):
        return None
    return (*(axis for axis in found if axis != last[0]), last[0])


def reshaped_for_concat(node: ir.Node, lane: int) -> int:
    """The elements that have to move so that all the parts lie alike."""
    parts = [value for value in operands(node) if not is_constant(value)]
    counts = [math.prod(shape(part)) for part in parts]
    if len({channels_of(part, lane)[-1:] for part in parts}) > 1:
        return sum(counts)
    is_flattened = rank(parts[0]) == 3 and all(producer(part, *RESHAPES) for part in parts)
    is_ragged = as_map(parts[0], lane)[1] % lane != 0
    along_pixels = (axis_of(node),) != channels_of(parts[0], lane)[-1:]
    return sum(counts) - max(counts) if is_flattened and is_ragged and along_pixels else 0


def weights_of_concat(node: ir.Node, lane: int) -> int:
    """A Concat of channels that end within a group runs as a one-hot Conv, with so many weights.

    The compiler takes the rows of reshaped tables for channels.
    """
    are_tables = rank(node.outputs[0]) == 3 and all(producer(x, *RESHAPES) for x in operands(node))
    if not (are_tables or rank(node.outputs[0]) == 4) or axis_of(node) != 1:
        return 0
    *others, last = (shape(part)[1] for part in operands(node))
    stored = sum(count + -count % lane for count in (*others, last))
    return any(count % lane for count in others) * stored * shape(node.outputs[0])[1]
