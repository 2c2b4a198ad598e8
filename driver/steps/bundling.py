"""--bundle: a folder that runs the compiled model on a board, and tests it there."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...codegen.bundle.constants import decodes_natively
from ...codegen.bundle.expected import expectations
from ...codegen.bundle.folder import write_manifest, write_runners
from ...codegen.bundle.native import native_decoders
from ...codegen.bundle.self_test import stored_outputs
from ...codegen.folder import fill, without_remarks
from ...codegen.request import WEIGHTS_ONLY
from ...codegen.staging import Port, Staged
from ...errors import ToolchainError
from ...frontend.normalization import Array, normalize
from ...irgraph.query import dtype, optional_operand, producer, scalar
from ...irgraph.store import save
from ...report.compilation import Tensor
from ...report.record import warning
from ..baseline import input_specs
from ..chain import Part
from ..fitted import Fitted
from ..job import Job
from ..probing import picture_axis, probe_for
from ..reading import preparation_of
from ..settings import Settings
from .compiling import Compiled
from .part_build import PartBuild
from .timing import times_of

# The share of an output's size by which a board may differ, besides what rounding explains.
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.01, "bf16": 0.03, "int16": 0.01, "int8": 0.02}
# With no simulator's output, nothing shows what rounding does.
_BLIND_TOLERANCES = {"fp32": 0.01, "fp16": 0.05, "bf16": 0.1, "int16": 0.05, "int8": 0.45}
# Short weights are exact once rounded, so only a comparison with unrounded ones shows them.
_TOLERANCES |= dict.fromkeys(WEIGHTS_ONLY, _TOLERANCES["fp16"])
_BLIND_TOLERANCES |= dict.fromkeys(WEIGHTS_ONLY, _BLIND_TOLERANCES["int8"])

Entry = dict[str, Any]


def size_name(shapes: Sequence[Sequence[int]]) -> str:
    """Such as 1x3x640x640, with a plus between inputs."""
    return "+".join("x".join(map(str, shape)) or "1" for shape in shapes)[:100] or "model"


def write_bundle(
    job: Job,
    fitted: Fitted,
    compiled: Compiled,
    asked: Settings,
    draft: Path,
    decoders: Sequence[Entry],
) -> list[str]:
    """Gather the parts in `draft`, with a self-test, if all are compiled. Returns notes."""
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
    graph, how, state = job.original.model.graph, preparation_of(job.options), job.state.pairs
    specs, builds = input_specs(graph), {each.part: each for each in compiled.builds}
    name = size_name([spec.shape for spec in specs])
    (place := draft / name).mkdir(parents=True)
    size: Entry = {
        "name": name,
        "inputs": [
            {
                "name": spec.name,
                "shape": spec.shape,
                "dtype": spec.dtype.name,
                "channel_axis": None if spec.name in state else picture_axis(job, spec),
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
    for tensor in (x for x in size["inputs"] if x["channel_axis"] is not None):
        how.require_fit(tensor["shape"], tensor["channel_axis"])
    size |= _decoding(draft, size, fitted.parts, decoders, may_skip=not state)
    size["test"] = expectations(draft, size, how.settings)
    entries = {
        **write_runners(draft, fitted.plan.backend, fitted.plan.target),
        "cores": asked.build.cores,
        **how.settings,
        "state": job.state.entries,
        "sizes": [size],
    }
    write_manifest(draft, entries)
    return [*notes, _what_it_gives(size)]


def _decoding(
    draft: Path, size: Entry, parts: Sequence[Part], decoders: Sequence[Entry], *, may_skip: bool
) -> Entry:
    """The decoders, and how many of the parts must run for them."""
    native = None
    if decoders and may_skip and not parts[-1].on_npu:
        outputs = stored_outputs(draft, {"parts": size["parts"][-2:-1]})
        native = native_decoders(parts[-1].model.graph, decoders, outputs)
    return {
        "decoders": native or list(decoders),
        "decoded_parts": len(parts) - bool(native),
        "why_no_answers": None if decoders else "npuopt has no decoder for this model's outputs.",
    }


def _what_it_gives(size: Entry) -> str:
    parts, tasks = size["parts"], dict.fromkeys(x["task"] for x in size["decoders"])
    gives = f"answers ({', '.join(tasks)})" if tasks else "raw outputs, as no decoder fits them"
    hosts = [x["file"] for x in parts[: size["decoded_parts"]] if not x["on_npu"]]
    if hosts and not (parts[0]["on_npu"] and decodes_natively(size, parts[0])):
        return warning(
            f"the bundle's C runner runs only the NPU's parts, and gives their raw outputs. Your"
            f" program must compute {' and '.join(hosts)}. run.py does, with onnxruntime, and gives"
            f" {gives}."
        )
    skipped = (
        f" They decode in place of {parts[-1]['file']}." if parts[size["decoded_parts"] :] else ""
    )
    return f"The bundle's runners give {gives}.{skipped}"


def _store(place: Path, part: Part, arrays: Sequence[Array]) -> list[str]:
    """A part's inputs, the outputs to expect, and those in exact floats. C reads it too."""
    if not arrays or not all(isinstance(x, np.ndarray) for x in arrays):
        return []
    name = f"{place.name}/{part.name}.sample0.npz"
    np.savez(place.parent / name, *(np.asarray(x, order="C") for x in arrays))
    return [name]


