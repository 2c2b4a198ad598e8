"""One model, loaded and run once, that can then be rewritten for any plan."""

from __future__ import annotations

import gc
import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from ..errors import CheckError
from ..files import scratch_folder
from ..frontend.normalization import normalizations, require_pixel_scale
from ..frontend.source import ModelLike, Source
from ..frontend.usage import files_beside
from ..irgraph.names import origin
from ..irgraph.regions import Region
from ..passes.simplify import NARROW_FLOAT64
from ..passes.simplify.precision import require_no_float64
from ..quantize.dequantize import per_channel_scales
from ..quantize.ranges import Ranges, attach_ranges
from ..report.data import PassReport, Rewrite, WholeCheck
from ..report.record import warning
from ..report.stored import Report
from ..rewrite.ledger import outline
from ..rewrite.loop import Rewriter, Stop
from ..rewrite.rule import Pass, Rule, Stage
from ..verify.models import Runnable
from ..verify.probes import Trace
from .baseline import Baseline, checked_samples, input_specs, original_of
from .defaults import with_defaults
from .options import RewriteOptions
from .plan import SIMPLIFIER, Plan
from .reading import open_model
from .sequences import find_state, read_samples, with_state
from .steps.stages import is_quantised, rewrite, wanted_opset
from .steps.timing import times_of

_OBJECTS_PER_COLLECTION = 50_000
Observer = Callable[[Pass, Rule, Region, Region], None]


@dataclass
class Draft:
    """A rewritten model that has not been saved or compared with the original yet."""

    model: ir.Model
    plan: Plan
    report: Report


