"""--bundle: a folder that runs the compiled model on a board, and tests it there."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...codegen.bundle.folder import runner_text, write_manifest
from ...codegen.folder import fill
from ...codegen.staging import Port, Staged
from ...errors import ToolchainError
from ...frontend.images import channel_axis
from ...frontend.normalization import Array, Sample, normalize
from ...irgraph.store import save
from ...report.compilation import Tensor
from ...report.record import warning
from ...verify.runtime import CannotRun
from ..baseline import input_specs
from ..chain import Part, reaching
from ..fitted import Fitted
from ..job import Job
from ..reading import preparation_of
from ..settings import Settings
from .compiling import Compiled
from .part_build import PartBuild

# The share of an output's size by which a board may differ, besides what rounding explains.
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.01, "bf16": 0.03, "int16": 0.01, "int8": 0.02}
# With no simulator's output, nothing shows what rounding does.
_BLIND_TOLERANCES = {"fp32": 0.01, "fp16": 0.05, "bf16": 0.1, "int16": 0.05, "int8": 0.45}

Entry = dict[str, Any]


def size_name(shapes: Sequence[Sequence[int]]) -> str:
    """Such as 1x3x640x640, with a plus between inputs."""
    return "+".join("x".join(map(str, shape)) or "1" for shape in shapes)[:100] or "model"


def write_bundle(
    job: Job, fitted: Fitted, compiled: Compiled, asked: Settings, draft: Path
) -> list[str]:
    """Gather the parts in `draft`, with samples for each, if all are compiled. Returns notes."""
    assert asked.bundle and asked.build
    if not compiled.builds or not all(each.result.ok for each in compiled.builds):
        old = f" {asked.bundle} is from an earlier run." if asked.bundle.exists() else ""
        return [warning(f"no bundle was written, since there is no compiled file.{old}")]
    notes: list[str] = []
    if not all(each.result.interface for each in compiled.builds):
        raise ToolchainError(
            "npuopt cannot tell the compiled file's inputs and outputs, so it cannot write a"
            " bundle. Use the toolchain that it installs, with no vendor option that changes them."
        )
    job.options.progress("Writing the bundle", None)
    backend, graph = fitted.plan.backend, job.original.model.graph
    specs, builds = input_specs(graph), {each.part: each for each in compiled.builds}
    name = size_name([spec.shape for spec in specs])
    (place := draft / name).mkdir(parents=True)
    size = {
        "name": name,
        "inputs": [
            {
                "name": spec.name,
                "shape": spec.shape,
                "dtype": spec.dtype.name,
                "channel_axis": channel_axis(spec.shape),
                "mean": by and by.mean.tolist(),
                "std": by and by.std.tolist(),
            }
            for spec, by in ((spec, job.by_input.get(spec.name)) for spec in specs)
        ],
        "outputs": [value.name for value in graph.outputs],
        "parts": [
            _npu_part(builds[part], place)
            if part.on_npu
            else _host_part(job, fitted, part, place, notes)
            for part in fitted.parts
        ],
    }
    entries = {
        "chip": backend.platform(fitted.plan.target),
        "toolchain": f"{backend.title} {backend.version}",
        "cores": asked.build.cores,
        **asdict(preparation_of(job.options)),
        "sizes": [size],
    }
    (draft / "run.py").write_text(runner_text(backend), encoding="utf-8")
    write_manifest(draft, entries)
    return notes


def _store(place: Path, part: Part, samples: Sequence[Sequence[Array]]) -> list[str]:
    """Each file has a part's inputs, the outputs to expect, and those in exact floats."""
    names = [f"{place.name}/{part.name}.sample{number}.npz" for number in range(len(samples))]
    for name, arrays in zip(names, samples):
        np.savez_compressed(place.parent / name, *arrays)
    return names


