"""The gate of --quantize int8: the task's measure, on samples that the quantiser never saw."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...report.accuracy import Accuracy
from ...report.losses import Loss
from ...report.verdict import LOST, UNKNOWN
from ...tasks import revised
from ...verify.models import Results
from ...verify.runtime import CannotRun
from ..chain import Chain
from ..feeds import Feeds
from ..fitted import Fitted
from ..job import Job
from ..sequences import Stretch
from ..settings import Settings
from ..yardstick import MOST_SEEN, Yardstick
from .advice import advise
from .drift import rolled_losses, stand_in
from .examples import Gallery
from .quantizing import Scaled

_FEWEST_TO_POOL = 32  # With fewer, the held-out ones could not show that the others flatter.
_ONE_SAMPLE = (
    "one distinct sample is too few, since none is left to measure on. Give 64 with --data"
)


def measure_accuracy(job: Job, fitted: Fitted, scaled: Scaled, asked: Settings) -> Accuracy | None:
    """The Q/DQ model's loss in each task, and whether all are within their limits."""
    if (work := scaled.work) is None:
        return None
    stick, accuracy = work.yardstick, work.accuracy
    accuracy.samples, accuracy.recognised = len(stick.roles.held_out), str(stick.tasks)
    if job.state.sequences:
        accuracy.samples = sum(len(each.steps) - each.start for each in job.state.held_out)
    gallery = Gallery(job, stick.tasks)
    try:
        losses = _losses(job, fitted, scaled, stick, gallery)
    except CannotRun as error:
        accuracy.ok, accuracy.doubt = False, f"onnxruntime cannot run every sample: {error}"
        return accuracy
    accuracy.take(losses)
    accuracy.examples = gallery.examples()
    if any(loss.points is not None and loss.points > loss.limit for loss in losses):
        accuracy.advice = advise(job, fitted, asked, accuracy, work.outlook)
    return accuracy


def _losses(
    job: Job, fitted: Fitted, scaled: Scaled, stick: Yardstick, gallery: Gallery
) -> list[Loss]:
    def measured(indices: Sequence[int]) -> list[Loss]:
        labels = stick.labels and [stick.labels[index] for index in indices]
        pairs = gallery.watching(indices, _pairs(job, fitted, scaled, indices))
        return stick.tasks.measure(pairs, stick.limits, labels)

    def rolled(stretches: Sequence[Stretch]) -> list[Loss]:
        return rolled_losses(job, fitted, stick, stand_in(fitted, scaled.stand_ins), stretches)

    roles, state = stick.roles, job.state
    if not roles.held_out:
        found = measured(roles.everything)
        return [
            replace(x, verdict=UNKNOWN, why=_ONE_SAMPLE) if x.verdict != LOST else x for x in found
        ]
    found = rolled(state.held_out) if state.sequences else measured(roles.held_out)
    if any(loss.verdict == UNKNOWN for loss in found):
        on_all = (
            rolled(state.sequences) if state.sequences else measured(roles.everything[:MOST_SEEN])
        )
        return list(map(_pooled, found, on_all))
    return found


def _pooled(held_out: Loss, on_all: Loss) -> Loss:
    """Where the held-out samples settle nothing, the calibration's own may, unless they flatter."""
    if held_out.verdict != UNKNOWN:
        return held_out
    if held_out.points is None or on_all.points is None or on_all.points >= held_out.points:
        return on_all
    if on_all.samples >= _FEWEST_TO_POOL and on_all.points >= held_out.points - held_out.margin:
        return on_all
    return revised(on_all, held_out.points, on_all.margin)


def _pairs(
    job: Job, fitted: Fitted, scaled: Scaled, indices: Sequence[int]
) -> Iterator[tuple[Results, Results]]:
    """Each sample's results in floats and in integers."""
    floats, samples = Chain(fitted.parts, fitted.path), Feeds(job.samples, job.by_input).normalized
    integers = stand_in(fitted, scaled.stand_ins)
    for done, index in enumerate(indices):
        job.options.progress("Measuring accuracy", done / len(indices))
        sample = samples[index]
        yield floats.run(sample), integers(sample)
