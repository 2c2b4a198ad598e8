"""One model for one chip, from the parsed flags to the printed verdict."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..driver.options import CompileOptions, Options, QuantizeOptions
from ..driver.rows import rows_of
from ..errors import InputError
from ..files import require_writable
from ..frontend.sniff import identify
from ..report.stored import Report, require_report_name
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
    is_verbose: bool

    @property
    def bundle(self) -> Path | None:
        build = self.options.get("compile")
        return Path(build.bundle) if build and build.bundle is not None else None


def call_of(args: argparse.Namespace) -> Call:
    """Refuses what is wrong with the flags, before any slow import."""
    options = _keywords(args)
    output = Path(args.output) if args.output else default_output(args, ".onnx")
    reports = [Path(name) for name in args.report or ()]
    for path in reports:
        require_report_name(path)
        if path.resolve() == output.resolve():
            raise InputError(f"{path} is both the output and a report. Give them two names.")
        require_writable(path, keep=_read_paths(args))
    sizes = args.size or []
    return Call(Path(args.model), args.target, output, sizes, reports, options, bool(args.verbose))


def _keywords(args: argparse.Namespace) -> dict[str, Any]:
    args.compile = args.compile or args.bundle is not None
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


def perform(call: Call) -> list[Report]:
    """Build, save the reports and tell the user. There is a report for each size."""
    identify(call.model)
    from ..driver.pipeline import optimize
    from ..driver.sizes import optimize_sizes, sized
    from .console import make_console, watching
    from .summary import print_run

    with watching() as progress:
        options: dict[str, Any] = call.options | {"output": call.output, "progress": progress}
        if call.sizes:
            results = optimize_sizes(call.model, call.target, call.sizes, **options)
        else:
            results = [optimize(call.model, call.target, **options)]
    reports = [result.report for result in results]
    for index, report in enumerate(reports):
        paths = [sized(path, call.sizes[index]) if call.sizes else path for path in call.reports]
        for path in paths:
            report.save(path)
        print_run(report, paths, make_console(), is_verbose=call.is_verbose)
    return reports