def _host_part(job: Job, fitted: Fitted, part: Part, place: Path, notes: list[str]) -> Entry:
    graph, runnable = part.model.graph, part.runnable(fitted.path)
    file, *weights = save(part.model, place / f"{part.name}.onnx", external=False)
    samples = []
    try:
        inputs = reaching(part, fitted.parts, job.baseline.samples[0])
        results = runnable.run(inputs)
        outputs = [results[str(value.name)] for value in graph.outputs]
        arrays = [*inputs.values(), *outputs, *outputs]
        if not runnable.stood_in and all(isinstance(x, np.ndarray) for x in arrays):
            samples.append(arrays)
    except CannotRun as error:
        notes.append(warning(f"the self-test leaves out {part.name}: {error}."))
    if runnable.refusal:
        notes.append(
            warning(
                f"the runner needs an onnxruntime that loads {part.name}, and this one says:"
                f" {runnable.refusal}"
            )
        )
    return {
        "on_npu": False,
        "file": f"{place.name}/{file.name}",
        "weights": [f"{place.name}/{each.name}" for each in weights],
        "inputs": [{"name": value.name} for value in graph.inputs],
        "outputs": [{"name": value.name} for value in graph.outputs],
        "samples": _store(place, part, samples),
        "reference": "onnxruntime",
        "tolerance": _TOLERANCES["fp32"],
    }


def _npu_part(made: PartBuild, place: Path) -> Entry:
    part, interface, precision = made.part, made.result.interface, made.result.precision
    assert interface and made.build
    file, build = (f"{place.name}/{part.name}{end}" for end in (made.artifact.suffix, ".build"))
    shutil.copyfile(made.artifact, place.parent / file)
    request = replace(made.request, feeds=(), expected=())
    staged = fill(made.source, place.parent / build, made.target, request, made.backend)
    simulated = made.build.outputs

    def described(tensors: Sequence[Tensor], ports: Sequence[Port]) -> list[Entry]:
        return [asdict(x) | {"dtype": port.dtype.name} for x, port in zip(tensors, ports)]

    return {
        "on_npu": True,
        "file": file,
        "precision": precision,
        "runtime": interface.runtime,
        "inputs": described(interface.inputs, staged.inputs),
        "outputs": described(interface.outputs, staged.outputs),
        **_left_out(staged),
        "runtime_normalizes": staged.runtime_normalizes,
        "build": build,
        "compiled_from": build,
        "samples": _store(place, part, _npu_samples(made, staged, simulated)),
        "reference": "the simulator" if simulated else "onnxruntime",
        "tolerance": (_TOLERANCES if simulated else _BLIND_TOLERANCES)[precision],
    }


def _left_out(staged: Staged) -> Entry:
    """The outputs that the compiled file does not give: constants, and copies of other tensors."""
    given = {port.source: port.name for port in staged.outputs}
    rest = [port for port in staged.all_outputs if port.name not in given.values()]
    fixed = {x.name: staged.constants[x.source] for x in rest if x.source in staged.constants}
    return {
        "constants": {name: [data.tolist(), data.dtype.name] for name, data in fixed.items()},
        "copies": {x.name: given.get(x.source, x.source) for x in rest if x.name not in fixed},
    }


def _npu_samples(
    made: PartBuild, staged: Staged, simulated: Sequence[Mapping[str, Array]]
) -> list[list[Array]]:
    feeds: Sequence[Sample] = made.request.feeds[: len(simulated)] or made.tests().feeds
    runnable, samples = made.part.runnable(made.fitted.path), []
    for number, feed in enumerate(feeds):
        exact = runnable.run(normalize(feed, made.feeds.by_input))
        results = (simulated[number] if simulated else exact, exact)
        inputs = [
            _as_bytes(array) if port.name in staged.by_input else array
            for port, array in zip(staged.inputs, staged.feed(feed))
        ]
        samples.append([*inputs, *(each[x.name] for each in results for x in staged.outputs)])
    return samples


def _as_bytes(array: Array) -> Array:
    """A picture, in the type that the runner gives the runtime."""
    is_picture = np.array_equal(array, array.clip(0, 255).round())
    return array.astype(np.uint8) if is_picture else array