class Job:
    """Holds the original's results, so that every rewriting of it is judged against the same."""

    def __init__(self, model: ModelLike, options: RewriteOptions, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        options.progress("Reading the model", None)
        self.source = open_model(model, options, scratch)
        self._spare: ir.Model | None = self.source.load()
        graph = self._spare.graph
        self.name = Path(model).name if isinstance(model, str | Path) else graph.name or "model"
        self.before = outline(self._spare)
        self.notes = list(self.source.notes)
        self._per_channel = per_channel_scales(self._spare)
        state = find_state(self.source, graph, options)
        read = partial(read_samples, state, self.source, graph, options)
        options, data, taken = with_defaults(options, self.source.usage, graph, read)
        self.options = options
        data, self.state = with_state(data, state, self.source, graph, options, scratch)
        self.samples = data.samples  # Before mean and std.
        self.sample_files = data.sources
        self.notes += [*taken, *data.notes]
        self.by_input = normalizations(input_specs(graph), options.mean, options.std)
        statistics = input_specs(graph), options.mean, options.std
        require_pixel_scale(*statistics, self.samples, has_pictures=data.has_pictures)
        self.original = original_of(self.source, graph)
        options.progress("Running the original", None)
        real = checked_samples(self.samples, graph, options)
        self.baseline = Baseline.of(self.original, graph, real)
        self._start = self.source  # What the rules begin from.
        self.ranges: Ranges = {}  # The trained ones, by the tensors' names at the start.
        self.whole_passes: list[PassReport] = []
        self.doubt = ""  # Why a step that is not exact could be neither passed nor refused.
        given = [Path(model)] if isinstance(model, str | os.PathLike) else []
        # No output may replace these.
        self.inputs = [*given, *self.source.weight_files, *data.files, *map(Path, options.plugins)]
        self.inputs += self.source.made_from
        self.inputs += [path for file in given for path in files_beside(file)]

    def load(self) -> ir.Model:
        """A fresh copy of what the rules begin from."""
        model, self._spare = self._spare or self._start.load(), None
        attach_ranges(model.graph, self.ranges)
        return model

    def starting_from(self, file: Path) -> Job:
        """The job, with the rules beginning from a file that a step made of the model."""
        job = copy(self)
        job._start, job._spare = Source(file, bounds=self.source.bounds), None
        return job

    def with_own_baseline(self, ranges: Ranges) -> Job:
        """The job, judging rewrites against what they now begin from, in place of the original."""
        job = copy(self)
        job.ranges, job._spare = ranges, self._start.load()
        graph, real = job._spare.graph, self.baseline.samples if self.baseline.is_real else []
        job.baseline = Baseline.of(original_of(self._start, graph), graph, real)
        return job

    def noting(self, *notes: str, passes: Sequence[PassReport] = (), doubt: str = "") -> Job:
        """The job, with more to report."""
        job = copy(self)
        job.notes, job.whole_passes = [*self.notes, *notes], [*self.whole_passes, *passes]
        job.doubt = doubt or self.doubt
        return job

    def rewriter(
        self, model: ir.Model, plan: Plan, trace: Trace, observer: Observer | None = None
    ) -> Rewriter:
        """The loop for this model, which may be a part of the job's."""
        return Rewriter(
            model.graph,
            plan.timed_target,
            wanted_opset(model, plan),
            trace,
            self.source.bounds,
            self.options.progress,
            observer=observer,
            require_progress=require_no_float64,
        )

    def _rewriter(self, model: ir.Model, plan: Plan, observer: Observer | None) -> Rewriter:
        return self.rewriter(model, plan, self.baseline.trace(model.graph), observer)

    def rewrite(self, plan: Plan, observer: Observer | None = None) -> Draft:
        """Rewrite a fresh copy of the model, checking each step."""
        model = self.load()
        notes = list(self.notes)
        if self._per_channel and not plan.target.per_channel_scales:
            notes.append(_per_channel_note(self._per_channel, plan))
        rewriter = self._rewriter(model, plan, observer)
        problems = rewrite(model, plan, rewriter)
        passes = [*self.whole_passes, *rewriter.ledger.passes()]
        remarks = {**plan.target.remarks, NARROW_FLOAT64.name: _NARROWED}
        notes += [remarks[each.name] for each in passes if each.kept and each.name in remarks]
        notes += rewriter.ledger.notes[:5]
        unchecked = WholeCheck("unverified", None, self.baseline.tolerance, 0, False, "not run")
        report = Report(
            self.name,
            plan.target.name,
            self.before,
            outline(model),
            passes,
            problems,
            unchecked,
            notes,
            batch=self.options.batch or 1,
        )
        if report.legal and not is_quantised(model.graph):
            report.times = times_of([model.graph], plan.timed_target, rewriter.ledger.first_times)
        return Draft(model, plan, report)

    def check(self, report: Report, plan: Plan, result: Runnable) -> WholeCheck:
        """Compare the saved result with the original, whole. Raises CheckError if they differ."""
        self.options.progress("Comparing the result with the original", None)
        found = self.baseline.compare(result)
        if found.verdict == "verified" and result.refusal and not self.baseline.original.refusal:
            found = replace(found, verdict="refuted", detail=f"it does not load: {result.refusal}")
        references = [self.baseline]
        if found.verdict == "refuted" and (guesses := self._guesses(report)):
            references.append(self._with_guesses(guesses, plan))
            found = references[-1].compare(result)
            if found.verdict != "refuted":
                detail = (
                    f"onnxruntime cannot run {guesses[0].node}, which {guesses[0].rule} replaced"
                )
                found = replace(found, verdict="unverified", error=None, detail=detail)
        if found.verdict == "refuted":
            size = "" if found.error is None else f" by {found.error:.2g} of the scale"
            raise CheckError(
                f"The result differs from the original{size} ({found.detail})."
                f" {self._blame(report, plan, references)} Nothing was written."
            )
        return replace(found, verdict="unverified", detail=self.doubt) if self.doubt else found

    def _guesses(self, report: Report) -> list[Rewrite]:
        """The rewrites of nodes that were only stood in for, which nothing can judge."""
        unknown = {origin(node) for node in self.baseline.original.stood_in}
        kept = (each for each in report.rewrites if each.kept and each.verdict == "unverified")
        return [each for each in kept if each.node in unknown]

    def _with_guesses(self, guesses: list[Rewrite], plan: Plan) -> Baseline:
        """The original with just those rewrites, and the folding that they need."""
        names = {each.rule for each in guesses}
        passes = tuple(
            replace(each, rules=[rule for rule in each.rules if rule.name in names])
            if each.stage > Stage.SIMPLIFY
            else each
            for each in plan.passes
        )
        model = self.load()
        rewrite(model, replace(plan, passes=passes), self._rewriter(model, plan, None))
        reference = Baseline.of(Runnable(lambda: model), model.graph, self.baseline.samples)
        return replace(reference, is_real=self.baseline.is_real)

    def _blame(self, report: Report, plan: Plan, references: list[Baseline]) -> str:
        """Every rewrite passed on its own region, so bisect to the first that breaks the whole."""
        commits = sum(len(each.kept) for each in report.passes if each.name != SIMPLIFIER)
        culprits: dict[int, tuple[Pass, Rule]] = {}

        def breaks(count: int) -> bool:
            model, done = self.load(), 0

            def stop_after(owner: Pass, rule: Rule, old: Region, new: Region) -> None:
                nonlocal done
                done += 1
                culprits[done] = owner, rule
                if done > count:
                    raise Stop

            try:
                rewrite(model, plan, self._rewriter(model, plan, stop_after))
            except Stop:
                model.graph.sort()
            return all(x.compare(Runnable(lambda: model)).verdict == "refuted" for x in references)

        first = bisect_left(range(commits + 1), True, key=breaks)
        if first not in culprits:
            return (
                "No single pass is the cause: the fault is in how npuopt reads or writes the file."
            )
        owner, rule = culprits[first]
        return f"It starts in the pass {owner.name} (rule {rule.name}): try --skip {owner.name}."


@contextmanager
def started(model: ModelLike, options: RewriteOptions) -> Iterator[Job]:
    """The job, whose model has been read, and run on the samples."""
    with ExitStack() as stack:
        # A graph is many small objects that live long, which the collector would keep rereading.
        usual = gc.get_threshold()
        if 0 < usual[0] < _OBJECTS_PER_COLLECTION:
            stack.callback(gc.set_threshold, *usual)
            gc.set_threshold(_OBJECTS_PER_COLLECTION)
        yield Job(model, options, stack.enter_context(scratch_folder()))


_NARROWED = (
    "--float32 narrowed float64 arithmetic, which is not exact. Inputs and outputs keep their type."
)


def _per_channel_note(names: list[str], plan: Plan) -> str:
    return warning(
        f"{len(names)} tensors, such as {names[0]}, have per-channel scales, and"
        f" {plan.target.name} has one scale for a tensor. Expect to lose accuracy, or train with"
        " per-tensor scales."
    )
