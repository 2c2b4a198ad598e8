"""The samples that the NPU's part is calibrated and simulated on."""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import InputError
from ...frontend.samples import normalise
from ...irgraph.query import is_random
from ...verify.inputs import Sample
from ...verify.runtime import CannotRun
from ..baseline import input_specs
from ..job import Job
from .chain import inputs_for
from .split import Split


def npu_samples(job: Job, split: Split, *, calibrates: bool) -> tuple[Sequence[Sample], bool]:
    """The samples, and whether they are still raw, so that the compiled file can normalise them."""
    options, npu = job.options, split.draft.model
    specs, own = input_specs(job.original.model.graph), input_specs(npu.graph)
    # Mean and std are for the images, or else for every float input. Has the NPU all of those?
    floats = [spec for spec in specs if spec.dtype.kind == "f"]
    images = [spec for spec in floats if len(spec.shape) == 4]
    if "pre" not in split.host and all(spec in own for spec in images or floats):
        return job.samples if own == specs else [inputs_for(npu, x) for x in job.samples], True

    unknown = {node.op_type for node in job.original.stood_in if not is_random(node)}
    first = split.host["pre"].graph if "pre" in split.host else ()
    if calibrates and (lacking := sorted(unknown.intersection(node.op_type for node in first))):
        raise InputError(
            f"onnxruntime cannot run {lacking[0]} in the host's first part, so no samples reach the"
            " NPU to calibrate on. Split without --compile, then compile the NPU's model with"
            " --data for its own inputs."
        )
    samples = (normalise(sample, specs, options.mean, options.std) for sample in job.samples)
    # Noise may not be what the first part gives, so made-up samples pass through it as well.
    chosen = samples if len(job.samples) or calibrates else job.baseline.samples
    try:
        return [split.feed(sample) for sample in chosen], False
    except CannotRun as error:
        raise InputError(
            f"The host's first part fails on a sample: {error}. Check --data."
        ) from None
