"""The one place that decides a run's verdict and its exit code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..report.accuracy import Accuracy
from ..report.compilation import Compilation
from ..report.data import RangeFault
from ..report.losses import Loss
from ..report.stored import Report
from ..report.verdict import GOOD, LOST, UNKNOWN, Evidence, RunVerdict
from ..verify.agreement import NOT_CHECKED
from .fitted import Fitted
from .steps.compiling import Compiled
from .steps.quantizing import Scaled

REFUSED, TOOLCHAIN_FAILED, ACCURACY_LOST, ACCURACY_UNKNOWN = 1, 4, 5, 6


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
    if report.range_fault:
        yield _of_range(report.range_fault)
    # The Q/DQ model stands in for a compiled file, until the simulator's own answers are known.
    if report.accuracy and not (done and all(each.losses for each in done)):
        yield _of_stand_in(report.accuracy, target)
    for each in done:
        yield _of_compiled(each, target)
    if (state := report.state) and state.doubt:
        summary = f"Made for {target}, but the drift of its state is unknown"
        yield Evidence(UNKNOWN, summary, ACCURACY_UNKNOWN, f"{state.doubt}.")
    elif state and any(loss.verdict != GOOD for loss in state.losses):
        advice = report.accuracy.advice if report.accuracy else "Try a finer --quantize."
        yield _of_losses(state.losses, f"Over whole sequences, the model for {target}", advice)
    if report.transcripts:
        advice = "Try a finer --quantize, or a longer --cache-length if that cut the text."
        yield _of_losses([report.transcripts], f"In the simulator, the bundle for {target}", advice)


def _of_range(fault: RangeFault) -> Evidence:
    """A simulator may compute more finely than a board, so its agreement does not clear this."""
    harm = "NaN or infinite" if fault.error is None else f"wrong by {fault.error:.0%}"
    where = "a made-up input" if fault.sample is None else f"sample {fault.sample + 1}"
    summary = f"{fault.cause}, which makes {fault.output} {harm} on {where}"
    advice = "Rescale it in the source model, or end the model before it with --outputs." + (
        f" npuopt could not, since {fault.obstacle}." if fault.obstacle else ""
    )
    if fault.sample is None:
        return Evidence(UNKNOWN, summary, ACCURACY_UNKNOWN, f"Give samples with --data. {advice}")
    return Evidence(LOST, summary, ACCURACY_LOST, advice)


def _of_stand_in(accuracy: Accuracy, target: str) -> Evidence:
    if not accuracy.losses:
        summary = f"Quantised for {target}, but its accuracy is unknown"
        return Evidence(UNKNOWN, summary, ACCURACY_UNKNOWN, f"{accuracy.doubt}.")
    return _of_losses(
        accuracy.losses, f"The {accuracy.precision.upper()} model for {target}", accuracy.advice
    )


def _of_compiled(done: Compilation, target: str) -> Evidence:
    if not done.ok:
        summary = f"Legal for {target}, but there is no compiled file"
        return Evidence(LOST, summary, TOOLCHAIN_FAILED, done.advice)
    if done.losses:
        finer = "Try a finer --quantize, or more typical --data. --max-loss accepts the loss."
        return _of_losses(done.losses, f"In the simulator, the file for {target}", finer)
    if done.checked:
        return Evidence(GOOD, f"Compiled for {target}, and the simulator agrees")
    summary = f"Compiled for {target}, but the simulator did not confirm it"
    if done.declined:
        return Evidence(UNKNOWN, summary)
    why = next((f"{x.name}: {x.detail}. " for x in done.outputs if x.verdict == NOT_CHECKED), "")
    return Evidence(UNKNOWN, summary, ACCURACY_UNKNOWN, f"{why}--no-simulate accepts it unchecked.")


def _of_losses(losses: Sequence[Loss], subject: str, advice: str) -> Evidence:
    for loss in losses:
        if loss.verdict == LOST:
            summary = f"{subject} loses too much accuracy in {', '.join(loss.outputs[:2])}"
            return Evidence(LOST, summary, ACCURACY_LOST, advice)
    for loss in losses:
        if loss.verdict == UNKNOWN:
            summary = f"{subject} has an unknown accuracy in {', '.join(loss.outputs[:2])}"
            return Evidence(
                UNKNOWN, summary, ACCURACY_UNKNOWN, f"{loss.why[:1].upper()}{loss.why[1:]}."
            )
    return Evidence(GOOD, f"{subject} keeps the model's answers")
