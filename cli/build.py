"""`npuopt build [FILE]`: every model of a recipe, for each of its chips."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError, NpuoptError
from ..files import digest_of, require_writable
from ..frontend.texts import parse_names
from ..report.stored import Report
from .call import Call, call_of
from .closing import HEADS, cells_of
from .console import make_console, print_table, say
from .flags import RECIPE_ROWS, file_name_of
from .perform import perform
from .recipe import ModelRecipe, read_recipe

_WRITTEN = [row for row in RECIPE_ROWS if row.is_written]


def run(args: argparse.Namespace) -> int:
    """Exits with the highest code of its builds. One that fails does not stop the others."""
    path = Path(args.file)
    builds = [(each, flags) for each in read_recipe(path) for flags in _flags(each, args)]
    _set_apart([flags for _, flags in builds])
    try:
        calls = [(each, call_of(flags)) for each, flags in builds]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    _require_own_files([call for _, call in calls], path)
    if len(calls) == 1:
        return max(report.exit_code for report in _build(*calls[0]))

    console, rows, codes = make_console(), [], []
    for each, call in calls:
        try:
            for index, report in enumerate(_build(each, call)):
                size = call.sizes[index] if call.sizes else []
                rows.append([" ".join([report.model, *size]), *cells_of(report)])
                codes.append(report.exit_code)
        except NpuoptError as error:
            say(console, f"{call.model.name} for {call.target}: {error}", "red")
            rows.append([call.model.name, call.target, "", "not built: see above"])
            codes.append(error.exit_code)
        say(console, "")
    print_table(console, HEADS, rows, right=(len(HEADS) - 1,))
    return max(codes)


def _flags(recipe: ModelRecipe, args: argparse.Namespace) -> list[argparse.Namespace]:
    """What the main parser would give, for each chip. The command line goes before the recipe."""
    flags = {name: value for name, value in recipe.flags.items() if getattr(args, name) is None}
    risky = [row.flag for row in RECIPE_ROWS if row.runs_code and row.name in flags]
    if risky and not args.allow_code:
        raise InputError(
            f"{args.file} gives {' and '.join(risky)}, which can run any code. If you trust the"
            " recipe and the files that it names, add --allow-code."
        )
    targets = parse_names(args.target or ()) or recipe.targets
    if not targets:
        raise InputError(f'{args.file} names no chip for {recipe.model}. Add target = "NAME".')
    given = vars(args) | flags | {"model": str(recipe.model)}
    return [argparse.Namespace(**given | {"target": target}) for target in targets]


def _set_apart(builds: Sequence[argparse.Namespace]) -> None:
    """Where builds would write the same path, each adds its model's or its chip's name to it."""
    for row in _WRITTEN:
        sharing = defaultdict(list)
        for each in builds:
            if value := getattr(each, row.name):
                sharing[tuple(value) if row.many else (value,)].append(each)
        for paths, group in sharing.items():
            has_models = len({each.model for each in group}) > 1
            has_targets = len({each.target for each in group}) > 1
            for each in group:
                tag = f".{Path(each.model).stem}" if has_models else ""
                tag += f".{file_name_of(each.target)}" if has_targets else ""
                tagged = [_tagged(Path(path), tag, row.metavar == "DIR") for path in paths]
                setattr(each, row.name, tagged if row.many else tagged[0])


def _tagged(path: Path, tag: str, is_folder: bool) -> str:
    name = path.name + tag if is_folder else path.stem + tag + path.suffix
    return str(path.parent / name)


def _require_own_files(calls: Sequence[Call], recipe: Path) -> None:
    taken: set[Path] = set()
    for call in calls:
        if call.output.exists():
            require_writable(call.output, keep=[recipe, *(each.model for each in calls)])
        for path in (call.output, *call.reports, *filter(None, [call.bundle])):
            if path.resolve() in taken:
                raise InputError(f"Two builds of {recipe} would write {path}. Give each its own.")
            taken.add(path.resolve())


def _build(recipe: ModelRecipe, call: Call) -> list[Report]:
    source = f" Get it from {recipe.origin}." if recipe.origin else ""
    if source and not call.model.exists():
        raise InputError(f"{call.model} is missing.{source}")
    wanted = recipe.sha256.strip().lower()
    if wanted and call.model.is_file() and (found := digest_of(call.model)) != wanted:
        raise InputError(
            f"{call.model} is not the recipe's model: its SHA-256 is {found}.{source}"
            " To build it anyway, remove `sha256`."
        )
    return perform(call)
