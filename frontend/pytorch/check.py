"""Comparing an export, run in onnxruntime, with PyTorch's own result."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray

from ...errors import CheckError
from .job import Job, brief
from .subject import Subject, tensors

Array = NDArray[Any]

TOLERANCE = 1e-4  # Of a channel's largest value, in float32.
COARSE_TOLERANCE = 0.02  # Of an output's largest value, in a quantised or half-precision model.
_SENTINEL = 1e30  # Masks hold values such as -3.4e38, which say nothing about scale.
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


def _channel_maximum(values: Array) -> Array:
    """For each element, the largest value in its channel, whichever axis holds the channels."""
    result = np.full(values.shape, values.max(initial=0.0))
    for axis, size in enumerate(values.shape):
        if size > 1 and values.size >= 16 * size:
            others = tuple(a for a in range(values.ndim) if a != axis)
            result = np.minimum(result, values.max(axis=others, keepdims=True))
    return result


def _gap(a: Array, b: Array) -> Array:
    with np.errstate(invalid="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0.0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def judge(actual: Array, expected: Array, nudged: Array, *, coarse: bool) -> tuple[float, bool]:
    """The error relative to the largest value, and whether rounding can explain it."""
    if actual.shape != expected.shape:
        return np.inf, False
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    size = np.where(np.abs(expected) < _SENTINEL, np.abs(expected), 0.0)
    largest = float(size.max(initial=0.0))
    noise = np.zeros(expected.shape)
    if nudged.shape == expected.shape:
        noise = np.nan_to_num(_gap(nudged.astype(np.float64), expected), posinf=0.0)
    if coarse:
        # Two correct quantised runs may land one step apart.
        step = np.diff(np.unique(size)).min(initial=0.05 * largest)
        bound = COARSE_TOLERANCE * largest + step + 2 * noise.max(initial=0.0)
    else:
        bound = TOLERANCE * _channel_maximum(size) + 8 * _channel_maximum(noise)
        bound = bound + 1e-6 * min(largest, 1.0)
    gap = _gap(actual, expected)
    return float(gap.max(initial=0.0)) / (largest or 1.0), bool((gap <= bound).all())


def is_coarse(path: Path) -> bool:
    """Whether the model is quantised or in half precision."""
    graph = onnx.load(path, load_external_data=False).graph
    halves = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
    return any(node.op_type.endswith("QuantizeLinear") for node in graph.node) or any(
        weight.data_type in halves for weight in graph.initializer
    )


def compare(path: Path, subject: Subject, probes: list[Probe], job: Job) -> float:
    """The largest relative error. Raises CheckError if rounding cannot explain it."""
    coarse = is_coarse(path)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        names = [value.name for value in session.get_inputs()]
        results = [session.run(None, {name: p.inputs[name] for name in names}) for p in probes]
    except Exception as error:
        raise CheckError(
            f"PyTorch exported {job.path}, but onnxruntime cannot run the export: {brief(error)}. "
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
            error_size, agrees = judge(np.asarray(actual), expected, moved, coarse=coarse)
            if not agrees:
                raise CheckError(
                    f"The export of {job.path} differs from PyTorch at {name!r}, by "
                    f"{error_size:.2g} of its largest value. Tracing fixes whatever Python code "
                    "decides from the data, so remove such branches, and any randomness."
                )
            worst = max(worst, error_size)
    if worst > (0.1 if coarse else 1e-2):
        job.notes.append(
            f"The check against PyTorch is weak: the export differs by {worst:.2g} of the output, "
            "but a rounding error in the input moves PyTorch's own result about as far."
        )
    return worst
