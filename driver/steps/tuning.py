"""--tune: choosing the optional passes by the predicted time of what the compiler builds."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ...codegen import Compiler, Estimate, Request
from ...errors import CheckError, NpuoptError
from ...irgraph.store import to_proto
from ...passes.catalog import PASSES
from ...passes.simplify import NARROW_FLOAT64
from ...quantize.ranges import collect_ranges
from ...report.data import Tuning, TuningTrial
from ...rewrite.cost import CostModel
from ...rewrite.rule import Pass
from ..budget import Budget, OutOfTime
from ..chain import reaching
from ..fitted import Fitted
from ..job import Job
from ..options import DEFAULT_TIMEOUT
from ..plan import make_plan, spelled
from ..plugins import load_extensions
from ..settings import Settings, plan_in
from .fitting import fit
from .stages import is_quantised

LEAST_GAIN = 0.01  # Less is not worth leaving the measured defaults for.


@dataclass
class _Best:
    fitted: Fitted
    estimate: Estimate | None
    flipped: frozenset[str] = frozenset()


def objection(new: Estimate, best: Estimate, chip: CostModel) -> str | None:
    """Why `new` is no improvement on `best`, or None if it is one."""
    if not new.prices_cpu_layers and len(new.cpu_layers) > len(best.cpu_layers):
        return "more layers on the CPU, which the estimate omits"
    if len(new.dynamic_layers) > len(best.dynamic_layers):
        return "more layers that the estimate omits"
    # A plugin's compiler may give nothing but a count in a unit of its own.
    after, before = (each.microseconds(chip) or each.total for each in (new, best))
    if after >= before * (1 - LEAST_GAIN):
        return "slower" if after > before else "no gain"
    return None


def tune(job: Job, fitted: Fitted, asked: Settings) -> Fitted:
    """The best rewriting that the budget finds, with `report.tuning` filled in."""
    if not fitted.report.legal:
        return fitted.noting("It was not tuned, since it is not legal.")
    tuner = _Tuner(job, fitted, asked)
    failure, finished = "", False
    try:
        with Compiler(asked.plan.target, asked.plan.backend) as compiler, suppress(OutOfTime):
            tuner.search(compiler)
            finished = True
    except NpuoptError as error:
        failure = str(error)
    best = tuner.best.fitted
    return replace(best, report=replace(best.report, tuning=tuner.record(failure, finished)))


class _Tuner:
    """Flips one pass at a time and keeps each gain, until a whole round gains nothing."""

    def __init__(self, job: Job, first: Fitted, asked: Settings) -> None:
        self._job, self._asked = job, asked
        self._target, self._budget = first.plan.target, Budget(asked.options.budget)
        self._on = {each.name for each in first.plan.passes}
        self._built: set[bytes] = set()
        self.best = _Best(first, None)
        self.trials: list[TuningTrial] = []

    def _candidates(self) -> list[str]:
        """Not the passes that the user decided on, and never one that changes the results."""
        options = self._job.options
        decided = {spelled(name) for name in (*options.skip, *options.enable)}
        passes: Sequence[Pass] = (*load_extensions(options.plugins, options.rules).passes, *PASSES)
        optional = [each.name for each in passes if each.optional and each is not NARROW_FLOAT64]
        return [name for name in optional if spelled(name) not in decided]

    def search(self, compiler: Compiler) -> None:
        self._try(compiler, self.best, "defaults")
        names, tried = self._candidates(), {self.best.flipped}
        while fresh := [name for name in names if self.best.flipped ^ {name} not in tried]:
            for name in fresh:
                flipped = self.best.flipped ^ {name}
                tried.add(flipped)
                turns_on = (name in self._on) != (name in flipped)
                if turns_on or self._did_something(name):
                    self._flip(compiler, flipped, f"{'with' if turns_on else 'without'} {name}")

    def _did_something(self, name: str) -> bool:
        return any(each.name == name and each.kept for each in self.best.fitted.report.passes)

    def _flip(self, compiler: Compiler, flipped: frozenset[str], change: str) -> None:
        self._budget.left()
        options, (skip, enable) = self._asked.options, self._flags(flipped)
        options = replace(options, skip=[*options.skip, *skip], enable=[*options.enable, *enable])
        plan = make_plan(self._target, replace(options, limits={}))  # The target has them already.
        asked = self._asked
        plan = plan_in(asked.precision, plan, options, quantizes=asked.quantizes)
        try:
            fitted = fit(
                self._job,
                plan,
                asked.precision,
                splits=options.split_host,
                quantizes=asked.quantizes,
            )
        except CheckError as error:
            self.trials.append(TuningTrial(change, str(error)))
            return
        if fitted.report.legal:
            self._try(compiler, _Best(fitted, None, flipped), change)
        else:
            self.trials.append(TuningTrial(change, "not legal"))

    def _flags(self, flipped: frozenset[str]) -> tuple[list[str], list[str]]:
        return sorted(flipped & self._on), sorted(flipped - self._on)

    def _try(self, compiler: Compiler, new: _Best, change: str) -> None:
        model = new.fitted.main.model
        proto = to_proto(model)
        digest = hashlib.sha256(proto.SerializeToString()).digest()
        if digest in self._built:
            return
        self._built.add(digest)
        self._job.options.progress(f"Tuning: {change}", self._budget.spent / self._budget.seconds)
        limit = min(self._budget.left(), DEFAULT_TIMEOUT)
        precision = "int8" if is_quantised(model.graph) else self._asked.precision
        # An estimate does not depend on the scales, so one sample is calibration enough.
        sample = reaching(new.fitted.main, new.fitted.parts, self._job.baseline.samples[0])
        ranges = {name: (r.low, r.high) for name, r in collect_ranges(model.graph).items()}
        request = Request(precision, [sample], ranges=ranges, timeout=limit)
        build = compiler.build(proto, request=request)
        if not build.ok or build.estimate is None:
            self._budget.left()
            self.trials.append(TuningTrial(change, build.cause or "the compiler gives no estimate"))
            return
        estimate, best = build.estimate, self.best.estimate
        against = best and objection(estimate, best, self._target.engine)
        outcome = against or ("kept" if new.flipped else "the start")
        figures = estimate.total, estimate.traffic_kb, len(estimate.cpu_layers)
        time = estimate.microseconds(self._target.engine)
        self.trials.append(TuningTrial(change, outcome, *figures, time))
        if not against:
            self.best = replace(new, estimate=estimate)

    def record(self, failure: str, finished: bool) -> Tuning:
        skip, enable = self._flags(self.best.flipped)
        pairs = (("--skip", skip), ("--enable", enable))
        flags = " ".join(f"{flag} {','.join(names)}" for flag, names in pairs if names)
        best, first = self.best.estimate, self.trials[0] if self.trials else None
        if first and not best and not failure:
            failure = f"No setting gave an estimate: {first.outcome}."
        if failure:
            summary = f"Tuning failed. {failure}"
        elif best and first and flags:
            kept = [trial for trial in self.trials if trial.outcome == "kept"][-1]
            was = "the defaults fail" if first.estimate is None else f"was {_figure(first, best)}"
            summary = f"Tuned: the estimate is {_figure(kept, best)} ({was})."
            summary += f" To repeat it without tuning, pass: {flags}"
        else:
            summary = "Tuning found nothing better than the defaults."
        if not finished and not failure:
            summary = f"The budget ended before every setting was tried. {summary}"
        return Tuning(not failure, finished, summary, skip, enable, flags, self.trials)


def _figure(trial: TuningTrial, estimate: Estimate) -> str:
    if trial.microseconds is None:
        return f"{trial.estimate:,} {estimate.unit}"
    return f"{trial.microseconds / 1000:.3g} ms"
