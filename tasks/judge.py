"""From the samples' tallies to a loss, its margin and a verdict, for each of a model's tasks."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..irgraph.query import Array
from ..report.losses import Figure, Loss
from ..report.verdict import GOOD, LOST, UNKNOWN
from .base import SURE, Tallies, Task, share
from .classes import Classes
from .clues import Outputs
from .custom import Custom
from .general import General
from .shipping import Spec
from .values import Values

Pair = tuple[Mapping[str, Any], Mapping[str, Any]]  # The reference's outputs, and the other's.

_GROUPS = 16  # Of samples, which the jackknife leaves out in turn.
_MASKED = -1e9


@dataclass(frozen=True)
class Limits:
    """The user's limits. None leaves each task its own."""

    max_loss: float | None = None  # In points.
    min_db: float | None = None

    def of(self, task: Task) -> float:
        """The most points that this task may lose."""
        by_db = None if self.min_db is None else task.limit_at(self.min_db)
        return min((x for x in (self.max_loss, by_db) if x is not None), default=task.limit)


def _verdict_on(points: float, margin: float, limit: float) -> str:
    """The loss must be on one side of the limit, and its margin within a factor of 2 of it."""
    if points <= limit:
        return GOOD if points + margin <= 2 * limit else UNKNOWN
    return LOST if points - margin > limit / 2 else UNKNOWN


@dataclass
class _Evidence:
    """What the samples have shown of one task, with a list of tallies for each sample."""

    task: Task
    tallies: list[list[Any]] = field(default_factory=list)
    fault: str = ""
    has_numbers: bool = False


class Tasks:
    """A model's tasks, which between them judge every output."""

    def __init__(
        self, found: Sequence[Task], general: Mapping[str, Task], batch: int, made_up: bool
    ) -> None:
        """`general` has, for every output, the measure that assumes nothing of it."""
        self.found, self.general, self.batch, self.made_up = found, general, batch, made_up
        self.owners = {name: task for task in found for name in task.outputs}
        self.outputs = list(general)
        # Invented inputs hold no answers, and a guess may tighten a verdict but never loosen it.
        self.active = [x for x in found if not made_up or isinstance(x, Custom)]
        sure = {name for task in self.active if task.by for name in task.outputs}
        self.active += [task for name, task in general.items() if name not in sure]

    def __str__(self) -> str:
        found = (f"{task.name}, by {task.by or 'a guess'}" for task in self.found)
        return "; ".join(dict.fromkeys(found)) or "no task"

    @property
    def decoders(self) -> list[Spec]:
        """What a bundle needs to give answers."""
        return [task.decoder for task in self.found if task.decoder and self.batch == 1]

    @property
    def needed(self) -> dict[str, tuple[float, float]]:
        """By output, the range outside which the answer no longer changes."""
        return {name: span for task in self.found if task.by for name, span in task.needed.items()}

    @property
    def classifier(self) -> Classes | None:
        """The task that labels are for."""
        heads = [task for task in self.found if type(task) is Classes]
        return heads[0] if len(heads) == 1 and self.batch == 1 else None

    def without(self, names: Collection[str]) -> Tasks:
        """The tasks of the other outputs, if there are any."""
        if set(self.outputs) <= set(names):
            return self
        found = [task for task in self.found if not set(task.outputs) <= set(names)]
        general = {name: task for name, task in self.general.items() if name not in names}
        return Tasks(found, general, self.batch, self.made_up)

    def see(self, reference: Mapping[str, Any]) -> None:
        """Take in one sample's float outputs."""
        for row in rows_of(reference, self.batch):
            for task in (*self.found, *self.general.values()):
                if isinstance(task, General) or _are_numbers(task, row):
                    task.see(self._view(task, row))

    def _view(self, task: Task, outputs: Outputs) -> Outputs:
        owner = self.owners.get(name := task.outputs[0])
        return owner.comparable(outputs) if owner and task is self.general.get(name) else outputs

    def divergence(self, reference: Mapping[str, Any], other: Mapping[str, Any]) -> float:
        """A smooth stand-in for one sample's loss. It grows as the error squared."""
        total = 0.0
        with np.errstate(all="ignore"):
            for want, got in zip(rows_of(reference, self.batch), rows_of(other, self.batch)):
                for task in self.active:
                    if _fault(task, want, got):
                        return math.inf
                    total += task.divergence(self._view(task, want), self._view(task, got))
        return total / self.batch if total >= 0 else math.inf

    def measure(
        self,
        pairs: Iterable[Pair],
        limits: Limits | None = None,
        labels: Sequence[int] | None = None,
        calibrated: bool = True,
    ) -> list[Loss]:
        """Each task's loss on these samples, of which `labels` has the classes.

        What is `calibrated` may fail on answers that the samples lack. A change of precision
        alone is judged by the size of its errors where there are no answers to compare.
        """
        limits = limits or Limits()
        tasks = dict.fromkeys([*self.active, *([] if calibrated else self.general.values())])
        evidence = {task: _Evidence(task) for task in tasks}
        classifier, answers = self.classifier if labels is not None else None, []
        with np.errstate(all="ignore"):
            for pair in pairs:
                rows = list(zip(*(rows_of(each, self.batch) for each in pair)))
                for each in evidence.values():
                    self._gather(each, rows)
                if classifier:
                    answers.append([x[classifier.outputs[0]].argmax() for x in rows[0]])
            losses: dict[Task, Loss] = {}
            for task in self.active:
                lacks = not calibrated and evidence[task].tallies and _lack(evidence[task])
                backers = [x for name, x in self.general.items() if lacks and name in task.outputs]
                for judge in backers or [task]:
                    losses[judge] = _judge(evidence[judge], limits.of(judge), calibrated)
        if classifier and classifier in losses and labels is not None and answers:
            hits = np.array(answers) == np.array(labels)[:, None]
            losses[classifier] = _with_labels(losses[classifier], *hits.T)
        return list(losses.values())

    def _gather(self, evidence: _Evidence, rows: Sequence[tuple[Outputs, Outputs]]) -> None:
        task, tallies = evidence.task, []
        for want, got in rows:
            evidence.fault = evidence.fault or _fault(task, want, got)
            if not evidence.fault and (isinstance(task, General) or _are_numbers(task, want)):
                evidence.has_numbers |= any(_has_numbers(want[name]) for name in task.outputs)
                tallies.append(task.tally(self._view(task, want), self._view(task, got)))
        evidence.tallies += [tallies] if tallies else []


