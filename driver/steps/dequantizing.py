"""--dequantize: a quantised model as floats, which is not exact."""

from __future__ import annotations

import math

from ...errors import CheckError
from ...irgraph.store import save
from ...quantize.dequantize import dequantize
from ...report.record import warning
from ...verify.agreement import DIFFERS, judge_by_cosine
from ..baseline import Baseline
from ..job import Job


def dequantize_model(job: Job) -> Job:
    """From here on, exact means equal to the float model."""
    model, path = job.load(), job.scratch / "dequantized.onnx"
    ranges = dequantize(model)
    model.ir_version = max(4, model.ir_version)
    save(model, path)
    return _measured(job.starting_from(path).with_own_baseline(ranges), job.baseline)


def _measured(job: Job, quantised: Baseline) -> Job:
    """Hold the float model's outputs to the quantised one's. Raises CheckError if they are far."""
    floats = job.baseline
    note = f"--dequantize removed the quantisers and kept {len(job.ranges)} ranges. It is not exact"
    is_comparable = floats.expected and quantised.expected and not quantised.original.stood_in
    checks = [
        judge_by_cosine(
            name, [x[name] for x in quantised.expected], [x[name] for x in floats.expected], -1
        )
        for name in (floats.expected[0] if is_comparable else ())
    ]
    errors = {
        x.name: math.inf if x.error is None else x.error
        for x in checks
        if x.error is not None or x.verdict == DIFFERS
    }
    if not errors:
        return job.noting(warning(f"{note}, and the difference could not be measured."))
    name, error = max(errors.items(), key=lambda item: item[1])
    data = "your samples" if quantised.is_real else "random inputs"
    change = f"on {data}, the outputs differ by a relative L2 error of up to {error:.2g} ({name})"
    job = job.noting(f"{note}: {change}.")
    limit = job.source.bounds.max_dequantize_error
    if 100 * error <= limit:
        return job
    if quantised.is_real:
        raise CheckError(
            f"--dequantize is too far from the quantised model: {change}, and the limit is"
            f" {limit}%. Export the model in floats, or accept that with"
            " --limit max_dequantize_error=off. Nothing was written."
        )
    return job.noting(doubt=f"--dequantize is in doubt: {change}; give real samples with --data")
