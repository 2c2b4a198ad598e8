"""A loaded model with inputs that it accepts: what is exported and checked."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch

from ...errors import InputError, unknown_name
from .job import ExportJob, brief

Shapes = Sequence[tuple[str | None, tuple[int, ...]]]


@dataclass(frozen=True)
class Subject:
    model: Any  # What the exporter is given.
    call: Callable[..., Any]  # Takes the inputs in order.
    inputs: dict[str, Any]  # An example tensor for each.
    output_names: list[str]
    metadata: dict[str, str] = field(default_factory=dict)  # For the ONNX file.


def tensors(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors in a nested result, each with the key that it was stored under, if any."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif is_dataclass(value) and not isinstance(value, Mapping):
        yield from tensors({f.name: getattr(value, f.name) for f in fields(value)})
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors(item, str(key))
    elif isinstance(value, list | tuple):
        for key, item in zip(getattr(value, "_fields", [name] * len(value)), value):
            yield from tensors(item, key)


def output_names(result: Any, inputs: Sequence[str], job: ExportJob) -> list[str]:
    names = [name for name, _ in tensors(result)]
    if not names:
        raise InputError(
            f"The model in {job.path} returns {type(result).__name__}, with no tensor in it. "
            "Wrap it in a module that returns tensors, and give that with --factory."
        )
    if all(names) and len({*names, *inputs}) == len(names) + len(inputs):
        return names
    stem = "result" if any(name.startswith("output") for name in inputs) else "output"
    return [f"{stem}{index}" for index in range(len(names))]


def example(shape: Sequence[int], dtype: Any) -> Any:
    if dtype.is_floating_point:
        return torch.rand(tuple(shape)).to(dtype)
    return torch.ones(tuple(shape), dtype=dtype)  # Valid as an index and as a mask.


def _parameters(model: Any) -> list[tuple[str, bool]] | None:
    """The names that forward takes and whether each is required. None if it takes any number."""
    if isinstance(model, torch.jit.ScriptModule):
        return [(a.name, not a.has_default_value()) for a in model.forward.schema.arguments[1:]]
    found = inspect.signature(model.forward).parameters.values()
    named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not named and found:
        return None
    return [(p.name, p.default is p.empty) for p in named]


def _bind(model: Any, shapes: Shapes, job: ExportJob) -> list[tuple[str, str, tuple[int, ...]]]:
    """For each input in forward's order: its parameter, its name in ONNX, and its shape."""
    parameters = _parameters(model) or [(f"input{i}", True) for i in range(len(shapes))]
    known = [name for name, _ in parameters]
    given = [name for name, _ in shapes if name]
    if len(set(given)) < len(given):
        raise InputError("--input-shape names an input twice. Give each input one shape.")
    # ONNX names are ours to choose, so names that forward does not have just label the inputs.
    by_name = {name: shape for name, shape in shapes if name and set(given) & set(known)}
    if stranger := next((name for name in by_name if name not in known), None):
        raise unknown_name("input", stranger, known)
    rest = [(name, shape) for name, shape in shapes if name not in by_name]
    bound, lacking = [], False
    for parameter, required in parameters:
        if parameter in by_name:
            bound.append((parameter, parameter, by_name[parameter]))
        elif rest:
            name, shape = rest.pop(0)
            bound.append((parameter, name or parameter, shape))
        else:
            lacking |= required
    if rest or lacking:
        raise InputError(
            f"The model in {job.path} takes the inputs {', '.join(known) or '(none)'}, but "
            f"--input-shape gives {len(shapes)}. Give one --input-shape for each input."
        )
    return bound


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes tensors in order and returns a flat tuple, which is all that exporters promise."""

    def __init__(self, model: Any, keywords: list[str], select: Callable[[Any], Any]) -> None:
        super().__init__()
        self.model, self.keywords, self.select = model, keywords, select
        self.training = False

    def nested(self, *inputs: Any) -> Any:
        if self.keywords:
            return self.select(self.model(**dict(zip(self.keywords, inputs))))
        return self.select(self.model(*inputs))

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(tensor for _, tensor in tensors(self.nested(*inputs)))


def of_module(
    model: Any, shapes: Shapes, job: ExportJob, select: Callable[[Any], Any] = lambda result: result
) -> Subject:
    """Find input types that a module or a TorchScript model runs on."""
    bound = _bind(model, shapes, job)
    parameters = [parameter for parameter, _, _ in bound]
    leading = [name for name, _ in _parameters(model) or []][: len(bound)]
    skips = bool(leading) and parameters != leading
    flat = _Flat(model, parameters if skips else [], select)
    # The file does not record types. Try floats, then indices for the inputs of low rank.
    guesses = [
        tuple(torch.int64 if len(shape) <= rank else torch.float32 for _, _, shape in bound)
        for rank in (-1, 1, 2, 3)
    ]
    errors = []
    for dtypes in dict.fromkeys(guesses):
        inputs = {name: example(shape, dtype) for (_, name, shape), dtype in zip(bound, dtypes)}
        try:
            result = flat.nested(*(tensor.clone() for tensor in inputs.values()))
        except Exception as error:
            errors.append(error)
            continue
        if indices := [name for name, tensor in inputs.items() if tensor.dtype == torch.int64]:
            job.notes.append(f"The model does not run on floats, so int64: {', '.join(indices)}.")
        names = output_names(result, list(inputs), job)
        exported = flat
        if isinstance(model, torch.jit.ScriptModule):
            # The exporter takes no dict, and no Python module around a scripted one.
            examples = tuple(tensor.clone() for tensor in inputs.values())
            is_plain = torch.is_tensor(result) and not skips
            exported = model if is_plain else torch.jit.trace(flat, examples, check_trace=False)
        return Subject(exported, flat, inputs, names)
    listed = ", ".join(f"{name} {list(shape)}" for _, name, shape in bound)
    raise InputError(
        f"The model in {job.path} does not run on {listed}: {brief(errors[0])}. "
        "Give the shape that it was trained on with --input-shape."
    )
