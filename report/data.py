"""What a run did and found."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from .accuracy import Accuracy, CarriedState
from .compilation import Compilation
from .losses import Loss
from .record import Record
from .verdict import RunVerdict


@dataclass(frozen=True)
class Rewrite:
    """One proposal that reached the check."""

    rule: str
    node: str  # Its name in the user's model.
    verdict: str  # "verified", "refuted" or "unverified".
    kept: bool
    error: float | None  # Of the channel's scale. None if it has no finite measure.
    tolerance: float
    detail: str = ""
    allowance: float = 0.0  # What rounding alone adds to the tolerance, where that was needed.
    ties: int = 0  # Elements that rounding alone decides. They are left out of `error`.


@dataclass(frozen=True)
class Refusal:
    """A rule's pattern that stays in the model, and why the rule left it."""

    rule: str
    node: str
    reason: str


@dataclass(frozen=True)
class Sketch:
    """One node of an example. `inputs` holds positions in the list; negative ones are outside."""

    op_type: str
    detail: str
    shape: list[int] | None
    inputs: list[int]


@dataclass(frozen=True)
class Example:
    """The first rewrite that a rule made."""

    rule: str
    summary: str
    node: str
    before: list[Sketch]
    after: list[Sketch]


@dataclass
class PassReport:
    """What one pass did."""

    name: str
    summary: str
    rewrites: list[Rewrite] = field(default_factory=list)
    declined: list[Refusal] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)

    @property
    def kept(self) -> list[Rewrite]:
        """The rewrites that are in the result."""
        return [rewrite for rewrite in self.rewrites if rewrite.kept]

    @property
    def worst_error(self) -> float:
        """The largest error among those."""
        return max((rewrite.error or 0.0 for rewrite in self.kept), default=0.0)


@dataclass(frozen=True)
class Problem:
    """A node that does not suit the target."""

    node: str  # Its name in the user's model.
    op_type: str
    constraint: str
    severity: str  # "refused", "fault", or for a mere warning "cpu" or "board".
    reason: str
    advice: str = ""
    mended_by: str = ""  # From `check`: the rule that would mend it.

    @property
    def blocks(self) -> bool:
        """Whether it makes the model illegal."""
        return self.severity not in ("cpu", "board")

    @property
    def trouble(self) -> str:
        """Its severity, in words."""
        words = {
            "fault": "compiler fault",
            "cpu": "runs on the CPU",
            "board": "may fail on a board",
        }
        return words.get(self.severity, "refused")


@dataclass(frozen=True)
class WholeCheck:
    """The comparison of one whole model with another."""

    verdict: str
    error: float | None
    tolerance: float
    samples: int
    real_data: bool
    detail: str = ""
    allowance: float = 0.0  # What rounding alone adds to the tolerance, where that was needed.
    ties: int = 0  # Elements that rounding alone decides. They are left out of `error`.


@dataclass(frozen=True)
class Outline:
    """A model at a glance."""

    opset: int
    ir_version: int
    nodes: int
    weight_bytes: int
    operators: dict[str, int]
    inputs: dict[str, list[int] | None]
    outputs: dict[str, list[int] | None]

    @property
    def weights(self) -> str:
        """The size of the weights, with a unit that suits it."""
        size = self.weight_bytes
        return f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"


@dataclass(frozen=True)
class PredictedTime:
    """One inference on the NPU in one precision, by the chip's model of time. No board ran it."""

    precision: str
    before: float | None  # Microseconds. None if the chip does not take the whole model.
    after: float
    error: float  # The factor by which such a time is off, at the median.
    source: str  # What the model of time is fitted to.


@dataclass(frozen=True)
class Link(Record):
    """One model of a chain."""

    name: str
    on_npu: bool


@dataclass(frozen=True)
class Cause(Record):
    """Why a node went to the host."""

    node: str
    op_type: str
    reason: str


@dataclass(frozen=True)
class HostSplit(Record):
    """What --split-host moved and where it cut, or why it could not."""

    split: bool
    npu_share: float | None
    summary: str
    order: list[Link] = field(default_factory=list)
    parts: dict[str, Outline] = field(default_factory=dict)  # All but the NPU's largest.
    causes: list[Cause] = field(default_factory=list)
    choices: list[str] = field(default_factory=list)  # What the user can do, if nothing was split.


