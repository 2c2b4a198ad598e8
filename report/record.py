"""What every record of a report has in common, and the notes beside them."""

from __future__ import annotations

from typing import Any


class Record:
    """A part of a report. As in its JSON, a field can also be read by its key."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


class WarningNote(str):
    """A note of the higher level: the user should act on it. Any other note is plain text."""


def warning(text: str) -> WarningNote:
    """The note that warns of this."""
    return WarningNote(f"Warning: {text}")
