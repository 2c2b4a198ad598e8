"""Keeping what the chip computes in FP16 within its range, and failing where that cannot be."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ...codegen.request import INTEGERS
from ...frontend.images import channel_axis
from ...frontend.normalization import normalize
from ...irgraph import facts
from ...irgraph.interval_bounds import Interval
from ...irgraph.intervals import reach
from ...irgraph.kinds import QUANTISERS
from ...irgraph.names import all_values, origin
from ...irgraph.query import is_constant, operands, reads
from ...passes.board import PROTECT_EPSILONS, RESCALE_OVERFLOW
from ...passes.board.overflow import FP16_MAX, LARGEST_SHIFT, is_square
from ...passes.board.written_norms import norm_ending_at
from ...report.data import RangeFault
from ...report.verdict import GOOD
from ...rewrite.ledger import outline
from ...rewrite.rule import Pass
from ...verify.agreement import distance
from ...verify.half_range import Survey, survey, within_range
from ...verify.inputs import Sample, made_up_pictures
from ...verify.models import Results
from ...verify.probes import Trace
from ...verify.runtime import CannotRun
from ..chain import Chain, reaching
from ..feeds import Feeds
from ..fitted import Fitted
from ..job import Job
from ..yardstick import Yardstick
from .quantizing import Scaled

_NAMES = (RESCALE_OVERFLOW.name, PROTECT_EPSILONS.name)
_MARGIN = 2  # For inputs that go further than the samples did.
_HEADROOM = 4  # What rescaling leaves for them.
_TIGHT = 256  # A bound this near to what a made-up sample reached is one that real ones may near.
_NOTICEABLE, _HARMFUL = 0.005, 0.05  # Relative errors of an output.


def fit_into_fp16(job: Job, fitted: Fitted) -> Fitted:
    """Rewrite the NPU's parts so that FP16 holds their tensors. `judge_fp16` takes what is left."""
    if not _has_fp16(fitted) or not fitted.report.legal:
        return fitted
    job.options.progress("Looking for overflow in FP16", None)
    work = _Fitting(job, fitted)
    try:
        notes = work.run()
    except CannotRun as error:
        return fitted.noting(f"Overflow in FP16 was not looked for: {error}.")
    passes = [report for each in work.rewriters.values() for report in each.ledger.passes()]
    report = replace(
        fitted.report, passes=[*fitted.report.passes, *passes], after=outline(fitted.main.model)
    )
    return replace(fitted, report=report, survey=work.found).noting(*notes)


def judge_fp16(job: Job, fitted: Fitted, stick: Yardstick | None, scaled: Scaled) -> Fitted:
    """Record it if FP16's range still harms an output, in the layers that stay in floats."""
    if not (found := fitted.survey):
        return fitted
    tensors = {value for node in _float_nodes(fitted, scaled) for value in _tensors_of(node)}
    for harm in _harms(job, fitted, found, tensors):
        if harm.error <= _HARMFUL or (harm.error < math.inf and _keeps_answers(harm, stick)):
            continue
        large = {x: peak for x, peak in found.overflowing().items() if x in tensors}
        small = [value for value in _underflowing(found) if value in tensors]
        cause = _too_large(large) if large else _too_small(small, found)
        left = (x for each in fitted.report.passes if each.name in _NAMES for x in each.declined)
        error = None if harm.error == math.inf else harm.error
        sample = harm.sample if len(job.samples) else None
        fault = RangeFault(cause, harm.output, error, sample, next((x.reason for x in left), ""))
        return replace(fitted, report=replace(fitted.report, range_fault=fault))
    return fitted


def _has_fp16(fitted: Fitted) -> bool:
    if fitted.precision not in INTEGERS:
        return fitted.precision not in ("bf16", "fp32")
    precisions = fitted.plan.target.precisions  # Layers with no integer form get the finest.
    return "fp16" in precisions and "fp32" not in precisions


def _tensors_of(node: ir.Node) -> list[ir.Value]:
    return [*reads(node), *node.outputs]


def _float_nodes(fitted: Fitted, scaled: Scaled) -> Iterator[ir.Node]:
    chip = fitted.plan.target.integers
    for part in fitted.on_npu:
        graph = part.model.graph
        if made := scaled.made.get(part):
            names = set(made.floats)
            yield from (node for node in graph if node.outputs[0].name in names)
        elif fitted.precision in INTEGERS:
            integer = QUANTISERS | (chip.operators if chip else set())
            yield from (node for node in graph if node.op_type not in integer)
        else:
            yield from graph


