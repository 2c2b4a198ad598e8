"""Comparing a conversion, run in onnxruntime, with the framework that it came from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from ..irgraph.query import Array
from ..verify import metric
from ..verify.agreement import distance
from ..verify.metric import Finding

COARSE_TOLERANCE = 0.02  # Of an output's largest value, in a quantised or half-precision model.
_MASK = 1e30  # Masks hold values such as -3.4e38, which say nothing about scale.


class DiffersError(Exception):
    """Says at which output, and by how much."""


@dataclass(frozen=True)
class Result:
    """One output, on one input."""

    name: str
    actual: Array
    expected: Array
    # With the inputs moved by a rounding error: how far the framework agrees with itself.
    nudged: Array
    floor: float = 0  # A difference that is allowed however small the output is.


def _judge(result: Result, *, coarse: bool) -> Finding:
    """Compare one output, allowing for how far the framework agrees with itself."""
    name, nudged = result.name, result.nudged
    actual, expected = (np.atleast_1d(x).astype(float) for x in (result.actual, result.expected))
    size = np.where(np.abs(expected) < _MASK, np.abs(expected), 0.0)
    largest, noise = float(size.max(initial=0.0)), np.zeros(expected.shape)
    if nudged.size == expected.size:
        with np.errstate(invalid="ignore"):
            noise = np.nan_to_num(np.abs(nudged.reshape(expected.shape) - expected), posinf=0.0)
    if coarse:
        # Two correct quantised runs may land one step apart.
        step = np.diff(np.unique(size)).min(initial=0.05 * largest)
        least = COARSE_TOLERANCE * largest + step + 2 * noise.max(initial=0.0)
        return metric.compare(name, expected, actual, COARSE_TOLERANCE, resolution=least)

    def noisy() -> Iterator[Array]:
        yield expected + metric.local_scale(noise)  # One run says little of a single element.

    least = max(1e-6 * min(largest, 1.0), result.floor)
    return metric.compare(name, expected, actual, metric.MODEL_TOLERANCE, noisy, least)


def is_coarse(path: Path) -> bool:
    """Whether the model is quantised or in half precision."""
    graph = onnx.load(path, load_external_data=False).graph
    halves = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
    return any(node.op_type.endswith("QuantizeLinear") for node in graph.node) or any(
        weight.data_type in halves for weight in graph.initializer
    )


def largest_error(results: Sequence[Result], *, coarse: bool) -> float:
    """The largest relative L2 error. Raises DiffersError if rounding cannot explain it."""
    worst = 0.0
    for each in results:
        found = _judge(each, coarse=coarse)
        if not found.agrees:
            raise DiffersError(f"at {each.name!r}: {found.detail}")
        if np.abs(each.expected.astype(float)).max(initial=0) >= 1000 * each.floor:
            actual = np.reshape(each.actual, each.expected.shape)
            worst = max(worst, distance([each.expected], [actual]).error)
    return worst


def weakness(framework: str, error: float, *, coarse: bool) -> list[str]:
    """A note for the user, if the comparison passed only because the model is so sensitive."""
    if error <= (0.1 if coarse else 1e-2):
        return []
    return [
        f"The check against {framework} is weak: the export differs by {error:.2g} of the output, "
        f"but a rounding error in the input moves {framework}'s own result about as far."
    ]
