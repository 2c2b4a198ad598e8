"""Mixed precision: which layers lose most, and which are worth their time in floats."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ..irgraph.query import is_op
from ..verify.runtime import Data
from .gains import scaled_weights
from .network import FusedLayer, Network, Values, is_real
from .scheme import Scheme
from .statistics import Statistics
from .timing import Timer
from .traps import Trap

# For the sample of this index: how far the second outputs are from the first.
Divergence = Callable[[int, Sequence[Data], Sequence[Data]], float]

_MOST_PROBES = 48  # Each runs the rest of the network.
_WEIGHT_NOISE = 0.3  # The share of it that compensated rounding leaves.
_LEAST_SHARE = 1e-3


@dataclass(frozen=True)
class Noise:
    """One rounding's share of the loss. It goes when all of `layers` run in floats."""

    share: float
    layers: frozenset[FusedLayer]


@dataclass(frozen=True)
class Lift:
    """More layers in floats, with what they are estimated to cost and to leave."""

    layers: frozenset[FusedLayer]
    microseconds: float  # Of the whole network.
    loss_left: float  # As a share of the loss without them.


def may_float(network: Network, layer: FusedLayer) -> bool:
    """Whether the chip runs this layer in floats, or else in INT16, at a bearable speed."""
    chip, is_product = network.chip, layer.linear and layer.linear.is_trained
    is_bearable = chip.has_int16 or chip.float_products or not is_product
    return is_bearable and chip.lifts(layer.head.op_type)


def float_tail(network: Network, trap: Trap) -> set[FusedLayer]:
    """The layers that must run in floats to undo a trap near the outputs. Empty if none can."""
    layer = next((each for each in network.layers if trap.node in each.nodes), None)
    if layer is None or network.chip.only_integers or not network.is_result(layer.outputs[0]):
        return set()
    tail = {layer}
    for earlier in reversed(network.layers):
        is_trained = earlier.linear and earlier.linear.is_trained
        readers = {reader for value in earlier.outputs for reader in network.readers[value]}
        if readers & tail and network.is_result(earlier.outputs[0]) and not is_trained:
            tail.add(earlier)
    for later in network.layers:
        if any(network.maker.get(value) in tail for value in later.inputs):
            tail.add(later)
    return tail if all(may_float(network, each) for each in tail) else set()


def islands(network: Network, integer: set[FusedLayer], timer: Timer) -> set[FusedLayer]:
    """Light integer layers with floats all round, which save less time than their conversions take.

    They would round a norm or a variance, and draw the compiler into rounding their neighbours.
    """
    from networkx.utils import UnionFind  # Slow to import, and most runs never get here.

    joined = UnionFind(integer)
    for layer in integer:
        joined.union(layer, *integer.intersection(map(network.maker.get, layer.inputs)))

    def is_island(group: set[FusedLayer]) -> bool:
        ports = [value for layer in group for value in (*layer.inputs, *layer.outputs)]
        is_inner = not any(value.is_graph_input() or value.is_graph_output() for value in ports)
        is_light = all(may_float(network, layer) and not layer.linear for layer in group)
        return is_inner and is_light and timer.added(integer, group) <= 0

    return {layer for group in joined.to_sets() if is_island(group) for layer in group}


def loss_shares(
    scheme: Scheme, runs: Sequence[Values], divergence: Divergence, done: Callable[[float], None]
) -> dict[FusedLayer, float]:
    """Each integer layer's share of the divergence, from how far it alone moves the outputs.

    After other integer layers, a coarse rounding would hide behind an earlier one. So the scheme's
    weights must not be fitted to those layers' errors.
    """
    network, floats = scheme.network, replace(scheme, integer=set())
    probed = [x for x in network.layers if x in scheme.integer and _rounds(scheme, x)]
    groups = np.array_split(np.arange(len(probed)), min(len(probed), _MOST_PROBES) or 1)
    starting = {probed[group[0]]: [probed[i] for i in group] for group in groups if len(group)}
    expected, parts = floats.finish([dict(values) for values in runs]), dict[FusedLayer, float]()
    for index, layer in enumerate(network.walk(runs)):
        done(1 - (1 - index / len(network.layers)) ** 2)
        if group := starting.get(layer):
            copies = [dict(values) for values in runs]
            for later in network.walk(copies, index):
                (scheme if later in group else floats).step(later, copies)
            results = map(network.outputs, copies)
            moved = min(sum(map(divergence, range(len(runs)), expected, results)), 1e30)
            parts |= dict.fromkeys(group, moved / len(group))
        floats.step(layer, runs)
    total = sum(parts.values())
    return {layer: part / total for layer, part in parts.items()} if total > 0 else {}


