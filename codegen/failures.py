"""Finding the one line of a vendor's log that says what went wrong."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass

_LONGEST = 300
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f]")
_RKNN_ERROR = re.compile(r"^E (?:RKNN: \[[^\]]*\] )?(.+)", re.MULTILINE)
# Also printed by builds that succeed and are right.
_HARMLESS = re.compile(r"Unkown op target")
_NATIVE = re.compile(
    r"^.*(?:Assertion .* failed|ASSERT\b|UNREACHABLE|LLVM ERROR|\berror: |what\(\):|RKNN_ERR_).*",
    re.MULTILINE,
)
_EXCEPTION = re.compile(r"^(?:E \w+: )?((?:[\w.]+(?:Error|Exception)|Exception)\b.*)", re.MULTILINE)
_FRAME = re.compile(r'File "[^"]*", line \d+, in (\S+)')
_SCRIPT = re.compile(r"^build\.py: (.*)", re.MULTILINE)


@dataclass(frozen=True)
class Failure:
    cause: str
    signature: str  # The same for the same fault in another graph: no names, sizes or paths.


def clean(log: str) -> str:
    """Without colours and the steps of progress bars."""
    return _ESCAPES.sub("", "\n".join(line.rpartition("\r")[2] for line in log.split("\n")))


def logged_error(log: str) -> str | None:
    """RKNN logs some errors, and then reports success."""
    return next((line for line in _RKNN_ERROR.findall(log) if not _HARMLESS.search(line)), None)


def explain(log: str, status: int, stage: str, names: Iterable[str]) -> Failure:
    """Why `stage` failed, given its part of the log. `names` are the model's."""
    cause = _cause(log, status).strip()
    known = set(names)
    general = re.sub(r"[\w./:#-]+", lambda word: _generalise(word[0], known), cause)
    general = re.sub(r"[\[(][N, x]*[\])]|_(?:[, ']+_)+", "_", general)
    return Failure(cause[:_LONGEST], f"{stage}: {general[:_LONGEST]}")


def _generalise(word: str, names: set[str]) -> str:
    cuts = [len(word), *(match.start() for match in re.finditer(r"[_#:.-]", word))]
    if "/" in word or any(word[:end] in names for end in cuts):
        return "_"
    return "N" if re.fullmatch(r"-?\d[\w.:-]*", word) else re.sub(r"\d+", "N", word)


def _cause(log: str, status: int) -> str:
    if native := _NATIVE.search(log):
        return native[0]
    if exceptions := _EXCEPTION.findall(log):
        return str(exceptions[0])
    if error := logged_error(log):
        return error
    if said := _SCRIPT.search(log):
        return said[1]
    if status < 0:
        return f"it died of {signal.Signals(-status).name}"
    return f"it ended with status {status}"
