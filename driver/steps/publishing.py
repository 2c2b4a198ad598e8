"""Putting a run's drafts in place together."""

from __future__ import annotations

import filecmp
import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ...codegen.earlier import publish_folder
from ...files import publish, require_writable, staging
from ...report.record import warning
from ...report.stored import Report
from ...targets import BACKENDS
from ..fitted import Fitted
from ..host.split import PART_MARK
from ..job import Job
from ..settings import Settings
from .compiling import Compiled
from .quantizing import Scaled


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
    """Move the drafts into place, the model last, so that one that exists has all of its files."""
    (fitted, scaled, compiled), output = made, asked.output
    assert output is not None
    files = [*fitted.files, *scaled.files]
    for draft in files:
        require_writable(output.with_name(draft.name), keep=job.inputs)
    shown = [*files, *compiled.files]
    every = [*shown, *compiled.logs]
    fresh = [output.with_name(draft.name) for draft in every]
    notes = remove_stale_parts(output, [*fresh, *job.inputs])
    for each in compiled.builds:
        if each.build:  # An earlier one would pass for the new ONNX file's.
            output.with_name(each.artifact.name).unlink(missing_ok=True)
    notes += _left_behind(job, fitted, output, fresh)
    if asked.build and asked.bundle and drafts.bundle and drafts.bundle.exists():
        notes += publish_folder(drafts.bundle, asked.bundle)
        report = replace(report, bundle=str(asked.build.bundle))
    for draft, final in reversed(list(zip(every, fresh))):
        if draft.is_dir():
            notes += publish_folder(draft, final)
        else:
            publish(draft, final)
    return replace(report, files=list(map(str, fresh[: len(shown)])), notes=[*report.notes, *notes])


def _left_behind(job: Job, fitted: Fitted, output: Path, fresh: Sequence[Path]) -> list[str]:
    """What was made of an earlier ONNX file. That took long, so it gets a note and stays."""
    if output.is_file() and filecmp.cmp(output, fitted.draft_of(fitted.main), shallow=False):
        return []
    backends = (*BACKENDS, *fitted.plan.backends)
    suffixes = (end for each in backends for end in (each.suffix, *each.chip_suffixes.values()))
    ends = {".int8.onnx", ".ranges.json", ".build", *suffixes}
    paths = [part.path(output).with_suffix(end) for part in fitted.parts for end in sorted(ends)]
    return [
        warning(f"{path} is from an earlier run, and was not made from the new {output.name}.")
        for path in paths
        if path.exists() and path not in (*fresh, *job.inputs)
    ]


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
