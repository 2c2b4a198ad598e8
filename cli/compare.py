"""`npuopt compare A B`."""

from __future__ import annotations

import argparse

from .flags import keywords
from .parser import COMMAND_ROWS


def run(args: argparse.Namespace) -> int:
    """Exits 0 if the models agree, 3 if they differ, and 1 if that cannot be told."""
    options = keywords(args, COMMAND_ROWS["compare"]) | {"command": args.command}
    from ..driver.compare import compare
    from ..report.text import limits
    from .console import make_console, say

    found, console = compare(args.first, args.second, **options), make_console()
    figures = (
        f"error {found.error:.1e}, {limits(found.tolerance, found.allowance, found.ties)}"
        if found.error is not None
        else ""
    )
    for note in found.notes:
        say(console, note, "yellow")
    if found.same:
        say(console, f"They compute the same ({figures}).", "green")
        return 0
    if found.verdict == "unverified":
        say(console, f"They could not be compared: {found.detail}.", "yellow")
        return 1
    say(console, f"They differ: {found.detail}{f' ({figures})' if figures else ''}.", "red")
    if found.parts_at:
        say(
            console,
            f"The first tensor of both that differs is {found.parts_at}, from {found.node}.",
        )
    return 3
