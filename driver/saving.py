"""Writing a run's files as drafts, and putting them in place together."""

from __future__ import annotations

import filecmp
import glob
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ..codegen.earlier import publish_folder
from ..files import publish, require_writable
from ..irgraph.store import save
from ..quantize.ranges import collect_ranges, write_ranges
from ..targets import BACKENDS
from .chain import Chain, Part
from .host.split import PART_MARK
from .run import Run


def save_parts(parts: Sequence[Part], path: Path, *, external: bool) -> list[Path]:
    """Write the part for `path` and the others beside it. Returns the files, `path` first."""
    files = [
        file for part in parts for file in save(part.model, part.path(path), external=external)
    ]
    return sorted(files, key=lambda file: file != path)


def save_and_compare(run: Run) -> None:
    """Save every part, and compare the very files that will be published with the original."""
    run.options.progress("Saving", None)
    job, path = run.job, run.draft_path
    run.drafts += save_parts([*run.parts, *run.spare], path, external=bool(job.source.weight_files))
    if run.spare:
        job.check(run.report, run.plan, Chain(run.coarse_parts, path))
    whole = Chain(run.parts, path) if run.parts[1:] else run.main.runnable(path)
    job.check(run.report, run.plan, whole)
    if run.doubt:
        run.report.check = replace(run.report.check, verdict="unverified", detail=run.doubt)
    if run.options.dequantize:
        run.drafts.append(path.with_suffix(".ranges.json"))
        write_ranges(collect_ranges(run.main.model.graph), run.drafts[-1])
    for draft in run.drafts:
        require_writable(run.final(draft), keep=job.inputs)
    run.report.files += [str(run.final(draft)) for draft in run.drafts if run.output]


def publish_drafts(run: Run) -> None:
    """Move the drafts into place, the model last, so that one that exists has all of its files."""
    assert run.output is not None
    fresh = [run.final(draft) for draft in run.drafts]
    run.report.notes += remove_stale_parts(run.output, [*fresh, *run.job.inputs])
    for path in run.outdated:
        path.unlink(missing_ok=True)
    run.report.notes += _left_behind(run, run.output, fresh)
    for draft in reversed(run.drafts):
        if draft.is_dir():
            run.report.notes += publish_folder(draft, run.final(draft))
        else:
            publish(draft, run.final(draft))


def _left_behind(run: Run, output: Path, fresh: Sequence[Path]) -> list[str]:
    """What was made of an earlier ONNX file. That took long, so it gets a note and stays."""
    if output.is_file() and filecmp.cmp(output, run.draft_path, shallow=False):
        return []
    ends = {
        ".int8.onnx",
        ".ranges.json",
        ".build",
        *(x.suffix for x in (*BACKENDS, *run.plan.backends)),
        *(end for x in BACKENDS for end in x.chip_suffixes.values()),
    }
    paths = [part.path(output).with_suffix(end) for part in run.parts for end in sorted(ends)]
    return [
        f"Warning: {path} is from an earlier run, and was not made from the new {output.name}."
        for path in paths
        if path.exists() and path not in (*fresh, *run.job.inputs)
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
            notes.append(f"Warning: {file} is not npuopt's, and is no part of this result.")
    return notes


def _is_marked(file: Path, name: str) -> bool:
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except (DecodeError, OSError):
        return False
    return any((entry.key, entry.value) == (PART_MARK, name) for entry in model.metadata_props)
