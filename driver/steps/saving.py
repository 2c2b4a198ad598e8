"""Saving the parts as drafts, and comparing those very files with the original."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...irgraph.store import save
from ...quantize.ranges import Table, collect_ranges, write_table
from ..chain import Chain, Part
from ..fitted import Fitted
from ..job import Job


def save_parts(parts: Sequence[Part], path: Path, *, external: bool) -> list[Path]:
    """Write the part for `path` and the others beside it. Returns the files, `path` first."""
    files = [
        file for part in parts for file in save(part.model, part.path(path), external=external)
    ]
    return sorted(files, key=lambda file: file != path)


def save_and_compare(job: Job, fitted: Fitted, path: Path) -> Fitted:
    """Raises CheckError if they differ."""
    job.options.progress("Saving", None)
    files = save_parts([*fitted.parts, *fitted.spare], path, external=bool(job.source.weight_files))
    if fitted.spare:
        job.check(fitted.report, fitted.plan, Chain(fitted.coarse_parts, path))
    whole = Chain(fitted.parts, path) if fitted.parts[1:] else fitted.main.runnable(path)
    report = replace(fitted.report, check=job.check(fitted.report, fitted.plan, whole))
    if job.options.dequantize:
        files.append(path.with_suffix(".ranges.json"))
        write_table(Table(collect_ranges(fitted.main.model.graph)), files[-1], sealed=True)
    return replace(fitted, report=report, path=path, files=files)
