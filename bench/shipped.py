"""The time of the file that `--quantize int8 --compile` writes, beside the vendor's own build."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from builds import Builds

import npuopt
from npuopt import Report

BATCH, BATCH_CHIP = 4, "bm1684"
_SLOW_SIMULATOR = "bm1684"  # It takes up to minutes for a picture, so the Q/DQ model is judged.


@dataclass(frozen=True)
class Trained:
    """A trained model, with its pictures in `calibration/` beside it."""

    name: str
    file: Path
    flags: list[str]  # Its mean, std and the like.
    shape: list[int]  # Of its one input.
    is_unseen: bool  # No rule was written or tuned with it in view.


def read_manifest(folder: Path) -> list[Trained]:
    """The entries of the folder's manifest.json."""
    return [
        Trained(x["name"], folder / x["file"], x["flags"], x["shape"], x.get("unseen", False))
        for x in json.loads((folder / "manifest.json").read_text("utf-8"))
    ]


def measure(model: Trained, builds: Builds, work: Path) -> dict[str, Any]:
    """Microseconds for one picture, which are None where there is no file."""
    folder = work / "runs" / f"{model.name}.{builds.chip}"
    folder.mkdir(parents=True, exist_ok=True)
    as_is = _with_fixed_shape(model, folder / "as-is.onnx")
    report = _ship(model, as_is, builds.chip, folder)
    found = {
        "as is": builds.cost(as_is, "int8").microseconds or None,
        "npuopt": report and report.compilation and report.compilation.microseconds,
        "exit": report and report.exit_code,
    }
    if builds.chip == BATCH_CHIP:
        for size in (1, BATCH):
            out = folder / f"batch-{size}.onnx"
            npuopt.optimize(as_is, builds.chip, output=out, batch=size)
            found[f"batch {size}"] = builds.cost(out, "int8").microseconds / size or None
    return found


def _with_fixed_shape(model: Trained, path: Path) -> Path:
    proto = onnx.load(model.file)
    weights = {weight.name for weight in proto.graph.initializer}
    (picture,) = (value for value in proto.graph.input if value.name not in weights)
    for dim, size in zip(picture.type.tensor_type.shape.dim, model.shape, strict=True):
        dim.dim_value = size
    onnx.save(proto, path)
    return path


def _ship(model: Trained, source: Path, chip: str, folder: Path) -> Report | None:
    """The report of the command that a user would give."""
    report = folder / "report.json"
    report.unlink(missing_ok=True)
    call = [sys.executable, "-m", "npuopt", source, "-t", chip, *model.flags, "--compile"]
    call += ["--quantize", "int8", "--data", model.file.with_name("calibration")]
    if chip == _SLOW_SIMULATOR:
        call.append("--no-simulate")
    with (folder / "printed.txt").open("wb") as printed:
        places = ["-o", folder / "model.onnx", "--report", report]
        subprocess.run([*call, *places], stdout=printed, stderr=printed)
    return Report.load(report) if report.exists() else None
