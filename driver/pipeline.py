"""`optimize`: from what the user brought to checked files."""

from __future__ import annotations

import os
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from ..files import publish, require_writable, staging
from ..frontend.ranges import write_ranges
from ..frontend.source import ModelLike
from ..irgraph.store import to_proto
from ..targets import Target
from ..verify.models import Runnable
from .inexact import collect_ranges
from .job import Draft, Job
from .options import Options, PathLike
from .plan import make_plan
from .report import Report

if TYPE_CHECKING:
    from .compiling import Compilation, CompileOptions


@dataclass
class Result:
    """A rewritten and checked model. One that stays illegal is a result too: see the report."""

    report: Report
    _model: ir.Model
    _compilation: Compilation | None = None

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The rewritten model, with all of its weights."""
        return to_proto(self._model)


def optimize(
    model: ModelLike,
    target: str | Target,
    *,
    output: PathLike | None = None,
    compile: CompileOptions | None = None,
    **options: Any,
) -> Result:
    """Rewrite a model for a target, check it, and write it to `output` if that is given.

    `model` is a path or an `onnx.ModelProto`, which is never changed. The other keywords are
    the command line's flags: see docs/library.md. Raises InputError for a bad call or file, and
    CheckError if the results differ or the rules loop.
    """
    settings = Options(**options)
    plan = make_plan(target, settings)
    path = None if output is None else Path(output)
    inputs = (Path(model),) if isinstance(model, str | os.PathLike) else ()
    if path is not None:
        require_writable(path, keep=inputs)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="npuopt-")))
        job = Job(model, settings, scratch)
        if compile is not None:
            _check_compile_options(job, plan.target, compile, path)
        draft = job.rewrite(plan)
        folder = scratch if path is None else stack.enter_context(staging(path))
        staged = _stage(job, draft, folder / (path.name if path else "result.onnx"))
        if path is not None:
            keep = (*inputs, *job.source.weight_files)
            for file in staged:
                require_writable(path.with_name(file.name), keep=keep)
            for file in staged:
                publish(file, path.with_name(file.name))
            draft.report.files += [str(path.with_name(file.name)) for file in reversed(staged)]
        result = Result(draft.report, draft.model)
        if compile is not None and path is not None:
            _compile(job, draft, compile, path, result)
    return result


def _stage(job: Job, draft: Draft, path: Path) -> list[Path]:
    """Save the draft, and check the very file that will be published. The model comes last."""
    job.options.progress("Saving", None)
    files = job.save(draft.model, path)
    job.check(draft, Runnable(lambda: draft.model, path))
    if job.options.dequantize:
        files.insert(0, path.with_suffix(".ranges.json"))
        write_ranges(collect_ranges(draft.model.graph), files[0])
    return files


def _check_compile_options(
    job: Job, target: Target, options: CompileOptions, path: Path | None
) -> None:
    from ..errors import InputError
    from .compiling import check_options

    if path is None:
        raise InputError("Compiling writes files, so it needs `output`.")
    quantised = (
        "QuantizeLinear" in job.before.operators or "DequantizeLinear" in job.before.operators
    )
    dequantize = job.options.dequantize
    if not quantised or dequantize or target.supports("QuantizeLinear"):
        check_options(
            target,
            options,
            len(job.samples) > 0,
            quantized=quantised and not dequantize,
            have_ranges=dequantize,
            onnx_path=path,
        )


def _compile(job: Job, draft: Draft, options: CompileOptions, path: Path, result: Result) -> None:
    from .compiling import compile_model

    report = draft.report
    if not report.legal:
        report.notes.append(f"It was not compiled, since {report.target} refuses nodes of it.")
        return
    ranges = {name: (r.low, r.high) for name, r in collect_ranges(draft.model.graph).items()}
    result._compilation = done = compile_model(
        path,
        draft.plan.target,
        options,
        original=job.original,
        samples=job.samples,
        ranges=ranges,
        progress=lambda step: job.options.progress(step, None),
    )
    report.compilation = asdict(done)
    report.files += [file for file in (done.artifact, done.build_folder) if file]
