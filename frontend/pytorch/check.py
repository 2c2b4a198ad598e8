"""Comparing an export, run in onnxruntime, with PyTorch's own result."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from ...errors import CheckError
from ...irgraph.query import Array
from ...verify import metric
from ...verify.agreement import distance
from ...verify.metric import Finding
from ...verify.runtime import CannotRun, open_session, run_session
from .job import ExportJob
from .subject import Subject, tensors

COARSE_TOLERANCE = 0.02  # Of an output's largest value, in a quantised or half-precision model.
_MASK = 1e30  # Masks hold values such as -3.4e38, which say nothing about scale.
_COARSE_NUDGE, _FINE_NUDGE = 2e-3, 1e-6


@dataclass(frozen=True)
class Probe:
    inputs: dict[str, Array]
    expected: list[Array]
    # PyTorch's results with the inputs moved by a rounding error: how far it agrees with itself.
    nudged: dict[float, list[Array]]


def _array(tensor: Any) -> Array:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach()
    return np.array((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy())


def probe(subject: Subject) -> list[Probe]:
    """Run PyTorch on inputs other than the traced ones, so that a baked-in value shows."""

    def run(inputs: list[Any], nudge: float) -> list[Array]:
        moved = [x.clone() for x in inputs]  # Models may write to their inputs.
        for x in moved:
            if x.is_floating_point():
                x *= 1 + nudge * torch.randn(x.shape)
        return [_array(tensor) for _, tensor in tensors(subject.call(*moved))]

    probes: list[Probe] = []
    for draw in (torch.rand, torch.randn):
        inputs = [_draw(example, draw) for example in subject.inputs.values()]
        try:
            expected = run(inputs, 0)
            nudged = {nudge: run(inputs, nudge) for nudge in (_FINE_NUDGE, _COARSE_NUDGE)}
        except Exception:
            if not probes:
                raise
            continue  # The model refuses negative values or other indices.
        probes.append(Probe(dict(zip(subject.inputs, map(_array, inputs))), expected, nudged))
    return probes


def _draw(example: Any, draw: Any) -> Any:
    if example.is_floating_point():
        return draw(example.shape).to(example.dtype)
    if draw is torch.rand or example.numel() < 2:
        return example
    varied = example.flatten().clone()
    varied[1::2] = 0
    return varied.reshape(example.shape)


def judge(name: str, actual: Array, expected: Array, nudged: Array, *, coarse: bool) -> Finding:
    """Compare one output, allowing for how far PyTorch agrees with itself."""
    actual, expected = (np.atleast_1d(x).astype(np.float64) for x in (actual, expected))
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

    least = 1e-6 * min(largest, 1.0)
    return metric.compare(name, expected, actual, metric.MODEL_TOLERANCE, noisy, least)


def is_coarse(path: Path) -> bool:
    """Whether the model is quantised or in half precision."""
    graph = onnx.load(path, load_external_data=False).graph
    halves = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
    return any(node.op_type.endswith("QuantizeLinear") for node in graph.node) or any(
        weight.data_type in halves for weight in graph.initializer
    )


def compare(path: Path, subject: Subject, probes: list[Probe], job: ExportJob) -> float:
    """The largest relative L2 error. Raises CheckError if rounding cannot explain it."""
    coarse = is_coarse(path)
    try:
        session = open_session(str(path), threads=0)
        names = [value.name for value in session.get_inputs()]
        results = [run_session(session, {name: p.inputs[name] for name in names}) for p in probes]
    except CannotRun as error:
        raise CheckError(
            f"PyTorch exported {job.path}, but onnxruntime cannot run the export: {error}. "
            "Replace that operation in the model's code, or try another PyTorch version."
        ) from None
    if unused := [name for name in subject.inputs if name not in names]:
        job.notes.append(f"PyTorch left out the unused inputs: {', '.join(unused)}.")
    worst = 0.0
    for one, outputs in zip(probes, results):
        nudged = one.nudged[_COARSE_NUDGE if coarse else _FINE_NUDGE]
        if len(outputs) != len(one.expected):
            raise CheckError(
                f"The export of {job.path} has {len(outputs)} outputs, and PyTorch returns "
                f"{len(one.expected)}. Make the model return float tensors only."
            )
        for name, actual, expected, moved in zip(
            subject.output_names, outputs, one.expected, nudged
        ):
            found = judge(name, np.asarray(actual), expected, moved, coarse=coarse)
            if not found.agrees:
                raise CheckError(
                    f"The export of {job.path} differs from PyTorch at {name!r}: {found.detail}."
                    " Tracing fixes whatever Python code decides from the data, so remove such"
                    " branches, and any randomness."
                )
            worst = max(worst, distance([expected], [np.reshape(actual, expected.shape)]).error)
    if worst > (0.1 if coarse else 1e-2):
        job.notes.append(
            f"The check against PyTorch is weak: the export differs by {worst:.2g} of the output, "
            "but a rounding error in the input moves PyTorch's own result about as far."
        )
    return worst
