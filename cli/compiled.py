"""What --compile did, on the terminal."""

from __future__ import annotations

from rich.console import Console

from ..report.compilation import Compilation, Layer
from ..report.interface import HEADS, interface_rows
from ..report.verdict import GOOD, LOST
from .console import print_table, say

_SHOWN = 3


def print_compilation(done: Compilation, console: Console) -> None:
    """A few lines: the verdict, each output, the estimate and the layers that matter."""
    if done.ok:
        verdict = "NOT CHECKED"
        if any(loss.verdict == LOST for loss in done.losses):
            verdict = "its accuracy in the simulator is OVER the limit"
        elif done.checked:
            reference = "the original" if done.losses else done.reference
            verdict = f"its simulator agrees with {reference}"
        line = f"Wrote {done.artifact} ({done.toolchain}, {done.precision.upper()})"
        say(console, f"{line}: {verdict}", "green" if done.checked else "yellow")
    else:
        say(console, str(done.cause), "red")
    for check in done.outputs:
        figures = [f"{name} {text}" for name, text in check.figures.items() if text]
        text = f"  Output {check.name}: " + ", ".join([check.verdict, *figures])
        is_new = check.detail and check.detail not in (done.cause or "")
        say(console, f"{text}; {check.detail}" if is_new else text, "yellow" if is_new else None)
    for loss in sorted(done.losses, key=lambda loss: loss.verdict == GOOD)[:_SHOWN]:
        line = f"  Accuracy on {loss.samples} simulated samples, {loss.verdict}: {loss}"
        say(console, line, None if loss.verdict == GOOD else "yellow")
    if done.ok and (interface := done.interface):
        print_table(console, list(HEADS), interface_rows(interface))
        say(console, f"  The board needs {interface.runtime}.")
    lines = [*(_estimate(done) if done.estimate is not None else ()), *done.notes]
    if done.build_folder:
        lines.append(f"Build folder: {done.build_folder}")
    if done.log and not done.checked:
        lines.append(f"Full log: {done.log}")
    if done.advice:
        lines.append(done.advice)
    for line in lines:
        say(console, f"  {line}")


def _estimate(done: Compilation) -> list[str]:
    def named(layer: Layer, share: str = "") -> str:
        return f"{layer.label} ({layer.op}{share})"

    time = f" ({done.milliseconds:.3g} ms)" if done.milliseconds else ""
    cost = f"{done.estimate:,} {done.unit}{time}, {done.traffic_kb:,.0f} KB moved"
    total = sum(layer.cycles for layer in done.layers)
    costly = sorted((x for x in done.layers if x.cycles), key=lambda x: -x.cycles)
    shares = ", ".join(named(x, f", {x.cycles / total:.0%}") for x in costly[:_SHOWN])
    on_cpu = ", ".join(map(named, done.cpu_layers))
    return [
        f"Compiler's estimate: {cost}",
        *([f"Costliest: {shares}"] if shares else []),
        f"On the CPU, and not in the estimate: {on_cpu}" if on_cpu else "On the CPU: none",
    ]
