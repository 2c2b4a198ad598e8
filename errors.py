"""The failures that npuopt reports in one message, each with its exit code."""

from __future__ import annotations

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path

PACKAGE = __name__.partition(".")[0] + "."  # What every built-in module's name starts with.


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


def describe_failure(error: BaseException) -> str:
    """The exception and the last line of the user's code that it passed through."""
    package = str(Path(__file__).parent)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((package, "<")) and "site-packages" not in frame.filename
    ]
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}: {error}{where}"
