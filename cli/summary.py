"""A run's report on one screen."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from ..report.data import HostSplit, Outline, PredictedTime, Problem, Tuning, by_trouble
from ..report.record import WarningNote
from ..report.stored import Report
from ..report.text import limits, milliseconds, samples, time_error
from .accuracy import print_accuracy
from .closing import print_closing
from .compiled import print_compilation
from .console import print_table, say

_SHOWN_CAUSES = 4
_SHOWN_KINDS = 8
_SHOWN_NAMES = 12


def print_run(
    report: Report, reports: Sequence[Path], console: Console, *, is_verbose: bool = False
) -> None:
    """Each step's findings, and then the verdict. `reports` are the files that it was saved as."""
    say(console, f"{report.model} for {report.target}", "bold")
    _print_passes(report, console, is_verbose)
    _print_findings(report, console)
    for compiled in report.compilations:
        print_compilation(compiled, console)
    if report.accuracy:
        print_accuracy(report.accuracy, console)
    elif report.state:
        for loss in report.state.losses:
            say(console, f"Over whole sequences, with the state rounded, {loss.verdict}: {loss}")
    if (found := report.transcripts) and found.samples:
        say(console, f"On {found.samples} clips in the simulator, {found.verdict}: {found}")
    print_closing(report, reports, console)


def _print_passes(report: Report, console: Console, is_verbose: bool) -> None:
    """Unless all are wanted, only the passes that the check had a doubt about."""
    rows = []
    for each in report.passes:
        if each.rewrites:
            refuted = sum(rewrite.verdict == "refuted" for rewrite in each.rewrites)
            unverified = sum(rewrite.verdict == "unverified" for rewrite in each.kept)
            dropped = len(each.rewrites) - len(each.kept) - refuted
            counts = (
                (refuted, "refuted and dropped"),
                (unverified, "unverified but needed"),
                (dropped, "unverified and dropped"),
                (sum(bool(x.allowance or x.ties) for x in each.kept), "allowed for rounding"),
            )
            remark = ", ".join(f"{count} {what}" for count, what in counts if count)
            error = f"{each.worst_error:.1e}" if each.worst_error else "0"
            if is_verbose or refuted or unverified or dropped:
                rows.append([each.name, str(len(each.kept)), error, remark])
    if rows:
        print_table(console, ["pass", "rewrites", "worst error", ""], rows, right=(1, 2))
    if not report.rewrites:
        say(console, "  No rewrite was needed.")
    say(console, f"Before: {_outline(report.before)}")
    say(console, f"After:  {_outline(report.after)}")
    if is_verbose and (changes := _changes(report.before, report.after)):
        say(console, f"        {changes}", "dim")
    if report.times and not (report.accuracy or report.compilation):  # Those have a later time.
        say(console, f"Estimated time: {'; '.join(map(_time, report.times))}.")
        say(console, f"        {time_error(report.times[0])}", "dim")


def _print_findings(report: Report, console: Console) -> None:
    for rewrite in [each for each in report.rewrites if each.verdict == "refuted"][:3]:
        say(console, f"Refuted: {rewrite.rule} on {rewrite.node}: {rewrite.detail}", "yellow")
    for note in report.notes:
        is_warning = isinstance(note, WarningNote)
        say(console, note if is_warning else f"Note: {note}", "yellow" if is_warning else None)
    print_problems(report.problems, console)
    if report.host is not None:
        _print_host(report.host, report, console)
    if report.tuning is not None:
        _print_tuning(report.tuning, console)
    _print_verdict(report, console)


def _outline(outline: Outline) -> str:
    return f"{outline.nodes} nodes, opset {outline.opset}, {outline.weights} of weights"


def _time(time: PredictedTime) -> str:
    before = f"{milliseconds(time.before)} -> " if time.before else ""
    return f"{time.precision.upper()} {before}{milliseconds(time.after)}"


