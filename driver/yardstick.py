"""What every changed model of a run is held to: its tasks, their limits and each sample's use."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ..errors import InputError
from ..frontend.labels import read_labels
from ..report.record import warning
from ..tasks import Limits, Tasks, recognise
from ..verify.inputs import Sample
from ..verify.models import Results
from ..verify.runtime import CannotRun
from .chain import Chain
from .feeds import Feeds
from .fitted import Fitted
from .job import Job
from .settings import Settings

MOST_SEEN = 256
_MOST_SEEN_FOR_FLOATS = 32
_FEWEST_FITTED = 2
_MOST_TRIALS = 16


@dataclass(frozen=True)
class Roles:
    """Each distinct sample has one use. These are their indices."""

    fitted: Sequence[int]
    trials: Sequence[int]  # Choose between steps.
    held_out: Sequence[int]  # Nothing that chooses anything sees these.

    @classmethod
    def deal(cls, indices: Sequence[int]) -> Roles:
        """At random, since samples are often sorted by class or by time."""
        count = len(indices)
        order = [indices[x] for x in np.random.default_rng(0).permutation(count)]
        held = max(count // 4, 1) if count > 1 else 0
        tried = min(max(count // 8, 2), _MOST_TRIALS, max(count - held - _FEWEST_FITTED, 0))
        return cls(order[held + tried :], order[held : held + tried], order[:held])

    @classmethod
    def around(cls, indices: Sequence[int], held: Collection[int]) -> Roles:
        """Steps of one sequence are alike, so they are held out together."""
        rest = [index for index in indices if index not in held]
        tried = min(len(rest) // 8, _MOST_TRIALS)
        return cls(rest[tried:], rest[:tried], [index for index in indices if index in held])

    @property
    def everything(self) -> list[int]:
        """The best evidence first."""
        return [*self.held_out, *self.trials, *self.fitted]


@dataclass(frozen=True)
class Yardstick:
    """It does not depend on who calibrates, or on whether anything does."""

    tasks: Tasks
    limits: Limits
    roles: Roles
    labels: Sequence[int] | None  # For each of the job's samples.
    notes: Sequence[str]


def yardstick(job: Job, fitted: Fitted, asked: Settings) -> Yardstick | None:
    """From the user's samples, or else made-up ones. None if the float model runs on none."""
    options, is_real = asked.accuracy, len(job.samples) > 0
    distinct, state = _distinct(job.samples), job.state
    if state.sequences and options.labels is not None:
        raise InputError("--labels are for single samples, and not sequences. Leave them out.")
    roles = Roles.around(distinct, state.held_samples) if state.sequences else Roles.deal(distinct)
    most = MOST_SEEN if asked.precision == "int8" else _MOST_SEEN_FOR_FLOATS
    made_up = ({**x, **y} for x, y in zip(job.baseline.samples, job.baseline.expected))
    stream = _float_results(job, fitted, roles.everything[:most]) if is_real else made_up
    if (first := next(stream, None)) is None:
        return None
    wanted = options.task or (None if options.labels is None else "classes")
    tasks = recognise(
        job.source.load(),
        chain([first], stream),
        wanted,
        made_up=not is_real,
        plugins=asked.plan.tasks,
        state=state.pairs.values(),
    )
    labels, notes = None, []
    if options.labels is not None:
        if tasks.classifier is None:
            raise InputError("--labels are for one classifier with a batch of 1. Leave them out.")
        sizes = len(job.samples), tasks.classifier.width
        labels = read_labels(options.labels, job.sample_files, *sizes)
    if (copies := len(job.samples) - len(roles.everything)) and not state.sequences:
        notes.append(f"{copies} of the samples are identical to others, and count only once.")
    if options.min_db is not None and all(x.limit_at(options.min_db) is None for x in tasks.active):
        notes.append(warning(f"--min-db does not apply to {tasks}. Give --max-loss."))
    return Yardstick(tasks, Limits(options.max_loss, options.min_db), roles, labels, notes)


def _distinct(samples: Sequence[Sample]) -> list[int]:
    """A held-out copy of a sample that was calibrated on would be no evidence."""
    firsts: dict[bytes, int] = {}
    for index, sample in enumerate(samples):
        content = b"".join(np.asarray(value).tobytes() for value in sample.values())
        firsts.setdefault(hashlib.sha256(content).digest(), index)
    return list(firsts.values())


def _float_results(job: Job, fitted: Fitted, indices: Sequence[int]) -> Iterator[Results]:
    """With their inputs. The step that needs a sample is the one to report that it fails."""
    floats, samples = Chain(fitted.parts, fitted.path), Feeds(job.samples, job.by_input).normalized
    for done, index in enumerate(indices):
        job.options.progress("Running the float model", done / len(indices))
        with suppress(CannotRun):
            yield floats.run(samples[index])
