"""`optimize`: from what the user brought to checked files."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from ..errors import InputError
from ..files import publish, require_writable, staging
from ..frontend.source import ModelLike
from ..irgraph.store import to_proto
from ..quantize.ranges import Ranges, collect_ranges
from ..report.data import Report
from ..rewrite.progress import silent
from ..rewrite.rule import Pass, Rule
from ..rewrite.target import Target
from .budget import DEFAULT_BUDGET
from .bundling import settle_bundle
from .chain import MAIN, Part
from .compiling import settle_precision
from .options import (
    CompileOptions,
    Options,
    PathLike,
    QuantizeOptions,
    require_sound,
    with_one_normalization,
)
from .plan import make_plan
from .quantizing import settle_quantizing
from .run import started
from .saving import remove_stale_parts, save_parts
from .steps import STEPS


@dataclass
class Result:
    """A rewritten and checked model. One that stays illegal is a result too: see the report."""

    report: Report
    _parts: Sequence[Part]  # In order, and then any that stand for several of them.
    ranges: Ranges = field(default_factory=dict)  # By tensor, if the run quantised or dequantised.
    int8: onnx.ModelProto | None = None  # `model` with Q/DQ pairs, if the run quantised.

    def _proto(self, name: str) -> onnx.ModelProto | None:
        return next((to_proto(part.model) for part in self._parts if part.name == name), None)

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The rewritten model, with all of its weights. After a split, the NPU's largest part."""
        return self._proto(MAIN) or onnx.ModelProto()

    @cached_property
    def pre(self) -> onnx.ModelProto | None:
        """What the host runs before the NPU, if `split_host` moved anything there."""
        return self._proto("pre")

    @cached_property
    def post(self) -> onnx.ModelProto | None:
        """What the host runs after the NPU. It gives all of the original's outputs, in order."""
        return self._proto("post")

    @cached_property
    def parts(self) -> list[tuple[str, onnx.ModelProto]]:
        """Each model to run, in order, after where it runs: "npu" or "host".

        `pre`, `model` and `post` give the same outputs, with the NPU's largest part alone on it.
        """
        chain = self._parts[: len(self.report.order)]
        return [("npu" if part.on_npu else "host", to_proto(part.model)) for part in chain]

    def save(self, path: PathLike) -> list[Path]:
        """Write the model to `path`, and any other parts beside it. Returns the files."""
        path = Path(path)
        require_writable(path)
        with staging(path) as folder:
            drafts = save_parts(self._parts, folder / path.name, external=False)
            files = [path.with_name(draft.name) for draft in drafts]
            remove_stale_parts(path, files)
            for draft, file in reversed(list(zip(drafts, files))):
                publish(draft, file)
        return files


def optimize(
    model: ModelLike,
    target: str | Target,
    *,
    output: PathLike | None = None,
    compile: CompileOptions | None = None,
    quantize: QuantizeOptions | None = None,
    input_shapes: Mapping[str, Sequence[int]] | Sequence[Any] | None = None,
    input_values: Mapping[str, Any] | None = None,
    outputs: Sequence[str] = (),
    data: PathLike | Sequence[PathLike] | Sequence[Mapping[str, Any]] | None = None,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    channel_order: str = "rgb",
    resize: str | None = None,
    skip: Sequence[str] = (),
    enable: Sequence[str] = (),
    simplify: bool = False,
    limits: Mapping[str, int | None] | None = None,
    plugins: Sequence[PathLike] = (),
    rules: Sequence[Rule | Pass] = (),
    float32: bool = False,
    dequantize: bool = False,
    split_host: bool = False,
    max_host_share: float = 20,
    tune: bool = False,
    budget: float = DEFAULT_BUDGET,
    trust_pickle: bool = False,
    source: PathLike | None = None,
    factory: str | None = None,
    progress: Callable[[str, float | None], None] = silent,
    command: str = "",
) -> Result:
    """Rewrite a model for a target, check it, and write it to `output` if that is given.

    `model` is a path or an `onnx.ModelProto`, which is never changed. The other keywords are
    the command line's flags: see docs/library.md. Raises InputError for a bad call or file, and
    CheckError if the results differ or the rules loop.
    """
    given, names = locals(), [each.name for each in fields(Options)]
    options = Options(**{name: given[name] for name in names if given[name] is not None})
    path = None if output is None else Path(output)
    if path is not None:
        require_writable(path, keep=[Path(model)] if isinstance(model, str | os.PathLike) else [])
    if compile is not None:
        if path is None:
            raise InputError("Compiling writes files, so it needs `output`.")
        require_sound(compile)
        options = with_one_normalization(options, compile)
    with (
        started(model, make_plan(target, options), options) as run,
        staging(path) if path else nullcontext() as drafts,
    ):
        if path and drafts:
            run.output, run.draft_path, run.compiling = path, drafts / path.name, compile
            require_writable(path, keep=run.job.inputs)
        settle_precision(run)
        settle_quantizing(run, quantize)
        settle_bundle(run)
        run.take(STEPS)
    made = run.quantized.get(run.main)
    ranges = made.table.ranges if made and not dequantize else collect_ranges(run.main.model.graph)
    return Result(run.report, [*run.parts, *run.spare], ranges, made.model if made else None)
