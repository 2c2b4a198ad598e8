"""The original model's results on some samples: what every whole-model check compares with."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import InputError
from ..frontend.images import Preparation
from ..frontend.interface import describe
from ..frontend.normalization import InputSpec, normalizations, normalize
from ..frontend.samples import Dataset, Media, load_samples
from ..frontend.source import Source
from ..irgraph.query import dtype, shape
from ..report.data import WholeCheck, finite
from ..verify.inputs import Sample, made_up_samples
from ..verify.metric import Finding, Verdict
from ..verify.models import Precision, Results, Runnable, check_model, draws_unseeded
from ..verify.probes import Trace, is_free
from ..verify.runtime import CannotRun, needs_float64
from ..verify.tally import shown_outputs
from .options import InputOptions
from .reading import given_data

CHECKED_SAMPLES = 8


def input_specs(graph: ir.Graph) -> list[InputSpec]:
    """The graph's inputs, as the sample reader wants them."""
    return [InputSpec(str(value.name), shape(value), dtype(value)) for value in graph.inputs]


def user_data(
    specs: Sequence[InputSpec], options: InputOptions, how: Preparation, media: Media
) -> Dataset:
    """What `data` holds for these inputs. It has no samples if there is no `data`."""
    given = given_data(options)
    if given and isinstance(given[0], Path):
        found = load_samples(given, specs, how, media)
        if options.resize and not found.has_pictures:
            found.notes.append("--resize has no use, as --data holds no pictures.")
        return found
    runs = given if all(isinstance(each, Sequence) for each in given) else [given]
    samples = [{spec.name: _fitted(x, spec) for spec in specs} for run in runs for x in run]
    return Dataset(samples, lengths=[len(run) for run in runs if run])


def _fitted(sample: Any, spec: InputSpec) -> Any:
    if spec.name not in sample or np.shape(sample[spec.name]) != spec.shape:
        raise InputError(f"Every sample needs an array for the input {spec}.")
    return np.asarray(sample[spec.name], spec.dtype)


def checked_samples(
    samples: Sequence[Sample], graph: ir.Graph, options: InputOptions
) -> list[Sample]:
    """The first few of the user's samples, as the model takes them."""
    by_input = normalizations(input_specs(graph), options.mean, options.std)
    return [normalize(sample, by_input) for sample in samples[:CHECKED_SAMPLES]]


def original_of(source: Source, graph: ir.Graph) -> Runnable:
    """The user's own file, where it gives these outputs, precisely and every time."""
    is_usable = not (source.outputs or draws_unseeded(graph) or needs_float64(graph))
    return Runnable(source.load, source.file if is_usable else None, source.bound)


@dataclass
class Baseline:
    """Samples, and what the original makes of them."""

    original: Runnable
    samples: Sequence[Sample]
    expected: Sequence[Results]  # Empty if the original does not run.
    precision: Precision
    is_real: bool
    failure: str = ""

    @classmethod
    def of(cls, original: Runnable, graph: ir.Graph, real: Sequence[Sample]) -> Baseline:
        """Run the original on the `real` samples, or on the first made-up ones that suit it."""
        choices: Iterable[Sequence[Sample]] = [real] if real else made_up_samples(graph)
        precision, failures, best, most_shown = Precision.of(graph), [], None, 0
        for samples in choices:
            try:
                expected = [original.run(sample) for sample in samples]
            except CannotRun as error:
                failures.append((samples, str(error)))
                continue
            shown = {index for each in expected for index in shown_outputs(list(each.values()))}
            if best is None or len(shown) > most_shown:
                best, most_shown = (
                    cls(original, samples, expected, precision, bool(real)),
                    len(shown),
                )
            if len(shown) == len(expected[0]):
                break
        original.close()
        if best is not None:
            return best
        samples, cause = failures[0]
        is_custom = any(node.domain for node in original.stood_in)
        if not is_custom and (real or all(map(is_free, graph.inputs))):
            raise InputError(
                f"The model does not run in onnxruntime with the inputs"
                f" {', '.join(map(describe, graph.inputs))}: {cause}."
                " Check --input-shape and --data, or export the model again."
            )
        failure = f"the original cannot be run ({cause}); real samples with --data may help"
        return cls(original, samples, [], precision, bool(real), failure)

    @property
    def tolerance(self) -> float:
        """For the error of an output."""
        return self.precision.tolerance

    def trace(self, graph: ir.Graph) -> Trace:
        """Real values for the regions of `graph`, which has the original's inputs."""
        trace = Trace({value: self.samples[0][str(value.name)] for value in graph.inputs})
        if self.is_real:
            trace.take_excerpts(graph)
        return trace

    def compare(self, result: Runnable) -> WholeCheck:
        """Run `result` on the samples, and judge it."""
        if self.expected:
            found = check_model(self.original, result, self.samples, self.expected, self.precision)
            self.original.close()
        else:
            found = Finding(Verdict.UNVERIFIED, 0.0, self.tolerance, self.failure)
        verdict, error, count = found.verdict.value, finite(found.error), len(self.expected)
        return WholeCheck(
            verdict,
            error,
            found.tolerance,
            count,
            self.is_real,
            found.detail,
            found.allowance,
            found.ties,
        )
