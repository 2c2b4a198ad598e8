"""The verdict on the last thing that a run made, and the evidence for it."""

from __future__ import annotations

from dataclasses import dataclass

from .record import Record

GOOD, LOST, UNKNOWN = "good", "lost", "unknown"


@dataclass(frozen=True)
class Evidence(Record):
    """What one check or measure shows."""

    outcome: str  # "good", "lost" or "unknown".
    summary: str  # One sentence, without its full stop.
    exit_code: int = 0
    advice: str = ""  # What would mend it, or settle it.


@dataclass(frozen=True)
class RunVerdict(Record):
    """Good only if every piece of evidence is."""

    evidence: list[Evidence]  # In the order of the run's steps.

    @property
    def deciding(self) -> Evidence:
        """The worst evidence. Of equally bad ones the first, and of good ones the last."""
        doubts = [each for each in self.evidence if each.outcome != GOOD]
        ranked = sorted(doubts, key=lambda each: (not each.exit_code, each.outcome != LOST))
        return ranked[0] if ranked else self.evidence[-1]

    @property
    def outcome(self) -> str:
        """That of the deciding evidence."""
        return self.deciding.outcome
