"""What every record of a report has in common, and the notes beside them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class Record:
    """A part of a report. As in its JSON, a field can also be read by its key."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


class WarningNote(str):
    """A note of the higher level: the user should act on it. Any other note is plain text."""


class TidyingNote(str):
    """A note on what earlier runs had left, which says nothing of this one's result."""


class _TidyingWarning(TidyingNote, WarningNote):
    pass


def tidying(notes: Iterable[str]) -> list[str]:
    """The notes, marked as such."""
    return [_TidyingWarning(x) if isinstance(x, WarningNote) else TidyingNote(x) for x in notes]


def warning(text: str) -> WarningNote:
    """The note that warns of this."""
    return WarningNote(f"Warning: {text}")
