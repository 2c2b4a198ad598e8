"""One model for one chip, as the parsed flags ask for it."""

from __future__ import annotations

import argparse
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..driver.options import CompileOptions, Options, QuantizeOptions
from ..driver.rows import rows_of
from ..errors import InputError
from ..files import require_writable
from ..report.stored import require_report_name
from .flags import RECIPE_ROWS, default_output, keywords


@dataclass(frozen=True)
class Call:
    """What the flags ask for."""

    model: Path
    target: str
    output: Path
    sizes: list[list[str]]
    reports: list[Path]
    options: dict[str, Any]  # The other keywords of `optimize`.
    flags: dict[str, Any]  # The values of all that a recipe can hold, by the rows' names.
    is_verbose: bool
    uses_cache: bool

    @property
    def bundle(self) -> Path | None:
        build = self.options.get("compile")
        return Path(build.bundle) if build and build.bundle is not None else None


def call_of(args: argparse.Namespace) -> Call:
    """Refuses what is wrong with the flags, before any slow import."""
    args = copy(args)
    args.compile = args.compile or args.bundle is not None
    options = _keywords(args)
    output = Path(args.output) if args.output else default_output(args, ".onnx")
    reports = [Path(name) for name in args.report or ()]
    for path in reports:
        require_report_name(path)
        if path.resolve() == output.resolve():
            raise InputError(f"{path} is both the output and a report. Give them two names.")
        require_writable(path, keep=_read_paths(args))
    return Call(
        Path(args.model),
        args.target,
        output,
        args.size or [],
        reports,
        options,
        keywords(args, RECIPE_ROWS),
        is_verbose=bool(args.verbose),
        uses_cache=args.cache is None,
    )


def _keywords(args: argparse.Namespace) -> dict[str, Any]:
    options = keywords(args, rows_of(Options)) | {"command": args.command}
    build, accuracy = (keywords(args, rows_of(each)) for each in (CompileOptions, QuantizeOptions))
    if args.compile:
        options["compile"] = CompileOptions(**build)
    elif args.quantize not in (None, "int8"):
        raise InputError(f"--quantize {args.quantize} is about compiling. Add --compile.")
    if args.quantize:
        options["quantize"] = QuantizeOptions(**accuracy)
    return options


def _read_paths(args: argparse.Namespace) -> list[Path]:
    paths = [args.model]
    for row in RECIPE_ROWS:
        if row.is_path and not row.is_written and (value := getattr(args, row.name)):
            paths += value if row.many else [value]
    return list(map(Path, paths))
