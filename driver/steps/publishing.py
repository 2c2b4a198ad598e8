"""Putting a run's drafts in place together, without losing what an earlier run or a user made."""

from __future__ import annotations

import filecmp
import glob
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ...codegen import Backend
from ...codegen.bundle.folder import require_room
from ...codegen.earlier import publish_folder, require_replaceable
from ...files import publish, require_writable, staging
from ...quantize.ranges import is_untouched
from ...report.record import tidying, warning
from ...report.stored import Report
from ...targets import BACKENDS, get_backend, get_target
from ..fitted import Fitted
from ..host.split import PART_MARK
from ..job import Job
from ..options import PathLike
from ..settings import Settings
from .compiling import Compiled
from .quantizing import Scaled

_INT8, _RANGES, _BUILD, _FAILED = ".int8.onnx", ".ranges.json", ".build", ".failed"


@dataclass(frozen=True)
class Drafts:
    """Where the steps write, until every file is ready."""

    model: Path  # Stands for the output. The other files lie beside it.
    bundle: Path | None


@contextmanager
def drafts_for(job: Job, asked: Settings) -> Iterator[Drafts]:
    """Scratch places beside the outputs, so that each file can be moved in one step."""
    with ExitStack() as stack:
        model, bundle = (
            path and stack.enter_context(staging(path)) / path.name
            for path in (asked.output, asked.bundle)
        )
        yield Drafts(model or job.scratch / "result.onnx", bundle)


def publish_drafts(
    job: Job, asked: Settings, drafts: Drafts, made: tuple[Fitted, Scaled, Compiled], report: Report
) -> Report:
    """Move the drafts into place, or to a folder of their own if the run failed over a build."""
    (fitted, scaled, compiled), output = made, asked.output
    assert output is not None
    shown = [*fitted.files, *scaled.files, *compiled.files]
    for draft in (*fitted.files, *scaled.files):
        require_writable(output.with_name(draft.name), keep=job.inputs)
    models = [part.path(output) for part in fitted.parts]
    earlier = _earlier_results(models, job.inputs, fitted.plan.backends)
    if spared := _spared(earlier, compiled, report):
        folder = output.with_suffix(_FAILED)
        notes = _publish_apart([*shown, *compiled.logs], folder, report)
        notes.append(_kept(spared, folder))
    else:
        folder, (shown, notes) = output.parent, _spare_edits(shown, output, asked.accuracy.ranges)
        notes += _publish_beside([*shown, *compiled.logs], output, job.inputs, earlier)
    if asked.build and asked.bundle and drafts.bundle and drafts.bundle.exists():
        place, more = publish_bundle(drafts.bundle, asked.bundle, failed=bool(report.exit_code))
        notes += more
        report = replace(report, bundle=str(asked.build.bundle) if place == asked.bundle else None)
    files = [str(folder / draft.name) for draft in shown]
    return replace(report, files=files, notes=[*report.notes, *tidying(notes)])


def publish_again(
    reports: Sequence[Report],
    drafts: Mapping[Path, Path],
    inputs: list[Path],
    ranges: PathLike | None,
) -> None:
    """Publish copies of a good run's files as it did, and add the notes to its reports.

    `drafts` has the copy for each place.
    """
    bundles = [Path(report.bundle).resolve() for report in reports if report.bundle]
    for place, draft in drafts.items():
        if place in bundles:
            require_room(place, get_backend(get_target(reports[0].target).toolchain), inputs)
        elif draft.is_dir():
            require_replaceable(place)
        else:
            require_writable(place, keep=inputs)
    for report in reports:
        output, *others = (place for place in report.published if place not in bundles)
        models = [output, *(place for place in others if place.suffix == ".onnx")]
        earlier = _earlier_results(models, inputs, ())
        shown, notes = _spare_edits([drafts[x] for x in (output, *others)], output, ranges)
        report.notes += [*notes, *_publish_beside(shown, output, inputs, earlier)]
    for bundle in bundles:
        reports[-1].notes += publish_bundle(drafts[bundle], bundle, failed=False)[1]


def publish_bundle(draft: Path, folder: Path, *, failed: bool) -> tuple[Path, list[str]]:
    """Put a bundle in place, or beside an earlier one if it failed. Returns where, and notes."""
    if not (failed and folder.is_dir() and any(folder.iterdir())):
        return folder, tidying(publish_folder(draft, folder))
    beside = folder.with_name(folder.name + _FAILED)
    return beside, tidying([*publish_folder(draft, beside), _kept([folder], beside)])


def _kept(earlier: Sequence[Path], place: Path) -> str:
    names = ", ".join(path.name for path in earlier)
    return warning(f"this run failed, so it leaves {names} as before, and writes to {place}.")