def _samples(job: Job) -> Sequence[Sample]:
    """As the model takes them. Made-up ones are pictures where a mean or std shows pixels."""
    if len(job.samples):
        return Feeds(job.samples, job.by_input).normalized
    noise, pictures = job.baseline.samples[:1], _pictures(job)
    made = made_up_pictures(noise, pictures, 0, 255)
    return [normalize(x, {name: job.by_input[name] for name in pictures}) for x in made]


def _pictures(job: Job) -> dict[str, int]:
    """The inputs that take pixels, with the axes of their channels."""
    axes = {name: channel_axis(job.baseline.samples[0][name].shape) for name in job.by_input}
    return {name: axis for name, axis in axes.items() if axis is not None}


@dataclass(frozen=True)
class _Harm:
    """The output that FP16's range moves most on one sample."""

    error: float  # Infinite if it holds NaN or infinity, where the exact one does not.
    output: str
    sample: int
    pair: tuple[Results, Results]


def _harms(
    job: Job, fitted: Fitted, found: Survey, tensors: Collection[ir.Value]
) -> Iterator[_Harm]:
    large = {value for value in found.overflowing() if value in tensors}
    small = {value for value in _underflowing(found) if value in tensors}
    model, samples = Chain(fitted.parts), _samples(job)
    for index in found.troubled if large or small else ():
        exact = model.interpret(samples[index])
        try:
            held = model.interpret(samples[index], within_range(large, small, found.least_taken))
        except CannotRun:  # NaN can become an index.
            held = {}
        errors = {name: _error(exact[name], held.get(name)) for name in job.before.outputs}
        worst = max(errors, key=errors.__getitem__)
        yield _Harm(errors[worst], worst, index, (exact, held))


def _error(exact: object, held: object) -> float:
    if not isinstance(exact, np.ndarray) or not exact.size:
        return 0
    if not isinstance(held, np.ndarray):
        return math.inf
    if held.shape != exact.shape:
        return 1
    with np.errstate(all="ignore"):
        error = distance([exact], [held]).error
    return error if math.isfinite(error) else math.inf


def _keeps_answers(harm: _Harm, stick: Yardstick | None) -> bool:
    """A ranked list, say, changes much where scores of almost 0 tie, and no answer does."""
    losses = stick.tasks.measure([harm.pair], stick.limits, None, False) if stick else []
    return bool(losses) and all(loss.verdict == GOOD for loss in losses)


def _underflowing(found: Survey) -> list[ir.Value]:
    """What is faint, and what is magnified, back to the squares that it is summed from."""
    seen, pending = dict.fromkeys(found.faint()), found.magnified()
    walked = set[ir.Value]()
    while pending:
        walked.add(value := pending.pop())
        seen[value] = None
        source = value.producer()
        for before in operands(source) if source and not is_square(source) else ():
            extent = found.extents.get(before)
            if extent and not (extent.is_signed or is_constant(before) or before in walked):
                pending.append(before)
    return [value for value in found.extents if value in seen]


def _named(value: ir.Value) -> str:
    source = value.producer()
    return f"the result of {origin(source)} ({source.op_type})" if source else str(value.name)


def _too_large(peaks: Mapping[ir.Value, float], verb: str = "reaches") -> str:
    value, peak = max(peaks.items(), key=lambda entry: entry[1])
    figure = f"{peak:,.0f}" if peak < 1e9 else f"{peak:.2g}"
    return f"FP16 overflows at 65,504, and {_named(value)} {verb} {figure}"


def _too_small(values: Sequence[ir.Value], found: Survey) -> str:
    sizes = {x: min(found.extents[x].least, found.extents[x].peak or math.inf) for x in values}
    least = min(sizes, key=sizes.__getitem__)
    return f"FP16 underflows below 6e-05, and {_named(least)} holds {sizes[least]:.2g}"


