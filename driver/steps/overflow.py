"""Finding the tensors that FP16 cannot hold on the user's samples, and scaling them down."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...irgraph import facts
from ...irgraph.intervals import interval
from ...irgraph.names import all_values, origin
from ...irgraph.query import Array, is_constant, readers
from ...passes.board import RESCALE_OVERFLOW
from ...passes.board.overflow import FP16_MAX, overflows
from ...report.record import warning
from ...rewrite.ledger import outline
from ...rewrite.loop import Rewriter
from ...verify.inputs import Sample
from ...verify.probes import Trace
from ...verify.runtime import CannotRun
from ..chain import Part
from ..feeds import feeds_of
from ..fitted import Fitted
from ..job import Job
from .stages import is_quantised

_SAMPLES = 16
_MULTIPLIERS = ("Conv", "ConvTranspose", "Div", "Gemm", "MatMul", "Mul")


def fit_into_fp16(job: Job, fitted: Fitted) -> Fitted:
    """Rescale what overflows in each of the NPU's parts, and warn of the rest."""
    # Made-up inputs say nothing of the sizes that real ones reach.
    if fitted.precision != "fp16" or not len(job.samples) or is_quantised(fitted.main.model.graph):
        return fitted
    job.options.progress("Looking for overflow in FP16", None)
    for part in fitted.on_npu:
        given = feeds_of(job, fitted, part).normalized
        spread = np.linspace(0, len(given) - 1, min(len(given), _SAMPLES)).round().astype(int)
        try:
            found = _measure(part, [given[index] for index in spread])
        except CannotRun as error:
            fitted = fitted.noting(f"Overflow in FP16 was not looked for: {error}.")
            continue
        if found:
            fitted = _rescaled(job, fitted, part, given[0], found)
    return replace(fitted, report=replace(fitted.report, after=outline(fitted.main.model)))


def _measure(part: Part, samples: Sequence[Sample]) -> list[ir.Value]:
    """Note the peaks of the tensors that overflow, and return those."""
    peaks: dict[ir.Value, float] = {}

    def watch(value: ir.Value, data: Array) -> Array:
        is_setting = is_constant(value) and not readers(value, *_MULTIPLIERS)
        if data.dtype.kind == "f" and data.size and not is_setting:
            peak, lowest = float(data.max()), float(data.min())
            # A mask's very low numbers become minus infinity, which masks just as well.
            if lowest < -FP16_MAX and not interval(value).is_masked:
                peak = max(peak, -lowest)
            if FP16_MAX < peak < np.inf:
                peaks[value] = max(peak, peaks.get(value, 0))
        return data

    runnable = part.runnable()
    for sample in samples:
        runnable.interpret(sample, watch)
    for value, peak in peaks.items():
        facts.PEAK[value] = peak
    return list(peaks)


def _named(values: Sequence[ir.Value]) -> str:
    first, source = values[0], values[0].producer()
    name = f"the result of {origin(source)} ({source.op_type})" if source else f"{first.name}"
    more = f", and {len(values) - 1} more overflow" if values[1:] else ""
    return f"{name} reaches {facts.PEAK[first]:,.0f} on your samples{more}"


def _rescaled(
    job: Job, fitted: Fitted, part: Part, sample: Sample, found: Sequence[ir.Value]
) -> Fitted:
    graph, notes = part.model.graph, []
    names = _named(found)
    trace = Trace({value: sample[str(value.name)] for value in graph.inputs})
    opset = part.model.opset_imports[""]
    rewriter = Rewriter(graph, fitted.plan.target, opset, trace, job.source.bounds)
    if rewriter.run([each for each in fitted.plan.passes if each.name == RESCALE_OVERFLOW.name]):
        notes.append(
            f"The board's FP16 ends at 65,504, and {names}. Exact rescaling avoids the overflow"
            + (" of some." if any(map(overflows, all_values(graph))) else ".")
        )
    remaining = set(all_values(graph))
    if left := [value for value in found if value in remaining]:
        sources = filter(None, (value.producer() for value in left))
        why = next((x for node in sources for x in rewriter.ledger.reasons(node).values()), None)
        notes.append(
            warning(
                f"the board's FP16 ends at 65,504, and {_named(left)}. The board will give"
                f" infinity or NaN, which a simulator may not show{f' ({why})' if why else ''}."
                " Scale it down in the source model, or end the model before it with --outputs."
            )
        )
    passes = [*fitted.report.passes, *rewriter.ledger.passes()]
    return replace(fitted, report=replace(fitted.report, passes=passes)).noting(*notes)
