"""Several input sizes in one call: a run for each, and one bundle for them all."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..codegen import Backend
from ..codegen.bundle.folder import require_room, write_manifest
from ..codegen.bundle.sharing import share_files
from ..errors import InputError
from ..files import scratch_folder, staging
from ..frontend.source import ModelLike
from ..report.record import warning
from ..rewrite.target import Target
from .choosing import AUTO
from .options import CompileOptions, PathLike, RewriteOptions
from .pipeline import Result, optimize
from .plan import make_plan
from .reading import shapes_of
from .steps.bundling import size_name
from .steps.publishing import publish_bundle

Shapes = Mapping[str, Sequence[int]] | Sequence[Any]


def sized(path: Path, shapes: Shapes) -> Path:
    """For m.onnx, the file of one size is such as m.1x3x640x640.onnx."""
    name = size_name([shape for _, shape in shapes_of(shapes)])
    return path.with_name(f"{path.stem}.{name}{path.suffix}")


def optimize_sizes(
    model: ModelLike,
    target: str | Target,
    sizes: Sequence[Shapes],
    *,
    output: PathLike,
    compile: CompileOptions | None = None,
    **options: Any,
) -> list[Result]:
    """`optimize` once for each of `sizes`, which are what `input_shapes` would be.

    Each size's files have its shape in their names. A bundle holds them all, in one compiled file
    where the vendor can do that. The other keywords are those of `optimize`.
    """
    paths = [sized(Path(output), shapes) for shapes in sizes]
    if options.pop("input_shapes", None) or not sizes:
        raise InputError("Give each size with --size, and leave out --input-shape.")
    if compile and compile.quantize == AUTO:
        raise InputError("The sizes need one precision. Find it for one size, and then name it.")
    if compile and compile.with_plain:
        raise InputError("--with-plain is for one size. Give that with --input-shape.")
    if len(set(paths)) < len(paths):
        raise InputError("One size is given twice. Leave one out.")
    folder = Path(compile.bundle).resolve() if compile and compile.bundle is not None else None
    if folder:
        backend = make_plan(target, RewriteOptions(plugins=options.get("plugins", ()))).backend
        given = [Path(model)] if isinstance(model, str | os.PathLike) else []
        require_room(folder, backend, [*paths, *given])
    with scratch_folder() as scratch:
        results, singles = [], [scratch / str(number) for number in range(len(sizes))]
        for shapes, path, single in zip(sizes, paths, singles):
            each = compile and replace(compile, bundle=folder and single)
            results.append(
                optimize(model, target, output=path, compile=each, input_shapes=shapes, **options)
            )
            results[-1].report.bundle = None
        if compile and folder:
            last = results[-1].report
            if all(single.exists() for single in singles):
                failed = any(each.report.exit_code for each in results)
                place, notes = _join(singles, folder, backend, compile, failed=failed)
                last.notes += notes
                last.bundle = str(compile.bundle) if place == folder else None
            else:
                last.notes.append(
                    warning(f"not every size was compiled, so {folder} is as it was.")
                )
    return results


def _join(
    singles: Sequence[Path],
    folder: Path,
    backend: Backend,
    compiling: CompileOptions,
    *,
    failed: bool,
) -> tuple[Path, list[str]]:
    manifests = [json.loads((single / "manifest.json").read_bytes()) for single in singles]
    manifest = manifests[0] | {"sizes": [each["sizes"][0] for each in manifests]}
    with staging(folder) as drafts:
        draft = Path(shutil.move(singles[0], drafts / folder.name))
        for single, size in zip(singles[1:], manifest["sizes"][1:]):
            shutil.move(single / size["name"], draft / size["name"])
        write_manifest(draft, manifest)
        notes = []
        if singles[1:]:
            why = "--no-simulate leaves no way to check a shared one"
            if compiling.simulate:
                why = share_files(draft, manifest, backend, compiling.timeout)
            notes.append(
                f"The bundle has a compiled file for each size, since {why}. The runner chooses."
                if why
                else "The bundle's sizes share one compiled file, which its simulator has run."
            )
        place, more = publish_bundle(draft, folder, failed=failed)
        return place, [*notes, *more]
