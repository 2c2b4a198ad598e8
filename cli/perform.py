"""From a call to its files and its printed verdict."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..frontend.sniff import identify
from ..report.stored import Report
from .call import Call
from .console import make_console, say, watching
from .earlier_runs import EarlierRuns
from .summary import print_run


def perform(call: Call) -> list[Report]:
    """Build, save the reports and tell the user. There is a report for each size or model."""
    if call.model.is_dir():
        from ..frontend.whisper import is_whisper

        if is_whisper(call.model):
            return _perform_whisper(call)
    identify(call.model)
    earlier, console = EarlierRuns.of(call), make_console()
    if earlier and (repeated := earlier.repeat()):
        reports = repeated
        say(console, "Nothing has changed, so this is from the cache. --no-cache builds it again.")
    else:
        reports = _build(call, earlier)
    for index, report in enumerate(reports):
        paths = _sized(call.reports, call.sizes[index]) if call.sizes else call.reports
        _tell(report, paths, call)
    return reports


def _perform_whisper(call: Call) -> list[Report]:
    from ..driver.whisper import MODELS, of_model, optimize_whisper

    if call.sizes:
        raise InputError("--size does not apply to Whisper's export. Leave it out.")
    with watching() as progress:
        options = call.options | {"output": call.output, "progress": progress}
        reports = optimize_whisper(call.model, call.target, **options)
    for name, report in zip(MODELS, reports):
        _tell(report, [of_model(path, name) for path in call.reports], call)
    return reports


def _tell(report: Report, paths: Sequence[Path], call: Call) -> None:
    for path in paths:
        report.save(path)
    print_run(report, paths, make_console(), is_verbose=call.is_verbose)


def _build(call: Call, earlier: EarlierRuns | None) -> list[Report]:
    from ..driver.pipeline import optimize
    from ..driver.sizes import optimize_sizes

    with watching() as progress:
        options: dict[str, Any] = call.options | {"output": call.output, "progress": progress}
        options["cache"] = earlier and earlier.for_quantiser
        if call.sizes:
            results = optimize_sizes(call.model, call.target, call.sizes, **options)
        else:
            results = [optimize(call.model, call.target, **options)]
    reports = [result.report for result in results]
    if earlier:
        earlier.keep(reports, (path for result in results for path in result.inputs))
    return reports


def _sized(paths: Sequence[Path], shapes: Sequence[str]) -> list[Path]:
    from ..driver.sizes import sized

    return [sized(path, shapes) for path in paths]
