"""The one place that decides a run's verdict and its exit code."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..report.accuracy import Accuracy
from ..report.stored import Report
from ..report.verdict import GOOD, LOST, UNKNOWN, Evidence, RunVerdict
from .fitted import Fitted
from .steps.compiling import Compiled
from .steps.quantizing import Scaled

REFUSED, TOOLCHAIN_FAILED, ACCURACY_LOST = 1, 4, 5


def judge(fitted: Fitted, scaled: Scaled, accuracy: Accuracy | None, compiled: Compiled) -> Report:
    """The whole report, with the verdict on the last thing that the run made."""
    main_first = sorted(compiled.builds, key=lambda each: each.part is not fitted.main)
    results = [each.result for each in main_first]
    report = replace(
        fitted.report,
        notes=[*fitted.report.notes, *scaled.notes, *compiled.notes],
        accuracy=accuracy,
        compilation=next(iter(results), None),
        other_compilations=results[1:],
    )
    return judged(report)


def judged(report: Report) -> Report:
    """The report, with the verdict that its records add up to."""
    verdict = RunVerdict(list(_evidence(report)))
    return replace(report, verdict=verdict, exit_code=verdict.deciding.exit_code)


def _evidence(report: Report) -> Iterator[Evidence]:
    target, done = report.target, report.compilations
    if not report.legal:
        count = len({problem.node for problem in report.blockers})
        nodes = "1 node is" if count == 1 else f"{count} nodes are"
        yield Evidence(LOST, f"Not legal for {target}: {nodes} in the way", REFUSED)
    elif report.check.verdict != "verified":
        yield Evidence(UNKNOWN, f"Legal for {target}, but not checked as a whole", REFUSED)
    else:
        after = " after a split" if report.is_split else ""
        yield Evidence(GOOD, f"Legal for {target}{after}, and checked")
    if report.tuning and not report.tuning.ok:
        yield Evidence(LOST, f"Legal for {target}, but tuning failed", TOOLCHAIN_FAILED)
    if not all(each.ok for each in done):
        yield Evidence(LOST, f"Legal for {target}, but there is no compiled file", TOOLCHAIN_FAILED)
    elif not all(each.checked for each in done):
        yield Evidence(UNKNOWN, f"Compiled for {target}, but the simulator did not confirm it")
    elif any(check.detail for each in done for check in each.outputs):
        yield Evidence(UNKNOWN, f"Compiled for {target}, but an output loses detail")
    elif done:
        yield Evidence(GOOD, f"Compiled for {target}, and the simulator agrees")
    if report.accuracy and report.accuracy.doubt:
        yield Evidence(UNKNOWN, f"Quantised for {target}, but its accuracy is unknown", 6)
    elif report.accuracy and not report.accuracy.ok:
        yield Evidence(LOST, f"Legal for {target}, but INT8 loses too much accuracy", ACCURACY_LOST)
