"""How a step tells a caller what it is doing."""

from __future__ import annotations

from collections.abc import Callable

# Told what is being done, and how far it has come (0 to 1) where that is known.
Progress = Callable[[str, float | None], None]


def silent(step: str, fraction: float | None) -> None:
    """The progress of a caller who does not watch."""
