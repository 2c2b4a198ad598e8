"""The record of --quantize int8."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from .losses import Loss
from .record import Record
from .verdict import GOOD, LOST


@dataclass(frozen=True)
class LayerLoss(Record):
    """One layer's part in the loss."""

    node: str  # Its name in the user's model.
    op_type: str
    tensor: str  # Its result, by which a range table knows it.
    share: float  # Of the divergence, before any layer was lifted to floats for that.
    in_floats: bool


@dataclass(frozen=True)
class SearchStep(Record):
    """One step that the quantiser tried."""

    step: str
    divergence: float | None
    kept: bool


@dataclass(frozen=True)
class Shown(Record):
    """One model's answers for a picture."""

    jpeg: str  # The picture with the answers drawn on it, in base64.
    answers: str


@dataclass(frozen=True)
class Example(Record):
    """One of the user's pictures. A JSON report leaves these out."""

    sample: str
    floats: Shown
    int8: Shown


@dataclass
class Accuracy(Record):
    """What INT8 keeps."""

    ok: bool = True  # Whether every loss is good.
    task: str = ""  # That of the worst loss, as are `figures`, `values` and `limit`.
    samples: int = 0  # Those held out.
    figures: list[str] = field(default_factory=list)
    values: dict[str, float | None] = field(default_factory=dict)  # The same, as numbers by name.
    limit: str = ""
    doubt: str = ""  # Why the verdict is unknown, if so.
    advice: str = ""  # What to try next, unless `ok`.
    microseconds: float = 0  # Estimated, as is the next.
    all_int8_microseconds: float = 0
    steps: list[SearchStep] = field(default_factory=list)
    layers: list[LayerLoss] = field(default_factory=list)  # Those that lose most come first.
    recognised: str = ""  # Each task, and what showed it.
    losses: list[Loss] = field(default_factory=list)  # The worst comes first.
    precision: str = "int8"  # Or one that shortens the weights alone.
    examples: list[Example] = field(default_factory=list)  # Those that differ most.
    finer: str = "floats"  # What the layers that are `in_floats` run in.

    def take(self, losses: Sequence[Loss]) -> None:
        """Have these as the losses, and sum them up."""
        self.losses = sorted(losses, key=_rank)
        worst = self.losses[0]
        self.ok, self.task = worst.verdict == GOOD, worst.task
        self.figures = [str(figure) for figure in worst.all_figures]
        self.values = {figure.name: figure.value for figure in worst.figures}
        self.limit = f"at most {worst.limit:.3g} points lost"
        self.doubt = "" if self.ok or worst.verdict == LOST else worst.why


@dataclass
class CarriedState(Record):
    """A model's state, and what the build loses as errors add up in it."""

    pairs: dict[str, str]  # From an input to the output that feeds it.
    most_steps: int | None = None  # What a cache has room for.
    losses: list[Loss] = field(default_factory=list)  # Over whole sequences.
    doubt: str = ""  # Why there are none, where the verdict needs them.


def _rank(loss: Loss) -> tuple[bool, bool, float]:
    return loss.verdict == GOOD, loss.verdict != LOST, -(loss.points or 0) / (loss.limit or 1)


def verdict(accuracy: Accuracy) -> str:
    """One sentence on what was measured."""
    figures = "; ".join(accuracy.figures)
    worst = next(iter(accuracy.losses), None)
    count = worst.samples if worst else accuracy.samples
    where = f"{count} held-out" if 0 < count == accuracy.samples else "all the"
    found = f" On {where} samples: {figures}." if figures else ""
    if accuracy.doubt:
        return f"{accuracy.precision.upper()} accuracy is UNKNOWN: {accuracy.doubt}.{found}"
    outcome = "is within" if accuracy.ok else "is OVER"
    cause = f" {worst.why}." if worst and worst.why else ""
    return f"{accuracy.precision.upper()} {outcome} the limit ({accuracy.limit}).{found}{cause}"


def precision_summary(accuracy: Accuracy) -> str:
    """How many layers run in floats, and what they cost."""
    layers = accuracy.layers
    floats = sum(layer.in_floats for layer in layers)
    if accuracy.precision != "int8":
        return f"{len(layers)} layers have short weights."
    if not floats:
        return "Every layer runs in INT8."
    ratio = accuracy.microseconds / (accuracy.all_int8_microseconds or 1)
    cost = f", for an estimated {ratio:.2f} times the time" if round(ratio, 2) > 1 else ""
    return f"{floats} of {len(layers)} layers run in {accuracy.finer}{cost}."