def _host_part(job: Job, fitted: Fitted, part: Part, place: Path, notes: list[str]) -> Entry:
    graph, runnable = part.model.graph, part.runnable(fitted.path)
    file, *weights = save(part.model, place / f"{part.name}.onnx", external=False)
    proto = without_remarks(onnx.load(file, "protobuf", load_external_data=False))
    file.write_bytes(proto.SerializeToString())
    arrays = []
    if probe := probe_for(job, fitted, part, is_raw=False):
        results = runnable.run(probe)
        outputs = [results[str(value.name)] for value in graph.outputs]
        arrays = [] if runnable.stood_in else [*probe.values(), *outputs, *outputs]
    else:
        notes.append(warning(f"the self-test leaves out {part.name}: no made-up input suits it."))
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
        "samples": _store(place, part, arrays),
        "reference": "onnxruntime",
        "tolerance": _TOLERANCES["fp32"],
    }


def _build_folder(made: PartBuild, folder: Path) -> Staged:
    """What the file was built from, with no sample of the user's."""
    assert made.build is not None
    request, calibrated = made.request, made.build.calibrated
    stand_in = [request.probe] if request.probe else request.calibration[:1]
    samples = stand_in if len(request.calibration) else ()
    request = replace(request, calibration=samples, feeds=(), expected=(), probe=None)
    staged = fill(made.source, folder, made.target, request, made.backend)
    if calibrated and made.request.probe:
        (folder / f"kept.{made.backend.calibration_file}").write_bytes(calibrated)
    elif staged.calibration:  # A build that needs them then fails, and does not use the stand-in.
        shutil.rmtree(folder / "calibration", ignore_errors=True)
        (folder / "dataset.txt").unlink(missing_ok=True)
    return staged


def _estimate(made: PartBuild) -> float | None:
    """Milliseconds, by the chip's cost model or else by the compiler."""
    times = times_of([made.part.model.graph], made.target, {})
    own = (x.after / 1000 for x in times if x.precision == made.result.precision)
    return next(own, made.result.milliseconds)


def _npu_part(made: PartBuild, place: Path) -> Entry:
    part, interface, precision = made.part, made.result.interface, made.result.precision
    assert interface and made.build
    file, build = (f"{place.name}/{part.name}{end}" for end in (made.artifact.suffix, ".build"))
    shutil.copyfile(made.artifact, place.parent / file)
    staged, simulated = _build_folder(made, place.parent / build), made.build.probed

    def described(tensors: Sequence[Tensor], ports: Sequence[Port]) -> list[Entry]:
        return [asdict(x) | {"dtype": port.dtype.name} for x, port in zip(tensors, ports)]

    return {
        "on_npu": True,
        "file": file,
        "precision": precision,
        "runtime": interface.runtime,
        "inputs": [
            # The vendor's copy of the model may take a picture in another order and type.
            entry | {"is_turned": port.is_turned, "dtype": dtype(value).name}
            for entry, port, value in zip(
                described(interface.inputs, staged.inputs), staged.inputs, staged.model.graph.inputs
            )
        ],
        "outputs": [
            x | _as_integers(part, x) for x in described(interface.outputs, staged.outputs)
        ],
        **_left_out(staged),
        "runtime_normalizes": staged.runtime_normalizes,
        "estimate_ms": _estimate(made),
        "build": build,
        "compiled_from": build,
        "samples": _store(place, part, _npu_sample(made, staged, simulated)),
        "reference": "the simulator" if simulated else "onnxruntime",
        "tolerance": (_TOLERANCES if simulated else _BLIND_TOLERANCES)[precision],
    }


def _as_integers(part: Part, tensor: Entry) -> Entry:
    """Where the model gives a QuantizeLinear's integers, the runtime gives what they stand for."""
    value = next(x for x in part.model.graph.outputs if x.name == tensor["name"])
    node = producer(value, "QuantizeLinear")
    if node is None or not tensor["stored"]["scale"]:
        return {}
    return {"own_zero_point": int(scalar(optional_operand(node, 2)) or 0)}


def _left_out(staged: Staged) -> Entry:
    """The outputs that the compiled file does not give: constants, and copies of other tensors."""
    given = {port.source: port.name for port in staged.outputs}
    rest = [port for port in staged.all_outputs if port.name not in given.values()]
    fixed = {x.name: staged.constants[x.source] for x in rest if x.source in staged.constants}
    return {
        "constants": {name: [data.tolist(), data.dtype.name] for name, data in fixed.items()},
        "copies": {x.name: given.get(x.source, x.source) for x in rest if x.name not in fixed},
    }


def _npu_sample(
    made: PartBuild, staged: Staged, simulated: Mapping[str, Array] | None
) -> list[Array]:
    if (probe := made.request.probe) is None:
        return []
    runnable = made.part.runnable(made.fitted.path)
    exact = runnable.run(normalize(probe, made.feeds.by_input))
    if runnable.stood_in:
        return []
    inputs = [
        _as_bytes(probe[x.name]) if x.name in staged.by_input else np.atleast_1d(probe[x.name])
        for x in staged.inputs
    ]
    return [
        *inputs,
        *(each[x.name] for each in (simulated or exact, exact) for x in staged.outputs),
    ]


def _as_bytes(array: Array) -> Array:
    """A picture, in the type that the runner gives the runtime."""
    is_picture = np.array_equal(array, array.clip(0, 255).round())
    return array.astype(np.uint8) if is_picture else array
