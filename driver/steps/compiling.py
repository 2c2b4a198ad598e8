"""--compile: build the vendor's file, and keep it unless its simulator disagrees."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...codegen.request import INTEGERS
from ...report.record import warning
from ..chain import Part
from ..fitted import Fitted
from ..job import Job
from ..settings import Settings
from ..yardstick import Yardstick
from .agreement import has_parted
from .part_build import PartBuild
from .quantizing import Scaled
from .simulating import Answers
from .timing import advice_on_cores

# Samples for the simulator's own answers. The second, if the first settle nothing.
_MEASURED = (16, 64)
# Sees a build that parts from its Q/DQ model, and whether to bisect. True if it will be made anew.
Rerouting = Callable[[PartBuild, bool], bool]


@dataclass(frozen=True)
class Compiled:
    """What the vendor's toolchain made of the NPU's parts."""

    builds: Sequence[PartBuild] = ()  # In the order that the parts run in.
    notes: Sequence[str] = ()

    @property
    def files(self) -> list[Path]:
        """The drafts of the compiled files that are kept, and of the build folders."""
        kept = [each.artifact for each in self.builds if each.result.artifact]
        return [*kept, *(each.folder for each in self.builds if each.result.build_folder)]

    @property
    def logs(self) -> list[Path]:
        """The drafts of the logs."""
        return [each.log for each in self.builds if each.result.log]


def compile_parts(
    job: Job,
    fitted: Fitted,
    stick: Yardstick | None,
    scaled: Scaled,
    asked: Settings,
    reroutes: Rerouting | None = None,
) -> Compiled:
    """Compile, simulate and judge each of the NPU's parts. A failure is recorded, not raised."""
    if not fitted.report.legal:
        why = f"{fitted.report.target} refuses nodes of it"
        return Compiled(notes=[f"It was not compiled, since {why}."])
    answers = Answers(job, fitted, stick, scaled.stand_ins) if stick else None
    builds = [_built(job, fitted, asked, part, scaled, answers, reroutes) for part in fitted.on_npu]
    notes: list[str] = []
    if job.by_input and not any(each.feeds.by_input for each in builds):
        notes.append(
            warning(
                "the host's part reads the inputs, so the compiled file does not apply the"
                " mean and std. Apply them yourself, before the first part."
            )
        )
    graphs = [part.model.graph for part in fitted.on_npu]
    return Compiled(builds, notes + advice_on_cores(graphs, fitted.plan.target, asked.precision))


def _built(
    job: Job,
    fitted: Fitted,
    asked: Settings,
    part: Part,
    scaled: Scaled,
    answers: Answers | None,
    reroutes: Rerouting | None,
) -> PartBuild:
    """A few samples show that a simulator follows a model whose answers are known. Where none is
    known or it does not follow, the part is built again, and simulated on enough to measure."""
    made = scaled.made.get(part)

    def attempt(measured: int) -> PartBuild:
        build = PartBuild(job, fitted, asked, part, made, answers, measured)
        build.compile()
        build.judge()
        return build

    is_vendors = asked.precision in INTEGERS and made is None
    build = attempt(_MEASURED[0] if is_vendors else 0)
    if made and build.has_parted and reroutes and reroutes(build, False):
        return build
    for count in _MEASURED:
        if count > build.measured and build.is_unsettled:
            build = attempt(count)
    # With no layer wrong alone, roundings may only have drifted. So good answers settle it.
    if made and reroutes and not build.result.checked and has_parted(build.result.outputs):
        reroutes(build, True)
    return build
