"""--compile: build the vendor's file, and keep it unless its simulator disagrees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...report.record import warning
from ..fitted import Fitted
from ..job import Job
from ..settings import Settings
from .part_build import PartBuild
from .quantizing import Scaled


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


def compile_parts(job: Job, fitted: Fitted, scaled: Scaled, asked: Settings) -> Compiled:
    """Compile, simulate and judge each of the NPU's parts. A failure is recorded, not raised."""
    if not fitted.report.legal:
        why = f"{fitted.report.target} refuses nodes of it"
        return Compiled(notes=[f"It was not compiled, since {why}."])
    builds = [PartBuild(job, fitted, asked, part, scaled.made.get(part)) for part in fitted.on_npu]
    notes: list[str] = []
    if job.by_input and not any(each.feeds.by_input for each in builds):
        notes.append(
            warning(
                "the host's part reads the inputs, so the compiled file does not apply the"
                " mean and std. Apply them yourself, before the first part."
            )
        )
    if asked.precision == "int8" and not scaled.made:
        notes.append(
            "INT8 accuracy not measured: npuopt did not choose the scales, so only the simulator's"
            " cosine similarity judges the build."
        )
    for each in builds:
        each.compile()
        each.judge()
    return Compiled(builds, notes)