class _Fitting:
    """Tries the cheapest rewrites first, and looks again after each."""

    def __init__(self, job: Job, fitted: Fitted) -> None:
        self.job, self.fitted, self.samples = job, fitted, _samples(job)
        self.found, self.graphs = Survey(), [part.model.graph for part in fitted.on_npu]
        self.rewriters = {}
        for part in fitted.on_npu:
            self.rewriters[part] = job.rewriter(part.model, fitted.plan, Trace({}))
            self.rewriters[part].opset = part.model.opset_imports[""]

    def run(self) -> list[str]:
        """Returns notes. Raises CannotRun."""
        self._look()
        # Between a DQ and a Q, a new tensor would have no scale.
        if any(node.op_type in QUANTISERS for graph in self.graphs for node in graph):
            return []
        # In integers a guard would be rounded, so there it takes a sample that needs one.
        if self.fitted.precision not in INTEGERS:
            self._guard(fused=False)
        if self.found.magnified() and self._is_harmed(only_small=True):
            self._guard(fused=True)
        notes, verb = [], "reaches" if len(self.job.samples) else "may reach"
        for is_wary in (True, False):  # A tensor that only nears the limit may have stopped a cure.
            peaks = self._feared_peaks() if is_wary else self.found.overflowing()
            if self._rescale({x: _halvings(peak * _HEADROOM) for x, peak in peaks.items()}):
                notes.append(f"{_too_large(peaks, verb)}. Exact rescaling avoids that.")
        is_harmed = self._is_harmed()
        if is_harmed and (small := _underflowing(self.found)):
            cause = _too_small(small, self.found)
            if self._rescale({x: self._doublings(x) for x in small}):
                self._guard(fused=True)
                notes.append(f"{cause}. Exact rescaling avoids that.")
                is_harmed = self._is_harmed()
        return [] if is_harmed else notes

    def _tensors(self) -> set[ir.Value]:
        return {value for graph in self.graphs for value in all_values(graph)}

    def _look(self) -> None:
        least = self.fitted.plan.target.least_fp16
        self.found = survey(Chain(self.fitted.parts), self.samples, self._tensors(), least)

    def _is_harmed(self, *, only_small: bool = False) -> bool:
        tensors = set(_underflowing(self.found)) if only_small else self._tensors()
        harms = _harms(self.job, self.fitted, self.found, tensors)
        return any(harm.error > _NOTICEABLE for harm in harms)

    def _feared_peaks(self) -> dict[ir.Value, float]:
        """The tensors that overflow on the samples, or would on inputs much like them."""
        bounds: dict[ir.Value, Interval] = {}
        for graph in () if len(self.job.samples) else self.graphs:
            bounds |= reach(graph, self._pixel_bounds(graph))
        peaks = {}
        for value, extent in self.found.extents.items():
            bound = bounds.get(value, Interval()).magnitude
            feared = bound if bound <= _TIGHT * extent.peak else _MARGIN * extent.peak
            is_fixed = value.producer() is None or value.is_graph_output()
            if (extent.peak if is_fixed else feared) > FP16_MAX:
                peaks[value] = extent.peak if bound > _TIGHT * extent.peak else bound
        return peaks

    def _pixel_bounds(self, graph: ir.Graph) -> dict[ir.Value, Interval]:
        bounds = {}
        for value in (x for x in graph.inputs if x.name in _pictures(self.job)):
            by = self.job.by_input[str(value.name)]
            black, white = (by.apply(np.array(end, np.float32)) for end in (0, 255))
            bounds[value] = Interval(float(black.min()), float(white.max()))
        return bounds

    def _doublings(self, value: ir.Value) -> int:
        """As many as leave room, as a negative number of halvings."""
        is_port = value.is_graph_input() or value.is_graph_output()
        extent = self.found.extents[value]
        if is_port or not extent.peak:
            return 0
        most = LARGEST_SHIFT * (1 if extent.is_signed else 2)  # A square's root needs only half.
        return max(min(_halvings(extent.peak * _HEADROOM**2), 0), -most)

    def _rescale(self, halvings: Mapping[ir.Value, int]) -> bool:
        for value, count in halvings.items():
            facts.HALVINGS[value] = count
        changed = any(halvings.values()) and self._apply(RESCALE_OVERFLOW)
        for value in halvings:
            facts.HALVINGS.forget(value)
        return changed

    def _guard(self, *, fused: bool) -> None:
        """A guard inside a norm keeps compilers from fusing it, so at first those get none."""
        nodes = [node for graph in self.graphs for node in graph]
        norms = () if fused else filter(None, map(norm_ending_at, nodes))
        spared = {node for norm in norms for node in norm.nodes}
        for node in nodes:
            facts.IN_FP16[node] = node not in spared
        self._apply(PROTECT_EPSILONS)

    def _apply(self, wanted: Pass) -> bool:
        """Each rule sees the whole graph before the next, which is more general, does."""
        planned = [each for each in self.fitted.plan.passes if each.name == wanted.name]
        sample, count = self.samples[0], 0
        for part, rewriter in self.rewriters.items():
            feeds = reaching(part, self.fitted.parts, sample)
            rewriter.trace = Trace({x: feeds[str(x.name)] for x in part.model.graph.inputs})
            for rule in (rule for each in planned for rule in each.rules):
                count += rewriter.run([replace(wanted, rules=[rule])], "Fitting it into FP16")
        if count:
            self._look()
        return count > 0


def _halvings(peak: float) -> int:
    return math.ceil(math.log2(peak / FP16_MAX))
