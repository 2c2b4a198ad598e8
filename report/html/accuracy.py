"""What INT8 keeps, and where it loses."""

from __future__ import annotations

from collections.abc import Sequence

from ..accuracy import Accuracy, Example, LayerLoss, SearchStep, Shown, precision_summary, verdict
from ..losses import Loss
from ..verdict import GOOD, LOST
from .markup import Content, Markup, count, folded, section, table, tag

_WORST = 12
_TONES = {GOOD: "good", LOST: "bad"}


def accuracy_section(accuracy: Accuracy) -> Markup:
    """The measure, each layer's share of the loss, and the steps that were tried."""
    tone = "warn" if accuracy.doubt else "good" if accuracy.ok else "bad"
    lead = "Measured in onnxruntime on the Q/DQ model. A \u00b1 is a 95% margin. "
    return section(
        "int8",
        accuracy.precision.upper(),
        tag("p.lead", lead, precision_summary(accuracy)),
        tag(f"p.note.{tone}", verdict(accuracy), " ", accuracy.advice),
        losses_card(accuracy.losses, accuracy.recognised) if accuracy.losses else None,
        _examples(accuracy.examples) if accuracy.examples else None,
        tag("article.card", tag("h3", "Loss by layer"), _layers(accuracy.layers))
        if any(layer.share or layer.in_floats for layer in accuracy.layers)
        else None,
        tag("article.card", tag("h3", "Steps"), _steps(accuracy.steps)),
    )


def transcripts_section(loss: Loss) -> Markup:
    """The token errors of a bundle that transcribes."""
    lead = f"Measured in the simulator on {count(loss.samples, 'clip')}, against the float model."
    card = losses_card([loss], "Whisper's export")
    return section("transcripts", "Transcripts", tag("p.lead", lead), card)


def losses_card(losses: Sequence[Loss], recognised: str) -> Markup:
    """A row for each task."""

    def row(loss: Loss) -> list[Content]:
        outputs = tag("code", ", ".join(loss.outputs))
        found = "; ".join([*map(str, loss.all_figures), *([loss.why] if loss.why else [])])
        badge = tag(f"span.badge.{_TONES.get(loss.verdict, 'warn')}", loss.verdict)
        return [loss.task, outputs, found, f"{loss.limit:.3g}", badge]

    rows = table(["Task", "Outputs", "Measured", "Limit", "Verdict"], map(row, losses), (3,))
    return tag(
        "article.card", tag("h3", "Loss by task"), tag("p", f"Recognised: {recognised}."), rows
    )


def _examples(examples: Sequence[Example]) -> Markup:
    def side(shown: Shown) -> Content:
        picture = tag("img", src=f"data:image/jpeg;base64,{shown.jpeg}", alt=shown.answers)
        return picture, tag("p", shown.answers)

    rows = ([tag("code", x.sample), side(x.floats), side(x.int8)] for x in examples)
    return tag(
        "article.card",
        tag("h3", "Where the answers differ most"),
        tag("p.note.warn", "This page holds these pictures of yours. Mind that when you share it."),
        table(["Sample", "Floats", "INT8"], rows),
    )


def _layers(layers: Sequence[LayerLoss]) -> Content:
    most = max((layer.share for layer in layers), default=0) or 1

    def row(layer: LayerLoss) -> list[Content]:
        bar = tag("div.bar", tag("i", style=f"width:{100 * layer.share / most:.1f}%"))
        op = layer.op_type, tag("span.badge.warn", "floats") if layer.in_floats else None
        names = tag("code", layer.node), tag("code", layer.tensor)
        return [*names, op, bar, f"{layer.share:.1%}"]

    heads = ["Layer", "Tensor", "Operator", "", "Share in INT8"]
    first, rest = (table(heads, map(row, x), (4,)) for x in (layers[:_WORST], layers[_WORST:]))
    others = len(layers) - _WORST
    return first, folded(count(others, "other layer"), rest) if others > 0 else None


def _steps(steps: Sequence[SearchStep]) -> Markup:
    rows = (
        [
            step.step,
            format(step.divergence or 0, ".3g"),
            "kept" if step.kept else "dropped",
        ]
        for step in steps
    )
    return table(["Step", "Divergence from floats", "Outcome"], rows, numbers=(1,))