def rows_of(sample: Mapping[str, Any], batch: int) -> list[Outputs]:
    """Each member of a batch, as a batch of 1."""
    arrays = {name: _as_array(value) for name, value in sample.items()}
    if batch == 1:
        return [arrays]
    return [
        {name: x[row : row + 1] if x.shape[:1] == (batch,) else x for name, x in arrays.items()}
        for row in range(batch)
    ]


def _as_array(value: Any) -> Array:
    """A sequence or a map becomes one vector, and short floats become float32."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return np.concatenate([_as_array(each).ravel() for each in value] or [np.zeros(0)])
    array = np.asarray(value)
    is_short = array.dtype.kind == "V" or (array.dtype.kind == "f" and array.itemsize < 4)
    return array.astype(np.float32) if is_short else array


def _has_numbers(values: Array) -> bool:
    return values.dtype.kind != "f" or not values.size or bool(np.isfinite(values).any())


def _are_numbers(task: Task, outputs: Outputs) -> bool:
    return not any(
        outputs[x].dtype.kind == "f" and np.isnan(outputs[x]).any() for x in task.outputs
    )


def _fault(task: Task, reference: Outputs, other: Outputs) -> str:
    """What makes the other outputs unfit to be measured."""
    for name in task.outputs:
        want, got = reference[name], other[name]
        if want.shape != got.shape:
            if name not in task.open_outputs:
                return f"{name} has the shape {list(got.shape)}, and not {list(want.shape)}"
            want = np.zeros(got.shape)
        if got.dtype.kind == "f" and not np.isfinite(got).all():
            # A mask of -3.4e38 becomes minus infinity in a shorter float, and still masks.
            is_real = np.isfinite(want) & ~((want <= _MASKED) & (got < 0))
            if not np.isfinite(got[is_real]).all():
                return f"{name} holds NaN or infinity, and the original does not"
    return ""


def _joined(samples: Iterable[Tallies]) -> Tallies:
    return [tally for sample in samples for tally in sample]


def _lack(evidence: _Evidence) -> str:
    return evidence.task.lack(_joined(evidence.tallies))


def standard_error(loss: Callable[[Tallies], float], samples: Sequence[Tallies]) -> float:
    """The standard error of a loss, by the jackknife. Neighbours in time are left out together."""
    groups = min(len(samples), _GROUPS)
    if groups < 2:
        return 0
    cuts = [len(samples) * group // groups for group in range(groups + 1)]
    rests = ([*samples[:start], *samples[end:]] for start, end in pairwise(cuts))
    return float(np.std([loss(_joined(rest)) for rest in rests])) * math.sqrt(groups - 1)


def _judge(evidence: _Evidence, limit: float, calibrated: bool) -> Loss:
    task, count, tallies = evidence.task, len(evidence.tallies), _joined(evidence.tallies)
    blank = Loss(task.name, list(task.outputs), task.measure, None, 0, limit, UNKNOWN, count)
    if evidence.fault:
        return replace(blank, points=100, verdict=LOST, why=evidence.fault)
    if not evidence.has_numbers:
        return replace(blank, why="the original gives no numbers for it. Give typical --data")
    if lack := _lack(evidence):
        return replace(blank, why=f"{lack}. Give --data that holds what the model looks for")
    points = task.loss(tallies)
    # A few samples may agree by chance, so one more is supposed that is off by the whole loss.
    margin = SURE * math.hypot(standard_error(task.loss, evidence.tallies), points / count)
    if calibrated or not isinstance(task, Values):
        margin = math.hypot(margin, task.unseen(tallies))
    return revised(replace(blank, figures=task.figures(tallies)), points, margin)


def revised(loss: Loss, points: float, margin: float) -> Loss:
    """The record with these numbers, and the verdict that follows from them."""
    verdict = _verdict_on(points, margin, loss.limit)
    why = "too few samples to tell. Give more with --data" if verdict == UNKNOWN else ""
    return replace(loss, points=points, margin=margin, verdict=verdict, why=why)


def _with_labels(loss: Loss, float_hits: Array, other_hits: Array) -> Loss:
    """Add what labels show. They decide where they prove a greater loss."""
    if loss.points is None or loss.points == 100:
        return loss
    lost = 100 * (float_hits.astype(float) - other_hits)
    points, margin = float(lost.mean()), SURE * float(lost.std()) / math.sqrt(len(lost))
    figures = [share("top-1 in floats", float_hits), share("top-1 in INT8", other_hits)]
    figures = [*loss.figures, *figures, Figure("measured loss", points, margin, "points")]
    if points - margin > loss.points:
        return revised(replace(loss, figures=figures), points, margin)
    return replace(loss, figures=figures)
