"""`npuopt passes`."""

from __future__ import annotations

import argparse

from ..driver.plugins import load_extensions
from ..passes.catalog import PASSES
from . import tables
from .console import make_console, print_table


def run(args: argparse.Namespace) -> int:
    """List the passes, each followed by its rules."""
    rows = []
    for each in (*PASSES, *load_extensions(args.plugins or ()).passes):
        rows.append([each.name, f"{each.summary} Runs {tables.when_it_runs(each)}."])
        rows += [
            [f"    {rule.name}", rule.summary] for rule in each.rules if rule.name != each.name
        ]
    rows.append(
        ["onnx-simplifier", "Run onnx-simplifier, checked as a whole. Runs with --simplify."]
    )
    print_table(make_console(), ["pass and rules", "what it does"], rows)
    return 0
