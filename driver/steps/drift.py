"""Errors that build up in a model's state: each model reads its own, over whole sequences."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...report.accuracy import Accuracy, CarriedState
from ...report.losses import Loss
from ...verify.inputs import Sample
from ...verify.models import Results
from ...verify.rounding import SHORT_FLOATS
from ...verify.runtime import CannotRun
from ..chain import Chain
from ..fitted import Fitted
from ..job import Job
from ..sequences import Stretch
from ..settings import Settings
from ..yardstick import Yardstick
from .compiling import Compiled
from .quantizing import StandIns

Run = Callable[[Sample], Results]


def stand_in(fitted: Fitted, made: StandIns) -> Run:
    """The whole chain, with each part that was quantised as its stand-in."""
    models = [
        (part, made[part].runnable() if part in made else part.runnable(fitted.path))
        for part in fitted.parts
    ]

    def run(sample: Sample) -> Results:
        known = dict(sample)
        for part, model in models:
            known |= model.run(part.inputs(known))
        return known

    return run


def rolled_losses(
    job: Job,
    fitted: Fitted,
    stick: Yardstick,
    other: Run,
    stretches: Sequence[Stretch],
    *,
    calibrated: bool = True,
) -> list[Loss]:
    """What `other` loses. The state is no answer: it counts by what it does to the answers."""
    state, floats = job.state, Chain(fitted.parts, fitted.path)

    def pairs() -> Iterator[tuple[Results, Results]]:
        done, total = 0, sum(len(each.steps) for each in stretches)
        for each in stretches:
            both = zip(state.roll(floats.run, each.steps), state.roll(other, each.steps))
            for step, pair in enumerate(both):
                job.options.progress("Measuring over whole sequences", (done + step) / total)
                if step >= each.start:
                    yield pair
            done += len(each.steps)

    tasks = stick.tasks.without(state.pairs.values())
    return tasks.measure(pairs(), stick.limits, calibrated=calibrated)


def measure_drift(
    job: Job,
    fitted: Fitted,
    stick: Yardstick | None,
    accuracy: Accuracy | None,
    compiled: Compiled,
    asked: Settings,
) -> CarriedState | None:
    """A simulator takes single steps, so what builds up is measured on a model of the build."""
    state, precision = job.state, asked.precision
    if not state.pairs:
        return None
    found = CarriedState(dict(state.pairs), state.most_steps)
    if stick is None or not len(job.samples) or precision == "fp32":
        return found
    if not state.sequences:
        if precision not in SHORT_FLOATS:
            found.doubt = "The samples hold the state. Give whole sequences without it"
    elif accuracy:
        found.losses = accuracy.losses
        if any(build.has_parted for build in compiled.builds):
            found.doubt = "The simulator parts from the model that was measured. Try fp16"
    elif precision in SHORT_FLOATS:
        try:
            rounded = _with_rounded_state(job, fitted, precision)
            whole = [Stretch(each.steps) for each in state.held_out]  # Nothing was calibrated.
            found.losses = rolled_losses(job, fitted, stick, rounded, whole, calibrated=False)
        except CannotRun as error:
            found.doubt = f"onnxruntime cannot run every step: {error}"
    else:
        found.doubt = "npuopt has no model of the vendor's scales. Give --quantize int8 alone"
    return found


def _with_rounded_state(job: Job, fitted: Fitted, precision: str) -> Run:
    """A sum that grows, such as a count of frames, stops growing in a short float."""
    run, short = stand_in(fitted, {}), SHORT_FLOATS[precision][0].numpy()

    def rounded(sample: Sample) -> Results:
        results = run(sample)
        for name in job.state.pairs.values():
            if results[name].dtype.kind == "f":
                with np.errstate(over="ignore"):
                    results[name] = results[name].astype(short).astype(results[name].dtype)
        return results

    return rounded
