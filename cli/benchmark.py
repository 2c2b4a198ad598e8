"""`npuopt benchmark`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from ..codegen.bundle.benchmark import comparison
from ..codegen.bundle.measured import Measured, read_measured
from ..driver.plugins import load_extensions
from ..targets import BACKENDS
from .console import make_console, print_table, say

_SLOWEST = 10
_STEADY_GOVERNORS = (None, "performance", "userspace")


def run(args: argparse.Namespace) -> int:
    """Show each file's times beside the estimate, and its slowest layers."""
    console, files = make_console(), [read_measured(Path(name)) for name in args.files]
    backends = (*BACKENDS, *load_extensions(args.plugins or ()).backends)
    for name, found in zip(args.files, files):
        _show_steps(console, name, found)
        for line in _findings(found):
            say(console, line)
        own = (each for each in backends if found.chip in each.platforms)
        layers = [x for each in own for x in each.read_layer_times(found.layer_table or "")]
        if layers:
            total = sum(x.microseconds for x in layers) or 1
            rows = [
                [
                    x.name,
                    x.op,
                    x.place,
                    f"{x.microseconds / 1000:.3g}",
                    f"{x.microseconds / total:.0%}",
                ]
                for x in sorted(layers, key=lambda x: -x.microseconds)[:_SLOWEST]
            ]
            print_table(console, ["slowest layers", "operator", "on", "ms", "share"], rows, (3, 4))
        for line in [] if layers else (found.layer_table or "").splitlines():
            say(console, line)
    times = {name: x.steps["infer"][0] for name, x in zip(args.files, files) if x.on == "board"}
    if len(times) > 1 and len({(x.chip, x.size, x.runner) for x in files}) == 1:
        say(console, comparison(times), "bold")
    return 0


def _show_steps(console: Console, name: str, found: Measured) -> None:
    facts = [
        f"{found.chip}, {found.size}, the {found.runner} runner",
        f"{found.frames} frames" + (f" of {found.frame}" if found.frame else ""),
        found.megahertz and f"{found.megahertz:g} MHz",
        found.governor and f"governor {found.governor}",
        found.runtime and f"runtime {found.runtime}",
    ]
    say(console, f"{name}: {', '.join(x for x in facts if x)}", "bold")
    estimates = {"infer": f"{found.estimate_ms:.3g}"} if found.estimate_ms else {}
    rows = [
        [step, f"{median:.3g}", f"{mean:.3g}", estimates.get(step, "")]
        for step, (median, mean) in found.steps.items()
    ]
    print_table(console, ["ms", "median", "mean", "estimate"], rows, (1, 2, 3))


def _findings(found: Measured) -> Iterator[str]:
    rates = f"{found.frames_per_second:.4g} frames a second in one context"
    if found.pool_frames_per_second:
        rates += f", and {found.pool_frames_per_second:.4g} in a pool of {found.contexts}"
    yield rates + "."
    if found.on != "board":
        yield f"These times are from --on {found.on}, and say nothing of the board."
    elif found.estimate_ms:
        median, _ = found.steps["infer"]
        yield f"Inference takes {median / found.estimate_ms:.3g} times the estimate."
    if found.governor not in _STEADY_GOVERNORS:
        yield "That governor varies the clock. For the best time, set it to performance."
