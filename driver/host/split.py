"""Cutting a rewritten model, and making sure that what stays on the NPU is legal."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

import onnx_ir as ir

from ...errors import CheckError
from ...irgraph.names import origin
from ...irgraph.parts import Parts, live_nodes
from ...quantize.traps import Trap
from ...report.data import PassReport, Problem
from ...report.stored import Report
from ...rewrite.ledger import outline
from ...verify.inputs import Sample
from ...verify.probes import Trace
from ...verify.runtime import CannotRun
from ..chain import MAIN, Part
from ..job import Draft, Job
from ..steps.stages import rewrite
from .cut import Cut, Cutter
from .stretches import Stretch, stretches
from .work import Work

# A border can make a node illegal, as one inside a GELU does to its Erf. Then it moves again.
_ROUNDS = 4
# A trap costs nothing in floats, so avoiding one is worth only this share of the multiply-adds.
_TRAP_SHARE = 0.05


# In a part's metadata, so that a later run knows which files are its own to remove.
PART_MARK = "npuopt.host_part"


@dataclass
class Split:
    """The parts in order, and the report on the NPU's."""

    parts: list[Part]
    # With several parts on the NPU: "pre" and "post", which run all but the largest on the host.
    spare: list[Part]
    report: Report
    npu_share: float
    moved: Collection[ir.Node]  # The host's nodes, in the draft that was cut.


def named_part(model: ir.Model, name: str, on_npu: bool) -> Part:
    """The model as a part. Any but the main one says in its file which it is."""
    if name != MAIN:
        model.metadata_props[PART_MARK] = name
    return Part(name, model, on_npu)