@dataclass(frozen=True)
class TuningTrial(Record):
    """One setting that the compiler was asked about."""

    change: str
    outcome: str
    estimate: int | None = None
    traffic_kb: float | None = None
    cpu_layers: int | None = None
    microseconds: float | None = None

    @property
    def cells(self) -> list[str]:
        """As a row: the setting, ms, cycles, traffic, CPU layers and outcome."""
        numbers = self.estimate, self.traffic_kb, self.cpu_layers
        time = f"{self.microseconds / 1000:.3g}" if self.microseconds else ""
        counts = ("" if x is None else f"{x:,.0f}" for x in numbers)
        return [self.change, time, *counts, self.outcome]


@dataclass(frozen=True)
class Tuning(Record):
    """What --tune tried, and the flags that it chose."""

    ok: bool
    finished: bool
    summary: str
    skip: list[str]
    enable: list[str]
    flags: str
    trials: list[TuningTrial]


@dataclass(frozen=True)
class RangeFault(Record):
    """An overflow or underflow in FP16 that harms an output, and that no rewrite avoids."""

    cause: str
    output: str
    error: float | None  # Relative. None for NaN or infinity.
    sample: int | None  # Counted from 0. None for a made-up one.
    obstacle: str = ""  # Why it was not rewritten.


@dataclass
class RunRecord:
    """What one run did and found."""

    model: str
    target: str
    before: Outline
    after: Outline
    passes: list[PassReport]
    problems: list[Problem]
    check: WholeCheck
    notes: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    host: HostSplit | None = None
    tuning: Tuning | None = None
    compilation: Compilation | None = None
    other_compilations: list[Compilation] = field(default_factory=list)  # Of more NPU parts.
    bundle: str | None = None  # The folder that --bundle wrote.
    accuracy: Accuracy | None = None
    times: list[PredictedTime] = field(default_factory=list)
    range_fault: RangeFault | None = None
    verdict: RunVerdict | None = None  # None until the run has been judged, and in format 1.
    exit_code: int = 1  # What the command line returns for this run.
    state: CarriedState | None = None
    batch: int = 1  # What --batch asked for. Times are of a whole batch.
    transcripts: Loss | None = None  # Of a decoder, with its encoder, in the simulator.

    @property
    def rewrites(self) -> list[Rewrite]:
        """Every proposal that reached the check, of all passes."""
        return [rewrite for each in self.passes for rewrite in each.rewrites]

    @property
    def blockers(self) -> list[Problem]:
        """The nodes that the target still refuses or gets wrong."""
        return [problem for problem in self.problems if problem.blocks]

    @property
    def legal(self) -> bool:
        """Whether the target takes every node."""
        return not self.blockers

    @property
    def is_split(self) -> bool:
        """Whether parts went to the host. Then `after` and `problems` are of the NPU's part."""
        return self.host is not None and self.host.split

    @property
    def order(self) -> list[tuple[str, bool, Outline]]:
        """The models to run, in order: a name, whether the NPU runs it, and an outline."""
        outlines = {**(self.host.parts if self.host else {}), "npu": self.after}
        usual = [Link(name, name == "npu") for name in ("pre", "npu", "post") if name in outlines]
        links = (self.host and self.host.order) or usual
        return [(link.name, link.on_npu, outlines[link.name]) for link in links]

    @property
    def final_time(self) -> PredictedTime | None:
        """Of the last thing that the run made: the compiled layers, the INT8 model, or floats."""
        built = [each.microseconds for each in self.compilations]
        precision = (
            self.compilation.precision if self.compilation else "int8" if self.accuracy else ""
        )
        time = next((each for each in self.times if precision in (each.precision, "")), None)
        if built and all(built):
            like = time or PredictedTime(precision, None, 0, 1, "")
            return replace(like, before=None, after=sum(filter(None, built)))
        if time and precision == "int8" and self.accuracy and self.accuracy.microseconds:
            return replace(time, before=None, after=self.accuracy.microseconds)
        return time

    @property
    def compilations(self) -> list[Compilation]:
        """What --compile did with each of the NPU's parts."""
        return [self.compilation, *self.other_compilations] if self.compilation else []

    @property
    def published(self) -> list[Path]:
        """Every file and folder that the run put in place. The ONNX file comes first."""
        logs = [each.log for each in self.compilations if each.log]
        bundle = [Path(self.bundle).resolve()] if self.bundle else []
        return [*map(Path, (*self.files, *logs)), *bundle]


def by_trouble(problems: Iterable[Problem]) -> list[list[Problem]]:
    """Problems that have one cause and one cure, together. Those that block come first."""
    groups: dict[tuple[bool, str, str, str], list[Problem]] = {}
    for each in sorted(problems, key=lambda each: (not each.blocks, each.severity == "cpu")):
        key = each.blocks, each.op_type, each.constraint, each.advice
        groups.setdefault(key, []).append(each)
    return list(groups.values())


def finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None
