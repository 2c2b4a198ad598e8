"""Gains that quieten a few loud channels where a product over tokens meets layers in floats.

Transformers park values in a channel or two that are hundreds of times the rest. The product's
weights take one side of such a gain. A norm takes the other for free, and any other layer by a Mul.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..irgraph.kinds import MOVES
from ..irgraph.query import Array, is_constant, is_op, operands, subgraphs
from .gains import Gains
from .network import FusedLayer, Network
from .statistics import Channels, Statistics

_QUIET_SHARE = 0.9  # Of the channels. They keep their size: a rare peak would clip any that grew.
_CAPS_TRIED = 10
_WORTH_A_FREE_GAIN = 1.3
_WEIGHT_NOISE = 0.5  # The share of it that compensated rounding leaves.


def needs_muls(network: Network, layer: FusedLayer) -> bool:
    """Whether the layer computes on true values, and so has no gains but those it is given."""
    return layer.head in network.among_tokens and not layer.linear and not layer.has_integer_form


def takes_gain(layer: FusedLayer) -> bool:
    """Whether the layer is a norm whose stored factors can hold a gain for each channel."""
    if not is_op(layer.head, "LayerNormalization") or len(layer.outputs) > 1:
        return False
    return all(map(is_constant, operands(layer.head)[1:]))


def can_smooth(network: Network, value: ir.Value) -> bool:
    """Whether the tensor lies between a product and float layers, which can all undo a gain."""
    maker = network.maker.get(value)
    if maker is None or value.is_graph_output() or maker.cap not in (None, np.inf):
        return False
    ends = (maker, *network.readers[value])
    products = [x for x in ends if x.linear and not x.linear.window and x.has_integer_form]
    others = [x for x in ends if x not in products]
    can_undo = all(needs_muls(network, x) and not subgraphs(x.head) for x in others)
    return bool(products and others) and can_undo


def count_muls(network: Network, value: ir.Value) -> int:
    """The layers that a gain on this tensor adds."""
    maker = network.maker[value]
    is_applied = needs_muls(network, maker) and not takes_gain(maker)
    return is_applied + any(needs_muls(network, reader) for reader in network.readers[value])


class Smoother:
    """The best gain for each tensor that can have one, and the factor by which its noise falls."""

    def __init__(self, network: Network, statistics: Statistics) -> None:
        self.network, self.offers = network, dict[ir.Value, tuple[Array, float]]()
        for value in network.tensors:
            channels = statistics[value]
            # A Mul on the way into attention would keep the compiler's Transposes from cancelling.
            is_moved = any(is_op(x.head, *MOVES) for x in network.readers[value])
            is_usable = channels.is_finite and channels.reach.any() and not is_moved
            if is_usable and can_smooth(network, value):
                read = [x.linear.weights.matrix[0] for x in network.readers[value] if x.linear]
                self.offers[value] = _best_gain(channels, np.abs(np.vstack(read)) if read else None)

    def gains(self, worth: float | None, integer: set[FusedLayer]) -> Gains:
        """Those that are free, and those that cut their tensor's noise `worth` times."""
        network, found = self.network, {}
        for value, (gain, cut) in self.offers.items() if worth else ():
            is_rounded = not integer.isdisjoint((network.maker[value], *network.readers[value]))
            least = worth if worth and count_muls(network, value) else _WORTH_A_FREE_GAIN
            if is_rounded and cut >= least:
                found[value] = gain
        return found


def _best_gain(channels: Channels, weights: Array | None) -> tuple[Array, float]:
    """`weights` has the magnitudes of those that read the tensor, as [outputs, channels]."""
    reach = channels.reach.clip(1e-30)
    felt = 1.0 if weights is None else np.square(weights).sum(axis=0)

    def noise(gain: Array) -> float:
        low, high = channels.span(gain)
        total = ((high - low) / 255) ** 2 * np.sum(felt / gain**2)
        if weights is not None:
            steps = (weights / gain).max(axis=1) / 127
            total += _WEIGHT_NOISE * np.sum(steps**2) * np.sum(channels.variance * gain**2)
        return float(total) + 1e-300

    quiet = max(np.quantile(reach, _QUIET_SHARE), reach.max() / 1024)
    caps = np.geomspace(reach.max(), quiet, _CAPS_TRIED)
    gains = [np.minimum(cap / reach, 1).astype(np.float32) for cap in caps]
    noises = list(map(noise, gains))
    # A milder gain is safer on new samples, and nearly as good.
    index = next(i for i, each in enumerate(noises) if each <= 1.1 * min(noises))
    return gains[index], noises[0] / noises[index]
