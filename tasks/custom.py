"""A user's own task: a function that scores one sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import InputError, NpuoptError, describe_failure, unknown_name
from ..report.losses import Figure
from .base import Tallies, Task
from .clues import Clues, Outputs
from .general import General

# Given the float and the changed model's outputs by name, how much is kept, from 0 to 1.
Scorer = Callable[[Outputs, Outputs], float]


@dataclass(frozen=True)
class UserTask:
    """What `task` makes of a function."""

    score: Scorer
    outputs: Sequence[str] = ()  # Empty for all of them.
    limit: float = 5.0

    def __call__(self, floats: Outputs, changed: Outputs) -> float:
        return self.score(floats, changed)


def task(*outputs: str, limit: float = 5.0) -> Callable[[Scorer], UserTask]:
    """Have a function judge these outputs, or all if none is named. `limit` is in points of 100.

    It gets one sample's outputs by name, from the float model and then from the changed one, and
    returns how much of the answer is kept, from 0 to 1.
    """
    if not all(isinstance(name, str) for name in outputs):
        raise InputError("@npuopt.task needs its brackets: @npuopt.task() judges every output.")
    if not 0 <= limit <= 100:
        raise InputError(f"A task's limit is in points, from 0 to 100, and not {limit}.")
    return lambda score: UserTask(score, outputs, limit)


class Custom(Task):
    """The mean of the user's own score."""

    name, measure = "custom", "your score"

    def __init__(self, given: UserTask, clues: Clues) -> None:
        known = [str(value.name) for value in clues.model.graph.outputs]
        for name in given.outputs:
            if name not in known:
                raise unknown_name("output, for your task,", name, known)
        self.title = getattr(given.score, "__name__", "function")
        super().__init__(given.outputs or known, f"your {self.title}")
        self.score, self.limit = given.score, given.limit
        # A score may move in steps, so the quantiser's search follows the plain error.
        numbers = [x for x in self.outputs if clues.samples[0][x].dtype.kind in "fiub"]
        self.plain = [General(name, clues) for name in numbers]

    def see(self, reference: Outputs) -> None:
        for each in self.plain:
            each.see(reference)

    def tally(self, reference: Outputs, other: Outputs) -> float:
        given = ({name: each[name].copy() for name in self.outputs} for each in (reference, other))
        try:
            score = float(self.score(*given))
        except NpuoptError:
            raise
        except Exception as error:  # It is the user's code, and can raise anything.
            cause = describe_failure(error)
            raise InputError(f"The task {self.title} failed: {cause}. Correct it.") from None
        if not 0 <= score <= 1:
            raise InputError(f"The task's function gave {score}. Return a score from 0 to 1.")
        return score

    def loss(self, tallies: Tallies) -> float:
        return 100 * (1 - float(np.mean(tallies)))

    def divergence(self, reference: Outputs, other: Outputs) -> float:
        return sum(each.divergence(reference, other) for each in self.plain)

    def figures(self, tallies: Tallies) -> list[Figure]:
        return [Figure("your score", 100 - self.loss(tallies), 0)]
