"""One part's way through the vendor's compiler and simulator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...codegen import Build, Compiler, Environment, Request, write_build_folder
from ...codegen.backend import Handover
from ...codegen.folder import ModelSource
from ...errors import ToolchainError
from ...frontend.normalization import Array, Sample, normalize
from ...quantize.export import Quantized
from ...quantize.ranges import collect_ranges
from ...report.compilation import Compilation, OutputCheck
from ...verify.agreement import AGREES, NOT_CHECKED
from ...verify.inputs import made_up_samples
from ...verify.runtime import CannotRun
from ..chain import Part
from ..feeds import feeds_of
from ..fitted import Fitted
from ..job import Job
from ..settings import Settings, files_beside
from .agreement import disagreement, judge, judge_by_quantized

_SPARE_SAMPLES = 8  # To calibrate any layer that the importer adds of its own.


class PartBuild:
    """`result` holds what is known so far."""

    def __init__(
        self, job: Job, fitted: Fitted, asked: Settings, part: Part, made: Quantized | None
    ) -> None:
        assert asked.build is not None
        self.job, self.fitted, self.asked, self.options = job, fitted, asked, asked.build
        self.part, self.made, self.target = part, made, fitted.plan.target
        self.backend, self.feeds = fitted.plan.backend, feeds_of(job, fitted, part)
        self.source: ModelSource = fitted.draft_of(part)
        suffix = self.backend.suffix_for(self.target)
        self.artifact, self.log, self.folder = files_beside(fitted.draft_of(part), suffix)
        # A chain has been compared with the original, so each of its parts can stand for that.
        self.reference = part.runnable(fitted.path) if fitted.parts[1:] else job.original
        self.names = list(dict.fromkeys(str(value.name) for value in part.model.graph.outputs))
        self.result = Compilation(self.backend.title, asked.precision)
        self.unchecked = "the simulator was turned off"
        self.request = self._request()
        self.exact: Sequence[Sample] = ()  # The float outputs, where the INT8 model's are expected.
        self._unquantised, self._ways = self.request, list[Handover]()
        if made:
            self._ways = list(self.backend.ways_to_quantise(part.model.graph))
            self._hand_over(made)
        self.build: Build | None = None

    def _request(self) -> Request:
        options, feeds = self.job.options, self.feeds
        mean, std = (options.mean, options.std) if feeds.by_input else ((), ())
        trained = collect_ranges(self.part.model.graph)
        tests, expected = self.tests() if self.options.simulate else ([], [])
        return replace(
            self.asked.request(),
            calibration=feeds.raw,
            mean=mean,
            std=std,
            ranges={name: (each.low, each.high) for name, each in trained.items()},
            feeds=tests,
            expected=expected,
        )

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
        if self.options.min_cosine is None:
            feeds = [normalize(feed, self.feeds.by_input) for feed in request.feeds]
            expected = list(map(made.runnable().run, feeds))
            self.exact, request = request.expected, replace(request, expected=expected)
            self.result.reference = "the INT8 model"
        self.request = request

    def tests(self) -> tuple[list[Sample], list[dict[str, Array]]]:
        """Inputs for the simulator, and what the reference makes of them."""
        count, by_input = self.backend.simulated_samples, self.feeds.by_input

        def raw(sample: Mapping[str, Array]) -> Sample:
            return {k: by_input[k].undo(x) if k in by_input else x for k, x in sample.items()}

        choices: list[list[Sample]] = [list(self.feeds.raw[:count])]
        if not choices[0]:
            made_up = made_up_samples(self.reference.model.graph)
            choices = [list(map(raw, samples[:count])) for samples in made_up]
        for feeds in choices:
            try:
                expected = [self.reference.run(normalize(feed, by_input)) for feed in feeds]
            except CannotRun as error:
                self.unchecked = f"onnxruntime cannot run the original: {error}"
                continue
            if not self.reference.stood_in:
                return feeds, expected
            ops = ", ".join(sorted({node.op_type for node in self.reference.stood_in}))
            self.unchecked = f"onnxruntime gives no fixed result for the original's {ops}"
        return [], []

    def _published(self, draft: Path) -> str:
        return str((self.asked.output or draft).with_name(draft.name))

    def compile(self) -> None:
        """Write the build folder if it is wanted, and run the toolchain if it is there."""
        result = self.result
        if by_input := self.feeds.by_input:
            result.notes.append(
                f"The compiled file applies the mean and std to {', '.join(map(repr, by_input))}"
                " itself. Feed it raw values, in the ONNX model's channel order"
                f" ({self.job.options.channel_order.upper()})."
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
            result.layers, result.cpu_layers = cost.layers, cost.cpu_layers
            if count := len(cost.dynamic_layers):
                result.notes.append(
                    f"The estimate omits {count} layers that are shaped at run time."
                )

    @property
    def _has_int16(self) -> bool:
        return "int16" in self.target.precisions

    def _checks(self, build: Build) -> list[OutputCheck]:
        if self.exact:
            return judge_by_quantized(build, self.request, self.exact, self.names)
        least = self.options.min_cosine
        return judge(build, self.request, self.reference, self.names, self.feeds.by_input, least)

    def judge(self) -> None:
        """Compare the simulator's outputs, and decide what becomes of the compiled file."""
        result, build = self.result, self.build
        if build is None:
            return
        if build.ok and build.outputs:
            self.job.options.progress("Comparing the simulator with onnxruntime", None)
            checks = self._checks(build)
            result.outputs, result.cause = tuple(checks), disagreement(checks)
            result.checked = all(check.verdict == AGREES for check in checks)
        elif build.ok:
            why = build.not_simulated or self.unchecked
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
