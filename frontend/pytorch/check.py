"""Comparing an export, run in onnxruntime, with PyTorch's own result."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...errors import CheckError
from ...irgraph.query import Array
from ...verify.runtime import CannotRun, open_session, run_session
from ..exports import DiffersError, Result, is_coarse, largest_error, weakness
from .job import ExportJob
from .subject import Subject, tensors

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
    compared: list[Result] = []
    for one, outputs in zip(probes, results):
        nudged = one.nudged[_COARSE_NUDGE if coarse else _FINE_NUDGE]
        if len(outputs) != len(one.expected):
            raise CheckError(
                f"The export of {job.path} has {len(outputs)} outputs, and PyTorch returns "
                f"{len(one.expected)}. Make the model return float tensors only."
            )
        actual = map(np.asarray, outputs)
        compared += map(Result, subject.output_names, actual, one.expected, nudged)
    try:
        worst = largest_error(compared, coarse=coarse)
    except DiffersError as error:
        raise CheckError(
            f"The export of {job.path} differs from PyTorch {error}. Tracing fixes whatever Python"
            " code decides from the data, so remove such branches, and any randomness."
        ) from None
    job.notes.extend(weakness("PyTorch", worst, coarse=coarse))
    return worst
