"""Fitting weights layer by layer, so that each makes up for the errors of those before it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ..irgraph.query import Array, Shape
from ..verify.inputs import Sample
from ..verify.runtime import Data
from .gains import has_channels, scaled_weights
from .linear import Linear, Weights
from .network import FusedLayer, Network, Values
from .rounding import Bounds, WeightGrid, compensated
from .scheme import IntegerWeights, Scheme
from .statistics import Statistics
from .tokens import real_tokens, token_rows

_FEWEST_EXAMPLES, _MOST_EXAMPLES = 2048, 6144  # Places at which a layer is fitted, in all samples.
_LEFT_BY_FITTING = 0.5  # Of the weights' rounding error.
_MOST_TARGETS = 1 << 27  # Numbers that are kept for all layers together.


def round_to_nearest(scheme: Scheme, statistics: Statistics) -> None:
    """Give each integer layer its nearest weights."""
    for layer in scheme.network.layers:
        if layer in scheme.integer and (linear := layer.linear):
            weights = scaled_weights(layer, linear, scheme.gains)
            grid = next(_grids(scheme, layer, linear, weights))
            bounds = _bounds(scheme, statistics, linear, grid, weights.matrix)
            steps = grid.nearest(weights.matrix).clip(*bounds).astype(np.int16)
            _store(scheme, layer, grid, steps, weights.bias)


def round_as_if_fitted(scheme: Scheme, statistics: Statistics) -> None:
    """Give each integer layer weights that err about as much as fitted ones would.

    They are off the grid, and so only good for comparing recipes before a fit is paid for.
    """
    for layer in scheme.network.layers:
        if layer in scheme.integer and (linear := layer.linear):
            weights, x = scaled_weights(layer, linear, scheme.gains), statistics[linear.x]
            grid = next(_grids(scheme, layer, linear, weights))
            exact = weights.matrix / grid.scale
            error = np.float32(_LEFT_BY_FITTING) * (grid.nearest(weights.matrix) - exact)
            bias = weights.bias
            if has_channels(scheme.network, layer):
                means = x.means / x.samples * scheme.gains.get(linear.x, 1.0)
                means = np.repeat(means, linear.taps).astype("f4").reshape(len(exact), -1, 1)
                bias = bias - (error @ means * grid.scale).ravel()
            _store(scheme, layer, grid, exact + error, bias)


def _bounds(
    scheme: Scheme, statistics: Statistics, linear: Linear, grid: WeightGrid, matrix: Array
) -> Bounds:
    variance = statistics[linear.x].variance * scheme.gains.get(linear.x, 1.0) ** 2
    variance = np.repeat(variance, linear.taps).reshape(len(matrix), 1, -1).astype(np.float32)
    return grid.bounds(matrix, variance, scheme.network.chip)


def _grids(
    scheme: Scheme, layer: FusedLayer, linear: Linear, weights: Weights
) -> Iterator[WeightGrid]:
    """The finest grid for the weights under which the bias fits, and then coarser ones."""
    chip, before = scheme.network.chip, scheme.grids[linear.x].scale
    ratio = scheme.grids[layer.outputs[0]].scale / before
    grid = WeightGrid.of(linear, weights.matrix, ratio, chip)
    if not chip.shift_only:  # A channel that training switched off has a bias and no weights.
        needed = np.abs(weights.bias).reshape(grid.scale.size, -1).max(axis=1) / before
        least = needed.reshape(grid.scale.shape) / 2.0 ** (chip.bias_bits - 4)
        grid = replace(grid, scale=np.maximum(grid.scale, least).astype(np.float32))
    while chip.shift_only and grid.scale.item() < 0.75 * ratio:
        if np.abs(weights.bias).max() <= 2 ** (chip.bias_bits - 1) * before * grid.scale.item():
            yield grid
        grid = replace(grid, scale=2 * grid.scale)
    yield grid


def _store(scheme: Scheme, layer: FusedLayer, grid: WeightGrid, steps: Array, bias: Array) -> bool:
    """Returns whether the bias fits."""
    scale = grid.scale.ravel() * np.float32(scheme.grids[layer.inputs[0]].scale)
    most = min(2 ** (scheme.network.chip.bias_bits - 1) - 1, 2**30)
    whole = np.rint(bias / scale.astype(np.float64))
    stored = whole.clip(-most, most).astype(np.int32)
    scheme.weights[layer] = IntegerWeights(grid, steps, stored, scale)
    return bool((stored == whole).all())


@dataclass
class _Target:
    """What the float network's layer gives on the samples, before any activation."""

    mean: Array
    places: list[tuple[Shape, Array]] = field(default_factory=list)  # In each sample's result.
    rows: list[Array] = field(default_factory=list)  # At those places.


