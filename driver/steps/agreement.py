"""Holding a simulator's outputs to what onnxruntime makes of the same inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from ...codegen import Build, Request
from ...codegen.request import INTEGERS, WEIGHTS_ONLY
from ...frontend.normalization import Array, Normalization, normalize
from ...report.compilation import OutputCheck
from ...verify import Runnable
from ...verify.agreement import (
    AGREES,
    DIFFERS,
    NOT_CHECKED,
    distance,
    judge_by_cosine,
    judge_by_rounding,
)
from ...verify.rounding import SHORT_FLOATS, RoundedRuns, to_short

LEAST_COSINE = 0.9  # Where no task can be measured. It is TPU-MLIR's own default for INT8.
_LEAST_NOISE = 0.005  # Layers in FP16 add about this much.
_DOUBTFUL, _FAULTY = 1.7, 3.0


def judge(
    build: Build,
    request: Request,
    original: Runnable,
    names: Sequence[str],
    by_input: Mapping[str, Normalization],
    min_cosine: float,
) -> list[OutputCheck]:
    """A verdict on each of the named outputs. The simulator must have finished a sample."""
    done, precision = len(build.outputs), coarsest_precision(request, original.model.graph)
    feeds = request.feeds[:done]
    if precision in SHORT_FLOATS:  # The chip rounds a raw input before it subtracts the mean.
        feeds = [{name: to_short(x, precision) for name, x in feed.items()} for feed in feeds]
    rounded = RoundedRuns(original, [normalize(feed, by_input) for feed in feeds], precision)
    checks = []
    for name in names:
        pair = [r[name] for r in request.expected[:done]], [r[name] for r in build.outputs]
        if precision == "int8":
            checks.append(judge_by_cosine(name, *pair, min_cosine))
        else:
            checks.append(judge_by_rounding(name, *pair, precision, partial(rounded.of, name)))
    return checks


def judge_by_quantized(
    build: Build, request: Request, floats: Sequence[Mapping[str, Array]], names: Sequence[str]
) -> list[OutputCheck]:
    """Whether the simulator does what the Q/DQ model, whose outputs are expected, says it will.

    One rounding that falls the other way changes many after it, so two right runs can be as far
    from each other as either is from `floats`.
    """
    checks = []
    for name in names:
        runs = request.expected, build.outputs, floats
        expected, actual, exact = ([x[name] for x in each[: len(build.outputs)]] for each in runs)
        check = judge_by_cosine(name, expected, actual, -1)
        if check.verdict == AGREES and (error := check.error) is not None:
            noise = distance(expected, exact).error + _LEAST_NOISE
            gap = f"it is {error:.2g} from the quantised model, which is {noise:.2g} from floats"
            check = replace(check, bound=_FAULTY * noise, detail="")
            if error > _FAULTY * noise:
                check = replace(check, verdict=DIFFERS, detail=gap)
            elif _FAULTY * noise >= 1:  # Even zeros would pass.
                check = replace(
                    check, verdict=NOT_CHECKED, detail=f"{gap}, which would hide a fault"
                )
            elif error > _DOUBTFUL * noise:
                check = replace(check, verdict=NOT_CHECKED, detail=f"{gap}, so they part")
        checks.append(check)
    return checks


def has_parted(checks: Sequence[OutputCheck]) -> bool:
    """Whether `judge_by_quantized` found more between the two than rounding explains."""
    return any(
        check.verdict == DIFFERS
        or (check.bound and check.error and check.error > check.bound * _DOUBTFUL / _FAULTY)
        for check in checks
    )


def are_apart(gap: float, noise: float) -> bool:
    """Whether a tensor's gap to the Q/DQ model is more than that model's own `noise` explains."""
    return gap > _DOUBTFUL * (noise + _LEAST_NOISE)


def with_least_cosine(
    checks: Sequence[OutputCheck], build: Build, floats: Sequence[Mapping[str, Array]], least: float
) -> list[OutputCheck]:
    """--min-cosine is one more bound, against the float model, in every precision."""
    bounded = []
    for check in checks:
        expected = [outputs[check.name] for outputs in floats[: len(build.outputs)]]
        found = judge_by_cosine(check.name, expected, [x[check.name] for x in build.outputs], least)
        bounded.append(found if found.verdict == DIFFERS else check)
    return bounded


def disagreement(checks: Sequence[OutputCheck]) -> str | None:
    """One line on the outputs that differ, if any do."""
    wrong = [check for check in checks if check.verdict == DIFFERS]
    if not wrong:
        return None
    more = f" and {len(wrong) - 1} more" if wrong[1:] else ""
    return (
        f"The simulator disagrees with onnxruntime on the output {wrong[0].name!r}{more}: "
        f"{wrong[0].detail}"
    )


def coarsest_precision(request: Request, graph: ir.Graph) -> str:
    """The original's own rounding parts it from the simulator as much as the chip's does."""
    if request.precision in (*INTEGERS, *WEIGHTS_ONLY) or (
        request.ranges and any("QuantizeLinear" in node.op_type for node in graph)
    ):
        return "int8"
    tensors = [*graph.inputs, *graph.initializers.values()]
    if any(value.dtype is ir.DataType.BFLOAT16 for value in tensors):
        return "bf16"
    is_half = any(value.dtype is ir.DataType.FLOAT16 for value in tensors)
    return "fp16" if is_half and request.precision == "fp32" else str(request.precision)
