"""`npuopt targets [NAME]`."""

from __future__ import annotations

import argparse

from ..driver.plugins import load_extensions
from ..targets import BUILT_IN, get_target
from . import tables
from .console import make_console, print_table, say


def run(args: argparse.Namespace) -> int:
    """List the targets, or everything that is known of one."""
    extra, console = load_extensions(args.plugins or ()).targets, make_console()
    if args.name is None:
        print_table(console, *tables.targets([*BUILT_IN, *extra]))
        return 0
    target = get_target(args.name, extra)
    print_table(console, *tables.targets([target]))
    for heads, rows in (
        tables.operators(target),
        tables.limits(target),
        tables.preferences(target),
    ):
        if rows:
            say(console, "")
            print_table(console, heads, rows)
    return 0
