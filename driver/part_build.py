"""One part's way through the vendor's compiler and simulator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..codegen import Build, Compiler, Environment, Layer, Request, write_build_folder
from ..codegen.backend import Handover
from ..codegen.folder import ModelSource
from ..codegen.interface import Interface
from ..errors import ToolchainError
from ..frontend.normalization import Array, Sample, normalize
from ..quantize.export import Quantized
from ..quantize.ranges import collect_ranges
from ..verify.agreement import AGREES, NOT_CHECKED, OutputCheck
from ..verify.inputs import made_up_samples
from ..verify.runtime import CannotRun
from .chain import Part
from .feeds import feeds_of
from .judging import disagreement, judge, judge_by_quantized
from .options import CompileOptions, judges_by_cosine
from .run import Run

_SPARE_SAMPLES = 8  # To calibrate any layer that the importer adds of its own.


@dataclass
class Compilation:
    """What --compile did with one part. `dataclasses.asdict` gives plain JSON."""

    toolchain: str
    precision: str
    ok: bool = False  # The file was written. `checked` says whether it is known to be right.
    checked: bool = False  # The simulator ran, and every output agrees.
    cause: str | None = None  # One line, unless `ok`.
    artifact: str | None = None
    log: str | None = None
    build_folder: str | None = None
    estimate: int | None = None  # The compiler's own, in `unit`. No board measured it.
    unit: str = "cycles"
    milliseconds: float | None = None
    traffic_kb: float | None = None
    layers: tuple[Layer, ...] = ()
    cpu_layers: tuple[Layer, ...] = ()
    outputs: tuple[OutputCheck, ...] = ()
    notes: list[str] = field(default_factory=list)
    advice: str = ""  # What to try next, if the toolchain ran and it is not `ok`.
    interface: Interface | None = None
    reference: str = "the original"  # What the simulator is compared with.


def files_beside(path: Path, suffix: str) -> tuple[Path, ...]:
    """The compiled file, its log and the build folder that belong to an ONNX file."""
    return tuple(path.with_suffix(end) for end in (suffix, suffix + ".log", ".build"))


def wants_folder(run: Run) -> bool:
    """Most users of a toolkit that we cannot install run the script themselves."""
    return bool(run.compiling and run.compiling.keep_script) or run.plan.backend.python is None


def with_settings(request: Request, options: CompileOptions) -> Request:
    cores, integer_io, others = options.cores, options.integer_io, options.vendor_options
    return replace(request, cores=cores, integer_io=integer_io, vendor_options=others)


class PartBuild:
    """`result` holds what is known so far."""

    def __init__(self, run: Run, part: Part) -> None:
        assert run.compiling is not None
        self.run, self.part, self.options = run, part, run.compiling
        self.backend, self.feeds = run.plan.backend, feeds_of(run, part)
        self.source: ModelSource = part.path(run.draft_path)
        suffix = self.backend.suffix_for(run.plan.target)
        self.artifact, self.log, self.folder = files_beside(part.path(run.draft_path), suffix)
        # A chain has been compared with the original, so each of its parts can stand for that.
        self.reference = part.runnable(run.draft_path) if run.parts[1:] else run.job.original
        self.names = list(dict.fromkeys(str(value.name) for value in part.model.graph.outputs))
        self.result = Compilation(self.backend.title, run.precision)
        self.unchecked = "the simulator was turned off"
        self.request = self._request()
        self.exact: Sequence[Sample] = ()  # The float outputs, where the INT8 model's are expected.
        self._unquantised, self._ways = self.request, list[Handover]()
        if made := run.quantized.get(part):
            self._ways = list(self.backend.ways_to_quantise(part.model.graph))
            self._hand_over(made)
        self.build: Build | None = None

    def _request(self) -> Request:
        job, feeds, limit = self.run.job, self.feeds, self.options.timeout
        statistics = (job.options.mean, job.options.std) if feeds.by_input else ((), ())
        ranges = {
            name: (r.low, r.high) for name, r in collect_ranges(self.part.model.graph).items()
        }
        tests = self.tests() if self.options.simulate else ([], [])
        request = Request(self.run.precision, feeds.raw, *statistics, ranges, *tests, limit, limit)
        asked = self.run.quantizing.calibration if self.run.quantizing else ""
        method = asked if asked in self.backend.calibration_methods else ""
        return with_settings(replace(request, method=method), self.options)

    def _hand_over(self, made: Quantized) -> None:
        """Have the vendor compile the quantiser's result, in the next form that it obeys."""
        request, backend = self._unquantised, self.backend
        if not made.has_integers:
            self._ways = []
            self.result.precision = self.run.plan.target.precisions[0]
            self.request = replace(request, precision=self.result.precision, ranges={})
            return
        if self._ways.pop(0) == "pairs":
            self.source, request = made.model, replace(request, ranges={})
        else:
            self.source = made.in_floats()
            samples = request.calibration[: _SPARE_SAMPLES if backend.takes_ranges else None]
            request = replace(request, calibration=samples, ranges=made.spans, floats=made.floats)
        if not judges_by_cosine(self.options):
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

    def _draft(self, path: Path) -> str:
        if path not in self.run.drafts:
            self.run.drafts.append(path)
        return str(self.run.final(path))

    def compile(self) -> None:
        """Write the build folder if it is wanted, and run the toolchain if it is there."""
        run, result = self.run, self.result
        if by_input := self.feeds.by_input:
            result.notes.append(
                f"The compiled file applies the mean and std to {', '.join(map(repr, by_input))}"
                " itself. Feed it raw values, in the ONNX model's channel order"
                f" ({run.options.channel_order.upper()})."
            )
        self._attempt()
        while self._ways and self.build and self.build.cause:
            note = (
                f"The Q/DQ model did not build ({self.build.cause}), so its ranges went in a table."
            )
            self._hand_over(run.quantized[self.part])
            result.notes.append(note)
            self._attempt()
        if self.build:
            self._record(self.build)

    def _attempt(self) -> None:
        run, backend, result = self.run, self.backend, self.result
        notes, target = [], run.plan.target
        if wants_folder(run):
            notes = write_build_folder(self.source, self.folder, target, backend, self.request)
            result.build_folder = self._draft(self.folder)
        doing = "Compiling and simulating" if self.request.feeds else "Compiling"
        try:
            with Compiler(target, backend) as compiler:
                run.options.progress(f"{doing} with {backend.title}", None)
                self.build = compiler.build(self.source, self.artifact, self.request, log=self.log)
        except ToolchainError as error:
            result.cause = str(error)
            result.notes += notes
            if result.build_folder and not Environment(backend).installed():
                script = Path(result.build_folder, "build.py")
                result.cause += f" Or run {script} on any machine that has it."

    def _record(self, build: Build) -> None:
        result = self.result
        result.log = self._draft(self.log)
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
        return "int16" in self.run.plan.target.precisions

    def _checks(self, build: Build) -> list[OutputCheck]:
        if self.exact:
            return judge_by_quantized(build, self.request, self.exact, self.names)
        least = self.options.min_cosine
        return judge(build, self.request, self.reference, self.names, self.feeds.by_input, least)

    def judge(self) -> None:
        """Compare the simulator's outputs, and decide what becomes of the compiled file."""
        run, result, build = self.run, self.result, self.build
        if build is None:
            return
        if build.ok and build.outputs:
            run.options.progress("Comparing the simulator with onnxruntime", None)
            checks = self._checks(build)
            result.outputs, result.cause = tuple(checks), disagreement(checks)
            result.checked = all(check.verdict == AGREES for check in checks)
        elif build.ok:
            why = build.not_simulated or self.unchecked
            result.outputs = tuple(OutputCheck(x, NOT_CHECKED, detail=why) for x in self.names)
        run.outdated.append(run.final(self.artifact))  # It would pass for the new ONNX file's.
        if result.cause and build.ok and not len(run.job.samples):
            result.advice = (
                "The simulator ran on made-up inputs, which can be far from what the model was"
                " trained on. Give real ones with --data. If it still differs, use `npuopt reduce`."
            )
        elif result.cause and self.part in run.quantized:
            result.advice = "Try --calibration vendor, which leaves the scales to the compiler."
        elif result.cause and build.ok and run.precision == "int8" and self._has_int16:
            result.advice = "Try --quantize int16, which is finer and slower, or `npuopt reduce`."
        elif result.cause:
            result.advice = "`npuopt reduce`, with the same flags, finds the nodes at fault."
        else:
            result.ok, result.artifact = True, self._draft(self.artifact)
