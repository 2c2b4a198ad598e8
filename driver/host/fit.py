"""Splitting a draft if the user asked for it, and telling them what a split does or would do."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ...irgraph.names import all_values, origin
from ...irgraph.query import is_op, used_outputs
from ...irgraph.regions import Region
from ...quantize.traps import Trap, find_traps
from ...rewrite.ledger import outline
from ...rewrite.rule import Pass, Rule
from ..chain import MAIN, Part
from ..job import Draft, Job
from ..plan import Plan
from ..quantizing import will_mend
from ..run import Run
from ..stages import is_quantised
from ..timing import times_of
from .cut import can_cross
from .split import Split, Splitter
from .tail import Tail, slow_tail


def rewrite_model(run: Run) -> None:
    """Rewrite the whole model, and look for INT8 traps if anything will come of that."""
    job, plan = run.job, replace(run.plan, only_int8=run.precision == "int8")
    wants_traps = run.options.split_host or run.precision == "int8"
    draft, run.traps = _with_traps(job, plan) if wants_traps else (job.rewrite(plan), [])
    run.parts, run.spare = [Part(MAIN, draft.model, on_npu=True)], []
    run.report, run.plan = draft.report, draft.plan


def split_model(run: Run) -> None:
    """Give the host what does not suit the NPU with `split_host`, and else say if that helps."""
    job, traps, splits = run.job, run.traps, run.options.split_host
    tail = _slow_tail(run)
    if tail and not splits:
        run.report.notes.append(
            f"The last layers only move or scale data. With --split-host the host runs them,"
            f" which would save about {tail.costs}."
        )
    if run.report.legal and not traps and not (tail and splits):
        if splits:
            run.report.notes.append("Everything suits the NPU, so nothing moved to the host.")
        return
    job.options.progress("Looking for a cut", None)
    draft = Draft(run.main.model, run.plan, run.report)
    splitter = Splitter(job, draft)
    split = splitter.split(traps, tail.nodes if tail else ()) if splits else splitter.split()
    if splits and split:
        before = {each.precision: each.before for each in run.report.times}
        run.parts, run.spare, run.report = split.parts, split.spare, split.report
        on_npu = [part.model.graph for part in run.parts if part.on_npu]
        if not any(map(is_quantised, on_npu)):
            run.report.times = times_of(on_npu, run.plan.timed_target, before)
        run.report.host = _record(splitter, split, traps, tail)
        run.report.notes += _blind_spots(job)
        traps = [trap for trap in traps if trap.node not in split.moved]
    elif splits and not run.report.legal:
        run.report.host = _obstacle(splitter)
    elif not run.report.legal:
        _advise(splitter, split)
    if run.report.host:
        run.report.notes += _doubts(splitter)
    if run.precision == "int8":
        traps = [trap for trap in traps if not will_mend(run, trap)]
        run.report.notes += _warnings(splitter, traps)


def _slow_tail(run: Run) -> Tail | None:
    if not run.report.times:
        return None
    time = run.report.times[0]
    return slow_tail(run.main.model.graph, run.plan.target.engine, time.precision, time.after)


def _with_traps(job: Job, plan: Plan) -> tuple[Draft, list[Trap]]:
    """A draft and its traps. A trap that a pass merged into one layer could not be seen or cut."""
    merged_by: dict[str, str] = {}

    def observe(owner: Pass, rule: Rule, old: Region, new: Region) -> None:
        if owner.optional and not any(is_op(node, "Concat") for node in new.nodes):
            merged_by.update({origin(x): owner.name for x in old.nodes if is_op(x, "Concat")})

    draft, samples = job.rewrite(plan, observe), job.baseline.samples
    if is_quantised(draft.model.graph):
        return draft, []
    job.options.progress("Measuring the ranges of tensors", None)
    at_first = find_traps(job.source.load().graph, samples) if merged_by else []
    if hiding := {merged_by[name] for x in at_first if (name := origin(x.node)) in merged_by}:
        passes = tuple(each for each in plan.passes if each.name not in hiding)
        draft, traps = _with_traps(job, replace(plan, passes=passes))
        names = ", ".join(sorted(hiding))
        draft.report.notes.append(f"{names} was left out: it would merge very different ranges.")
        return draft, traps
    return draft, find_traps(draft.model.graph, samples)


def advise_on_cuts(job: Job, draft: Draft) -> None:
    """Add to the advice on what is refused a way to cut the model, if there is one that works."""
    if not draft.report.legal:
        splitter = Splitter(job, draft)
        _advise(splitter, splitter.split())


def _percent(share: float) -> str:
    """Never rounded to all or to nothing."""
    if 0.99 < share < 1 or 0 < share < 0.01:
        return "over 99%" if share > 0.5 else "under 1%"
    return f"{share:.0%}"


def _advise(splitter: Splitter, split: Split | None) -> None:
    report = splitter.draft.report
    if split:
        kept = _percent(split.npu_share)
        advice = f"--split-host makes the model legal, with {kept} of its multiply-adds on the NPU."
    elif names := ",".join(_outputs_before(splitter)):
        advice = f"--outputs {shlex.quote(names)} ends the model before all that is refused."
    else:
        return
    report.problems = [
        replace(each, advice=f"{each.advice} {advice}".lstrip()) if each.blocks else each
        for each in report.problems
    ]


def _record(
    splitter: Splitter, split: Split, traps: Sequence[Trap], tail: Tail | None
) -> dict[str, Any]:
    causes = [(trap.node, trap.reason) for trap in traps if trap.node in split.moved]
    causes += [(node, problem.reason) for node, problem in splitter.blocked.items()]
    if tail and tail.nodes[-1] in split.moved:
        causes.append((tail.nodes[-1], f"from here on the host is faster, by about {tail.costs}"))
    several = f", in {sum(part.on_npu for part in split.parts)} parts" if split.spare else ""
    return {
        "split": True,
        "npu_share": split.npu_share,
        "summary": f"The NPU keeps {_percent(split.npu_share)} of the multiply-adds{several}.",
        "order": [{"name": part.name, "on_npu": part.on_npu} for part in split.parts],
        "parts": {
            x.name: asdict(outline(x.model)) for x in (*split.parts, *split.spare) if x.name != MAIN
        },
        "causes": [
            {"node": origin(node), "op_type": node.op_type, "reason": reason}
            for node, reason in causes
        ],
        "choices": [],
    }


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


def _obstacle(splitter: Splitter) -> dict[str, Any]:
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
    return {
        "split": False,
        "npu_share": None,
        "summary": summary,
        "parts": {},
        "causes": [],
        "choices": choices,
    }


def _outputs_before(splitter: Splitter) -> list[str]:
    """Where to end the model before all that is refused, if the user's model has such names."""
    front = splitter.cutter.cut((), last=splitter.blocked).npu
    names = [str(value.name) for value in splitter.parts.outputs_of(front)]
    known = {value.name for value in all_values(splitter.job.source.load().graph)}
    return names if splitter.work.share(front) and known.issuperset(names) else []


def _warnings(splitter: Splitter, traps: Sequence[Trap]) -> list[str]:
    may_cut = not splitter.job.options.split_host
    notes = []
    for trap in traps[:3]:
        if may_cut and splitter.is_near_the_end(trap):
            notes.append(trap.warning("Add --split-host to cut the model before it."))
        else:
            notes.append(trap.warning("Rescale that input in the source model, or keep floats."))
    if traps[3:]:
        notes.append(f"Warning: {len(traps) - 3} more nodes are INT8 traps.")
    return notes
