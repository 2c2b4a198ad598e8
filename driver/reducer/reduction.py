"""The search: from a model that the vendor's compiler fails on to a few nodes that do the same."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path

import onnx_ir as ir

from ...codegen import Compiler
from ...codegen.request import choose_precision
from ...errors import InputError, ToolchainError
from ...frontend.source import ModelLike
from ...irgraph.names import origin
from ...rewrite.progress import Progress
from ...rewrite.target import Target
from ..budget import Budget, OutOfTime
from ..chain import reaching
from ..job import started
from ..options import DEFAULT_TIMEOUT, CompileOptions, FitOptions, PathLike
from ..plan import make_plan
from ..rows import taking
from ..steps.fitting import fit, prepare
from ..steps.stages import is_quantised
from .bug_report import Reduction, require_room, write_bug_report
from .cases import Case, Cases
from .shrink import shrink
from .trials import Outcome, Trials

_MOST_RESERVED = 0.2  # Of the budget, for trying random weights at the end.


@dataclass(frozen=True)
class _Reduce(FitOptions):
    model: ModelLike
    target: str | Target
    _: KW_ONLY
    output: PathLike | None = None
    quantize: str | None = None
    min_cosine: float | None = None
    timeout: float = DEFAULT_TIMEOUT


@taking(_Reduce)
def reduce(options: _Reduce) -> Reduction:
    """Rewrite a model as `optimize` does, then shrink it while the vendor fails in the same way.

    With `output`, the small model is written there, and beside it a folder for a bug report. The
    other keywords are those of `optimize`, `budget` among them. Raises ToolchainError if the
    toolchain is missing, or the budget ends before the whole model has been built once.
    """
    model, output, plan = options.model, options.output, make_plan(options.target, options)
    build = CompileOptions(options.quantize, min_cosine=options.min_cosine, timeout=options.timeout)
    precision = choose_precision(plan.target, plan.backend, build.quantize, have_data=True)
    path = None if output is None else Path(output)
    inputs = (Path(model),) if isinstance(model, str | os.PathLike) else ()
    if path is not None:
        require_room(path, keep=inputs)
    with Compiler(plan.target, plan.backend) as compiler, started(model, options) as read:
        job, timed = prepare(read), replace(plan, only_int8=precision == "int8")
        fitted = fit(job, timed, precision, splits=options.split_host)
        if is_quantised(fitted.main.model.graph):
            facts = {"have_data": True, "quantized": True}
            op_types = [node.op_type for node in fitted.main.model.graph]
            precision = choose_precision(
                plan.target, plan.backend, build.quantize, op_types=op_types, **facts
            )
        cases = Cases(
            fitted.main.model, reaching(fitted.main, fitted.parts, job.baseline.samples[0])
        )
        budget = Budget(options.budget)
        trials = Trials(compiler, budget, precision, build.min_cosine, build.timeout)
        search = _Search(cases, trials, budget, options.progress)
        found = search.run(plan.backend.title)
        if path is not None and found.model is not None:
            require_room(path, keep=job.inputs)
            found.files.extend(write_bug_report(found, search.best, plan, path))
    return found


class _Search:
    """`best` is always the smallest case known to fail as the whole model does."""

    def __init__(self, cases: Cases, trials: Trials, budget: Budget, progress: Progress) -> None:
        self._cases, self._trials, self._budget, self._progress = cases, trials, budget, progress
        self._nodes = cases.nodes
        self.best = self._whole()
        self._signature = self.best.signature or ""

    def _whole(self) -> Outcome:
        case = self._cases.of(self._nodes) if self._nodes else None
        if case is None:
            raise InputError("There is nothing to compile: no tensor is computed from an input.")
        self._progress(f"Compiling all {len(self._nodes)} nodes", None)
        try:
            return self._trials.run(case, simulate=True)
        except OutOfTime:
            raise ToolchainError(
                f"The budget of {self._budget.seconds:g} s ended before the whole model was built"
                " and simulated once. Raise --budget. If the compiler hangs, give a --timeout well"
                " below the budget, and the hang is what gets reduced."
            ) from None

    def run(self, toolchain: str) -> Reduction:
        total = len(self._nodes)
        if not self._signature:
            return Reduction(toolchain, self.best.cause, self._trials.count, total)
        minimal = weights = inputs = False
        with suppress(OutOfTime):
            shrink(self._nodes, self._fails)
            minimal = True
        with suppress(OutOfTime):
            self._progress("Trying random weights", None)
            real = self.best.case
            inputs = self._keep(real.with_random_weights(and_inputs=True))
            weights = inputs or self._keep(real.with_random_weights(and_inputs=False))
        nodes = [(origin(node), node.op_type) for node in self._nodes]
        cause, builds, model = self.best.cause, self._trials.count, self.best.proto
        return Reduction(toolchain, cause, builds, total, model, nodes, minimal, weights, inputs)

    def _fails(self, nodes: list[ir.Node]) -> bool:
        self._progress(f"{len(self._nodes)} nodes fail; trying {len(nodes)}", None)
        reserve = min(2 * self.best.seconds, _MOST_RESERVED * self._budget.seconds)
        case = self._cases.of(nodes)
        if case is None or not self._keep(case, reserve):
            return False
        self._nodes = nodes
        return True

    def _keep(self, case: Case, reserve: float = 0) -> bool:
        """Make the case the best one, if it fails in the same way."""
        simulate = not self._signature.startswith("compile")
        try:
            outcome = self._trials.run(case, simulate=simulate, reserve=reserve)
        except InputError:  # No compiler takes this part as a model: a lone Identity, say.
            return False
        if outcome.signature == self._signature:
            self.best = outcome
        return self.best is outcome
