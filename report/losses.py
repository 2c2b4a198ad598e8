"""How much of a model's answers a changed copy loses."""

from __future__ import annotations

from dataclasses import dataclass, field

from .record import Record


@dataclass(frozen=True)
class Figure(Record):
    """One measured number. The true one lies within `margin` of it, 19 times in 20."""

    name: str
    value: float
    margin: float
    unit: str = "%"

    def __str__(self) -> str:
        space = "" if self.unit == "%" else " "
        margin = f" \u00b1 {self.margin:.1f}" if self.margin else ""
        return f"{self.name} {self.value:.1f}{margin}{space}{self.unit}"


@dataclass(frozen=True)
class Loss(Record):
    """How much of one task's answers a changed model loses against the original."""

    task: str
    outputs: list[str]
    measure: str  # What 100 points are.
    points: float | None  # None if there was nothing to measure.
    margin: float  # The true loss lies within this of `points`, 19 times in 20.
    limit: float
    verdict: str  # "good", "lost" or "unknown".
    samples: int
    why: str = ""  # The cause of a verdict that the numbers do not show, and what would settle it.
    figures: list[Figure] = field(default_factory=list)

    @property
    def all_figures(self) -> list[Figure]:
        """The loss itself, and then the others."""
        if self.points is None:
            return self.figures
        return [
            Figure(f"loss of {self.measure}", self.points, self.margin, "points"),
            *self.figures,
        ]

    def __str__(self) -> str:
        more = f" and {len(self.outputs) - 2} more" if self.outputs[2:] else ""
        parts = [*map(str, self.all_figures), *([self.why] if self.why else [])]
        where = f"{self.task} in {', '.join(self.outputs[:2])}{more}"
        return f"{where} (limit {self.limit:.3g}): {'; '.join(parts)}"
