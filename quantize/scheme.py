"""A quantised network: every grid and weight, and how the chip computes with them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ..irgraph.query import Array, constant, is_constant, is_op, operands
from ..verify.runtime import Data
from .gains import Gains, scaled_weights
from .grid import TensorGrid
from .linear import Linear, Weights
from .network import FusedLayer, Network, Values, is_real
from .rounding import WeightGrid
from .scales import Grids
from .smoothing import needs_muls

# Added before rounding down. A little over a half, so that floats' errors do not decide a tie.
HALF_UP = 0.5 + 2.0**-12


@dataclass(frozen=True)
class IntegerWeights:
    """A linear layer's weights and bias, counted in steps."""

    grid: WeightGrid
    matrix: Array
    bias: Array
    bias_scale: Array  # [outputs], or [1]

    def as_floats(self) -> Weights:
        """The numbers that they stand for."""
        return Weights(self.matrix * self.grid.scale, (self.bias * self.bias_scale).astype("f4"))


@dataclass
class Scheme:
    """Tensors carry their `gains`. Layers outside `integer` run in floats."""

    network: Network
    gains: Gains
    grids: Grids
    integer: set[FusedLayer]
    weights: dict[FusedLayer, IntegerWeights] = field(default_factory=dict)
    pictures: Collection[ir.Value] = ()  # Inputs that arrive in 8 bits, whatever reads them.

    def is_stored(self, value: ir.Value) -> bool:
        """Whether the tensor is computed in integers."""
        return self.network.maker.get(value) in self.integer

    def rounds(self, layer: FusedLayer, value: ir.Value) -> bool:
        """Whether the layer reads a tensor in integers that was not computed in them."""
        is_wanted = (layer in self.integer and is_real(value)) or value in self.pictures
        return is_wanted and not self.is_stored(value)

    def int16_grids(self) -> Grids:
        """For the results of the layers in INT16. Inner ones have room for louder samples."""
        network, found = self.network, {}
        layers = network.layers if network.chip.has_int16 else ()
        results = (value for x in layers if x not in self.integer for value in x.outputs)
        for value in filter(self.grids.__contains__, results):
            is_inner = self.integer.isdisjoint(network.readers[value])
            room = 2 if is_inner and not value.is_graph_output() else 1
            span = self.grids[value].widened(room).span
            found[value] = TensorGrid.over(span, network.chip, bits=16)
        return found

    def muls(self, layer: FusedLayer, values: Sequence[ir.Value]) -> Gains:
        """The gains of these, of the layer's tensors, that it has to take out or put in itself."""
        if not needs_muls(self.network, layer):
            return {}
        return {value: self.gains[value] for value in values if value in self.gains}

    def float_weights(self, layer: FusedLayer, linear: Linear) -> Weights:
        """The weights that the layer computes with."""
        if layer in self.integer:
            return self.weights[layer].as_floats()
        return scaled_weights(layer, linear, self.gains)

    def tie_break(self, layer: FusedLayer) -> Array | float:
        """A quarter of a step of the sum, where it makes rounding to even round halves up."""
        is_needed = layer in self.integer and self.network.chip.rounds_half_up
        return self.weights[layer].bias_scale / 4 if is_needed else 0.0

    def constant_grids(self, layer: FusedLayer) -> Grids:
        """The grids of the constants that an integer layer adds, multiplies by or joins."""
        if layer not in self.integer or not is_op(layer.head, "Add", "Concat", "Mul", "Sub"):
            return {}
        stored = {v: constant(v) for v in operands(layer.head) if is_constant(v) and is_real(v)}
        chip = self.network.chip
        return {
            value: TensorGrid.over((float(data.min()), float(data.max())), chip)
            for value, data in stored.items()
            if data.size > 1
        }

    def multipliers(self, layer: FusedLayer) -> dict[ir.Value, float]:
        """For a layer that rounds each operand to its own grid: what it multiplies steps by."""
        bits = self.network.chip.multiplier_bits
        joins = is_op(layer.head, "Concat") or (is_op(layer.head, "Add") and len(layer.inputs) == 2)
        if bits is None or layer not in self.integer or not joins:
            return {}
        found = {}
        for value in (v for v in layer.inputs if self.grids[v] != self.grids[layer.outputs[0]]):
            ratio = self.grids[value].scale / self.grids[layer.outputs[0]].scale
            shift = max(math.floor(math.log2((2 ** (bits - 1) - 1) / ratio)), 0)
            found[value] = round(ratio * 2**shift) / 2**shift
        return found

    def arguments(self, layer: FusedLayer, values: Mapping[ir.Value, Data]) -> Values:
        """What the layer computes with: an integer layer rounds what reaches it in floats."""
        found = {value: values[value] for value in layer.inputs}
        for value in layer.inputs:
            if self.rounds(layer, value):
                found[value] = self.grids[value].round(found[value])
        for value, gain in self.muls(layer, layer.inputs).items():
            found[value] = found[value] * (1 / gain)
        for value, multiplier in self.multipliers(layer).items():
            steps = found[value] * np.float32(multiplier / self.grids[value].scale)
            scale = np.float32(self.grids[layer.outputs[0]].scale)
            found[value] = np.floor(steps + np.float32(HALF_UP)) * scale
        return found

    def results(self, layer: FusedLayer, arguments: Values, summed: Data = None) -> Values:
        """The layer's outputs as the chip stores them."""
        if layer in self.integer and summed is not None:  # Only a Relu or a Clip can follow.
            return {layer.outputs[0]: self.grids[layer.outputs[0]].round(summed, layer.cap)}
        found = dict(zip(layer.outputs, layer.run(arguments, summed)))
        if layer in self.integer:
            return {value: self.grids[value].round(data) for value, data in found.items()}
        return found | {v: found[v] * gain for v, gain in self.muls(layer, layer.outputs).items()}

    def step(self, layer: FusedLayer, runs: Sequence[Values]) -> None:
        """Take each run through one layer, as the chip does."""
        if linear := layer.linear:
            weights = self.float_weights(layer, linear)
            stored, bias = linear.stored(weights.matrix), weights.bias + self.tie_break(layer)
        for values in runs:
            arguments = self.arguments(layer, values)
            summed = linear and linear.product(arguments[linear.x], stored, bias)
            values.update(self.results(layer, arguments, summed))

    def finish(self, runs: Sequence[Values], start: int = 0) -> list[list[Data]]:
        """Take each run through the layers from `start` on, and return its outputs."""
        for layer in self.network.walk(runs, start):
            self.step(layer, runs)
        return [self.network.outputs(values) for values in runs]
