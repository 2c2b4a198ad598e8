"""--quantize auto: the fastest of the chip's precisions that keeps the model's answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Protocol, TypeVar

from ..codegen import Environment
from ..codegen.request import INTEGERS, WEIGHTS_ONLY
from ..errors import InputError
from ..report.stored import Report
from ..report.text import milliseconds
from ..rewrite.target import Target
from .host.work import Work
from .job import Job
from .options import OWN_CALIBRATION, Options, QuantizeOptions
from .plan import Plan

AUTO = "auto"
# Each kind from the fastest on. Once one keeps the answers, the rest of its kind cannot win.
_KINDS = (("int8",), ("w4f16", "w4a16", "w8f16"), ("fp16", "bf16", "int16", "fp32"))
# Multiply-adds for each weight. Beyond this, reading the weights is not what takes the time.
_WEIGHT_BOUND = 16


class Attempt(Protocol):
    """A run in one precision, which has published nothing."""

    @property
    def report(self) -> Report: ...


Tried = TypeVar("Tried", bound=Attempt)


def is_auto(options: Options) -> bool:
    """Whether the precision is npuopt's to choose."""
    return options.compile is not None and options.compile.quantize == AUTO


def choose(
    job: Job, plan: Plan, options: Options, attempt: Callable[[Options], Tried]
) -> tuple[Tried, str]:
    """The fastest attempt that is good, or else the chip's usual one, and a note on them all."""
    if not len(job.samples) or not (options.compile and options.compile.simulate):
        raise InputError(
            "--quantize auto measures each precision on samples, in the simulator too. Give"
            " --data, and leave out --no-simulate."
        )
    Environment(plan.backend).require()
    tried: dict[str, Tried] = {}
    refusals: dict[str, InputError] = {}
    for kind in _kinds(job, plan.target):
        for precision in kind:
            if _cannot_win(precision, tried):
                break
            job.options.progress(f"Trying {precision.upper()}", None)
            try:
                tried[precision] = attempt(_in(precision, options))
            except InputError as error:
                refusals[precision] = error
                continue
            if not tried[precision].report.exit_code:
                break
    if not tried:
        raise next(iter(refusals.values()))
    good = [name for name, each in tried.items() if not each.report.exit_code]
    usual = plan.target.precisions[0] if plan.target.precisions[0] in tried else next(iter(tried))
    best = min(good, key=lambda name: _time(tried[name].report), default=usual)
    said = [f"{name.upper()}: {_outcome(each.report)}" for name, each in tried.items()]
    said += [f"{name.upper()}: {str(error).rstrip('.')}" for name, error in refusals.items()]
    head = f"chose {best.upper()}" if good else "found no precision that is good"
    return tried[best], f"--quantize auto {head}. {'. '.join(said)}."


def _kinds(job: Job, target: Target) -> Iterator[list[str]]:
    for kind in _KINDS:
        has = [precision for precision in kind if precision in target.precisions]
        if has and (has[0] not in WEIGHTS_ONLY or _is_weight_bound(job)):
            yield has


def _is_weight_bound(job: Job) -> bool:
    graph = job.source.load().graph
    work = Work(graph, job.baseline.samples, are_real=True)
    layers = [node for node in graph if work.products(node)]
    # A table of embeddings is only looked up, so only the layers' own weights count.
    stored = (x for node in layers for x in node.inputs if x and x.const_value is not None)
    return sum(map(work.products, layers)) < _WEIGHT_BOUND * sum(map(work.size, stored))


def _cannot_win(precision: str, tried: Mapping[str, Attempt]) -> bool:
    """Whether a good attempt is faster than floats, by the estimate that the run has of them."""
    good = [each.report for each in tried.values() if not each.report.exit_code]
    if precision in WEIGHTS_ONLY or not good:
        return False
    floats = [time.after for time in good[0].times if time.precision == precision]
    return precision in INTEGERS or min(map(_time, good)) < min(floats, default=0)


def _in(precision: str, options: Options) -> Options:
    """The options that steer INT8 are for that attempt alone."""
    assert options.compile is not None
    accuracy = options.quantize
    if accuracy and precision != "int8":
        usual = QuantizeOptions.max_slowdown
        accuracy = replace(accuracy, ranges=None, calibration=OWN_CALIBRATION, max_slowdown=usual)
    return replace(options, compile=replace(options.compile, quantize=precision), quantize=accuracy)


def _time(report: Report) -> float:
    return report.final_time.after if report.final_time else math.inf


def _outcome(report: Report) -> str:
    assert report.verdict is not None
    deciding, time = report.verdict.deciding, report.final_time
    return deciding.outcome + (f", an estimated {milliseconds(time.after)}" if time else "")
