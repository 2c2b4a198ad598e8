"""The exact steps, from the user's model to parts that suit the chip."""

from __future__ import annotations

from dataclasses import replace

from ...irgraph.names import origin
from ...irgraph.query import is_op
from ...irgraph.regions import Region
from ...quantize.traps import Trap, find_traps
from ...rewrite.rule import Pass, Rule
from ..chain import MAIN, Part
from ..fitted import Fitted
from ..job import Draft, Job
from ..plan import SIMPLIFIER, Plan
from .dequantizing import dequantize_model
from .simplifying import simplify_model
from .splitting import split_model
from .stages import is_quantised


def prepare(job: Job) -> Job:
    """Whatever is to be done to the whole model before the rules see it."""
    if job.options.dequantize:
        job = dequantize_model(job)
    if job.options.simplify and SIMPLIFIER not in job.options.skip:
        job = simplify_model(job)
    return job


def fit(job: Job, plan: Plan, precision: str, *, splits: bool, quantizes: bool = False) -> Fitted:
    """Rewrite the whole model, and with `splits` give the host what does not suit the NPU."""
    wants_traps = splits or precision == "int8"
    draft, traps = _with_traps(job, plan) if wants_traps else (job.rewrite(plan), [])
    parts = [Part(MAIN, draft.model, on_npu=True)]
    whole = Fitted(draft.plan, precision, parts, draft.report, traps=traps)
    return split_model(job, whole, splits=splits, quantizes=quantizes)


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