def _rounds(scheme: Scheme, layer: FusedLayer) -> bool:
    averages = is_op(layer.head, "AveragePool", "GlobalAveragePool")
    return averages or not layer.keeps_scale or not scheme.is_stored(layer.inputs[0])


def noises(
    scheme: Scheme, statistics: Statistics, shares: Mapping[FusedLayer, float]
) -> list[Noise]:
    """Each layer's share, divided among its roundings by the errors that they add to its result.

    A layer in floats ends only its weights' error: its result is still rounded for its readers.
    """
    found = []
    for layer, share in shares.items():
        fresh = [v for v in layer.inputs if is_real(v) and not scheme.is_stored(v)]
        errors = {v: scheme.grids[v].scale ** 2 for v in (*fresh, *layer.outputs)}
        own = 0.0
        if linear := layer.linear:
            matrix = scaled_weights(layer, linear, scheme.gains).matrix
            variance = statistics[linear.x].variance * scheme.gains.get(linear.x, 1.0) ** 2
            step = np.mean(scheme.weights[layer].grid.scale.astype(np.float64) ** 2)
            own = float(_WEIGHT_NOISE * step * variance.mean() * matrix.shape[2])
            if fresh:
                errors[linear.x] *= float(np.square(matrix).sum(axis=2).mean())
        total = own + sum(errors.values())
        found.append(Noise(share * own / total, frozenset([layer])))
        found += [
            Noise(share * error / total, frozenset(_rounders(scheme, value)))
            for value, error in errors.items()
            if value not in scheme.pictures
        ]
    return [noise for noise in found if noise.share > 0]


def _rounders(scheme: Scheme, value: ir.Value) -> set[FusedLayer]:
    """The integer layers that round the tensor, or would after it has only been moved."""
    network, pending = scheme.network, [value]
    found = {network.maker[value]} if value in network.maker else set()
    while pending:
        for reader in network.readers[pending.pop()]:
            if reader not in found and (reader.keeps_scale or is_op(reader.head, "Concat")):
                pending += reader.outputs
            found.add(reader)
    return found & scheme.integer


def lifts(scheme: Scheme, found: Sequence[Noise], timer: Timer) -> Iterator[Lift]:
    """Ever more layers in floats, each time those that end most of the loss for their time."""
    network, integer, time = scheme.network, set(scheme.integer), timer.of(scheme)
    left = [noise for noise in found if noise.layers & integer]
    whole = math.fsum(noise.share for noise in left)
    while left:
        offers = []
        for index, noise in enumerate(left):
            unit = noise.layers & integer
            if noise.share < _LEAST_SHARE * whole or not all(may_float(network, x) for x in unit):
                continue
            unit = _with_neighbours(network, integer, unit, timer)
            rest = integer - unit
            ended = math.fsum(each.share for each in left if rest.isdisjoint(each.layers))
            # What the user asked for is a model in integers.
            if network.chip.has_int16 or any(layer.linear for layer in rest):
                added = timer.added(integer, unit)
                offers.append((ended / max(added, 1e-3 * time, 1e-9), -index, added, unit))
        if not offers:
            return
        *_, added, unit = max(offers, key=lambda offer: offer[:2])
        integer, time = integer - unit, time + added
        left = [noise for noise in left if noise.layers & integer]
        power = math.fsum(noise.share for noise in left) / whole
        yield Lift(frozenset(scheme.integer - integer), time, math.sqrt(power))


def _with_neighbours(
    network: Network, integer: set[FusedLayer], unit: frozenset[FusedLayer], timer: Timer
) -> frozenset[FusedLayer]:
    """The layers, and those beside them that take less time in floats than their conversions."""
    # Cut off from the product before it, an activation over tokens would cost two Transposes.
    tables = [x for x in unit if x.is_table and x.inputs[0] in network.sequences]
    unit |= integer.intersection(network.maker.get(x.inputs[0]) for x in tables)
    values = [value for layer in unit for value in (*layer.inputs, *layer.outputs)]
    beside = {x for v in values for x in (network.maker.get(v), *network.readers[v]) if x}
    for layer in sorted(beside & integer - unit, key=lambda layer: layer.name):
        if may_float(network, layer) and timer.added(integer - unit, [layer]) < 0:
            unit |= {layer}
    return unit
