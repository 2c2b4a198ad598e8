"""`npuopt MODEL -t TARGET`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ..driver.options import CompileOptions, Options, QuantizeOptions
from ..driver.rows import rows_of
from ..errors import InputError
from ..files import require_writable
from ..frontend.sniff import identify
from ..report.stored import Report, require_report_name
from .flags import default_output, keywords


def run(args: argparse.Namespace) -> int:
    """Rewrite, check and write."""
    options, model = _keywords(args), Path(args.model)
    identify(model)
    output = Path(args.output) if args.output else default_output(args, ".onnx")
    reports = [Path(name) for name in args.report or ()]
    for path in reports:
        require_report_name(path)
        if path.resolve() == output.resolve():
            raise InputError(f"{path} is both the output and a report. Give them two names.")
        require_writable(
            path, keep=[model, *map(Path, [*(args.data or ()), *(args.plugins or ())])]
        )

    from ..driver.pipeline import optimize
    from ..driver.sizes import optimize_sizes, sized
    from .console import watching

    with watching() as progress:
        options |= {"output": output, "progress": progress}
        if args.size:
            results = optimize_sizes(model, args.target, args.size, **options)
        else:
            results = [optimize(model, args.target, **options)]
    for result, shapes in zip(results, args.size or [None]):
        _tell(result.report, [sized(path, shapes) if shapes else path for path in reports])
    return max(result.report.exit_code for result in results)


def _tell(report: Report, reports: list[Path]) -> None:
    from .accuracy import print_accuracy
    from .compiled import print_compilation
    from .console import make_console, say
    from .summary import print_report

    console = make_console()
    for path in reports:
        report.save(path)
    print_report(report, console)
    shown_below = [file for x in report.compilations for file in (x.artifact, x.build_folder)]
    written = [file for file in report.files if file not in shown_below]
    say(console, f"Wrote {', '.join([*written, *map(str, reports)])}")
    for compiled in report.compilations:
        print_compilation(compiled, console)
    if report.accuracy:
        print_accuracy(report.accuracy, console)
    if report.bundle:
        advice = "Copy it to the board, and run `python run.py --self-test` there."
        say(console, f"Wrote the bundle {report.bundle}. No board has run it. {advice}", "green")


def _keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `optimize`."""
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
