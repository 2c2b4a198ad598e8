"""Which channels can carry a gain that changes no result, and which must share one."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ..irgraph.kinds import RESHAPES
from ..irgraph.query import Array, Declined, axis_of, is_op, operands
from ..irgraph.views import Pad, slice_ranges, split_ranges
from .linear import Linear, Weights
from .network import FusedLayer, Network
from .statistics import Statistics

Gains = dict[ir.Value, Array]

# f(gain * x) = gain * f(x), channel by channel.
_PASSES_GAINS = (
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Resize", "Upsample"),
    *("Identity", "LeakyRelu", "PRelu", "Pad", "Relu"),
)
FIXED = 0  # The channel whose gain stays 1.


def scaled_weights(layer: FusedLayer, linear: Linear, gains: Mapping[ir.Value, Array]) -> Weights:
    """The layer's weights between tensors that carry these gains."""
    matrix, bias = linear.weights.matrix, linear.weights.bias
    if (before := gains.get(linear.x)) is not None:
        matrix = matrix / np.repeat(before, linear.taps).astype("f4").reshape(len(matrix), 1, -1)
    if (after := gains.get(layer.outputs[0])) is not None:
        matrix, bias = matrix * after.astype("f4").reshape(len(matrix), -1, 1), bias * after
    return Weights(matrix, bias.astype(np.float32))


def has_channels(network: Network, layer: FusedLayer) -> bool:
    """Whether the statistics of the layer's input and result are for its own channels."""
    if (linear := layer.linear) is None:
        return False
    if linear.window is not None or len(linear.x.shape or ()) == 2:
        return True
    return network.sequences.issuperset((linear.x, layer.outputs[0]))


def _sources(
    network: Network, layer: FusedLayer, statistics: Statistics
) -> list[list[tuple[ir.Value, Array]]] | None:
    """For each output of a layer that gains pass through, the input channels that make it up."""
    head, inputs = layer.head, list(layer.inputs)
    if not all(v in statistics and len(statistics[v].shape) > 1 for v in (*inputs, *layer.outputs)):
        return None
    if not layer.has_integer_form or len(layer.nodes) > 1 + (layer.cap is not None):
        return None
    if not network.sequences.isdisjoint((*inputs, *layer.outputs)):
        return None
    shapes = [statistics[value].shape for value in inputs]
    after, whole = statistics[layer.outputs[0]].shape, np.arange(shapes[0][1])
    same = all(shape[:2] == after[:2] for shape in shapes)
    if is_op(head, "Add", "Concat", "Sub") and operands(head) != inputs:
        return None
    if is_op(head, "Pad") and Pad.of(head).fill != 0:
        return None
    if is_op(head, "Concat") and axis_of(head) == 1:
        return [[(value, np.arange(shape[1])) for value, shape in zip(inputs, shapes)]]
    if is_op(head, "Split") and axis_of(head) == 1:
        parts = dict(zip(head.outputs, split_ranges(head)))
        return [[(inputs[0], whole[parts[value]])] for value in layer.outputs]
    if is_op(head, "Slice"):
        return [[(inputs[0], whole[slice_ranges(head)[1]])]]
    adds = is_op(head, "Add", "Sub") and all(len(shape) == len(after) for shape in shapes)
    if same and (adds or (is_op(head, *_PASSES_GAINS, *RESHAPES) and len(inputs) == 1)):
        return [[(inputs[0], whole)]]
    return None


def channel_numbers(network: Network, statistics: Statistics) -> tuple[Gains, int]:
    """A number for each channel of each tensor. Channels of one number share a gain."""
    from networkx.utils import UnionFind  # Slow to import, and most runs never get here.

    ids: Gains = {v: np.zeros(len(s.low), int) for v, s in statistics.items()}
    sets, count = UnionFind([FIXED]), 1

    def fix(value: ir.Value) -> None:
        if value in ids:
            sets.union(FIXED, *ids[value].tolist())

    for layer in network.layers:
        linear, result = layer.linear, layer.outputs[0]
        try:
            sources = _sources(network, layer, statistics)
        except Declined:
            sources = None
        if linear and has_channels(network, layer) and not linear.only_selects:
            ids[result] = np.arange(count, count + len(ids[result]))
            count += len(ids[result])
        elif sources is None:
            for value in layer.inputs:
                fix(value)
        else:
            for value, parts in zip(layer.outputs, sources):
                ids[value] = np.concatenate([ids[source][picks] for source, picks in parts])
            for value in layer.inputs[1:] if is_op(layer.head, "Add", "Sub") else ():
                for pair in zip(ids[result].tolist(), ids[value].tolist()):
                    sets.union(*pair)
    for value in network.tensors:
        if value.is_graph_output() or not statistics[value].is_finite:
            fix(value)
    roots = np.arange(count)
    for members in sets.to_sets():
        roots[list(members)] = min(members)
    return {value: roots[numbers] for value, numbers in ids.items()}, count


def by_tensor(channels: Gains, gain: Array) -> Gains:
    """The gains of the tensors that have any, from one for each channel's number."""
    return {value: gain[ids] for value, ids in channels.items() if (gain[ids] != 1).any()}