def _changes(before: Outline, after: Outline) -> str:
    counts = {
        op: (before.operators.get(op, 0), after.operators.get(op, 0))
        for op in before.operators | after.operators
    }
    return ", ".join(f"{op} {old} -> {new}" for op, (old, new) in counts.items() if old != new)


def print_problems(problems: Sequence[Problem], console: Console) -> None:
    """Name the nodes in the way. Those with the same trouble share their lines."""
    for index, members in enumerate(by_trouble(problems)):
        blocks, op_type, advice = members[0].blocks, members[0].op_type, members[0].advice
        on_cpu = members[0].severity == "cpu"
        if on_cpu and index >= _SHOWN_KINDS:
            say(console, "More run on the CPU: see --report.", "yellow")
            break
        names = list(dict.fromkeys(each.node for each in members))
        shown = _SHOWN_NAMES if blocks else 3
        more = f" and {len(names) - shown} more (see --report)" if len(names) > shown else ""
        label = "Refused" if blocks else f"Warning, {members[0].trouble}"
        line = f"{label}: {', '.join(names[:shown])}{more} ({op_type}): {members[0].reason}."
        say(console, line, "red" if blocks else "yellow")
        if advice and not on_cpu:
            say(console, f"  {advice}")


def _print_host(host: HostSplit, report: Report, console: Console) -> None:
    say(console, host.summary, None if host.split else "yellow")
    for number, choice in enumerate(host.choices, 1):
        say(console, f"  {number}. {choice}")
    if not host.split:
        return
    shown = host.causes[:_SHOWN_CAUSES]
    for cause in dict.fromkeys(f"{x.node} ({x.op_type}): {x.reason}" for x in shown):
        say(console, f"  To the host: {cause}.")
    if rest := host.causes[_SHOWN_CAUSES:]:
        kinds = ", ".join(dict.fromkeys(cause.op_type for cause in rest))
        say(console, f"  To the host: {len(rest)} more ({kinds}).")
    rows = [
        [name, "NPU" if on_npu else "host", str(x.nodes), _ports(x.inputs), _ports(x.outputs)]
        for name, on_npu, x in report.order
    ]
    print_table(console, ["in order", "on", "nodes", "takes", "gives"], rows, right=(2,))
    if spare := [name for name in host.parts if name not in [row[0] for row in rows]]:
        say(console, f"  To use the NPU only once, run npu with {' and '.join(spare)} on the host.")


def _ports(shapes: dict[str, list[int] | None]) -> str:
    ports = [f"{name} {shape}" if shape else name for name, shape in shapes.items()]
    more = len(ports) - _SHOWN_CAUSES
    return ", ".join(ports[:_SHOWN_CAUSES]) + (f" and {more} more" if more > 0 else "")


def _print_tuning(tuning: Tuning, console: Console) -> None:
    if tuning.trials:
        heads = ["setting", "estimated ms", "cycles", "traffic, KB", "CPU layers", "outcome"]
        print_table(console, heads, [trial.cells for trial in tuning.trials], right=(1, 2, 3, 4))
    say(console, tuning.summary, None if tuning.ok else "red")


def _print_verdict(report: Report, console: Console) -> None:
    check = report.check
    if check.verdict == "verified":
        inputs = samples(check.samples, check.real_data)
        held_to = limits(check.tolerance, check.allowance, check.ties)
        figures = f"error {check.error or 0:.1e}, {held_to}"
        whole = "the chain of parts" if report.is_split else "the whole model"
        say(console, f"Checked: {whole} matches on {inputs} ({figures}).", "green")
    else:
        say(console, f"Not checked as a whole: {check.detail}.", "yellow")
    if report.legal:
        say(console, f"Legal for {report.target}.", "bold green")
    else:
        count = len({each.node for each in report.blockers})
        nodes = "1 node is" if count == 1 else f"{count} nodes are"
        say(console, f"Not legal for {report.target}: {nodes} in the way.", "bold red")
