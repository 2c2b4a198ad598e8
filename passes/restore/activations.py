"""Activations that exporters spell out. Each is told by what it computes, however it is spelled."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...irgraph.patterns import gelu_around
from ...irgraph.query import Array, dtype, rank
from ...irgraph.steps import require_free_rounding
from ...rewrite.rule import Builder, Replacement, rule
from ..decompose.activations import erf_gelu
from ..limits.arithmetic import softplus_only_in_mish
from .curves import ELEMENTWISE, Curve, elu, erf, sigmoid

_FAR = 1e39  # Past every float32, so that only an unbounded curve gets there.
_STEP = 2.0**-10


@dataclass(frozen=True)
class _Guess:
    """An activation whose settings were read off a curve, and which may or may not be it."""

    operators: tuple[str, ...]  # One for each node that `build` adds.
    function: Callable[[Array], Array]
    build: Callable[[], ir.Value]
    gain: float = 1.0  # What its result is then multiplied by.


def _rectifier(curve: Curve, new: Builder) -> Iterator[_Guess]:
    x, gain = curve.x, float(curve.at(1)[0])
    slopes = -curve.at(-1) / gain

    def function(v: Array) -> Array:
        return np.where(v > 0, v, slopes * v)

    if not slopes.any():
        yield _Guess(("Relu",), function, lambda: new.op("Relu", x), gain)
    elif np.ptp(slopes) == 0:
        yield _Guess(
            ("LeakyRelu",), function, lambda: new.op("LeakyRelu", x, alpha=slopes[0]), gain
        )
    else:
        stored = slopes.astype(dtype(x)).reshape(-1, *[1] * (rank(x) - 2))
        yield _Guess(("PRelu",), function, lambda: new.op("PRelu", x, stored), gain)


def _ramps(curve: Curve, new: Builder) -> Iterator[_Guess]:
    x = curve.x
    low, before, beta, after, high = (curve.at(v)[0] for v in (-_FAR, -_STEP, 0, _STEP, _FAR))
    if max(-low, high) < _FAR:
        yield _Guess(
            ("Clip",), lambda v: np.clip(v, low, high), lambda: new.op("Clip", x, min=low, max=high)
        )
    alpha = (after - before) / (2 * _STEP)
    yield _Guess(
        ("HardSigmoid",),
        lambda v: np.clip(alpha * v + beta, 0, 1),
        lambda: new.op("HardSigmoid", x, alpha=alpha, beta=beta),
    )


def _smooth(curve: Curve, new: Builder) -> Iterator[_Guess]:
    x, gain = curve.x, float(curve.at(1)[0])
    alpha = float(-curve.at(-80)[0] / gain)
    yield _Guess(("Elu",), lambda v: elu(v, alpha), lambda: new.op("Elu", x, alpha=alpha), gain)
    yield _Guess(("Sigmoid",), sigmoid, lambda: new.op("Sigmoid", x))
    yield _Guess(("Tanh",), np.tanh, lambda: new.op("Tanh", x))
    if not new.target.has(softplus_only_in_mish):
        yield _Guess(("Softplus",), lambda v: np.logaddexp(0, v), lambda: new.op("Softplus", x))
    yield _Guess(
        ("Sigmoid", "Mul"), lambda v: v * sigmoid(v), lambda: new.op("Mul", x, new.op("Sigmoid", x))
    )


def _is_hidden_gelu(curve: Curve) -> bool:
    """Whether it is a Gelu in a spelling that no compiler knows, as by JAX's erfc."""
    erfs = [node for node in curve.nodes if node.op_type == "Erf"]
    if len(erfs) != 1 or gelu_around(erfs[0]) is not None:
        return False
    return curve.equals(lambda v: v * (1 + erf(v / math.sqrt(2))) / 2)


def _shorter(curve: Curve, new: Builder) -> ir.Value | None:
    for guess in (*_rectifier(curve, new), *_ramps(curve, new), *_smooth(curve, new)):
        is_scaled = not math.isclose(guess.gain, 1, rel_tol=1e-7)
        is_shorter = len(guess.operators) + is_scaled < max(len(curve.nodes), 2)
        is_usable = is_shorter and all(map(new.target.runs_on_npu, guess.operators))
        if is_usable and 0 < abs(guess.gain) < _FAR and curve.equals(guess.function, guess.gain):
            return new.op("Mul", guess.build(), guess.gain) if is_scaled else guess.build()
    return erf_gelu(curve.x, new) if _is_hidden_gelu(curve) else None


@rule(*ELEMENTWISE)
def restore_activation(node: ir.Node, new: Builder) -> Replacement:
    """Write a chain that computes PRelu, Clip, HardSigmoid, Elu, Swish or the like as that."""
    for curve in reversed(list(Curve.ending_at(node))):
        with np.errstate(all="ignore"):
            restored = _shorter(curve, new)
        if restored is not None:
            require_free_rounding(node.outputs[0])
            return restored
    return None
