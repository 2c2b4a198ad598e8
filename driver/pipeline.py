"""`optimize`: from what the user brought to checked files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path

import onnx

from ..codegen.bundle.benchmark import PLAIN
from ..errors import InputError
from ..files import publish, require_writable, staging
from ..frontend.source import ModelLike
from ..irgraph.store import to_proto
from ..quantize.ranges import Ranges, collect_ranges
from ..report.record import warning
from ..report.stored import Report
from ..rewrite.rule import Stage
from ..rewrite.target import Target
from ..tasks.shipping import Spec
from .chain import MAIN, Part
from .choosing import choose, is_auto
from .fitted import Fitted
from .job import Job, started
from .options import Options, PathLike
from .plan import make_plan
from .rows import taking
from .settings import Settings, resolve
from .steps.accuracy import measure_accuracy
from .steps.bundling import write_bundle
from .steps.compiling import Compiled
from .steps.drift import measure_drift
from .steps.fitting import fit, prepare
from .steps.fp16 import fit_into_fp16, judge_fp16
from .steps.parting import quantize_and_compile
from .steps.publishing import Drafts, drafts_for, publish_drafts, remove_stale_parts
from .steps.quantizing import Scaled
from .steps.saving import save_and_compare, save_parts
from .steps.shipped_answers import shipped_decoders
from .steps.tuning import tune
from .verdict import judge
from .yardstick import yardstick


@dataclass
class Result:
    """A rewritten and checked model. One that stays illegal is a result too: see the report."""

    report: Report
    _parts: Sequence[Part]  # In order, and then any that stand for several of them.
    ranges: Ranges = field(default_factory=dict)  # By tensor, if the run quantised or dequantised.
    int8: onnx.ModelProto | None = None  # `model` with Q/DQ pairs, if the run quantised.
    inputs: Sequence[Path] = ()  # The files that the run read.

    def _proto(self, name: str) -> onnx.ModelProto | None:
        return next((to_proto(part.model) for part in self._parts if part.name == name), None)

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The rewritten model, with all of its weights. After a split, the NPU's largest part."""
        return self._proto(MAIN) or onnx.ModelProto()

    @cached_property
    def pre(self) -> onnx.ModelProto | None:
        """What the host runs before the NPU, if `split_host` moved anything there."""
        return self._proto("pre")

    @cached_property
    def post(self) -> onnx.ModelProto | None:
        """What the host runs after the NPU. It gives all of the original's outputs, in order."""
        return self._proto("post")

    @cached_property
    def parts(self) -> list[tuple[str, onnx.ModelProto]]:
        """Each model to run, in order, after where it runs: "npu" or "host".

        `pre`, `model` and `post` give the same outputs, with the NPU's largest part alone on it.
        """
        chain = self._parts[: len(self.report.order)]
        return [("npu" if part.on_npu else "host", to_proto(part.model)) for part in chain]

    def save(self, path: PathLike) -> list[Path]:
        """Write the model to `path`, and any other parts beside it. Returns the files."""
        path = Path(path)
        require_writable(path)
        with staging(path) as folder:
            drafts = save_parts(self._parts, folder / path.name, external=False)
            files = [path.with_name(draft.name) for draft in drafts]
            remove_stale_parts(path, files)
            for draft, file in reversed(list(zip(drafts, files))):
                publish(draft, file)
        return files


@dataclass(frozen=True)
class _Optimize(Options):
    model: ModelLike
    target: str | Target


