"""`npuopt MODEL -t TARGET`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..errors import InputError
from ..files import atomic, require_writable
from .call import call_of
from .perform import perform


def run(args: argparse.Namespace) -> int:
    """Rewrite, check and write."""
    if args.save_recipe is not None:
        return _run_and_save(args, Path(args.save_recipe))
    return max(report.exit_code for report in perform(call_of(args)))


def _run_and_save(args: argparse.Namespace, path: Path) -> int:
    """The recipe of a run that failed is saved too, since that is the one to edit and retry."""
    from .console import make_console, say
    from .recipe import recipe_text, require_replaceable_recipe

    call = call_of(args)
    require_replaceable_recipe(path)
    require_writable(path, keep=[call.model])
    if path.resolve() in [each.resolve() for each in (call.output, call.bundle) if each]:
        raise InputError(f"{path} is both an output and the recipe. Give them two names.")
    text = recipe_text(args, path)
    reports = perform(call)
    with atomic(path) as staged:
        staged.write_text(text, encoding="utf-8")
    say(make_console(), f"Saved the recipe. `npuopt build {path}` repeats this run.")
    return max(report.exit_code for report in reports)
