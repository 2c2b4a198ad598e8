"""The estimated time of a network in which some layers run in integers and the rest in floats."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Set

import onnx_ir as ir

from ..rewrite.target import Target
from .network import FusedLayer, Network
from .scheme import Scheme
from .smoothing import count_muls


class Timer:
    """The target's estimates, in microseconds, with every conversion between the two kinds."""

    def __init__(self, network: Network, target: Target) -> None:
        self.network, engine = network, target.engine
        precisions = "int16" if network.chip.has_int16 else target.precisions[0], "int8"
        self.times = {x: [engine.nodes(x.nodes, p) for p in precisions] for x in network.layers}
        self.casts = {value: engine.cast(value) for value in network.tensors}
        self.outputs = {v: [engine.output(v, p) for p in precisions] for v in network.graph.outputs}
        wider_inputs = sum(self.casts.get(value, 0) for value in network.graph.inputs)
        self.in_floats = engine.graph(network.graph, precisions[0]) + wider_inputs
        if network.chip.only_integers:
            self.in_floats = math.inf  # So no mixture is turned down for being slower than that.

    def __call__(self, integer: Set[FusedLayer]) -> float:
        """The time when just these layers run in integers."""
        return self._time(integer, self.times, self.network.readers)

    def of(self, scheme: Scheme) -> float:
        """With the Muls of its gains, each of which moves as much as a conversion."""
        network = self.network
        gained = (value for value in scheme.gains if value in network.maker)
        return self(scheme.integer) + sum(self.casts[v] * count_muls(network, v) for v in gained)

    def added(self, integer: Set[FusedLayer], lifted: Collection[FusedLayer]) -> float:
        """What it costs to run these of the integer layers in floats."""
        layers = sorted(lifted, key=lambda layer: layer.name)  # Sums must not depend on chance.
        values = dict.fromkeys(v for layer in layers for v in (*layer.inputs, *layer.outputs))
        after = self._time(integer - set(layers), layers, values)
        return after - self._time(integer, layers, values)

    def _time(
        self, integer: Set[FusedLayer], layers: Iterable[FusedLayer], values: Iterable[ir.Value]
    ) -> float:
        total = sum(self.times[layer][layer in integer] for layer in layers)
        for value in values:
            maker = self.network.maker.get(value)
            is_stored = maker is None or maker in integer  # An input in floats is twice the bytes.
            if any((reader in integer) != is_stored for reader in self.network.readers[value]):
                total += self.casts.get(value, 0)
            if value in self.outputs:
                total += self.outputs[value][is_stored]
        return total
