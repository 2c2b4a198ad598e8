"""The samples that a part on the NPU is calibrated and simulated on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..codegen.request import INTEGERS
from ..errors import InputError
from ..frontend.normalization import Normalization, normalize
from ..frontend.samples import mapped
from ..irgraph.query import is_random
from ..verify.inputs import Sample
from ..verify.runtime import CannotRun
from .chain import Part, reaching
from .fitted import Fitted
from .job import Job


@dataclass(frozen=True)
class Feeds:
    """One part's samples, each read when it is asked for."""

    raw: Sequence[Sample]  # As the compiled file takes them.
    by_input: Mapping[str, Normalization] = field(default_factory=dict)  # What it does to them.

    @property
    def normalized(self) -> Sequence[Sample]:
        """As the part's ONNX model takes them."""
        return mapped(self.raw, lambda sample: normalize(sample, self.by_input))


def feeds_of(job: Job, fitted: Fitted, part: Part) -> Feeds:
    """The user's samples as they reach `part`. Without any, only a later part gets made-up ones."""
    calibrates = fitted.precision in INTEGERS
    earlier = fitted.parts[: fitted.parts.index(part)]
    if not earlier and job.by_input.keys() <= {value.name for value in part.model.graph.inputs}:
        return Feeds(mapped(job.samples, part.inputs), job.by_input)

    unknown = {node.op_type for node in job.original.stood_in if not is_random(node)}
    lacking = sorted(unknown & {node.op_type for each in earlier for node in each.model.graph})
    if calibrates and lacking:
        raise InputError(
            f"onnxruntime cannot run {lacking[0]} on the host, so no samples reach the NPU to"
            " calibrate on. Split without --compile, then compile the NPU's model with --data for"
            " its own inputs."
        )

    def feed(sample: Sample) -> Sample:
        try:
            return reaching(part, fitted.parts, sample)
        except CannotRun as error:
            raise InputError(f"The host's part fails on a sample: {error}. Check --data.") from None

    # Noise may not be what the earlier parts give, so made-up samples pass through them as well.
    given = Feeds(job.samples, job.by_input).normalized
    return Feeds(mapped(given if len(given) or calibrates else job.baseline.samples, feed))
