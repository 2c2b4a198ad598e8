"""A model that has been rewritten for its chip, as the later steps get it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..quantize.traps import Trap
from ..report.stored import Report
from ..verify.half_range import Survey
from .chain import MAIN, Part
from .plan import Plan


@dataclass(frozen=True)
class Fitted:
    """The parts, and the report so far."""

    plan: Plan
    precision: str  # What the chip will compute in.
    parts: Sequence[Part]  # In the order that they run in.
    report: Report
    spare: Sequence[Part] = ()  # See `Split.spare`.
    traps: Sequence[Trap] = ()
    survey: Survey | None = None  # Of the tensors' sizes, if the chip computes any in FP16.
    path: Path | None = None  # The main part's draft, once it is saved. The others lie beside it.
    files: Sequence[Path] = ()  # Every draft that saving wrote.

    @property
    def main(self) -> Part:
        """The whole model or, after a split, the NPU's largest part."""
        return next(part for part in self.parts if part.name == MAIN)

    @property
    def on_npu(self) -> list[Part]:
        """The parts that are quantised and compiled."""
        return [part for part in self.parts if part.on_npu]

    @property
    def coarse_parts(self) -> list[Part]:
        """The chain with one part on the NPU: "pre" if there is one, the main part, and "post"."""
        named = {part.name: part for part in (*self.parts, *self.spare)}
        return [named[name] for name in ("pre", MAIN, "post") if name in named]

    def draft_of(self, part: Part) -> Path:
        """The file that a part was saved to."""
        assert self.path is not None
        return part.path(self.path)

    def noting(self, *notes: str) -> Fitted:
        """The same, with more notes in its report."""
        return replace(self, report=replace(self.report, notes=[*self.report.notes, *notes]))