@taking(_Optimize)
def optimize(options: _Optimize) -> Result:
    """Rewrite a model for a target, check it, and write it to `output` if that is given.

    `model` is a path or an `onnx.ModelProto`, which is never changed. The other keywords are
    the command line's flags: see docs/library.md. Raises InputError for a bad call or file, and
    CheckError if the results differ or the rules loop.
    """
    model, plan = options.model, make_plan(options.target, options)
    if options.output is not None:
        given = [Path(model)] if isinstance(model, str | os.PathLike) else []
        require_writable(Path(options.output), keep=given)
    elif options.compile is not None:
        raise InputError("Compiling writes files, so it needs `output`.")
    with started(model, options) as job, ExitStack() as stack:
        prepared = cache(partial(prepare, job))

        def attempt(wishes: Options) -> _Made:
            asked = resolve(wishes, plan, job)
            drafts = stack.enter_context(drafts_for(job, asked))
            return _make(prepared(), asked, drafts)

        if not is_auto(options):
            return _publish(attempt(options))
        made, note = choose(job, plan, options, attempt)
        made.report.notes.append(note)
        return _publish(made)


@dataclass(frozen=True)
class _Made:
    """A run whose files are still drafts."""

    job: Job
    asked: Settings
    drafts: Drafts
    fitted: Fitted
    scaled: Scaled
    compiled: Compiled
    decoders: Sequence[Spec]
    report: Report


def _make(job: Job, asked: Settings, drafts: Drafts) -> _Made:
    splits = asked.options.split_host
    fitted = fit(job, asked.plan, asked.precision, splits=splits, quantizes=asked.quantizes)
    if asked.options.tune:
        fitted = tune(job, fitted, asked)
    fitted = save_and_compare(job, fit_into_fp16(job, fitted), drafts.model)
    is_changed = fitted.report.legal and (asked.quantizes or asked.build)
    stick = yardstick(job, fitted, asked) if is_changed else None
    decoders = shipped_decoders(job, stick.tasks, asked) if stick else []
    scaled, compiled = quantize_and_compile(job, fitted, stick, asked)
    accuracy = measure_accuracy(job, fitted, scaled, asked)
    state = measure_drift(job, fitted, stick, accuracy, compiled, asked)
    fitted = replace(fitted, report=replace(fitted.report, state=state))
    report = judge(judge_fp16(job, fitted, stick, scaled), scaled, accuracy, compiled)
    report = replace(report, notes=[*report.notes, *(stick.notes if stick else ())])
    return _Made(job, asked, drafts, fitted, scaled, compiled, decoders, report)


def _add_plain(job: Job, asked: Settings, folder: Path) -> str:
    """Write a second bundle there, without the speed passes, if it is as good. Returns a note."""
    passes = tuple(each for each in asked.plan.passes if each.stage is not Stage.SPEED)
    plan, options = replace(asked.plan, passes=passes), replace(asked.options, tune=False)
    asked = replace(asked, plan=plan, options=options)
    job.options.progress("Starting again, without the speed passes", None)
    with drafts_for(job, asked) as drafts:
        plain = _make(job, asked, drafts)
        if plain.report.exit_code and plain.report.verdict:
            why = plain.report.verdict.deciding.summary
            return warning(f"the bundle has no plain build, since its verdict is: {why}.")
        write_bundle(job, plain.fitted, plain.compiled, asked, folder, plain.decoders)
    return f"{PLAIN}/ is a bundle without the speed passes. `run.py --benchmark` compares the two."


def _publish(run: _Made) -> Result:
    job, asked, drafts, report = run.job, run.asked, run.drafts, run.report
    fitted, scaled, compiled = run.fitted, run.scaled, run.compiled
    if drafts.bundle:
        notes = write_bundle(job, fitted, compiled, asked, drafts.bundle, run.decoders)
        if asked.build and asked.build.with_plain and drafts.bundle.exists():
            notes.append(_add_plain(job, asked, drafts.bundle / PLAIN))
        report = replace(report, notes=[*report.notes, *notes])
    if asked.output:
        report = publish_drafts(job, asked, drafts, (fitted, scaled, compiled), report)
    made = scaled.made.get(fitted.main)
    is_trained = job.options.dequantize
    ranges = (
        made.table.ranges if made and not is_trained else collect_ranges(fitted.main.model.graph)
    )
    parts = [*fitted.parts, *fitted.spare]
    return Result(report, parts, ranges, made.model if made else None, job.inputs)
