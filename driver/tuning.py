"""--tune: choosing the optional passes by the predicted time of what the compiler builds."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..codegen import Compiler, Estimate, Request
from ..codegen.request import DEFAULT_TIMEOUT
from ..errors import CheckError, NpuoptError
from ..irgraph.store import to_proto
from ..passes.catalog import PASSES
from ..passes.simplify import NARROW_FLOAT64
from ..quantize.ranges import collect_ranges
from ..rewrite.cost import CostModel
from ..rewrite.rule import Pass
from .budget import Budget, OutOfTime
from .chain import reaching
from .host.fit import rewrite_model, split_model
from .plan import make_plan
from .plugins import load_extensions
from .run import Run
from .stages import is_quantised

LEAST_GAIN = 0.01  # Less is not worth leaving the measured defaults for.


@dataclass(frozen=True)
class Attempt:
    """One setting that the compiler was asked about."""

    change: str
    outcome: str
    estimate: int | None = None
    traffic_kb: float | None = None
    cpu_layers: int | None = None
    microseconds: float | None = None


@dataclass
class _Best:
    run: Run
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


def tune(run: Run) -> None:
    """Go on with the best rewriting that the budget finds, and fill in `report.tuning`."""
    if not run.report.legal:
        run.report.notes.append("It was not tuned, since it is not legal.")
        return
    tuner = _Tuner(run)
    failure, finished = "", False
    try:
        with Compiler(run.plan.target, run.plan.backend) as compiler, suppress(OutOfTime):
            tuner.search(compiler)
            finished = True
    except NpuoptError as error:
        failure = str(error)
    best = tuner.best.run
    run.plan, run.report, run.traps = best.plan, best.report, best.traps
    run.parts, run.spare = best.parts, best.spare
    run.report.tuning = tuner.record(failure, finished)


class _Tuner:
    """Flips one pass at a time and keeps each gain, until a whole round gains nothing."""

    def __init__(self, first: Run) -> None:
        self._job, self._precision = first.job, first.precision
        self._target, self._budget = first.plan.target, Budget(first.options.budget)
        self._on = {each.name for each in first.plan.passes}
        self._built: set[bytes] = set()
        self.best = _Best(first, None)
        self.trials: list[Attempt] = []

    def _candidates(self) -> list[str]:
        """Not the passes that the user decided on, and never one that changes the results."""
        options = self._job.options
        decided = {_spelling(name) for name in (*options.skip, *options.enable)}
        passes: Sequence[Pass] = (*load_extensions(options.plugins, options.rules).passes, *PASSES)
        optional = [each.name for each in passes if each.optional and each is not NARROW_FLOAT64]
        return [name for name in optional if _spelling(name) not in decided]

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
        return any(each.name == name and each.kept for each in self.best.run.report.passes)

    def _flip(self, compiler: Compiler, flipped: frozenset[str], change: str) -> None:
        self._budget.left()
        options, (skip, enable) = self._job.options, self._flags(flipped)
        options = replace(options, skip=[*options.skip, *skip], enable=[*options.enable, *enable])
        plan = make_plan(self._target, replace(options, limits={}))  # The target has them already.
        run = copy(self.best.run)
        run.plan = plan
        try:
            rewrite_model(run)
            split_model(run)
        except CheckError as error:
            self.trials.append(Attempt(change, str(error)))
            return
        if run.report.legal:
            self._try(compiler, _Best(run, None, flipped), change)
        else:
            self.trials.append(Attempt(change, "not legal"))

    def _flags(self, flipped: frozenset[str]) -> tuple[list[str], list[str]]:
        return sorted(flipped & self._on), sorted(flipped - self._on)

    def _try(self, compiler: Compiler, new: _Best, change: str) -> None:
        model = new.run.main.model
        proto = to_proto(model)
        digest = hashlib.sha256(proto.SerializeToString()).digest()
        if digest in self._built:
            return
        self._built.add(digest)
        self._job.options.progress(f"Tuning: {change}", self._budget.spent / self._budget.seconds)
        limit = min(self._budget.left(), DEFAULT_TIMEOUT)
        precision = "int8" if is_quantised(model.graph) else self._precision
        # An estimate does not depend on the scales, so one sample is calibration enough.
        sample = reaching(new.run.main, new.run.parts, self._job.baseline.samples[0])
        ranges = {name: (r.low, r.high) for name, r in collect_ranges(model.graph).items()}
        request = Request(precision, [sample], ranges=ranges, timeout=limit)
        build = compiler.build(proto, request=request)
        if not build.ok or build.estimate is None:
            self._budget.left()
            self.trials.append(Attempt(change, build.cause or "the compiler gives no estimate"))
            return
        estimate, best = build.estimate, self.best.estimate
        against = best and objection(estimate, best, self._target.engine)
        outcome = against or ("kept" if new.flipped else "the start")
        figures = estimate.total, estimate.traffic_kb, len(estimate.cpu_layers)
        time = estimate.microseconds(self._target.engine)
        self.trials.append(Attempt(change, outcome, *figures, time))
        if not against:
            self.best = replace(new, estimate=estimate)

    def record(self, failure: str, finished: bool) -> dict[str, Any]:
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
        return {
            "ok": not failure,
            "finished": finished,
            "summary": summary,
            "skip": skip,
            "enable": enable,
            "flags": flags,
            "trials": [asdict(trial) for trial in self.trials],
        }


def _figure(trial: Attempt, estimate: Estimate) -> str:
    if trial.microseconds is None:
        return f"{trial.estimate:,} {estimate.unit}"
    return f"{trial.microseconds / 1000:.3g} ms"


def _spelling(name: str) -> str:
    return name.strip().lower().replace("_", "-")
