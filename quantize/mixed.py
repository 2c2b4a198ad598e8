"""Mixed precision: which layers lose most, and which are worth their time in floats."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from ..irgraph.query import is_op
from ..rewrite.target import Target
from ..tasks import Tasks
from ..verify.inputs import Sample
from ..verify.runtime import Data
from .network import FusedLayer, Network
from .scheme import Scheme
from .traps import Trap

_MOST_PROBES = 64  # Each runs the rest of the network.
_LEAST_SHARE = 0.02


class Timer:
    """The target's estimate of a network's time, in microseconds."""

    def __init__(self, network: Network, target: Target) -> None:
        self.network, engine = network, target.engine
        precisions = target.precisions[0], "int8"
        self.times = {x: [engine.nodes(x.nodes, p) for p in precisions] for x in network.layers}
        self.casts = {value: engine.cast(value) for value in network.tensors}
        self.outputs = {v: [engine.output(v, p) for p in precisions] for v in network.graph.outputs}

    def __call__(self, integer: Collection[FusedLayer]) -> float:
        """The time when just these layers run in integers."""
        maker, readers = self.network.maker, self.network.readers
        total = sum(times[layer in integer] for layer, times in self.times.items())
        total += sum(times[maker.get(value) in integer] for value, times in self.outputs.items())
        for value, cast in self.casts.items():
            kinds = {layer in integer for layer in (maker.get(value), *readers[value]) if layer}
            total += cast if len(kinds) > 1 else 0
        return total


def may_float(network: Network, layer: FusedLayer) -> bool:
    """Whether the chip runs this layer in floats at a bearable speed."""
    chip, linear = network.chip, layer.linear
    return not chip.only_integers and (chip.float_products or not (linear and linear.is_trained))


def float_tail(network: Network, trap: Trap) -> set[FusedLayer]:
    """The layers that must run in floats to undo a trap near the outputs. Empty if none can."""
    layer = next((each for each in network.layers if trap.node in each.nodes), None)
    if layer is None or not network.is_result(layer.outputs[0]):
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


def by_name(network: Network, sample: Sample, outputs: Sequence[Data]) -> Sample:
    """A sample's inputs and outputs, as tasks read them."""
    return {**sample, **{str(value.name): x for value, x in zip(network.graph.outputs, outputs)}}


def loss_shares(
    scheme: Scheme, tasks: Tasks, samples: Sequence[Sample], done: Callable[[float], None]
) -> dict[FusedLayer, float]:
    """Each integer layer's share of the divergence.

    The network is run in integers up to a layer and in floats after it. A layer's part is how far
    the outputs move when it joins the integers.
    """
    network, floats = scheme.network, replace(scheme, integer=set())
    probed = [x for x in network.layers if x in scheme.integer and _rounds(scheme, x)]
    groups = np.array_split(np.arange(len(probed)), min(len(probed), _MOST_PROBES) or 1)
    ending = {probed[group[-1]]: [probed[i] for i in group] for group in groups if len(group)}
    runs = [network.feeds(sample) for sample in samples]
    before, parts = floats.finish([dict(values) for values in runs]), dict[FusedLayer, float]()
    for index, layer in enumerate(network.walk(runs)):
        done(1 - (1 - index / len(network.layers)) ** 2)
        scheme.step(layer, runs)
        if group := ending.get(layer):
            after = floats.finish([dict(values) for values in runs], index + 1)
            named = (map(partial(by_name, network), samples, each) for each in (before, after))
            moved = sum(map(tasks.divergence, *named))
            parts |= dict.fromkeys(group, moved / len(group))
            before = after
    total = sum(parts.values())
    return {layer: part / total for layer, part in parts.items()} if 0 < total < np.inf else {}


def _rounds(scheme: Scheme, layer: FusedLayer) -> bool:
    averages = is_op(layer.head, "AveragePool", "GlobalAveragePool")
    return averages or not layer.keeps_scale or not scheme.is_stored(layer.inputs[0])


def choose_lifts(
    scheme: Scheme, shares: Mapping[FusedLayer, float], timer: Timer, most_time: float
) -> set[FusedLayer]:
    """The layers to run in floats, taken by share of the loss over time added."""
    network, lifted = scheme.network, set[FusedLayer]()
    worst = sorted(shares, key=lambda layer: -shares[layer])[:_MOST_PROBES]
    units = [_with_movers(network, layer) for layer in worst if may_float(network, layer)]
    # Neighbours in floats spare the conversions between them.
    units += [a | b for a in units[:16] for b in units[:16] if _feeds(a, b)]
    while True:
        now, offers = timer(scheme.integer - lifted), []
        for index, unit in enumerate(units):
            share = math.fsum(shares.get(layer, 0) for layer in unit - lifted)
            rest = scheme.integer - lifted - unit
            # What the user asked for is a model in integers.
            time = timer(rest) if share and not rest.isdisjoint(shares) else np.inf
            if time <= most_time and (share >= _LEAST_SHARE or time <= now):
                offers.append((share / max(time - now, 1e-3 * now, 1e-9), -index))
        if not offers:
            return lifted & scheme.integer
        lifted |= units[-max(offers)[1]]


def _feeds(first: set[FusedLayer], second: set[FusedLayer]) -> bool:
    made: set[ir.Value] = {value for layer in first for value in layer.outputs}
    return first != second and any(not made.isdisjoint(layer.inputs) for layer in second)


def _with_movers(network: Network, layer: FusedLayer) -> set[FusedLayer]:
    """The layer, and what only moves its result to the outputs and would round it again."""
    unit, pending = {layer}, list(layer.outputs)
    while pending:
        for reader in network.readers[value := pending.pop()]:
            moves = reader.keeps_scale or is_op(reader.head, "Concat")
            if moves and network.is_result(value) and reader not in unit:
                unit.add(reader)
                pending += reader.outputs
    return unit
