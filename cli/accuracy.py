"""What --quantize int8 kept, on the terminal."""

from __future__ import annotations

from rich.console import Console

from ..report.accuracy import Accuracy, precision_summary, verdict
from .console import say

_SHOWN = 3


def print_accuracy(accuracy: Accuracy, console: Console) -> None:
    """The figures, the steps that were kept, and the layers that lose most."""
    colour = "red" if not accuracy.ok else "yellow" if accuracy.doubt else "green"
    say(console, verdict(accuracy), colour)
    steps = ", ".join(dict.fromkeys(step.step for step in accuracy.steps if step.kept))
    say(console, f"  {precision_summary(accuracy)} Steps kept: {steps}.")
    worst = [layer for layer in accuracy.layers if layer.share and not layer.in_floats]
    if shown := [f"{x.node} ({x.op_type}, {x.share:.0%})" for x in worst[:_SHOWN]]:
        say(console, f"  Losing most: {', '.join(shown)}")
    if accuracy.advice:
        say(console, f"  {accuracy.advice}", "red")
