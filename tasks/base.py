"""What every task has, and the arithmetic of margins."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ..irgraph.query import Array
from ..report.losses import Figure
from .clues import Clues, Outputs
from .shipping import Spec

Tallies = Sequence[Any]  # One for each sample, or for each row of a batch.

SURE = 1.96  # Standard errors in a 95% margin.
SATURATED = 8.0  # A logit beyond this is a probability within 0.0004 of 0 or 1.
ASKED = "--task"


class Task(ABC):
    """Reads some outputs as answers. It compares one sample at a time, and keeps little of each."""

    name: ClassVar[str]
    measure: ClassVar[str]  # What 100 points are.

    def __init__(self, outputs: Sequence[str], by: str | None, decoder: Spec | None = None) -> None:
        """`by` is what shows the task. None is a guess, which the general measure then backs."""
        self.outputs, self.by, self.limit = tuple(outputs), by, 5.0
        self.decoder = decoder
        self.open_outputs: Sequence[str] = ()  # Those whose size depends on what is found.
        # By output, the range outside which the answer no longer changes.
        self.needed: Mapping[str, tuple[float, float]] = {}

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        """This task, for each group of the free outputs that has it."""
        return iter(())

    def see(self, reference: Outputs) -> None:  # noqa: B027 - most need nothing.
        """Take in the float outputs of a sample, whether or not it will be compared."""

    @abstractmethod
    def tally(self, reference: Outputs, other: Outputs) -> Any:
        """What `loss` needs to know of one sample."""

    @abstractmethod
    def loss(self, tallies: Tallies) -> float:
        """The points lost on these samples, of 100."""

    @abstractmethod
    def divergence(self, reference: Outputs, other: Outputs) -> float:
        """A smooth stand-in for the loss, which grows as the error squared. The limit is 0.01."""

    def unseen(self, tallies: Tallies) -> float:
        """The points that may be lost on kinds of answer that these samples happen to lack."""
        return 0.0

    def lack(self, tallies: Tallies) -> str:
        """Why these samples hold no answers to compare, if so."""
        return ""

    def figures(self, tallies: Tallies) -> list[Figure]:
        """What else is worth printing."""
        return []

    def limit_at(self, decibels: float) -> float | None:
        """The limit in points that --min-db means, if it applies."""
        return None

    def comparable(self, outputs: Outputs) -> Outputs:
        """The outputs in a form that can be compared number by number."""
        return outputs


def wilson(part: float, count: float) -> tuple[float, float]:
    """The 95% bounds of a share, which are apart even when all answers agree."""
    z = SURE**2 / count
    centre, reach = part + z / 2, math.sqrt(z * part * (1 - part) + z**2 / 4)
    return (centre - reach) / (1 + z), (centre + reach) / (1 + z)


def share(name: str, hits: Array) -> Figure:
    """The share of hits, in percent."""
    part = float(np.mean(hits))
    low, high = wilson(part, hits.size)
    return Figure(name, 100 * part, 100 * max(part - low, high - part))


def ramp(values: Array | float, start: float, end: float) -> Array:
    """From 0 at `start` to 1 at `end`. It stands for a threshold that users set differently."""
    return np.asarray(np.clip((values - start) / (end - start), 0, 1))


def real_steps(reference: Outputs, mask: str | None) -> Array | slice:
    """Picks the steps of a sequence that are no padding."""
    is_masked = mask is not None and mask in reference and reference[mask].any()
    return reference[str(mask)].ravel() != 0 if is_masked else slice(None)
