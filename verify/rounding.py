"""What a chip's rounding alone does to a model, worked out in onnxruntime."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ..irgraph.query import Array, static_shape
from .inputs import Sample
from .interpreter import Disturb
from .models import Runnable
from .noise import is_setting, jitter
from .runtime import CannotRun

# Each with the number up to which it holds every whole one.
SHORT_FLOATS = {"fp16": (ir.DataType.FLOAT16, 2048), "bf16": (ir.DataType.BFLOAT16, 256)}
_RUNS = 6
_GELU_PARTS = ("Erf", "Gelu")
_FEW = 8  # A constant this small may be a size or a scale factor, which compilers keep exact.


def to_short(data: Array, precision: str, stretch: float = 1.0) -> Array:
    """Round to a 16-bit grid, stretched a little so that each run rounds in a way of its own.

    What would overflow stays as it is: an overflow on the chip is a wrong result, not noise.
    """
    if data.dtype.kind != "f":
        return data
    with np.errstate(all="ignore"):
        wide = data.astype(np.float32)
        kind, whole = SHORT_FLOATS[precision]
        rounded = (wide * stretch).astype(kind.numpy()).astype(np.float32) / stretch
        exact = ~np.isfinite(rounded) | ((wide == np.rint(wide)) & (np.abs(wide) <= whole))
        return np.asarray(np.where(exact, data, rounded), data.dtype)


def _place_in_map(value: ir.Value, data: Array) -> Array | None:
    """For a DeformConv's offsets: how far each pixel is from the map's centre, as (y, x) pairs.

    A chip rounds the position that it samples, which is far larger than the offset alone.
    """
    uses = [node for node, index in value.uses() if node.op_type == "DeformConv" and index == 2]
    if not uses or data.ndim != 4 or (sizes := static_shape(uses[0].inputs[0])) is None:
        return None
    axes = [np.linspace(-n / 2, n / 2, count) for n, count in zip(sizes[2:], data.shape[2:])]
    pairs = np.stack(np.meshgrid(*axes, indexing="ij")).astype(data.dtype)
    return np.tile(pairs, (data.shape[1] // 2, 1, 1))


def _short(run: int, precision: str) -> Disturb:
    live: set[ir.Value] = set()  # Values that depend on the inputs' data, not only their shapes.

    def disturb(value: ir.Value, data: Array) -> Array:
        node = value.producer()
        if node is None:
            is_live = value.const_value is None
        else:
            is_live = node.op_type not in ("Shape", "Size") and (
                node.op_type in ("If", "Loop") or not live.isdisjoint(node.inputs)
            )
        if is_live:
            live.add(value)
        elif data.size <= _FEW or is_setting(value):
            return data
        origin = _place_in_map(value, data)
        if origin is None:
            return to_short(data, precision, 1 + run / 7)
        return np.asarray(to_short(data + origin, precision, 1 + run / 7) - origin, data.dtype)

    return disturb


def _fp32(run: int) -> Disturb:
    """Besides rounding, BM1684 computes GELU by its tanh formula, which is off by up to 5e-4."""
    moved, held = jitter(run), dict[ir.Value | None, Array]()

    def disturb(value: ir.Value, data: Array) -> Array:
        node = value.producer()
        if node and node.op_type in _GELU_PARTS and node.inputs[0] in held:
            x = held.pop(node.inputs[0])
            u = x if node.op_type == "Erf" else x / 2**0.5
            erf = np.tanh(2 / np.pi**0.5 * (u + 0.08943 * u * u * u))
            data = np.asarray(erf if node.op_type == "Erf" else x * (1 + erf) / 2, data.dtype)
        data = moved(value, data)
        if any(reader.op_type in _GELU_PARTS for reader in value.consumers()):
            held[value] = data
        return data

    return disturb


class RoundedRuns:
    """Runs of the original with every tensor rounded, made when first asked for and then kept."""

    def __init__(self, original: Runnable, samples: Sequence[Sample], precision: str) -> None:
        self._original, self._samples, self._precision = original, samples, precision
        self._runs: list[list[dict[str, Array]]] = []

    def of(self, output: str) -> Iterator[list[Array]]:
        for number in range(_RUNS):
            if number == len(self._runs):
                self._runs.append(self._run(number))
            if self._runs[number]:
                yield [results[output] for results in self._runs[number]]

    def _run(self, number: int) -> list[dict[str, Array]]:
        is_short = self._precision in SHORT_FLOATS
        disturb = _short(number, self._precision) if is_short else _fp32(number)
        try:
            return [self._original.interpret(sample, disturb) for sample in self._samples]
        except CannotRun:
            return []