class Fitter:
    """Holds what the float network does on some samples, to fit any number of schemes to."""

    def __init__(
        self,
        network: Network,
        statistics: Statistics,
        samples: Iterable[Sample],
        done: Callable[[float], None],
    ) -> None:
        self.statistics = statistics
        self.network, self.samples = network, list(samples)
        self.feeds = list(map(network.feeds, self.samples))
        self.real = list(map(real_tokens, self.samples))
        linears = {layer: layer.linear for layer in network.layers if layer.linear}
        self.targets = {layer: _Target(np.zeros(1)) for layer in linears}
        channels = sum(linear.weights.bias.size for linear in linears.values())
        most = min(_MOST_EXAMPLES, _MOST_TARGETS // max(channels, 1))
        runs = [dict(feeds) for feeds in self.feeds]
        for index, layer in enumerate(network.walk(runs)):
            done(index / len(network.layers))
            if linear := layer.linear:
                wanted = min(max(16 * linear.weights.matrix.shape[2], _FEWEST_EXAMPLES), most)
                self._record(layer, linear, runs, max(wanted // len(runs), 1))
            for values in () if linear else runs:
                values.update(zip(layer.outputs, layer.run(values)))
        self.expected = [network.outputs(values) for values in runs]

    def _record(self, layer: FusedLayer, linear: Linear, runs: list[Values], places: int) -> None:
        stored, target = linear.stored(linear.weights.matrix), self.targets[layer]
        random, bias = np.random.default_rng(0), linear.weights.bias
        for values, real in zip(runs, self.real):
            summed = linear.product(values[linear.x], stored, bias)
            picks = np.arange(summed.size // len(bias))
            if linear.x in self.network.sequences:
                picks = token_rows(picks.reshape(*summed.shape[:-1], 1), real).ravel()
            picks = np.sort(random.choice(picks, min(len(picks), places), replace=False))
            target.places.append((summed.shape, picks))
            target.rows.append(linear.rows(summed, picks))
            target.mean = target.mean + self._mean(linear, summed, real) / len(runs)
            values.update(zip(layer.outputs, layer.run(values, summed)))

    def _mean(self, linear: Linear, summed: Array, real: Array | None) -> Array:
        is_sequence = linear.x in self.network.sequences
        return linear.channel_means(token_rows(summed, real) if is_sequence else summed)

    def _mean_of_all(self, linear: Linear, sums: Iterable[Array]) -> Array:
        return np.asarray(np.mean([self._mean(linear, *x) for x in zip(sums, self.real)], axis=0))

    def fit(
        self, scheme: Scheme, compensate: bool, done: Callable[[float], None]
    ) -> list[list[Data]]:
        """Correct each bias for its layer's mean error and, if asked, compensate the rounding.

        Returns each sample's outputs.
        """
        runs, count = [dict(feeds) for feeds in self.feeds], len(scheme.network.layers)
        for index, layer in enumerate(scheme.network.walk(runs)):
            done(index / count)
            if layer in scheme.integer and layer.linear:
                self._fit(scheme, layer, layer.linear, runs, compensate)
            else:
                scheme.step(layer, runs)
        return [scheme.network.outputs(values) for values in runs]

    def _fit(
        self,
        scheme: Scheme,
        layer: FusedLayer,
        linear: Linear,
        runs: list[Values],
        compensate: bool,
    ) -> None:
        weights, target = scaled_weights(layer, linear, scheme.gains), self.targets[layer]
        gain = scheme.gains.get(layer.outputs[0], np.float32(1))
        inputs = [scheme.arguments(layer, values)[linear.x] for values in runs]
        compensate &= not linear.only_selects and linear.node.op_type != "ConvTranspose"
        if compensate:
            x = np.concatenate([linear.patches(x, *at) for x, at in zip(inputs, target.places)])
            x, y = (_by_group(part, linear) for part in (x, np.concatenate(target.rows) * gain))
        for grid in _grids(scheme, layer, linear, weights):
            bounds, bias = (
                _bounds(scheme, self.statistics, linear, grid, weights.matrix),
                weights.bias,
            )
            if compensate:
                steps = compensated(weights.matrix, grid, bounds, x, y)
            else:
                steps = grid.nearest(weights.matrix).clip(*bounds)
            stored = linear.stored(steps * grid.scale)
            products = [linear.product(each, stored) for each in inputs]
            if compensate:
                bias = target.mean * gain - self._mean_of_all(linear, products)
            elif not linear.only_selects:
                # Only for the weights' own error. Holding a noisy sum to the float mean makes
                # the Relu after it give too much, which grows from layer to layer.
                error = linear.stored(weights.matrix) - stored
                bias = bias + self._mean_of_all(linear, (linear.product(x, error) for x in inputs))
            if _store(scheme, layer, grid, steps.astype(np.int16), bias):
                break
        added = scheme.weights[layer].as_floats().bias + scheme.tie_break(layer)
        for values in runs:
            summed = products.pop(0)
            summed += linear.along_channels(added)
            values.update(scheme.results(layer, {}, summed))


def _by_group(rows: Array, linear: Linear) -> Array:
    """[groups, examples, numbers], less their means, which the bias will see to."""
    rows -= rows.mean(axis=0)
    return rows.reshape(len(rows), len(linear.weights.matrix), -1).swapaxes(0, 1)
