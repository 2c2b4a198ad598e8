"""`check`: what a target would make of a model as it is, and which rule would mend each thing."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from ..frontend.source import ModelLike
from ..irgraph import facts
from ..irgraph.names import origin
from ..irgraph.regions import Region
from ..passes.limits.tensors import static_shapes
from ..passes.opset import PASS as CONVERT_OPSET
from ..report.data import Problem
from ..rewrite.ledger import problem
from ..rewrite.rule import Pass, Rule
from ..rewrite.target import Target
from .job import started
from .options import RewriteOptions
from .plan import make_plan
from .rows import taking
from .steps.fitting import prepare
from .steps.splitting import with_advice_on_cuts


@dataclass(frozen=True)
class _Check(RewriteOptions):
    model: ModelLike
    target: str | Target


@taking(_Check)
def check(options: _Check) -> list[Problem]:
    """Every node that the target would refuse, get wrong or run on its CPU. Writes nothing.

    `mended_by` names the rule that removes the problem in a real run, and is empty if none does.
    The keywords are those of `optimize` that concern reading and rewriting.
    """
    plan = make_plan(options.target, options)
    chip = plan.target
    found: dict[tuple[str, str], Problem] = {}
    menders: dict[tuple[str, str], str] = {}

    def note(node: ir.Node) -> list[tuple[str, str]]:
        """Shapes are known only once the nodes before it have folded, so each is asked late."""
        violations = chip.violations(node)
        is_users = node not in facts.LINEAGE
        for violation in violations:
            if is_users and violation.constraint != static_shapes.name:
                found.setdefault((origin(node), violation.constraint), problem(node, violation))
        return [(origin(node), violation.constraint) for violation in violations]

    def observe(owner: Pass, rule: Rule, old: Region, new: Region) -> None:
        for node in old.nodes:
            menders.update(dict.fromkeys(note(node), f"{owner.name} ({rule.name})"))

    with started(options.model, options) as read:
        job = prepare(read)
        order: dict[str, int] = {}
        for node in job.source.load().graph:
            order[origin(node)] = len(order)
            note(node)
        draft = job.rewrite(plan, observe)
        report = replace(draft.report, problems=with_advice_on_cuts(job, draft))

    remaining = {(each.node, each.constraint): each for each in report.problems}
    problems = [
        replace(each, advice="", mended_by=menders.get(key, "fold-constants (it becomes dead)"))
        for key, each in found.items()
        if key not in remaining
    ]
    problems += remaining.values()
    problems.sort(key=lambda each: order.get(each.node, len(order)))
    if not chip.min_opset <= report.before.opset <= chip.max_opset:
        is_mended = chip.min_opset <= report.after.opset <= chip.max_opset
        wanted = min(max(report.before.opset, chip.min_opset), chip.max_opset)
        reason = f"it has opset {report.before.opset}, and {chip.name} needs opset {wanted}"
        mender = CONVERT_OPSET.name if is_mended else ""
        problems.insert(0, Problem("the model", "", "opset", "refused", reason, "", mender))
    return problems
