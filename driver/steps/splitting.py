"""Splitting a draft if the user asked for it, and telling them what a split does or would do."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...irgraph.names import all_values, origin
from ...irgraph.query import used_outputs
from ...quantize.mixed import float_tail
from ...quantize.network import Network
from ...quantize.traps import Trap
from ...report.data import Cause, HostSplit, Link, Problem
from ...report.record import warning
from ...rewrite.ledger import outline
from ..chain import MAIN
from ..fitted import Fitted
from ..host.cut import can_cross
from ..host.split import Split, Splitter
from ..host.tail import Tail, slow_tail
from ..job import Draft, Job
from ..plan import Plan
from .stages import is_quantised
from .timing import times_of


def split_model(job: Job, whole: Fitted, *, splits: bool, quantizes: bool) -> Fitted:
    """Give the host what does not suit the NPU if that is wanted, and else say if it would help."""
    traps, tail = whole.traps, _slow_tail(whole)
    if tail and not splits:
        whole = whole.noting(
            f"The last layers only move or scale data. With --split-host the host runs them,"
            f" which would save about {tail.costs}."
        )
    if whole.report.legal and not traps and not (tail and splits):
        unmoved = "Everything suits the NPU, so nothing moved to the host."
        return whole.noting(unmoved) if splits else whole
    job.options.progress("Looking for a cut", None)
    splitter, fitted = Splitter(job, Draft(whole.main.model, whole.plan, whole.report)), whole
    split = splitter.split(traps, tail.nodes if tail else ()) if splits else splitter.split()
    if splits and split:
        fitted = _in_parts(whole, split, _record(splitter, split, traps, tail))
        fitted = fitted.noting(*_blind_spots(job))
        traps = [trap for trap in traps if trap.node not in split.moved]
    elif splits and not whole.report.legal:
        fitted = replace(whole, report=replace(whole.report, host=_obstacle(splitter)))
    elif not whole.report.legal:
        fitted = replace(whole, report=replace(whole.report, problems=_advised(splitter, split)))
    if fitted.report.host:
        fitted = fitted.noting(*_doubts(splitter))
    if whole.precision == "int8":
        traps = [trap for trap in traps if not (quantizes and _stays_in_floats(trap, whole.plan))]
        fitted = fitted.noting(*_warnings(splitter, traps, may_cut=not splits))
    return fitted


def _in_parts(whole: Fitted, split: Split, host: HostSplit) -> Fitted:
    report = replace(split.report, host=host)
    on_npu = [part.model.graph for part in split.parts if part.on_npu]
    if not any(map(is_quantised, on_npu)):
        before = {each.precision: each.before for each in whole.report.times}
        report.times = times_of(on_npu, whole.plan.timed_target, before)
    return replace(whole, parts=split.parts, spare=split.spare, report=report)


def _slow_tail(whole: Fitted) -> Tail | None:
    if not whole.report.times:
        return None
    time = whole.report.times[0]
    return slow_tail(whole.main.model.graph, whole.plan.target.engine, time.precision, time.after)


def _stays_in_floats(trap: Trap, plan: Plan) -> bool:
    chip, graph = plan.target.integers, trap.node.graph
    return bool(chip and graph and float_tail(Network(graph, chip), trap))


def with_advice_on_cuts(job: Job, draft: Draft) -> list[Problem]:
    """The draft's problems, with a way to cut the model if there is one that works."""
    if draft.report.legal:
        return draft.report.problems
    splitter = Splitter(job, draft)
    return _advised(splitter, splitter.split())


def _percent(share: float) -> str:
    """Never rounded to all or to nothing."""
    if 0.99 < share < 1 or 0 < share < 0.01:
        return "over 99%" if share > 0.5 else "under 1%"
    return f"{share:.0%}"


def _advised(splitter: Splitter, split: Split | None) -> list[Problem]:
    report = splitter.draft.report
    if split:
        kept = _percent(split.npu_share)
        advice = f"--split-host makes the model legal, with {kept} of its multiply-adds on the NPU."
    elif names := ",".join(_outputs_before(splitter)):
        advice = f"--outputs {shlex.quote(names)} ends the model before all that is refused."
    else:
        return report.problems
    return [
        replace(each, advice=f"{each.advice} {advice}".lstrip()) if each.blocks else each
        for each in report.problems
    ]


