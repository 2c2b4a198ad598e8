"""The failures that npuopt reports in one message, each with its exit code."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class NpuoptError(Exception):
    """Base of every expected failure. The message names the cause and the cure."""

    exit_code = 2


class InputError(NpuoptError):
    """A bad call or a bad file."""


class CheckError(NpuoptError):
    """The results differ, or the rules loop."""

    exit_code = 3


class ToolchainError(NpuoptError):
    """A vendor toolchain is missing or failed."""

    exit_code = 4


def unknown_name(kind: str, name: str, known: Iterable[str], see: str = "") -> InputError:
    """The error for a mistyped name: suggests the nearest, and lists a short set whole."""
    names = list(known)
    message = f"There is no {kind} {name!r}."
    if nearest := difflib.get_close_matches(name, names, n=1, cutoff=0.5):
        message += f" Did you mean {nearest[0]!r}?"
    if see:
        message += f" See `{see}`."
    elif len(names) <= 20:
        message += f" Choose from: {', '.join(names) or '(none)'}."
    return InputError(message)
