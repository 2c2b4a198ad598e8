"""Choosing a grid for each tensor, given which tensors the compiler makes share one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ..irgraph.query import Array, is_op
from ..rewrite.integers import Integers
from .grid import Span, TensorGrid
from .network import FusedLayer, Network
from .statistics import Histogram, Statistics

Grids = dict[ir.Value, TensorGrid]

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
) -> Grids:
    """Grids over the greatest numbers seen or, with `counts`, those of least expected error."""
    grids: Grids = {}
    for group in groups:
        spans = {value: statistics[value].span(gains.get(value, 1.0)) for value in group}
        felt = {value: _felt(network, value, span) for value, span in spans.items()}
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


def _felt(network: Network, value: ir.Value, span: Span) -> Span:
    """The bounds that the tensor never passes, or past which its reader, say a SiLU, is flat."""
    maker, readers = network.maker.get(value), network.readers[value]
    if maker is None or maker.keeps_scale or is_op(maker.head, "HardSigmoid", "Sigmoid", "Tanh"):
        return span  # A family's first tensor speaks for it, and an input is what it is.
    bounds = (-math.inf, math.inf) if maker.cap is None else (0.0, maker.cap)
    if len(readers) != 1 or value.is_graph_output() or not readers[0].is_table:
        return bounds
    x = np.linspace(*span, 1025, dtype=np.float32)
    y = readers[0].run({value: x})[0].ravel()
    # A sixteenth of a step of the result. Unlike a rounding error, this one does not cancel.
    slack = np.ptp(y) / 255 / 16
    first, last = (np.argmax(np.abs(end - end[0]) > slack) for end in (y, y[::-1]))
    return (
        float(x[first - 1]) if first > 1 else bounds[0],
        float(x[-last]) if last > 1 else bounds[1],
    )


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
