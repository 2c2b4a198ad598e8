"""One part's way through the vendor's compiler and simulator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...codegen import Build, Compiler, Environment, Request, write_build_folder
from ...codegen.backend import Handover
from ...codegen.folder import ModelSource
from ...codegen.request import INTEGERS
from ...errors import ToolchainError
from ...frontend.normalization import Array, Sample, normalize
from ...frontend.samples import picked
from ...quantize.export import Quantized
from ...quantize.ranges import collect_ranges
from ...report.compilation import Compilation, OutputCheck
from ...report.losses import Loss
from ...report.verdict import GOOD, LOST
from ...verify.agreement import AGREES, NOT_CHECKED
from ...verify.runtime import CannotRun
from ..chain import Part
from ..feeds import feeds_of
from ..fitted import Fitted
from ..job import Job
from ..probing import probe_for
from ..reading import preparation_of
from ..settings import Settings, files_beside
from .agreement import (
    LEAST_COSINE,
    coarsest_precision,
    disagreement,
    has_parted,
    judge,
    judge_by_quantized,
    with_least_cosine,
)
from .quantizing import Shortened
from .simulating import Answers, Tests, made_up_tests, riskiest, tests_on

_TURNED_OFF = "the simulator was turned off"
_FEW_SAMPLES, _QUICK_MICROSECONDS = 3, 500  # Even a slow simulator takes these of such a model.
_SPARE_SAMPLES = 8  # To calibrate any layer that the importer adds of its own.


class PartBuild:
    """`result` holds what is known so far."""

    def __init__(
        self,
        job: Job,
        fitted: Fitted,
        asked: Settings,
        part: Part,
        made: Quantized | None,
        answers: Answers | None,
        measured: int = 0,
    ) -> None:
        """With `measured`, the simulator gets so many samples, and its own answers decide."""
        assert asked.build is not None
        self.job, self.fitted, self.asked, self.options = job, fitted, asked, asked.build
        self.part, self.made, self.target = part, made, fitted.plan.target
        self.backend, self.feeds = fitted.plan.backend, feeds_of(job, fitted, part)
        self.answers, self.measured = answers, measured
        self.source: ModelSource = fitted.draft_of(part)
        self.artifact, self.log, self.folder = files_beside(
            fitted.draft_of(part), self.backend.suffix_for(self.target)
        )
        # A chain has been compared with the original, so each of its parts can stand for that.
        self.reference = part.runnable(fitted.path) if fitted.parts[1:] else job.original
        self.names = list(dict.fromkeys(str(value.name) for value in part.model.graph.outputs))
        self.result = Compilation(
            self.backend.title, asked.precision, declined=not self.options.simulate
        )
        self.simulated = self.tests() if self.options.simulate else Tests(lacking=_TURNED_OFF)
        self.request = self._unquantised = self._request()
        self.has_stand_in = False
        self.has_parted = False  # Whether the simulator strays from the Q/DQ model.
        self._ways = list[Handover]()
        if made:
            self._ways = list(self.backend.ways_to_quantise(part.model.graph))
            if made.table.floats and self.target.integers and self.target.integers.has_int16:
                self._ways = ["table"]  # A layer without pairs would be one in floats.
            self._hand_over(made)
        elif answers and isinstance(short := answers.made.get(part), Shortened):
            self.source = short.file
            self._expect(self.request, short, "the model with rounded weights")
        self.build: Build | None = None

    def tests(self) -> Tests:
        """The samples that are likeliest to fail, or those that the calibration has not seen."""
        times = self.fitted.report.times
        is_quick = bool(times) and times[0].after < _QUICK_MICROSECONDS
        count = max(self.backend.simulated_samples, _FEW_SAMPLES if is_quick else 1)
        if not len(self.job.samples):
            return made_up_tests(self.feeds, self.reference, self.asked.precision, count)
        if self.answers is None:
            indices: Sequence[int] = range(min(count, len(self.job.samples)))
        elif self.measured:
            indices = self.answers.stick.roles.everything[: self.measured]
        else:
            indices = riskiest(self.feeds, self.answers.stick, count)
        return tests_on(self.feeds, indices, self.reference)

    def _request(self) -> Request:
        options, calibration = self.job.options, self.feeds.raw
        mean, std = (options.mean, options.std) if self.feeds.by_input else ((), ())
        if self.answers and self.simulated.indices and not self.made:
            roles = self.answers.stick.roles
            calibration = picked(calibration, sorted([*roles.fitted, *roles.trials]))
        trained = collect_ranges(self.part.model.graph)
        return replace(
            self.asked.request(),
            calibration=calibration,
            mean=mean,
            std=std,
            ranges={name: (each.low, each.high) for name, each in trained.items()},
            feeds=self.simulated.feeds,
            expected=self.simulated.expected,
            probe=self._probe() if self.asked.bundle else None,
        )

    def _probe(self) -> Sample | None:
        return probe_for(self.job, self.fitted, self.part, is_raw=bool(self.feeds.by_input))

    def _hand_over(self, made: Quantized) -> None:
        """Have the vendor compile the quantiser's result, in the next form that it obeys."""
        request, backend = self._unquantised, self.backend
        if not made.has_integers:
            self._ways = []
            self.result.precision = self.target.precisions[0]
            self.request = replace(request, precision=self.result.precision, ranges={})
            return
        if self._ways.pop(0) == "pairs":
            self.source, request = made.model, replace(request, ranges={})
        else:
            self.source = made.in_floats()
            samples = request.calibration[: _SPARE_SAMPLES if backend.takes_ranges else None]
            request = replace(request, calibration=samples, ranges=made.spans, floats=made.floats)
            request = replace(request, is_folded=made.is_folded)
        self._expect(request, made, "the INT8 model")

    def _expect(self, request: Request, stand_in: Quantized | Shortened, name: str) -> None:
        feeds = [normalize(feed, self.feeds.by_input) for feed in request.feeds]
        self.request = replace(request, expected=list(map(stand_in.runnable().run, feeds)))
        self.result.reference, self.has_stand_in = name, True

    def _published(self, draft: Path) -> str:
        return str((self.asked.output or draft).with_name(draft.name))

    def compile(self) -> None:
        """Write the build folder if it is wanted, and run the toolchain if it is there."""
        result = self.result
        if by_input := self.feeds.by_input:
            result.notes.append(
                f"The compiled file applies the mean and std to {', '.join(map(repr, by_input))}"
                " itself. Feed it raw values, in the ONNX model's channel order"
                f" ({preparation_of(self.job.options).channel_order.upper()})."
            )
        self._attempt()
        while self.made and self._ways and self.build and self.build.cause:
            note = (
                f"The Q/DQ model did not build ({self.build.cause}), so its ranges went in a table."
            )
            self._hand_over(self.made)
            result.notes.append(note)
            self._attempt()
        if self.build:
            self._record(self.build)

    def _attempt(self) -> None:
        backend, result = self.backend, self.result
        notes, target = [], self.target
        if self.asked.wants_folder:
            notes = write_build_folder(self.source, self.folder, target, backend, self.request)
            result.build_folder = self._published(self.folder)
        doing = "Compiling and simulating" if self.request.feeds else "Compiling"
        try:
            with Compiler(target, backend) as compiler:
                self.job.options.progress(f"{doing} with {backend.title}", None)
                self.build = compiler.build(self.source, self.artifact, self.request, log=self.log)
        except ToolchainError as error:
            result.cause = str(error)
            result.notes += notes
            if result.build_folder and not Environment(backend).installed():
                script = Path(result.build_folder, "build.py")
                result.cause += f" Or run {script} on any machine that has it."

    def _record(self, build: Build) -> None:
        result = self.result
        result.log = self._published(self.log)
        result.cause = build.cause and f"{self.backend.title} failed: {build.cause}"
        result.notes += build.notes
        result.interface = build.interface
        if build.interface and self.options.integer_io:
            ends = (*build.interface.inputs, *build.interface.outputs)
            if floats := ", ".join(x.name for x in ends if "float" in x.stored.dtype):
                result.notes.append(
                    f"--integer-io leaves {floats} in floats, as the layers beside them are."
                )
        if cost := build.estimate:
            result.estimate, result.unit = cost.total, cost.unit
            result.milliseconds, result.traffic_kb = cost.milliseconds, cost.traffic_kb
            result.microseconds = cost.microseconds(self.target.engine)
            result.layers, result.cpu_layers = cost.layers, cost.cpu_layers
            if count := len(cost.dynamic_layers):
                result.notes.append(
                    f"The estimate omits {count} layers that are shaped at run time."
                )

    @property
    def _has_int16(self) -> bool:
        return "int16" in self.target.precisions

    def _compare(self, build: Build) -> None:
        """Fill in how each output agrees, and the losses where that does not settle the verdict."""
        result, request, floats = self.result, self.request, self.simulated.expected
        is_rounded = coarsest_precision(request, self.reference.model.graph) != "int8"
        has_stand_in = self.has_stand_in
        if has_stand_in:
            checks = judge_by_quantized(build, request, floats, self.names)
        else:
            least = -1 if self.answers and self.simulated.indices else LEAST_COSINE
            checks = judge(build, request, self.reference, self.names, self.feeds.by_input, least)
        # Invented inputs hold no answers, so there the size of a float build's error decides.
        losses = self._losses(build.outputs) if self.simulated.indices or not is_rounded else []
        result.checked = all(check.verdict == AGREES for check in checks)
        if has_stand_in:
            self.has_parted = has_parted(checks) or _are_worse(
                losses, self._losses(request.expected)
            )
            result.checked = result.checked and not self.has_parted
            losses = losses if self.measured else []
        if self.options.min_cosine is not None:
            checks = with_least_cosine(checks, build, floats, self.options.min_cosine)
        result.outputs, result.cause, result.losses = tuple(checks), disagreement(checks), losses
        if losses or not (is_rounded or has_stand_in):
            result.checked = bool(losses) and all(loss.verdict == GOOD for loss in losses)
        result.checked = result.checked and not result.cause

    def _losses(self, outputs: Sequence[Mapping[str, Array]]) -> list[Loss]:
        calibrated = self.request.precision in INTEGERS and bool(self.simulated.indices)
        if self.answers:
            with suppress(CannotRun):
                return self.answers.losses(
                    self.part, self.simulated, outputs, calibrated=calibrated
                )
        return []

    @property
    def is_unsettled(self) -> bool:
        """Whether the simulator's answers on more samples could give the verdict that it lacks."""
        result, build = self.result, self.build
        if not (result.ok and self.answers and build and build.outputs and self.simulated.indices):
            return False
        if build.not_simulated or result.checked or any(x.verdict == LOST for x in result.losses):
            return False
        has_more = len(self.simulated.indices) < len(self.answers.stick.roles.everything)
        return has_more or not result.losses

    def judge(self) -> None:
        """Compare the simulator's outputs, and decide what becomes of the compiled file."""
        result, build = self.result, self.build
        if build is None:
            return
        if build.ok and build.outputs:
            self.job.options.progress("Comparing the simulator with onnxruntime", None)
            self._compare(build)
        elif build.ok:
            why = build.not_simulated or self.simulated.lacking
            result.outputs = tuple(OutputCheck(x, NOT_CHECKED, detail=why) for x in self.names)
        if result.cause and build.ok and not len(self.job.samples):
            result.advice = (
                "The simulator ran on made-up inputs, which can be far from what the model was"
                " trained on. Give real ones with --data. If it still differs, use `npuopt reduce`."
            )
        elif result.cause and self.made:
            result.advice = "Try --calibration vendor, which leaves the scales to the compiler."
        elif result.cause and build.ok and self.asked.precision == "int8" and self._has_int16:
            result.advice = "Try --quantize int16, which is finer and slower, or `npuopt reduce`."
        elif result.cause:
            result.advice = "`npuopt reduce`, with the same flags, finds the nodes at fault."
        else:
            result.ok, result.artifact = True, self._published(self.artifact)


def _are_worse(simulated: Sequence[Loss], predicted: Sequence[Loss]) -> bool:
    """Whether a task loses a good part of its limit more in the simulator than it was said to."""
    said = {(loss.task, *loss.outputs): loss.points or 0 for loss in predicted}
    return any(
        (loss.points or 0) > 1.5 * said.get((loss.task, *loss.outputs), 0) + loss.limit / 2
        for loss in simulated
    )
