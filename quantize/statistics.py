"""What the float network's tensors hold, gathered one sample at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..irgraph.query import Array
from ..verify.inputs import Sample
from .grid import Span
from .network import Network, is_real
from .tokens import real_tokens, token_rows

_BINS = 1024
_MOST_COUNTED = 1 << 14  # Of one tensor in one sample.


@dataclass
class Channels:
    """One tensor's numbers, for each channel. Lows and highs hold zero."""

    shape: tuple[int, ...]
    low: Array
    high: Array
    # These five are sums over the samples.
    peaks: Array
    means: Array
    squares: Array
    nonzero: Array
    log_peak: Array  # The logarithm of the whole tensor's peak, and its square.
    samples: int = 1

    @classmethod
    def of(cls, data: Array) -> Channels:
        """The statistics of one sample."""
        count = data.shape[1] if data.ndim > 1 else 1
        rows = np.moveaxis(data, 1, 0) if data.ndim > 1 else data
        rows = rows.reshape(count, data.size // max(count, 1))
        low, high = rows.min(axis=1, initial=0), rows.max(axis=1, initial=0)
        some = rows[:, :: 1 if rows.shape[1] < 512 else 11]
        size = max(some.shape[1], 1)
        with np.errstate(all="ignore"):
            sums = some.sum(axis=1), np.einsum("ij,ij->i", some, some), (some != 0).sum(axis=1)
        means, squares, nonzero = (total.astype(np.float64) / size for total in sums)
        peaks = np.maximum(high, -low)
        log_peak = np.log(np.nan_to_num(peaks.max(initial=1e-9))).astype(np.float64) ** [1, 2]
        return cls(data.shape, low, high, peaks, means, squares, nonzero, log_peak)

    def merge(self, other: Channels) -> None:
        """Take in another sample."""
        if other.low.shape != self.low.shape:  # Its shape depends on the data, so it stays float.
            self.high = self.high + np.inf
            return
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        self.peaks, self.means = self.peaks + other.peaks, self.means + other.means
        self.squares, self.nonzero = self.squares + other.squares, self.nonzero + other.nonzero
        self.log_peak, self.samples = self.log_peak + other.log_peak, self.samples + other.samples

    @property
    def is_finite(self) -> bool:
        """Whether a grid can cover it. Numbers past FP16's are masks, and count as infinite."""
        return bool((self.reach < 1e5).all())

    @property
    def reach(self) -> Array:
        """The greatest magnitude in each channel."""
        return np.maximum(self.high, -self.low).astype(np.float64)

    @property
    def variance(self) -> Array:
        """Of each channel."""
        return np.maximum(self.squares / self.samples - (self.means / self.samples) ** 2, 0)

    @property
    def swing(self) -> float:
        """The standard deviation, from sample to sample, of the logarithm of the peak."""
        mean, square = self.log_peak / self.samples
        return float(np.sqrt(np.clip(square - mean**2, 0, 0.25)))

    def span(self, gain: Array | float = 1.0) -> Span:
        """The least and the greatest number, once each channel is multiplied by its gain."""
        return float((self.low * gain).min(initial=0)), float((self.high * gain).max(initial=0))


Statistics = dict[ir.Value, Channels]


def tensors_of(network: Network, sample: Sample) -> Iterator[tuple[ir.Value, Array]]:
    """Run the float network, and give each tensor as it is computed, with channels on axis 1."""
    values, real = network.feeds(sample), real_tokens(sample)

    def view(value: ir.Value) -> tuple[ir.Value, Array]:
        data = values[value]
        return value, token_rows(data, real) if value in network.sequences else data

    yield from map(view, filter(is_real, network.graph.inputs))
    for layer in network.walk([values]):
        values.update(zip(layer.outputs, layer.run(values)))
        yield from map(view, filter(is_real, layer.outputs))


def observe(network: Network, samples: Iterable[Sample]) -> Statistics:
    """The statistics of every float tensor."""
    found: Statistics = {}
    for sample in samples:
        for value, data in tensors_of(network, sample):
            if value in found:
                found[value].merge(Channels.of(data))
            else:
                found[value] = Channels.of(data)
    return found


def along_axis_1(gain: Array, rank: int) -> Array:
    """Gains in single precision, shaped to multiply a tensor of this rank."""
    return gain.astype(np.float32).reshape(-1, *[1] * (rank - 2))


@dataclass(frozen=True)
class Histogram:
    """How often a tensor's numbers lie near each of `centres`."""

    centres: Array
    counts: Array


def histograms(
    network: Network,
    samples: Iterable[Sample],
    statistics: Statistics,
    gains: Mapping[ir.Value, Array],
) -> dict[ir.Value, Histogram]:
    """The distribution of each finite tensor, with its channels multiplied by their gains."""
    spans = {v: s.span(gains.get(v, 1.0)) for v, s in statistics.items() if s.is_finite}
    spans = {value: (low, high) for value, (low, high) in spans.items() if high > low}
    counts = {value: np.zeros(_BINS) for value in spans}
    for sample in samples:
        for value, data in tensors_of(network, sample):
            if value in spans:
                gained = data * along_axis_1(gains[value], data.ndim) if value in gains else data
                counts[value] += _count(gained.ravel(), spans[value])
    edges = {value: np.linspace(*span, _BINS + 1) for value, span in spans.items()}
    return {v: Histogram((e[1:] + e[:-1]) / 2, counts[v]) for v, e in edges.items()}


def _count(numbers: Array, span: Span) -> Array:
    """All of the tails, on which clipping turns, and a share of the bulk. Zeros are exact."""
    low, high = span
    stride = numbers.size // _MOST_COUNTED | 1
    edge = max(high, -low) / 4
    bulk = numbers[::stride]
    bulk = bulk[(np.abs(bulk) <= edge) & (bulk != 0)]
    tails = np.compress((np.abs(numbers) if low < -edge else numbers) > edge, numbers)
    total = np.zeros(_BINS)
    for part, weight in ((tails, 1), (bulk, stride)):
        bins = ((part - low) * (_BINS / (high - low))).astype(np.intp).clip(0, _BINS - 1)
        total += weight * np.bincount(bins, minlength=_BINS)
    return total
