"""How a run ends: what it wrote, how accurate and how fast that is, and what to do next."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from ..report.accuracy import Accuracy
from ..report.stored import Report
from ..report.text import milliseconds
from ..report.verdict import GOOD, LOST, UNKNOWN
from .console import say

_COLOURS = {GOOD: "green", LOST: "red", UNKNOWN: "yellow"}
HEADS = ("model", "chip", "precision", "verdict", "accuracy", "estimated time")


def print_closing(report: Report, reports: Sequence[Path], console: Console) -> None:
    """The verdict in four lines."""
    assert report.verdict is not None
    deciding = report.verdict.deciding
    headline = f"Verdict: {deciding.outcome}. {deciding.summary}."
    say(console, headline, f"bold {_COLOURS[deciding.outcome]}")
    pages = " (with some of your pictures)" if report.accuracy and report.accuracy.examples else ""
    written = [
        *report.files,
        *(f"{x}{pages}" if x.suffix.lower() == ".html" else str(x) for x in reports),
    ]
    written += [f"the bundle {report.bundle}"] if report.bundle else []
    say(console, f"  Wrote {', '.join(written)}")
    say(console, f"  Accuracy: {accuracy_of(report)}")
    if time := report.final_time:
        estimate = f"{milliseconds(time.after)} in {time.precision.upper()}"
        if report.batch > 1:
            estimate += (
                f" ({milliseconds(time.after / report.batch)} for each of {report.batch} samples)"
            )
        if report.transcripts:
            estimate += " for each token"
        say(console, f"  Time: {estimate}, as an estimate. No board has run it.")
    if advice := deciding.advice or _next_step(report):
        say(console, f"  Next: {advice}")


def precision_of(report: Report) -> str:
    """That of the last thing that the run made. Empty if that is the rewritten model."""
    if report.compilation:
        return report.compilation.precision
    return "int8" if report.accuracy else ""


def accuracy_of(report: Report) -> str:
    """The worst that was measured of the last thing that the run made."""
    done, measured = report.compilations, Accuracy()
    if report.transcripts:
        measured.take([report.transcripts])
    elif done and all(each.losses for each in done):
        measured.take([loss for each in done for loss in each.losses])
    elif report.accuracy:
        measured = report.accuracy
    elif done and all(each.checked for each in done):
        return "the simulator agrees with onnxruntime"
    elif not done and report.check.verdict == "verified":
        return "the same as the original"
    worst = next(iter(measured.losses), None)
    if worst is None or worst.points is None:
        return "not measured"
    lost = f"{worst.points:.1f} \u00b1 {worst.margin:.1f} points"
    return f"loses {lost} of {worst.measure} (limit {worst.limit:.3g})"


def _next_step(report: Report) -> str:
    if report.exit_code:
        advice = [each.advice for each in (*report.compilations, report.accuracy) if each]
        return next(filter(None, [*advice, *(each.advice for each in report.blockers)]), "")
    if report.transcripts:
        return f"Run `python {report.bundle}/run.py --self-test FILE.wav` on the board."
    if report.bundle:
        return f"Run `make -C {report.bundle}/c`, then `c/run --self-test` on the board."
    if report.compilations:
        return "Add --bundle DIR for a folder that runs it on the board."
    if report.accuracy:
        return "Add --bundle DIR to compile it, for a folder that runs on the board."
    return "Add --compile for the vendor's file, and --quantize int8 --data DIR for INT8."


def cells_of(report: Report) -> list[str]:
    """The report under `HEADS`, but for the first."""
    assert report.verdict is not None
    deciding, time = report.verdict.deciding, report.final_time
    why = "" if deciding.outcome == GOOD else f": {deciding.summary}"
    return [
        report.target,
        (precision_of(report) or (time.precision if time else "")).upper(),
        deciding.outcome + why,
        accuracy_of(report) if report.legal else "",
        milliseconds(time.after) if time else "",
    ]
