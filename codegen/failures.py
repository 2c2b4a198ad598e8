"""Finding the one line of a vendor's log that says what went wrong."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass

from .backend import Backend, LoggedError

_LONGEST = 240
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f]")


@dataclass(frozen=True)
class Failure:
    cause: str
    signature: str  # The same for the same fault in another graph: no names, sizes or paths.


def clean(log: str) -> str:
    """Without colours and the steps of progress bars."""
    lines = log.replace("\r\n", "\n").split("\n")
    return _ESCAPES.sub("", "\n".join(line.rpartition("\r")[2] for line in lines))


def explain(log: str, status: int, backend: Backend) -> LoggedError:
    """Why a step failed, given its part of the log."""
    # Of several commands, only the last one failed.
    log = re.split(r"^(?:\$ |\[Success\]: ).*", log, flags=re.MULTILINE)[-1]
    found = backend.read_crash(log) or _abort(log) or _exception(log, backend.relays)
    return found or backend.logged_error(log) or _last_resort(log, status)


def describe(fault: LoggedError, stage: str, names: Iterable[str]) -> Failure:
    """The fault in one line, and its signature. `names` are the model's."""
    what, where = fault
    what = " ".join(what.split())
    if len(what) > _LONGEST:
        what = what[:_LONGEST] + "..."
    # A name that is an ordinary word could be the vendor's too, so it counts only in quotes.
    known = {name for name in names if not name.isalpha() or re.search(f"['\"]{name}", what)}
    general = re.sub(r"[\w./:#-]+", lambda word: _generalise(word[0], known), what)
    general = re.sub(r"[\[(][N, ]*[\])]|_(?:[, ']+_)+", "_", general).partition("...")[0][:120]
    place = f" (in {where})" if where else ""
    return Failure(what + place, f"{stage}: {general}{place}")


def _generalise(word: str, names: set[str]) -> str:
    cuts = [len(word), *(match.start() for match in re.finditer(r"[_#:.-]", word))]
    if "/" in word or any(word[:end] in names for end in cuts):
        return "_"
    return "N" if re.fullmatch(r"-?\d[\w.:-]*", word) else re.sub(r"\d+", "N", word)


def find(pattern: str, log: str) -> re.Match[str] | None:
    """Search a log, line by line."""
    return re.search(pattern, log, re.MULTILINE)


def _abort(log: str) -> LoggedError | None:
    """What C and C++ print as they die."""
    if found := find(r"(?:\S*/)?([\w.]+:\d+): .*(Assertion .* failed)", log):
        return LoggedError(found[2], found[1])
    if found := find(r"^.*(?:\bASSERT(?:_FS)?\b|LLVM ERROR|what\(\):).*", log):
        return LoggedError(re.sub(r"\S*/(?=\w+\.c)", "", found[0]))
    return None


def _exception(log: str, relays: str) -> LoggedError | None:
    """The last Python exception, and the function that raised it."""
    pattern = r"^(?:E \w+: )?([\w.]*(?:Error|Exception|Fail|InvalidGraph|InvalidArgument)\b.*)"
    raised = [m for m in re.finditer(pattern, log, re.MULTILINE) if "Traceback (most" not in m[1]]
    if not raised or "Traceback (most" not in log:
        return None
    last = raised[-1]
    trace = log[: last.start()].rpartition("Traceback (most")[2]
    frames = [f for f in re.findall(r'", line \d+, in (\w\S*)', trace) if not re.search(relays, f)]
    what = last[1]
    if ":" not in what:  # A bare assertion: its line of source is all there is.
        what += ": " + trace.strip().rpartition("\n")[2]
    if rule := find(r"^Rule: (\w+)", log):
        return LoggedError(what, f"the rule {rule[1]}")
    return LoggedError(what, frames[-1].rpartition(".")[2] if frames else "")


def _last_resort(log: str, status: int) -> LoggedError:
    if said := find(r"^build\.py: (.*)", log):
        return LoggedError(said[1])
    steps = re.findall(r">>>>>> start: (\S+)", log)
    where = steps[-1] if steps else ""
    if status == -signal.SIGKILL:
        return LoggedError("it was killed, perhaps for want of memory", where)
    if status < 0:
        return LoggedError(signal.strsignal(-status) or f"signal {-status}", where)
    return LoggedError(f"it ended with status {status}", where)
