"""The flags that a model's own files give, where the caller gave none."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from ..frontend.images import Preparation
from ..frontend.normalization import InputSpec, takes_pixels
from ..frontend.samples import Dataset
from ..frontend.usage import Usage
from ..irgraph.query import is_op
from ..report.record import warning
from .baseline import input_specs
from .options import InputOptions, Options
from .reading import preparation_of

Given = TypeVar("Given", bound=InputOptions)


def with_defaults(
    options: Given, usage: Usage | None, graph: ir.Graph, read: Callable[[Preparation], Dataset]
) -> tuple[Given, Dataset, list[str]]:
    """The options with the model's own preparation, the samples as they read them, and notes."""
    pictures = [spec for spec in input_specs(graph) if spec.image_axis]
    only_rewrites = isinstance(options, Options) and not (options.data or options.compile)
    if usage is None or len(pictures) != 1 or only_rewrites:
        return options, read(preparation_of(options)), []
    (spec,) = pictures
    taken = _resizing(options, usage, spec)
    data = read(preparation_of(replace(options, **taken)))
    obstacle = _against_statistics(options, usage, spec, graph, data)
    if not (obstacle or options.mean or options.std):
        taken = _statistics(usage, spec) | taken
    notes = [f"Taken from {usage.source}: {_as_flags(taken)}."] if taken else []
    notes += [obstacle] if obstacle else []
    is_settled = options.resize and (options.mean or options.std)
    if usage.doubt and not is_settled:
        notes.append(warning(f"npuopt does not follow all of {usage.source}. {usage.doubt}"))
    return replace(options, **taken), data, notes


def _resizing(options: InputOptions, usage: Usage, spec: InputSpec) -> dict[str, Any]:
    found: dict[str, Any] = {"channel_order": usage.channel_order}
    if (options.resize or "").lower() in ("", usage.resize):
        sides = spec.shape[2:] if spec.image_axis == 1 else spec.shape[1:3]
        crop_from = round(min(sides) * usage.crop_ratio) if usage.crop_ratio > 1 else None
        found |= {"resize": usage.resize, "crop_from": crop_from}
        found |= {"interpolation": usage.interpolation}
    return {name: x for name, x in found.items() if x and getattr(options, name) is None}


def _statistics(usage: Usage, spec: InputSpec) -> dict[str, Any]:
    """An input of integers takes the pixels as they are."""
    if np.dtype(spec.dtype).kind != "f":
        return {}
    found = {"mean": (usage.mean, 0), "std": (usage.std, 1)}
    return {
        name: numbers[:1] if len(set(numbers)) == 1 else numbers
        for name, (numbers, neutral) in found.items()
        if set(numbers) - {neutral}
    }


def _against_statistics(
    options: InputOptions, usage: Usage, spec: InputSpec, graph: ir.Graph, data: Dataset
) -> str | None:
    """A note on why the model's own mean and std are not applied, if they are not."""
    if not (own := _statistics(usage, spec)):
        return None
    said = f"{_as_flags(own)} of {usage.source}"
    if options.mean or options.std:
        pairs = ((options.mean or 0, usage.mean or 0), (options.std or 1, usage.std or 1))
        is_same = all(_are_close(*pair) for pair in pairs)
        return None if is_same else f"Your --mean and --std take the place of {said}."
    if len(data.samples) and not (data.has_pictures or takes_pixels(spec, data.samples)):
        return f"--data holds no pixels from 0 to 255, so {said} is left to your program."
    (value,) = (each for each in graph.inputs if each.name == spec.name)
    if not usage.is_of_this_graph and any(map(_scales, _first_readers(value))):
        return warning(f"the graph scales its input itself, so {said} is not applied.")
    if spec.image_axis and max(map(len, own.values())) not in (1, spec.shape[spec.image_axis]):
        return warning(f"{said} does not fit the input {spec}. Give --mean and --std.")
    return None


def _are_close(first: Any, second: Any) -> bool:
    fits = np.size(first) == np.size(second) or 1 in (np.size(first), np.size(second))
    return fits and bool(np.allclose(first, second, rtol=0.01))


def _first_readers(value: ir.Value) -> Iterator[ir.Node]:
    for node in value.consumers():
        if is_op(node, "Transpose", "Cast", "Identity", "Resize", "Pad", "Gather"):
            yield from _first_readers(node.outputs[0])
        else:
            yield node


def _scales(node: ir.Node) -> bool:
    return is_op(node, "Div", "Mul", "Sub", "Add") and len(node.outputs[0].shape or ()) == 4


def _as_flags(values: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        return ",".join(f"{x:g}" for x in value) if isinstance(value, tuple) else str(value)

    return " ".join(f"--{name.replace('_', '-')} {text(x)}" for name, x in values.items())
