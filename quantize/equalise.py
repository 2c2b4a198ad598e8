"""Cross-layer equalisation: a gain for each channel, which the next layer takes out again.

The gains minimise a model of the noise that rounding tensors and weights adds to the outputs.
Each term of that noise is a product of powers of the gains, so it is convex in their logarithms.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..irgraph.query import Array, is_op
from .gains import FIXED, Gains, by_tensor, channel_numbers, has_channels
from .linear import Linear
from .network import FusedLayer, Network
from .statistics import Channels, Statistics

_SHARPNESS = 12  # A greatest value is smoothed to this norm.
_ROUNDS = 80
_LARGEST_GAIN = 64.0
_WEIGHT_NOISE = 0.5  # The share of it that compensated rounding leaves.


def equalise(
    network: Network, statistics: Statistics, groups: Sequence[Sequence[ir.Value]]
) -> Gains:
    """The gains of the tensors that have any. `groups` are those that share a grid."""
    channels, count = channel_numbers(network, statistics)
    weight = _sensitivities(network, statistics)
    reach = {value: _likely_reach(statistics[value]) for group in groups for value in group}
    least, most = np.full(count, 1 / _LARGEST_GAIN), np.full(count, _LARGEST_GAIN)
    least[FIXED] = most[FIXED] = 1
    terms: list[_TensorNoise | _WeightNoise] = []
    for layer in network.layers:
        result = layer.outputs[0]
        if result not in reach or not all(value in reach for value in layer.inputs):
            continue
        if layer.cap is not None and layer.cap < math.inf:
            # A channel may grow up to the cap, and one that meets it has to stay as it is.
            reach[result] = np.minimum(reach[result], layer.cap)
            np.minimum.at(most, channels[result], layer.cap / reach[result])
            least[channels[result][statistics[result].reach >= layer.cap]] = 1
        if (linear := layer.linear) and has_channels(network, layer) and layer.has_integer_form:
            terms.append(_WeightNoise.of(network, layer, linear, channels, statistics, weight))
    for group in groups:
        levels = 127 if not network.chip.zero_points and statistics[group[0]].span()[0] < 0 else 255
        # Moving a tensor rounds nothing again.
        rounded = {v: v not in network.maker or not network.maker[v].keeps_scale for v in group}
        costs = [weight[v] * _active(statistics[v]) * rounded[v] / levels**2 for v in group]
        parts = [channels[v] for v in group], [reach[v] for v in group], costs
        terms.append(_TensorNoise(*map(np.concatenate, parts)))
    gain = _minimise(terms, least, most)
    return by_tensor(channels, gain)


def _active(channels: Channels) -> Array:
    """The share of each channel that is not zero. One that always was may yet wake."""
    return np.asarray(channels.nonzero / channels.samples + 0.01)


def _likely_reach(channels: Channels) -> Array:
    """What each channel may reach on new samples: more, the more its peaks have varied."""
    seen = channels.reach
    likely = 2 * seen - channels.peaks / channels.samples
    typical = np.median(seen[seen > 0]) if seen.any() else 1.0
    return np.where(seen > 0, np.maximum(likely, typical / 32), typical)


def _sensitivities(network: Network, statistics: Statistics) -> Gains:
    """How much of a unit of noise in each channel reaches the outputs, if noises add up."""
    weight = {value: np.zeros(len(channels.low)) for value, channels in statistics.items()}
    power = {
        v: s.variance.mean() + 1e-12 for v, s in statistics.items() if s.is_finite and s.low.size
    }
    for value in power.keys() & set(network.graph.outputs):
        weight[value] += 1 / power[value]
    for layer in reversed(network.layers):
        linear, result = layer.linear, layer.outputs[0]
        if result not in power:
            continue
        after = weight[result] * (_active(statistics[result]) if layer.cap else 1)
        if linear and has_channels(network, layer):
            matrix = linear.weights.matrix
            reaching = after.reshape(len(matrix), 1, -1).astype("f4") @ matrix**2
            weight[linear.x] += reaching.reshape(-1, linear.taps).sum(axis=1)
            continue
        inputs = [value for value in layer.inputs if value in power]
        if is_op(layer.head, "Concat") and sum(len(weight[v]) for v in inputs) == len(after):
            ends = np.cumsum([len(weight[value]) for value in inputs])
            for value, part in zip(inputs, np.split(after, ends[:-1])):
                weight[value] += part
            continue
        total = sum(weight[value].sum() for value in layer.outputs if value in weight)
        for value in inputs:
            alike = len(weight[value]) == len(after) and len(layer.outputs) == 1
            weight[value] += after if alike else total / len(weight[value])
    # Only a tensor's neighbours compare their weights, but none may be zero or overflow.
    return {
        v: np.clip(w + 1e-3 * w.mean(), 1e-30, 1e30) if w.size else w for v, w in weight.items()
    }


@dataclass(frozen=True)
class _TensorNoise:
    """max(gain * reach)^2 * sum(cost / gain^2), over the channels that share a grid."""

    ids: Array
    reach: Array
    cost: Array

    def pull(self, gain: Array, up: Array, down: Array) -> None:
        """Add how fast this noise falls, and how fast it rises, with each gain's logarithm."""
        gains = gain[self.ids]
        peak, shares = _soft_peak(gains * self.reach)
        noises = peak**2 * self.cost / gains**2
        np.add.at(up, self.ids, noises)
        np.add.at(down, self.ids, noises.sum() * shares)


