"""`npuopt check MODEL -t TARGET`."""

from __future__ import annotations

import argparse

from .flags import keywords
from .parser import COMMAND_ROWS

_LABELS = {"cpu": "on the CPU"}


def run(args: argparse.Namespace) -> int:
    """List every violation. Exits 1 if the target would not take the model as it is."""
    options = keywords(args, COMMAND_ROWS["check"]) | {"command": args.command}
    from ..driver.audit import check
    from .console import make_console, say, watching

    with watching() as progress:
        problems = check(args.model, args.target, progress=progress, **options)
    console = make_console()
    for each in problems:
        node = f"{each.node} ({each.op_type})" if each.op_type else each.node
        style = None if each.mended_by else "red" if each.blocks else "yellow"
        say(console, f"{node}: {_LABELS.get(each.severity, each.trouble)}: {each.reason}.", style)
        if each.severity == "board" and not each.mended_by:
            say(console, f"  {each.advice}")
        elif each.mended_by or each.blocks:
            cure = (
                f"Fixed by {each.mended_by}."
                if each.mended_by
                else f"No rule fixes it. {each.advice}"
            )
            say(console, f"  {cure}", "dim" if each.mended_by else None)
    blockers = [each for each in problems if each.blocks]
    if not blockers:
        say(console, f"{args.target} takes this model as it is.", "bold green")
        return 0
    mended = sum(bool(each.mended_by) for each in blockers)
    say(console, f"Violations: {len(blockers)}. npuopt fixes {mended}.", "bold")
    return 1