def _earlier_results(
    models: Sequence[Path], inputs: Sequence[Path], added: Sequence[Backend]
) -> list[Path]:
    """What earlier runs made of the ONNX file and its parts, for any chip."""
    backends = (*BACKENDS, *added)
    suffixes = (end for each in backends for end in (each.suffix, *each.chip_suffixes.values()))
    ends = sorted({_INT8, _RANGES, _BUILD, *suffixes})
    paths = [model.with_suffix(end) for model in models for end in ends]
    return [path for path in paths if path.exists() and path not in inputs]


def _spared(earlier: Sequence[Path], compiled: Compiled, report: Report) -> list[Path]:
    """The results that this run may not replace, or part from their ONNX file, since it failed."""
    if not report.exit_code or report.verdict is None:
        return []
    failures = [each for each in report.verdict.evidence if each.exit_code]
    # Without its toolchain, a build folder is all that a run can make, and is no failure's.
    only_lacks_toolchain = len(failures) == 1 and any(
        each.build is None and each.result.build_folder for each in compiled.builds
    )
    free = (_RANGES, _INT8, _BUILD) if only_lacks_toolchain else (_RANGES,)
    return [path for path in earlier if not path.name.endswith(free)]


def _publish_apart(drafts: Sequence[Path], folder: Path, report: Report) -> list[str]:
    def moved(path: str | None) -> str | None:
        return path and str(folder / Path(path).name)

    with staging(folder) as scratch:
        (together := scratch / folder.name).mkdir()
        for draft in drafts:
            draft.replace(together / draft.name)
        notes = publish_folder(together, folder)
    for each in report.compilations:
        if each.cause and each.build_folder:
            each.cause = each.cause.replace(each.build_folder, str(moved(each.build_folder)))
        each.artifact, each.log = moved(each.artifact), moved(each.log)
        each.build_folder = moved(each.build_folder)
    return notes


def _spare_edits(
    drafts: Sequence[Path], output: Path, given: PathLike | None
) -> tuple[list[Path], list[str]]:
    """Keep a range table that the user has changed. Returns the drafts to publish, and notes."""
    table = output.with_suffix(_RANGES)
    others = [draft for draft in drafts if draft.name != table.name]
    if len(others) == len(drafts) or not table.exists() or is_untouched(table):
        return list(drafts), []
    if given is not None and table.samefile(given):
        return others, [f"{table} is your --ranges, so it stays as you left it."]
    marks = (f".edited{number or ''}.json" for number in itertools.count())
    aside = next(path for path in map(table.with_suffix, marks) if not path.exists())
    table.rename(aside)
    note = f"{table} had changes that this run did not use. Give them with --ranges {aside}"
    return list(drafts), [warning(note)]


def _publish_beside(
    drafts: Sequence[Path], output: Path, inputs: Sequence[Path], earlier: Sequence[Path]
) -> list[str]:
    """The model goes last, so that one that exists has all of its files."""
    fresh = [output.with_name(draft.name) for draft in drafts]
    notes = remove_stale_parts(output, [*fresh, *inputs])
    if not (output.is_file() and filecmp.cmp(output, drafts[fresh.index(output)], shallow=False)):
        notes += [
            warning(f"{path} is from an earlier run, and was not made from the new {output.name}.")
            for path in earlier
            if path not in fresh
        ]
    for draft, final in reversed(list(zip(drafts, fresh))):
        if draft.is_dir():
            notes += publish_folder(draft, final)
        else:
            publish(draft, final)
    return notes


def remove_stale_parts(path: Path, keep: Sequence[Path]) -> list[str]:
    """Remove the parts of an earlier run, which would pass for this one's. Returns notes."""
    notes, stem = [], path.name.removesuffix(".onnx")
    for file in sorted(path.parent.glob(f"{glob.escape(stem)}.p*.onnx")):
        name = file.name.removeprefix(f"{stem}.").removesuffix(".onnx")
        if not re.fullmatch(r"pre|post|part\d+", name) or not file.is_file():
            continue
        if any(other.exists() and file.samefile(other) for other in keep):
            continue
        if _is_marked(file, name):
            file.unlink()
            file.with_name(file.name + ".data").unlink(missing_ok=True)
            notes.append(f"{file} belonged to an earlier {path.name}, and was removed.")
        else:
            notes.append(warning(f"{file} is not npuopt's, and is no part of this result."))
    return notes


def _is_marked(file: Path, name: str) -> bool:
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except (DecodeError, OSError):
        return False
    return any((entry.key, entry.value) == (PART_MARK, name) for entry in model.metadata_props)
