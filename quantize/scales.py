"""Choosing a grid for each tensor, given which tensors the compiler makes share one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ..irgraph.kinds import MOVES
from ..irgraph.query import Array, is_op
from ..rewrite.integers import Integers
from .grid import Span, TensorGrid
from .network import FusedLayer, Network
from .statistics import Channels, Histogram, Statistics

Grids = dict[ir.Value, TensorGrid]

_EVERYTHING = (-math.inf, math.inf)
_FACTORS = 2.0 ** np.linspace(-2.5, 1.5, 33)
# A new sample is taken for a known one that is louder or fainter, by this many swings.
_SWINGS = {-1.0: 0.3, 0.0: 0.4, 1.0: 0.24, 2.0: 0.06}
# A clipped peak errs the same way in every tap and hits what the network looks for. Rounding
# errors cancel.
_CLIPPING_WEIGHT = 4.0


def families(network: Network, statistics: Statistics) -> list[list[ir.Value]]:
    """The finite tensors, in groups that share a grid. All are in the network's order."""
    from networkx.utils import UnionFind  # Slow to import, and most runs never get here.

    tensors = [value for value in network.tensors if statistics[value].is_finite]
    sets = UnionFind(tensors)
    for layer in network.layers:
        if not all(v in statistics and statistics[v].is_finite for v in layer.outputs):
            continue
        if layer.keeps_scale and not _only_clears_negatives(network, layer):
            sets.union(layer.inputs[0], *layer.outputs)
        elif is_op(layer.head, "Concat") and layer.has_integer_form:
            signed = statistics[layer.outputs[0]].span()[0] < 0
            for value in layer.inputs:
                if _exists_for(network, value, layer) and signed == (
                    statistics[value].span()[0] < 0
                ):
                    sets.union(value, *layer.outputs)
    groups: dict[ir.Value, list[ir.Value]] = {}
    for value in tensors:
        groups.setdefault(sets[value], []).append(value)
    return list(groups.values())


def _only_clears_negatives(network: Network, layer: FusedLayer) -> bool:
    return network.chip.zero_points and is_op(layer.head, "Relu")


def _exists_for(network: Network, value: ir.Value, join: FusedLayer) -> bool:
    """Whether `value` can be computed in the Concat's scale at no cost to another reader."""
    while all(r is join or is_op(r.head, "MaxPool") for r in network.readers[value]):
        maker = network.maker.get(value)
        if maker is None or not maker.keeps_scale or is_op(maker.head, "MaxPool"):
            return not value.is_graph_output()
        value, join = maker.inputs[0], maker
    return False


def choose_grids(
    network: Network,
    groups: Sequence[Sequence[ir.Value]],
    statistics: Statistics,
    gains: Mapping[ir.Value, Array],
    counts: Mapping[ir.Value, Histogram] | None,
    needed: Mapping[ir.Value, Span],
) -> Grids:
    """Grids over the greatest numbers seen or, with `counts`, those of least expected error."""
    grids: Grids = {}
    for group in groups:
        spans = {value: statistics[value].span(gains.get(value, 1.0)) for value in group}
        felt = {value: _felt(network, value, span, needed) for value, span in spans.items()}
        span = _union(np.clip(spans[value], *felt[value]) for value in group)
        if counts is not None and group[0] in counts:
            # The peaks of a result are the answer, however few they are.
            factors = _FACTORS[(1 if any(map(network.is_result, group)) else 0) <= _FACTORS]
            likely = _likely([counts[v] for v in group if v in counts], statistics[group[0]].swing)
            span = _least_error(span, _union(felt.values()), likely, factors, network.chip)
        grids |= dict.fromkeys(group, TensorGrid.over(span, network.chip))
    return grids


def _union(spans: Iterable[Span | Array]) -> Span:
    lows, highs = zip(*spans)
    return float(min(lows)), float(max(highs))


def needed_spans(
    network: Network, statistics: Statistics, of_outputs: Mapping[str, Span]
) -> dict[ir.Value, Span]:
    """For each tensor that has one, the span outside which its values change no answer.

    It comes from the task, or from an activation that goes flat, and passes back through layers
    that only move numbers.
    """
    needed: dict[ir.Value, Span] = {}
    for value in reversed(network.tensors):
        spans = [_read_by(x, statistics[value], needed) for x in network.readers[value]]
        if value.is_graph_output():
            spans.append(of_outputs.get(str(value.name), _EVERYTHING))
        if spans and (span := _union(spans)) != _EVERYTHING:
            needed[value] = span
    return needed


def _read_by(reader: FusedLayer, channels: Channels, needed: Mapping[ir.Value, Span]) -> Span:
    if len(reader.nodes) == 1 and is_op(reader.head, *MOVES, "Concat", "MaxPool"):
        return _union(needed.get(value, _EVERYTHING) for value in reader.outputs)
    if not reader.is_table or not channels.is_finite:
        return _EVERYTHING
    x = np.linspace(*channels.span(), 1025, dtype=np.float32)
    y = reader.run({reader.inputs[0]: x})[0].ravel()
    # A sixteenth of a step of the result. Unlike a rounding error, this one does not cancel.
    slack = np.ptp(y) / 255 / 16
    first, last = (np.argmax(np.abs(end - end[0]) > slack) for end in (y, y[::-1]))
    return (
        float(x[first - 1]) if first > 1 else -math.inf,
        float(x[-last]) if last > 1 else math.inf,
    )


def _felt(network: Network, value: ir.Value, span: Span, needed: Mapping[ir.Value, Span]) -> Span:
    """The bounds that the tensor never passes, or past which no answer changes."""
    maker = network.maker.get(value)
    if maker is None:
        return span  # An input is what it is.
    if maker.keeps_scale or is_op(maker.head, "HardSigmoid", "Sigmoid", "Tanh"):
        bounds = span  # A family's first tensor speaks for it.
    else:
        bounds = _EVERYTHING if maker.cap is None else (0.0, maker.cap)
    return _union([np.clip(bounds, *needed.get(value, _EVERYTHING))])


def _likely(seen: Sequence[Histogram], swing: float) -> Histogram:
    """What new samples may hold. A few dozen seldom show how far the loudest goes."""
    parts = [(each, math.exp(by * swing), share) for each in seen for by, share in _SWINGS.items()]
    return Histogram(
        np.concatenate([each.centres * factor for each, factor, _ in parts]),
        np.concatenate([each.counts * share for each, _, share in parts]),
    )


def _least_error(
    span: Span, bounds: Span, likely: Histogram, factors: Array, chip: Integers
) -> Span:
    centres = likely.centres.clip(*bounds)

    def best(lows: Array | float, highs: Array | float) -> Span:
        choices = np.column_stack(np.broadcast_arrays(lows, highs)).clip(*bounds)
        return min(((low, high) for low, high in choices.tolist()), key=error)

    def error(candidate: Span) -> float:
        grid = TensorGrid.over(candidate, chip)
        clipped = centres - centres.clip(*grid.span)
        return float(likely.counts @ (_CLIPPING_WEIGHT * clipped**2 + grid.scale**2 / 12))

    if not chip.zero_points:
        return best(span[0] * factors, span[1] * factors)
    low, high = best(span[0], span[1] * factors)
    return best(low * factors, high)