def _soft_peak(numbers: Array) -> tuple[float, Array]:
    """A smooth maximum, and each number's share in it."""
    top = numbers.max(initial=1e-30)
    powers = (numbers / top) ** _SHARPNESS
    total = powers.sum() or 1.0
    return top * total ** (1 / _SHARPNESS), powers / total


@dataclass(frozen=True)
class _WeightNoise:
    """step^2 * sum(cost / output gain^2 * sum(variance * input gain^2)), for one layer."""

    before: Array  # [groups, inputs]
    after: Array  # [groups, outputs]
    powers: Array  # [groups, outputs, inputs]: the weights' magnitudes, to the smoothing power.
    bias_powers: Array  # [groups, outputs]: the same for the weight that would let a bias fit.
    variance: Array
    cost: Array
    per_channel: bool

    @classmethod
    def of(
        cls,
        network: Network,
        layer: FusedLayer,
        linear: Linear,
        channels: Gains,
        statistics: Statistics,
        weight: Gains,
    ) -> _WeightNoise:
        matrix, result, chip = linear.weights.matrix, layer.outputs[0], network.chip
        groups, x = len(matrix), statistics[linear.x]
        sizes = np.abs(matrix).reshape(*matrix.shape[:2], -1, linear.taps).max(axis=3)
        top = float(sizes.max()) or 1.0
        # A bias counts in steps of the input times steps of the weights.
        room = 0.8 * 2.0 ** (chip.bias_bits - 1) / 127 * (x.reach.max() + 1e-9) / 255
        cost = weight[result] * (_active(statistics[result]) if layer.cap else 1)
        levels = 90 if chip.shift_only else 127
        return cls(
            channels[linear.x].reshape(groups, -1),
            channels[result].reshape(groups, -1),
            (sizes.astype(np.float64) / top) ** _SHARPNESS,
            (np.abs(linear.weights.bias).reshape(groups, -1) / (room * top + 1e-20)) ** _SHARPNESS,
            (x.variance + 1e-3 * x.variance.mean()).reshape(groups, -1) * linear.taps,
            cost.reshape(groups, -1) * _WEIGHT_NOISE * (top / levels) ** 2,
            chip.per_channel_weights,
        )

    def pull(self, gain: Array, up: Array, down: Array) -> None:
        """Add how fast this noise falls, and how fast it rises, with each gain's logarithm."""
        before, after = gain[self.before], gain[self.after]
        columns, scales = before**-_SHARPNESS, after**_SHARPNESS
        rows = scales * ((self.powers @ columns[..., None])[..., 0] + self.bias_powers) + 1e-200
        peaks = rows if self.per_channel else rows.sum()
        energies = self.variance * before**2
        energy = energies.sum(axis=1, keepdims=True) + 1e-100
        noises = peaks ** (2 / _SHARPNESS) * self.cost / after**2 * energy
        each_peak = (noises if self.per_channel else noises.sum()) / peaks
        np.add.at(up, self.after, noises)
        np.add.at(down, self.after, each_peak * rows)
        np.add.at(up, self.before, ((each_peak * scales)[:, None] @ self.powers)[:, 0] * columns)
        np.add.at(down, self.before, noises.sum(axis=1, keepdims=True) * energies / energy)


def _minimise(terms: Sequence[_TensorNoise | _WeightNoise], least: Array, most: Array) -> Array:
    """Move each gain towards where the pulls on it balance, in ever smaller steps."""
    gain = np.ones(len(least))
    for stride in np.geomspace(0.25, 0.02, _ROUNDS):
        up, down = np.full(len(gain), 1e-200), np.full(len(gain), 1e-200)
        for term in terms:
            term.pull(gain, up, down)
        move = np.nan_to_num(np.log(up) - np.log(down)) / _SHARPNESS
        gain = np.clip(gain * np.exp(move.clip(-stride, stride)), least, most)
    return np.asarray(gain.astype(np.float32))
