"""The made-up inputs that a bundle's self-test runs on, as they reach each part."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ..codegen.bundle.probes import made_up_picture, noise_like, some_of
from ..frontend.images import channel_axis
from ..frontend.normalization import InputSpec, Sample, normalize
from ..frontend.pixels import pixels_of
from ..verify.inputs import made_up_samples
from ..verify.runtime import CannotRun
from .baseline import input_specs
from .chain import Chain, Part, reaching
from .fitted import Fitted
from .job import Job
from .reading import preparation_of


def picture_axis(job: Job, spec: InputSpec) -> int | None:
    """The axis of an input's channels, if it takes pixels from 0 to 255.

    Samples that are already normalised show that it does not, and a picture would give nonsense.
    """
    axis = channel_axis(spec.shape)
    if axis is None or not (spec.dtype.kind == "f" or spec.dtype == np.uint8):
        return None
    if not len(job.samples):
        return spec.image_axis
    given = some_of(job.samples, spec.name)
    return axis if given.min() >= 0 and 1 < given.max() <= 255 else None


def _probes(job: Job) -> Iterator[Sample]:
    """From before mean and std, each plainer than the last."""
    graph, how = job.original.model.graph, preparation_of(job.options).settings
    fixed = {}
    for spec in input_specs(graph):
        by, axis = job.by_input.get(spec.name), picture_axis(job, spec)
        is_for_bytes = len(job.samples) or (by and max(by.mean.max(), by.std.max()) > 1)
        if axis is not None and is_for_bytes:
            fixed[spec.name] = pixels_of(made_up_picture(), spec.shape, axis, how).astype(
                spec.dtype
            )
        elif len(job.samples) and spec.dtype.kind == "f":
            fixed[spec.name] = noise_like(some_of(job.samples, spec.name))
    for made_up, *_ in made_up_samples(graph):
        raw = {k: job.by_input[k].undo(x) if k in job.by_input else x for k, x in made_up.items()}
        yield raw | fixed


def probe_for(job: Job, fitted: Fitted, part: Part, *, is_raw: bool) -> Sample | None:
    """What `part` gets, from before mean and std if it `is_raw`. None if the model runs on none."""
    chain = Chain(fitted.parts[: fitted.parts.index(part) + 1], fitted.path)
    for probe in _probes(job):
        sample = normalize(probe, job.by_input)
        with suppress(CannotRun):
            chain.run(sample)
            return part.inputs(probe) if is_raw else reaching(part, fitted.parts, sample)
    return None
