"""The gate of --quantize int8: the task's measure, on samples that the quantiser never saw."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...report.accuracy import Accuracy
from ...verify.inputs import Sample
from ...verify.runtime import CannotRun
from ...verify.tasks import Classes, Measure, Outputs, Signal, Task, with_labels
from ..chain import Chain
from ..feeds import Feeds
from ..fitted import Fitted
from ..job import Job
from ..settings import Settings
from .quantizing import FEWEST_TO_MEASURE, Quantizing, Scaled, limit_of

_FEWEST_SURE = 200  # Samples. With fewer, more of them is worth a try.


def measure_accuracy(job: Job, fitted: Fitted, scaled: Scaled, asked: Settings) -> Accuracy | None:
    """The figures of the Q/DQ model, and whether its loss is within the limit."""
    if (work := scaled.work) is None:
        return None
    accuracy, task, count = work.accuracy, work.task, len(job.samples)
    accuracy.task, accuracy.samples = task.name, len(work.roles.held_out)
    if work.roles.held_out:
        found = _measure(job, fitted, scaled, work, task, work.roles.held_out)
    else:
        doubt = f"that takes {FEWEST_TO_MEASURE} samples, and --data has {count}"
        found = Measure(
            _measure(job, fitted, scaled, work, Signal(), range(min(count, 4))).figures, None, doubt
        )
    accuracy.figures, accuracy.doubt = list(map(str, found.figures)), found.doubt
    accuracy.values = {figure.name: figure.value for figure in found.figures}
    limit = limit_of(work)
    accuracy.limit = (
        f"at least {-limit:g} dB" if task.in_decibels else f"at most {limit:g} points lost"
    )
    if asked.build and asked.build.min_cosine is not None:
        accuracy.limit = "--min-cosine alone"
    elif found.shortfall is not None and not found.shortfall <= limit:
        accuracy.ok, accuracy.advice = False, _advice(job, fitted, asked, work)
    return accuracy


def _measure(
    job: Job, fitted: Fitted, scaled: Scaled, work: Quantizing, task: Task, indices: Sequence[int]
) -> Measure:
    names = list(job.before.outputs)
    floats = Chain(fitted.parts, fitted.path)
    integers = [
        (part, scaled.made[part].runnable() if part.on_npu else part.runnable(fitted.path))
        for part in fitted.parts
    ]

    def in_floats(sample: Sample) -> Outputs:
        results = floats.run(sample)
        return [results[name] for name in names]

    def in_integers(sample: Sample) -> Outputs:
        known = dict(sample)
        for part, model in integers:
            known |= model.run(part.inputs(known))
        return [known[name] for name in names]

    samples = Feeds(job.samples, job.by_input).normalized
    tallies, hits = [], []
    try:
        for done, index in enumerate(indices):
            job.options.progress("Measuring accuracy", done / len(indices))
            pair = in_floats(sample := samples[index]), in_integers(sample)
            tallies.append(task.tally(*pair))
            if work.labels is not None and isinstance(task, Classes):
                hits.append([task.answers(outputs)[0] == work.labels[index] for outputs in pair])
    except CannotRun as error:
        return Measure([], None, f"onnxruntime cannot run every sample: {error}")
    found = task.measure(tallies)
    return with_labels(found, *np.array(hits).T) if hits else found


def _advice(job: Job, fitted: Fitted, asked: Settings, work: Quantizing) -> str:
    """The likeliest cures first."""
    target, options = fitted.plan.target, work.options
    chip, cures = target.integers, []
    if fitted.traps and not asked.options.split_host and chip and chip.only_integers:
        cures.append("--split-host, which decodes the outputs in floats on the host")
    if options.ranges is not None:
        cures.append("leaving out --ranges")
    elif chip and chip.float_products:
        cures.append(
            f"--max-slowdown {max(100, 3 * options.max_slowdown):g}, for more float layers"
        )
    if len(job.samples) < _FEWEST_SURE:
        cures.append(f"{_FEWEST_SURE} typical samples, with the board's --mean, --std and --resize")
    if target.precisions[0] != "int8":
        cures.append(f"--compile --quantize {target.precisions[0]}")
    accept = "--min-db" if work.task.in_decibels else "--max-loss"
    return (
        f"Try {'; or '.join(cures or ['training with quantisation'])}. {accept} accepts the loss."
    )