class Splitter:
    """The ways to cut one draft, which stays as it is."""

    def __init__(self, job: Job, draft: Draft) -> None:
        self.job, self.draft, graph = job, draft, draft.model.graph
        self.blocked = _nodes_of(graph, draft.report.blockers)
        self.parts = Parts(draft.model, live_nodes(graph, set(self.blocked)))
        self.work = Work(graph, job.baseline.samples, are_real=job.baseline.is_real)
        self.cutter = Cutter(self.parts.live, self.work, draft.plan.target)

    @cached_property
    def best(self) -> Cut:
        """The cut that leaves out just the nodes that the target refuses."""
        return self.cutter.cut(self.blocked)

    def host_percent(self, layout: Sequence[Stretch]) -> int:
        """The host's part of the multiply-adds, rounded up."""
        return ceil(100 * self.work.share(_on_host(layout)))

    def layout(
        self, cut: Cut, banned: Collection[ir.Node], last: Collection[ir.Node] = ()
    ) -> list[Stretch]:
        """The cut as it is if that leaves the host no more than its share, and else cut further."""
        pre, npu, post = _stretches_of(cut)
        if not cut.npu or self.host_percent([*pre, *post]) <= self.job.options.max_host_share:
            return [*pre, *npu, *post]
        pre, post = (
            stretches(side, banned, last, self.work, self.draft.plan.target)
            for side in (cut.pre, cut.post)
        )
        return [*pre, *npu, *post]

    def is_near_the_end(self, trap: Trap) -> bool:
        """Whether the host can take over from this Concat on."""
        return self.work.share(self.cutter.descendants([trap.start])) <= _TRAP_SHARE

    def split(self, traps: Sequence[Trap] = (), slow: Collection[ir.Node] = ()) -> Split | None:
        """The best split that leaves the NPU a legal model and its share. None if there is none.

        If it can, the host also takes the traps near the end, and the `slow` nodes.
        """
        last = {*slow, *(trap.start for trap in traps if self.is_near_the_end(trap))}
        if last and (found := self._split(last)):
            return found
        return self._split(set()) if self.blocked else None

    def _split(self, last: set[ir.Node]) -> Split | None:
        banned = set(self.blocked)
        cut = self.cutter.cut(banned, last) if last else self.best
        for _ in range(_ROUNDS):
            layout = self.layout(cut, banned, last)
            if not cut.npu or self.host_percent(layout) > self.job.options.max_host_share:
                break
            found = self._apply(cut, layout)
            if found is None or found.report.legal:
                return found
            names = {problem.node for problem in found.report.blockers}
            banned |= {node for node in self.parts.live if origin(node) in names}
            cut = self.cutter.cut(banned, last)
        return None

    def _apply(self, cut: Cut, layout: Sequence[Stretch]) -> Split | None:
        coarse = self._extract([each for side in _stretches_of(cut) for each in side], cut)
        main = next(part for part in coarse if part.name == MAIN)
        parts, spare, report = coarse, [], replace(self.draft.report, problems=[])
        if sum(each.on_npu for each in layout) > 1:
            parts = [main if x.name == MAIN else x for x in self._extract(layout, cut)]
            spare = [part for part in coarse if part is not main]
        known, last = dict(self.job.baseline.samples[0]), [x for x in parts if x.on_npu][-1]
        try:
            for part in parts[: parts.index(last) + 1]:
                if part.on_npu:
                    report = self._settled(part.model, part.inputs(known), report)
                if part is not last:
                    known |= part.runnable().interpret(known)
        except (CannotRun, CheckError):
            return None
        report.after, moved = outline(main.model), _on_host(layout)
        return Split(parts, spare, report, 1 - self.work.share(moved), set(moved))

    def _extract(self, layout: Sequence[Stretch], cut: Cut) -> list[Part]:
        outputs = list(self.draft.model.graph.outputs)
        # The last part gives all of the model's outputs, if only by passing some of them on.
        earlier = {node for each in layout[:-1] for node in each.nodes}
        if layout[-1].on_npu and not earlier.isdisjoint(value.producer() for value in outputs):
            layout = [*layout, Stretch([], on_npu=False)]
        is_chain, parts = sum(each.on_npu for each in layout) > 1, []
        for number, each in enumerate(layout, 1):
            is_last = number == len(layout)
            name = f"part{number}" if is_chain else "post" if is_last else "pre"
            model = self.parts.extract(
                each.nodes, outputs if is_last else self.parts.outputs_of(each.nodes)
            )
            parts.append(named_part(model, MAIN if each.nodes is cut.npu else name, each.on_npu))
        return parts

    def _settled(self, npu: ir.Model, sample: Sample, before: Report) -> Report:
        """Rewrite a part for the NPU again: without the host's nodes, it may take another opset."""
        plan = self.draft.plan
        trace = Trace({value: sample[str(value.name)] for value in npu.graph.inputs})
        rewriter = self.job.rewriter(npu, plan, trace)
        problems = rewrite(npu, plan, rewriter)
        return replace(
            before,
            passes=_merged(before.passes, rewriter.ledger.passes()),
            problems=[*before.problems, *problems],
            notes=[*before.notes, *rewriter.ledger.notes[:5]],
        )


def _stretches_of(cut: Cut) -> list[list[Stretch]]:
    sides = ((cut.pre, False), (cut.npu, True), (cut.post, False))
    return [[Stretch(nodes, on_npu)] if nodes else [] for nodes, on_npu in sides]


def _on_host(layout: Sequence[Stretch]) -> list[ir.Node]:
    return [node for each in layout if not each.on_npu for node in each.nodes]


def _nodes_of(graph: ir.Graph, problems: Collection[Problem]) -> Mapping[ir.Node, Problem]:
    named = {(problem.node, problem.op_type): problem for problem in reversed(list(problems))}
    return {node: named[key] for node in graph if (key := (origin(node), node.op_type)) in named}


def _merged(first: Sequence[PassReport], second: Sequence[PassReport]) -> list[PassReport]:
    merged = {each.name: each for each in first}
    for each in second:
        old = merged.get(each.name, PassReport(each.name, each.summary))
        drawn = {example.rule for example in old.examples}
        merged[each.name] = replace(
            old,
            rewrites=[*old.rewrites, *each.rewrites],
            declined=list(dict.fromkeys([*old.declined, *each.declined])),
            examples=[*old.examples, *(x for x in each.examples if x.rule not in drawn)],
        )
    return list(merged.values())
