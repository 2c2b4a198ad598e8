"""`npuopt reduce MODEL -t TARGET`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..frontend.sniff import identify
from .flags import default_output, keywords
from .parser import COMMAND_ROWS

_SHOWN = 20


def run(args: argparse.Namespace) -> int:
    """Exits 0 with a smaller model that fails, and 1 if the vendor's compiler does not fail."""
    options, model = (
        keywords(args, COMMAND_ROWS["reduce"]) | {"command": args.command},
        Path(args.model),
    )
    identify(model)
    output = Path(args.output) if args.output else default_output(args, ".reduced.onnx")

    from ..driver.reducer import reduce
    from ..driver.reducer.bug_report import privacy
    from .console import make_console, print_table, say, watching

    with watching() as progress:
        found = reduce(model, args.target, output=output, progress=progress, **options)
    console = make_console()
    if found.model is None:
        verdict = f"Its results were not checked: {found.cause}." if found.cause else ""
        verdict = verdict or "Its simulator agrees with onnxruntime."
        say(console, f"Nothing to reduce: {found.toolchain} compiles the model. {verdict}")
        return 1
    counts = f"{len(found.nodes)} of {found.nodes_before} nodes, found in {found.builds} builds"
    say(console, f"{found.toolchain} fails on {counts}:", "bold")
    print_table(console, ["", ""], [[op_type, name] for name, op_type in found.nodes[:_SHOWN]])
    if found.nodes[_SHOWN:]:
        say(console, f"  and {len(found.nodes) - _SHOWN} more")
    say(console, found.cause, "red")
    if not found.minimal:
        say(console, "The budget ended first. A larger --budget may leave fewer nodes.", "yellow")
    say(console, f"Wrote {found.files[0]}, and {found.files[1]} for a bug report.")
    say(console, privacy(found), None if found.random_inputs else "yellow")
    return 0
