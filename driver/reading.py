"""What the options say of how a model and its pictures are read."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..frontend.arguments import parse_input_shape
from ..frontend.batching import with_batch
from ..frontend.cache import fix_cache
from ..frontend.images import Preparation
from ..frontend.interface import FromSamples, GivenShapes
from ..frontend.normalization import check_statistics
from ..frontend.open_shapes import FirstSample
from ..frontend.pytorch import TorchOptions
from ..frontend.samples import Media
from ..frontend.source import ModelLike, Source, as_onnx
from ..frontend.state import given_pairs, is_past
from ..irgraph.query import Shape
from ..rewrite.bounds import Bounds
from .options import InputOptions

BOUND_NAMES = tuple(each.name for each in fields(Bounds))
_RATES = ("sr", "sample_rate", "sampling_rate")


def shapes_of(given: Mapping[str, Sequence[int]] | Sequence[Any]) -> GivenShapes:
    """`input_shapes` as pairs: it may be a mapping, one shape, or a list of shapes or texts."""
    try:
        if isinstance(given, Mapping):
            return [(name, tuple(map(int, sizes))) for name, sizes in given.items()]
        if isinstance(given, str) or (len(given) and not isinstance(given[0], Sequence)):
            given = [given]
        return [
            parse_input_shape(item) if isinstance(item, str) else (None, tuple(map(int, item)))
            for item in given
        ]
    except (TypeError, ValueError):
        raise InputError("input_shapes takes whole numbers: {'x': [1, 3, 224, 224]}.") from None


def preparation_of(options: InputOptions) -> Preparation:
    """How pictures become inputs."""
    return Preparation(
        (options.channel_order or "rgb").lower(),
        (options.resize or "stretch").lower(),
        options.interpolation and options.interpolation.lower(),
        options.pad_value,
        options.crop_from,
    )


def media_of(options: InputOptions) -> Media:
    """How text and sound become inputs. A model may take its rate as an input."""
    bound = [np.ravel(options.input_values[x]) for x in _RATES if x in options.input_values]
    rate = options.sample_rate or next((int(each[0]) for each in bound if each.any()), None)
    return Media(Path(options.tokenizer) if options.tokenizer else None, rate, options.hop)


def given_data(options: InputOptions) -> list[Any]:
    """`data` as a list: of paths, or else of samples."""
    data = [] if options.data is None else options.data
    given = list(data) if isinstance(data, Sequence) else [data]
    paths = [Path(x) for x in given if isinstance(x, str | os.PathLike)]
    if 0 < len(paths) < len(given):
        raise InputError("`data` mixes paths and samples. Give one kind.")
    return paths or given


def bounds_of(options: InputOptions) -> Bounds:
    """npuopt's own limits, with those of `limits` in place."""
    given = {name: value for name, value in options.limits.items() if name in BOUND_NAMES}
    return Bounds(**{name: 2**62 if value is None else value for name, value in given.items()})


def open_model(model: ModelLike, options: InputOptions, scratch: Path) -> Source:
    """The model as these options prepare it. Mistakes in them are refused first."""
    check_statistics(options.mean, options.std)
    preparation_of(options)
    shapes, folder = (
        shapes_of(options.input_shapes),
        Path(options.source) if options.source else None,
    )
    torch = TorchOptions(shapes, options.trust_pickle, folder, options.factory, options.command)
    file, notes = as_onnx(model, torch, scratch)
    source = Source(file, shapes, options.input_values, options.outputs, bounds_of(options), notes)
    source.given = Path(model) if isinstance(model, str | os.PathLike) else None
    source.from_samples = _open_sizes(options)
    if options.batch and (options.state or options.cache_length):
        raise InputError("A model with state runs one sequence at a time. Leave --batch out.")
    if options.batch:
        return with_batch(source, options.batch)
    if options.cache_length:
        return fix_cache(source, options.cache_length, scratch / "cache.onnx", options.progress)
    return source


def first_sample(options: InputOptions) -> FirstSample | None:
    """None if there is no `data`."""
    if not (given := given_data(options)):
        return None
    if isinstance(given[0], Path):
        return FirstSample(given, media_of(options))
    samples = (x for each in given for x in (each if isinstance(each, Sequence) else [each]))
    return FirstSample(next(samples, {}), media_of(options))


def _open_sizes(options: InputOptions) -> FromSamples:
    """The samples settle them. The one open axis of a state is its batch, wherever it lies."""
    first, pairs = first_sample(options), given_pairs(options.state)

    def filled(name: str, sizes: Sequence[int | None], names: Sequence[str]) -> Shape | None:
        if first and first.holds(names):
            return first.filled(name, sizes, names, is_step=False)
        state = set(names[1:] if pairs is None else pairs)
        if name in state and not is_past(name):
            return tuple(size or 1 for size in sizes) if sizes.count(None) == 1 else None
        if options.cache_length and first:
            state |= {each for each in names if not first.holds([each])}
        given = [each for each in names if each not in state]
        return (
            first.filled(name, sizes, given, is_step=bool(state))
            if first and name in given
            else None
        )

    return filled
