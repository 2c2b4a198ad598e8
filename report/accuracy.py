"""The record of --quantize int8."""

from __future__ import annotations

from dataclasses import dataclass, field

from .record import Record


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


@dataclass
class Accuracy(Record):
    """What INT8 keeps."""

    ok: bool = True
    task: str = ""
    samples: int = 0  # Those held out.
    figures: list[str] = field(default_factory=list)
    values: dict[str, float | None] = field(default_factory=dict)  # The same, as numbers by name.
    limit: str = ""
    doubt: str = ""  # Why accuracy was not measured, if so.
    advice: str = ""  # What to try next, unless `ok`.
    microseconds: float = 0  # Estimated, as is the next.
    all_int8_microseconds: float = 0
    steps: list[SearchStep] = field(default_factory=list)
    layers: list[LayerLoss] = field(default_factory=list)  # Those that lose most come first.


def verdict(accuracy: Accuracy) -> str:
    """One sentence on what was measured."""
    figures = "; ".join(accuracy.figures)
    where = f"{accuracy.samples} held-out" if accuracy.samples else "the calibration"
    found = f" On {where} samples: {figures}." if figures else ""
    if accuracy.doubt and accuracy.ok:
        return f"INT8 accuracy not measured: {accuracy.doubt}.{found}"
    outcome = "is within" if accuracy.ok else "is OVER"
    return f"INT8 {outcome} the limit ({accuracy.limit}).{found}"


def precision_summary(accuracy: Accuracy) -> str:
    """How many layers run in floats, and what they cost."""
    layers = accuracy.layers
    floats = sum(layer.in_floats for layer in layers)
    if not floats:
        return "Every layer runs in INT8."
    ratio = accuracy.microseconds / (accuracy.all_int8_microseconds or 1)
    cost = f", for an estimated {ratio:.2f} times the time" if round(ratio, 2) > 1 else ""
    return f"{floats} of {len(layers)} layers run in floats{cost}."
