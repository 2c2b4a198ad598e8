"""The libraries that only some kinds of samples need."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import InputError


@contextmanager
def from_extra(extra: str, purpose: str) -> Iterator[None]:
    """Round the imports of an extra, so that its absence is one message."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {error.name}. Install npuopt with its extra `{extra}`:"
            f" pip install '.[{extra}]' in its folder."
        ) from None
