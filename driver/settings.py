"""What the caller asked for, resolved once. What cannot work is refused before any long work."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from ..codegen import Request
from ..codegen.bundle.folder import require_room
from ..codegen.earlier import require_replaceable
from ..codegen.request import (
    INTEGERS,
    WEIGHTS_ONLY,
    choose_precision,
    has_only_integer_weights,
    require_effect,
    require_possible,
    takes_as_quantised,
)
from ..errors import InputError, unknown_name
from ..files import require_writable
from ..irgraph.kinds import QUANTISERS
from ..irgraph.store import INLINE_LIMIT
from ..passes.catalog import PASSES
from ..tasks import require_task
from .job import Job
from .options import OWN_CALIBRATION, CompileOptions, Options, QuantizeOptions
from .plan import Plan

_PER_CHANNEL_OPSET = 13


@dataclass(frozen=True)
class Settings:
    """Every decision of a run that does not depend on what its steps find."""

    options: Options
    plan: Plan
    precision: str  # What the chip will compute in.
    quantizes: bool  # Whether npuopt chooses the scales, and not the vendor or the model.
    accuracy: QuantizeOptions  # How it chooses them, and how any result is measured.
    build: CompileOptions | None
    output: Path | None
    bundle: Path | None

    @property
    def wants_folder(self) -> bool:
        """Most users of a toolkit that we cannot install run the script themselves."""
        return bool(self.build and (self.build.keep_script or self.plan.backend.python is None))

    def request(self) -> Request:
        """A build as the caller wants it, with no samples yet."""
        assert self.build is not None
        build, calibration = self.build, self.accuracy.calibration
        return Request(
            self.precision,
            timeout=build.timeout,
            simulation_timeout=build.timeout,
            method=calibration if calibration in self.plan.backend.calibration_methods else "",
            cores=build.cores,
            integer_io=build.integer_io,
            vendor_options=build.vendor_options,
        )


def files_beside(path: Path, suffix: str) -> tuple[Path, ...]:
    """The compiled file, its log and the build folder that belong to an ONNX file."""
    return tuple(path.with_suffix(end) for end in (suffix, suffix + ".log", ".build"))


def resolve(options: Options, plan: Plan, job: Job) -> Settings:
    """INT8 may be asked for by `quantize`, by `compile` or by the chip. All mean the same."""
    build, accuracy = options.compile, options.quantize or QuantizeOptions()
    require_task(accuracy.task)
    precision = _precision(options, plan, job)
    is_int8 = precision == "int8" and bool(build or options.quantize)
    if not is_int8 and (accuracy.steers or accuracy.calibration != OWN_CALIBRATION):
        raise InputError(
            f"--ranges, --max-slowdown and --calibration are about INT8, and the build is in"
            f" {precision}. Leave them out."
        )
    if precision in WEIGHTS_ONLY and not len(job.samples):
        raise InputError(f"{precision} needs samples to measure it on. Give them with --data.")
    quantizes = is_int8 and _quantizes(accuracy, build is not None, plan, job)
    output = None if options.output is None else Path(options.output)
    bundle = Path(build.bundle).resolve() if build and build.bundle is not None else None
    plan = plan_in(precision, plan, options, quantizes=quantizes)
    settings = Settings(options, plan, precision, quantizes, accuracy, build, output, bundle)
    if output:
        require_writable(output, keep=job.inputs)
    if build and output:
        _require_room(settings, output, job)
        if not _is_quantised(job) or takes_as_quantised(plan.backend, job.before.operators):
            require_possible(plan.target, plan.backend, settings.request())
            calibrates = precision in INTEGERS and not (quantizes or _is_quantised(job))
            require_effect(plan.target, plan.backend, settings.request(), calibrates)
    return settings


def plan_in(precision: str, plan: Plan, options: Options, *, quantizes: bool) -> Plan:
    """The plan, with what the precision and npuopt's own quantiser need of the rewriting."""
    target = plan.target
    if options.compile and options.compile.cores:
        target = replace(target, engine=replace(target.engine, cores=options.compile.cores))
    plan = replace(plan, target=target, only_int8=precision == "int8")
    if not quantizes or (chip := target.integers) is None:
        return plan
    opset = max(target.min_opset, _PER_CHANNEL_OPSET if chip.per_channel_weights else 0)
    wanted = set(chip.passes) - {*options.skip, *(each.name for each in plan.passes)}
    passes = (*plan.passes, *(each for each in PASSES if each.name in wanted))
    return replace(plan, target=replace(target, min_opset=opset), passes=passes)


def _is_quantised(job: Job) -> bool:
    return not job.options.dequantize and not QUANTISERS.isdisjoint(job.before.operators)


def _precision(options: Options, plan: Plan, job: Job) -> str:
    target, build = plan.target, options.compile
    asked = (build and build.quantize) or ("int8" if options.quantize else None)
    if build is None:
        if asked and asked not in target.precisions:
            raise InputError(f"{target.name} has no int8 mode. Leave out --quantize.")
        return asked or target.precisions[0]
    quantized, op_types = _is_quantised(job), job.before.operators
    if quantized and not takes_as_quantised(plan.backend, op_types):
        return target.precisions[0]  # It is not legal, and the report names the cure.
    return choose_precision(
        target,
        plan.backend,
        asked,
        have_data=len(job.samples) > 0,
        have_ranges=options.dequantize,
        quantized=quantized,
        weights_only=quantized and has_only_integer_weights(job.original.model.graph),
        op_types=op_types,
    )


def _quantizes(accuracy: QuantizeOptions, compiles: bool, plan: Plan, job: Job) -> bool:
    """Where npuopt cannot choose the scales, a compiler can, unless they are to be steered."""
    may_leave_it = compiles and not accuracy.steers
    if accuracy.calibration != OWN_CALIBRATION:
        known = (OWN_CALIBRATION, "vendor", *plan.backend.calibration_methods)
        if accuracy.calibration not in known:
            raise unknown_name(f"calibration, for {plan.target.name},", accuracy.calibration, known)
        if not may_leave_it:
            raise InputError(
                "The vendor's calibration runs inside its compiler, which npuopt cannot steer."
                " Give it --compile, and neither --ranges nor --max-slowdown."
            )
        return False
    obstacle = _obstacle(plan, job)
    if obstacle and not may_leave_it:
        raise InputError(obstacle)
    return not obstacle


def _obstacle(plan: Plan, job: Job) -> str | None:
    if _is_quantised(job):
        return "The model is already quantised. Add --dequantize to quantise it for this chip."
    if not len(job.samples):
        return "INT8 needs samples to calibrate on. Give them with --data."
    if plan.target.integers is None:
        chip = plan.target.name
        return f"{chip} does not describe its integers. Use --compile --calibration vendor."
    if job.before.weight_bytes > INLINE_LIMIT:
        return "npuopt quantises up to 2 GB of weights. Use --compile --calibration vendor."
    return None


def _require_room(settings: Settings, output: Path, job: Job) -> None:
    backend = settings.plan.backend
    artifact, log, folder = files_beside(output, backend.suffix_for(settings.plan.target))
    if output in (artifact, folder):
        raise InputError(
            f"-o names the ONNX file, so give {output.with_suffix('.onnx')}. "
            f"{artifact.name} is written beside it."
        )
    for path in (artifact, log):
        require_writable(path, keep=job.inputs)
    if settings.wants_folder:
        require_replaceable(folder)
    if settings.bundle:
        require_room(settings.bundle, backend, [output, *job.inputs])
