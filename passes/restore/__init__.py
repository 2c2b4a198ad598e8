"""Rules that put together again what TensorFlow, Keras, Paddle and JAX export in pieces."""

from __future__ import annotations

from ...rewrite.rule import Pass
from . import activations, bias, layouts, statistics

PASS = Pass(
    "restore-layers",
    "Write spelled-out activations, norms and Softmax as layers, and drop needless Transposes.",
    [
        activations.restore_activation,
        statistics.restore_norm,
        statistics.restore_softmax,
        bias.restore_quantised_bias,
        layouts.cancel_transposes,
        layouts.turn_picture_first,
    ],
    stays=False,
)
