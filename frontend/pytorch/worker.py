"""The child process: load the model, export it, check the export, and write an answer."""

from __future__ import annotations

import json
import os
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...errors import CheckError, InputError, NpuoptError
from .. import pickles
from ..exports import is_coarse
from ..sniff import FileInfo, Kind
from . import archives, check, checkpoints, export
from .job import Conversion, ExportJob, TorchOptions, brief


def run(job: ExportJob) -> Conversion:
    # Each quantised engine has a fault: x86 can overflow on models that use all 8 bits, and
    # qnnpack scrambles a clamp after a Conv. An export that agrees with either is right.
    supported = torch.backends.quantized.supported_engines
    first, *others = [engine for engine in ("qnnpack", "x86") if engine in supported] or [""]
    path = job.folder / "converted.onnx"
    try:
        return _convert(replace(job, notes=[]), path, first)
    except CheckError:
        if not others or not is_coarse(path):
            raise
    return _convert(job, path, others[0])


def _convert(job: ExportJob, path: Path, engine: str) -> Conversion:
    torch.manual_seed(0)
    torch.backends.mha.set_fastpath_enabled(False)  # The fused kernel has no ONNX form.
    if engine:
        torch.backends.quantized.engine = engine
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        if job.info.kind is Kind.TORCHSCRIPT:
            subject = archives.load_script(job)
        elif job.info.kind is Kind.EXPORTED_PROGRAM:
            subject = archives.load_program(job)
        else:
            subject = checkpoints.load(job)
        # Before the export, which may change the model.
        probes = check.probe(subject)
        export.write(subject, path, job)
        error = check.compare(path, subject, probes, job)
    summary = (
        f"Converted {job.info.kind.value}. The export differs from PyTorch's own result by a "
        f"relative error of {error:.1e}."
    )
    return Conversion(path, [summary, *job.notes], error)


def _forbid_pickled_code(job: ExportJob) -> None:
    """Backs up the audit: whichever way torch reaches an unpickler, it gets tensors only."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "pickle.find_class" and not pickles.PLAIN.fullmatch(".".join(arguments)):
            raise InputError(
                f"Loading {job.path} runs code that the file chooses ({'.'.join(arguments)!r}). "
                f"Allow that only if you trust where it came from. {job.retry('--trust-pickle')}"
            )

    sys.addaudithook(hook)


def _read_job() -> ExportJob:
    request = json.load(sys.stdin)
    info, options = request["info"], request["options"]
    options["source"] = options["source"] and Path(options["source"]).resolve()
    options["input_shapes"] = [(name, tuple(shape)) for name, shape in options["input_shapes"]]
    return ExportJob(
        Path(request["path"]),
        FileInfo(Kind[info["kind"]], tuple(info["classes"]), info["container"]),
        TorchOptions(**options),
        Path(request["folder"]).resolve(),
    )


def main() -> None:
    job = _read_job()
    sys.argv[1:] = []  # Training scripts parse their arguments on import.
    # Tensors saved on a GPU stay on the CPU, also where torch offers no map_location.
    torch.serialization.register_package(0, lambda _: None, lambda storage, _: storage)
    if job.info.kind is Kind.EXPORTED_PROGRAM and not job.options.trust_pickle:
        _forbid_pickled_code(job)
    answer: dict[str, Any]
    try:
        done = run(job)
        answer = {"name": done.onnx_path.name, "notes": done.notes, "error": done.error}
    except NpuoptError as error:
        answer = {"failure": str(error), "differs": isinstance(error, CheckError)}
    except (Exception, SystemExit) as error:
        failure = (
            f"Cannot convert {job.path}: {type(error).__name__}: {brief(error)}. "
            "Export it to ONNX in the environment that trained it, and give that file."
        )
        answer = {"failure": failure, "differs": False}
    (job.folder / "answer.json").write_text(json.dumps(answer))
    os._exit(0)  # Threads that the user's code started must not keep us waiting.
