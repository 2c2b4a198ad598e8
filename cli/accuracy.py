"""What --quantize int8 kept, on the terminal."""

from __future__ import annotations

from rich.console import Console

from ..report.accuracy import Accuracy, precision_summary, verdict
from .console import say

_SHOWN = 3


def print_accuracy(accuracy: Accuracy, console: Console) -> None:
    """The figures, the steps that were kept, and what to try next."""
    colour = "yellow" if accuracy.doubt else "green" if accuracy.ok else "red"
    say(console, verdict(accuracy), colour)
    steps = ", ".join(dict.fromkeys(step.step for step in accuracy.steps if step.kept))
    say(console, f"  {precision_summary(accuracy)} Steps kept: {steps}.")
    say(console, f"  Recognised: {accuracy.recognised}.")
    for loss in accuracy.losses[:_SHOWN] if accuracy.losses[1:] else ():
        say(console, f"  {loss.verdict}: {loss}")
    if more := len(accuracy.losses[_SHOWN:]):
        say(console, f"  The report has {more} more, none of them worse.")
    if accuracy.advice:
        say(console, f"  {accuracy.advice}", "red")
