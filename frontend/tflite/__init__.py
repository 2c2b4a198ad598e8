"""TFLite files to ONNX. TensorFlow is large and pins numpy, so it has an environment of its own."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

import numpy as np

from ...environments import Environment, Tool
from ...errors import CheckError, InputError, ToolchainError
from ...verify.runtime import CannotRun, open_session, run_session
from ..exports import DiffersError, Result, is_coarse, largest_error, weakness

_PROBES = 2
_FLOOR = 5e-7  # How far the two runtimes' Sigmoids differ near 0.
_INSTEAD = "Export the original model to ONNX instead."


class Converter(Tool):
    """tf2onnx, with LiteRT to check it against."""

    name = "tflite"
    title = "tf2onnx"
    version = "1.17.0"
    python = "3.11"
    download = "about 300 MB"
    elsewhere = "set NPUOPT_TFLITE_PYTHON to a Python that has tf2onnx and ai-edge-litert."


CONVERTER = Converter()


def convert(path: Path, scratch: Path) -> tuple[Path, list[str]]:
    """Write the model as ONNX in `scratch`, and check it against LiteRT. Also returns notes."""
    folder = scratch / "tflite"
    folder.mkdir(exist_ok=True)
    python = Environment(CONVERTER).require()
    child = _run(python, CONVERTER.folder / "convert.py", path.absolute(), folder)
    if (failure := folder / "failure.txt").exists():
        raise InputError(f"{path} {failure.read_text('utf-8')}")
    if child.returncode:
        raise InputError(f"{path} could not be converted to ONNX ({_cause(child)}). {_INSTEAD}")
    model = folder / "checked.onnx"
    coarse = is_coarse(model)
    try:
        error = largest_error(results(model, folder / "probes.npz", coarse), coarse=coarse)
    except CannotRun as cause:
        raise CheckError(
            f"tf2onnx converted {path}, but onnxruntime cannot run the result: {cause}. {_INSTEAD}"
        ) from None
    except DiffersError as where:
        raise CheckError(
            f"tf2onnx's conversion of {path} differs from LiteRT {where}. {_INSTEAD}"
        ) from None
    note = f"Converted from TFLite with tf2onnx. Its relative error against LiteRT is {error:.2g}."
    notes = [note, *weakness("LiteRT", error, coarse=coarse)]
    if names := json.loads((folder / "dequantised.json").read_text()):
        notes.append(f"These quantised outputs now give real numbers: {', '.join(names)}.")
    return folder / "model.onnx", notes


def try_converter(python: Path) -> None:
    """Require that the environment of this Python has both of the converter's halves."""
    child = _run(python, "-c", "import ai_edge_litert.interpreter, tf2onnx")
    if child.returncode:
        raise ToolchainError(f"{CONVERTER.title} is installed but does not start: {_cause(child)}.")


def _run(python: Path, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [python, *arguments],
        env=Environment(CONVERTER).variables(python) | {"CUDA_VISIBLE_DEVICES": ""},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )


def _cause(child: subprocess.CompletedProcess[str]) -> str:
    if child.returncode < 0:
        return f"the converter died of signal {-child.returncode}"
    return child.stderr.strip().rpartition("\n")[2][:300].rstrip(".")


def results(model: Path, probes: Path, coarse: bool) -> list[Result]:
    """Each output in onnxruntime, beside what LiteRT made of the same inputs."""
    session, found = open_session(str(model), threads=0), []
    inputs, outputs = ([x.name for x in xs] for xs in (session.get_inputs(), session.get_outputs()))
    with np.load(probes) as arrays:
        for probe in range(_PROBES):
            feeds = {name: arrays[f"{probe}/input/{at}"] for at, name in enumerate(inputs)}
            for at, actual in enumerate(run_session(session, feeds)):
                kinds = "expected", "coarse" if coarse else "fine"
                expected, nudged = (arrays[f"{probe}/{kind}/{at}"] for kind in kinds)
                found.append(Result(outputs[at], np.asarray(actual), expected, nudged, _FLOOR))
    return found
