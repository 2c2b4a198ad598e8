"""Finding the one line of a vendor's log that says what went wrong."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass

_LONGEST = 240
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f]")
_RKNN_ERROR = re.compile(r"^E (?:RKNN: \[[^\]]*\] )?(.+)", re.MULTILINE)
# The first is also printed by builds that are right, and the second only heads a real error.
_HARMLESS = re.compile(r"Unkown op target|^rknn-toolkit2 version")
# Frames that only pass an error on, and so do not say where it arose.
_RELAYS = re.compile(r"rknn_log|IRGraph\.|^<|^_os_system|^_run_|NoneAndRaise")


@dataclass(frozen=True)
class Failure:
    cause: str
    signature: str  # The same for the same fault in another graph: no names, sizes or paths.


def clean(log: str) -> str:
    """Without colours and the steps of progress bars."""
    lines = log.replace("\r\n", "\n").split("\n")
    return _ESCAPES.sub("", "\n".join(line.rpartition("\r")[2] for line in lines))


def logged_error(log: str) -> str | None:
    """RKNN logs some errors, and then reports success."""
    return next((line for line in _RKNN_ERROR.findall(log) if not _HARMLESS.search(line)), None)


def explain(log: str, status: int, stage: str, names: Iterable[str]) -> Failure:
    """Why `stage` failed, given its part of the log. `names` are the model's."""
    # Of several commands, only the last one failed.
    log = re.split(r"^(?:\$ |\[Success\]: ).*", log, flags=re.MULTILINE)[-1]
    what, where = _native(log) or _exception(log) or _last_resort(log, status)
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


def _find(pattern: str, log: str) -> re.Match[str] | None:
    return re.search(pattern, log, re.MULTILINE)


def _native(log: str) -> tuple[str, str] | None:
    """An abort in C or C++."""
    source = r"(?:\S*/)?([\w.]+:\d+)"
    if found := _find(rf"^(.*)\nUNREACHABLE executed at {source}", log):
        said = "" if found[1].startswith("[Running]") else found[1].rstrip("!. ")
        op = _find(r'^%\S+ = "(\w+\.\w+)"', log)
        return (said or "unreachable code") + (f" for {op[1]}" if op else ""), found[2]
    if found := _find(rf"{source}: .*(Assertion .* failed)", log):
        return found[2], found[1]
    if found := _find(r"^(?:<unknown>|\S+:\d+|loc\().*?\berror: (.*)", log):
        return found[1], ""
    if found := _find(r"^.*(?:\bASSERT(?:_FS)?\b|LLVM ERROR|what\(\):|RKNN_ERR_).*", log):
        return re.sub(r"\S*/(?=\w+\.c)", "", found[0]), ""
    if found := _find(r"^(Segmentation fault|Aborted|Killed|Floating point exception)", log):
        # The innermost frames are the signal handler's, up to the first in the C library.
        frame = re.search(r"tpuc-opt\+0x\w+", log.partition("libc.so")[2])
        return found[1], frame[0] if frame else "tpuc-opt"
    return None


def _exception(log: str) -> tuple[str, str] | None:
    """The last Python exception, and the function that raised it."""
    pattern = r"^(?:E \w+: )?([\w.]*(?:Error|Exception|Fail|InvalidGraph|InvalidArgument)\b.*)"
    raised = [m for m in re.finditer(pattern, log, re.MULTILINE) if "Traceback (most" not in m[1]]
    if not raised or "Traceback (most" not in log:
        return None
    last = raised[-1]
    trace = log[: last.start()].rpartition("Traceback (most")[2]
    frames = [f for f in re.findall(r'", line \d+, in (\S+)', trace) if not _RELAYS.search(f)]
    what = last[1]
    if ":" not in what:  # A bare assertion: its line of source is all there is.
        what += ": " + trace.strip().rpartition("\n")[2]
    if rule := _find(r"^Rule: (\w+)", log):
        return what, f"the rule {rule[1]}"
    return what, frames[-1].rpartition(".")[2] if frames else ""


def _last_resort(log: str, status: int) -> tuple[str, str]:
    if error := logged_error(log):
        return error, ""
    if said := _find(r"^build\.py: (.*)", log):
        return said[1], ""
    steps = re.findall(r">>>>>> start: (\S+)", log)
    where = steps[-1] if steps else ""
    if status == -signal.SIGKILL:
        return "it was killed, perhaps for want of memory", where
    if status < 0:
        return signal.strsignal(-status) or f"signal {-status}", where
    return f"it ended with status {status}", where
