"""Flags from the rows of the options, and the library's keywords from the parsed flags."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..driver.options import COMPILING, GROUPS, INPUTS, CompileOptions, Options, QuantizeOptions
from ..driver.rows import Group, OptionRow, option, rows_of
from ..errors import InputError

FILES = Group("files")
CALL = Group("this call alone", "recipes.md")


@dataclass(frozen=True)
class CommandOptions:
    """What the command line does round `optimize`."""

    output: str | None = option(
        None,
        FILES,
        "OUT.onnx",
        help="default: MODEL's stem + .TARGET.onnx",
        short="-o",
        is_written=True,
    )
    report: list[str] = option(
        (), FILES, "FILE", help="write a .json or .html report", many=True, is_written=True
    )
    size: list[list[str]] = option(
        (),
        INPUTS,
        "[NAME:]1,3,320,320",
        help="like --input-shape, once for each size to build",
        many=True,
        several_words=True,
    )
    compile: bool = option(
        False,
        COMPILING,
        "",
        help="run the vendor's compiler, then its simulator",
        after_quantizing=True,
    )


@dataclass(frozen=True)
class CallOptions:
    """What changes no result, so that a recipe does not hold it."""

    save_recipe: str | None = option(
        None, CALL, "FILE.toml", help="save these flags, for `npuopt build`", is_written=True
    )
    verbose: bool = option(False, CALL, "", help="show what each pass did", short="-v")
    cache: bool = option(
        True, CALL, "", help="neither use nor keep earlier results", spelling="--no-cache"
    )


_CLASSES = (CommandOptions, Options, QuantizeOptions, CompileOptions, CallOptions)
ROWS = sorted(
    (row for each in _CLASSES for row in rows_of(each)),
    key=lambda row: (FILES, *GROUPS, CALL).index(row.group),
)
RECIPE_ROWS = [row for row in ROWS if row.group != CALL]


def rows_named(*names: str) -> list[OptionRow]:
    """The rows of these options."""
    return [row for row in ROWS if row.name in names]


def described(row: OptionRow) -> str:
    """Its help, with its default."""
    has_default = row.metavar and isinstance(row.default, int | float | str)
    default = f"{row.default:g}" if isinstance(row.default, float) else row.default
    return (
        row.help
        + (f" (default {default})" if has_default else "")
        + ("; repeatable" if row.many else "")
    )


def add_flags(parser: argparse.ArgumentParser, rows: Iterable[OptionRow]) -> None:
    """A flag for each row, under its group's title."""
    groups: dict[Group, argparse._ArgumentGroup] = {}
    for row in rows:
        if row.group not in groups:
            groups[row.group] = parser.add_argument_group(row.group.title)
        add_flag(groups[row.group], row)


def add_flag(parser: argparse._ActionsContainer, row: OptionRow, *, shown: bool = True) -> None:
    """Its value is None unless it is given."""
    how: dict[str, Any] = {"metavar": row.metavar, "action": "append" if row.many else None}
    if not row.metavar:
        how = {"action": "store_const", "const": not row.default}
    elif row.read in (int, float):
        how["type"] = row.read
    elif row.several_words:
        how["nargs"] = "+"
    flags = [row.short, row.flag] if row.short else [row.flag]
    text = described(row) if shown else argparse.SUPPRESS
    parser.add_argument(*flags, dest=row.name, help=text, **how)


def keywords(args: argparse.Namespace, rows: Iterable[OptionRow]) -> dict[str, Any]:
    """The values of the rows whose flags were given."""
    found = {}
    for row in rows:
        if (value := getattr(args, row.name)) is None:
            continue
        if row.needs and not getattr(args, row.needs, True):
            needed = "--quantize int8" if row.needs == "quantize" else rows_named(row.needs)[0].flag
            raise InputError(f"{row.flag} has no use without {needed}. Add {needed}.")
        found[row.name] = row.read(value) if row.read else value
    return found


def default_output(args: argparse.Namespace, ending: str) -> Path:
    """Beside the model, and named after it and the target."""
    model = Path(args.model)
    if model.name in ("", ".."):
        model = model.resolve()
    stem = model.name if model.is_dir() else model.stem
    return model.parent / f"{stem}.{file_name_of(args.target)}{ending}"


def file_name_of(target: str) -> str:
    """A target's name as a part of a file's."""
    return re.sub(r"[^\w.-]", "_", target.strip().lower())
