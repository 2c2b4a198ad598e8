"""When INT8 loses too much: the change that would help most, and what it costs in time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...codegen.request import WEIGHTS_ONLY
from ...quantize.search import NEAR_THE_LIMIT
from ...report.accuracy import Accuracy
from ..fitted import Fitted
from ..job import Job
from ..settings import Settings

_FEWEST_SURE = 200  # Samples. With fewer, more of them is worth a try.
_NAMED_LAYERS = 2


@dataclass(frozen=True)
class Prospect:
    """What more layers in floats would do, by the quantiser's estimate."""

    layers: int
    added_microseconds: float
    slowdown: float  # The share of --max-slowdown that they need.
    loss_left: float  # As a share of the present loss.


@dataclass
class Outlook:
    """What the quantiser knows of the ways that it did not go."""

    calibration_loss: float = 0  # As a share of the limit, or 0 if too few samples told.
    prospects: Sequence[Prospect] = ()  # For the part that loses most.
    float_microseconds: float = 0


def advise(job: Job, fitted: Fitted, asked: Settings, accuracy: Accuracy, outlook: Outlook) -> str:
    """The best change, and the next best."""
    if asked.precision in WEIGHTS_ONLY:
        return "Try --quantize auto, for a finer precision. --max-loss accepts the loss."
    first, *others = _changes(job, fitted, asked, accuracy, outlook)
    second = f" Or try {others[0]}." if others else ""
    return f"Try {first}.{second} --max-loss accepts the loss."


def _changes(
    job: Job, fitted: Fitted, asked: Settings, accuracy: Accuracy, outlook: Outlook
) -> Iterator[str]:
    target = fitted.plan.target
    chip = target.integers
    assert chip is not None
    if fitted.traps and not asked.options.split_host and chip.only_integers:
        yield "--split-host, which decodes the outputs in floats on the host"
    if asked.accuracy.ranges is not None:
        yield "leaving out --ranges"
    count = max(_FEWEST_SURE, 2 * len(job.samples))
    more = f"{count} typical samples, prepared as on the board"
    if is_overfitted := 0 < outlook.calibration_loss <= NEAR_THE_LIMIT:
        yield f"{more}, which costs no time on the chip: the calibration samples lose less"
    yield from _more_floats(asked, accuracy, outlook)
    if target.precisions[0] != "int8" and chip.float_products:
        time = _times(outlook.float_microseconds, accuracy)
        yield f"--compile --quantize {target.precisions[0]}{time}"
    if not is_overfitted and len(job.samples) < _FEWEST_SURE:
        yield more
    worst = [x for x in accuracy.layers if x.share and not x.in_floats][:_NAMED_LAYERS]
    named = " and ".join(f"{x.node} ({x.share:.0%} of the loss)" for x in worst)
    yield f"training with quantisation{named and ', above all for '}{named}"


def _more_floats(asked: Settings, accuracy: Accuracy, outlook: Outlook) -> Iterator[str]:
    """The fewest layers that would bring the loss within the limit, if that beats all floats."""
    worst = max(accuracy.losses, key=lambda loss: (loss.points or 0) / (loss.limit or 1))
    for each in outlook.prospects:
        points = (worst.points or 0) * each.loss_left
        microseconds = accuracy.microseconds + each.added_microseconds
        if points <= NEAR_THE_LIMIT * worst.limit:
            percent = 5 * math.ceil(20 * each.slowdown)
            if percent > asked.accuracy.max_slowdown and microseconds < outlook.float_microseconds:
                yield (
                    f"--max-slowdown {percent}: {each.layers} more layers in {accuracy.finer}"
                    f" would leave about {points:.1f} points{_times(microseconds, accuracy)}"
                )
            return


def _times(microseconds: float, accuracy: Accuracy) -> str:
    if not accuracy.microseconds:
        return ""
    return f", in an estimated {microseconds / accuracy.microseconds:.2f} times this model's time"