def _record(
    splitter: Splitter, split: Split, traps: Sequence[Trap], tail: Tail | None
) -> HostSplit:
    causes = [(trap.node, trap.reason) for trap in traps if trap.node in split.moved]
    causes += [(node, problem.reason) for node, problem in splitter.blocked.items()]
    if tail and tail.nodes[-1] in split.moved:
        causes.append((tail.nodes[-1], f"from here on the host is faster, by about {tail.costs}"))
    several = f", in {sum(part.on_npu for part in split.parts)} parts" if split.spare else ""
    return HostSplit(
        split=True,
        npu_share=split.npu_share,
        summary=f"The NPU keeps {_percent(split.npu_share)} of the multiply-adds{several}.",
        order=[Link(part.name, part.on_npu) for part in split.parts],
        parts={x.name: outline(x.model) for x in (*split.parts, *split.spare) if x.name != MAIN},
        causes=[Cause(origin(node), node.op_type, reason) for node, reason in causes],
    )


def _doubts(splitter: Splitter) -> list[str]:
    """How far the share of the multiply-adds can be trusted."""
    work, notes = splitter.work, []
    if work.follows_data and not splitter.job.baseline.is_real:
        notes.append(
            "The size of some layers depends on the data, and the shares are from a run on made-up"
            " inputs. Give typical ones with --data."
        )
    if nodes := work.uncounted:
        more = f" and {len(nodes) - 1} more" if nodes[1:] else ""
        notes.append(
            f"No run showed the work of {origin(nodes[0])} ({nodes[0].op_type}){more}. Each such"
            " layer is counted as the costliest one that is known."
        )
    return notes


def _blind_spots(job: Job) -> list[str]:
    """A detector that finds nothing in the samples gives the same output whatever the NPU does."""
    expected = job.baseline.expected
    return [
        f"The output {name} is empty or all zeros on the samples, so the check of the chain says"
        " little about it. Give samples with something to find (--data)."
        for name in (expected[0] if expected else ())
        if all(isinstance(x[name], np.ndarray) and not x[name].any() for x in expected)
    ]


def _obstacle(splitter: Splitter) -> HostSplit:
    """Why no split will do, and what the user can choose from."""
    work, best = splitter.work, splitter.best
    layout = splitter.layout(best, splitter.blocked)
    limit, needed = splitter.job.options.max_host_share, splitter.host_percent(layout)
    choices = []
    if not best.npu:
        summary = "No cut helps: nothing would be left for the NPU."
    elif needed <= limit:
        summary = "No cut helps: what would stay on the NPU is still not legal."
    else:
        kept = _percent(work.share(x for each in layout if each.on_npu for x in each.nodes))
        node = max((x for each in layout if not each.on_npu for x in each.nodes), key=work.products)
        why = "it is refused" if node in splitter.blocked else "it lies between refused nodes"
        if not all(map(can_cross, used_outputs(node))):
            why = "its size depends on the data"
        summary = (
            f"The NPU would keep {kept} of the multiply-adds, and the host may take {limit:g}%."
            f" The host's costliest layer is {origin(node)} ({node.op_type}): {why}."
        )
        choices.append(f"Accept that: add --max-host-share {needed}.")
        if names := ",".join(_outputs_before(splitter)):
            choices.append(
                f"Stop before the refused nodes with --outputs {shlex.quote(names)}, and export"
                " what follows them as a second model of a fixed size, so that the NPU runs both."
            )
    choices.append("Replace the refused nodes in the source model, or by a rule (--plugin).")
    return HostSplit(split=False, npu_share=None, summary=summary, choices=choices)


def _outputs_before(splitter: Splitter) -> list[str]:
    """Where to end the model before all that is refused, if the user's model has such names."""
    front = splitter.cutter.cut((), last=splitter.blocked).npu
    names = [str(value.name) for value in splitter.parts.outputs_of(front)]
    known = {value.name for value in all_values(splitter.job.source.load().graph)}
    return names if splitter.work.share(front) and known.issuperset(names) else []


def _warnings(splitter: Splitter, traps: Sequence[Trap], *, may_cut: bool) -> list[str]:
    notes: list[str] = []
    for trap in traps[:3]:
        if may_cut and splitter.is_near_the_end(trap):
            notes.append(trap.warning("Add --split-host to cut the model before it."))
        else:
            notes.append(trap.warning("Rescale that input in the source model, or keep floats."))
    if traps[3:]:
        notes.append(warning(f"{len(traps) - 3} more nodes lose their small values in INT8."))
    return notes
