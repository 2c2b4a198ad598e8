"""The runner's manifest, and the places where a part can run that no vendor owns."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

MANIFEST_VERSION = 2
# For each place to run: a function of (folder, manifest, part). It gives a function from the
# arrays that the compiled file takes to those that it gives, both in the manifest's order.
# In a pool, the part has the "core" to run on.
RUNTIMES: dict[str, Any] = {}
PACKAGES = {"PIL": "Pillow"}  # What to install, where a module is missing.


class BundleError(Exception):
    """What went wrong, and what to do about it."""


def onnx_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Its fused INT8 kernels round otherwise than a chip, and saturate on processors with AVX2.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    try:
        session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no base class of their own.
        raise BundleError(f"onnxruntime cannot load {path}: {error}") from None
    names = [each.name for each in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays)))


def on_onnxruntime(folder: Path, manifest: Any, part: Any) -> Any:
    """The model that the compiler was given, behind the compiled file's interface."""
    session = onnx_session(folder / part["build"] / "model.onnx")

    def as_in_onnx(array: Any, tensor: Any) -> Any:
        if part["runtime_normalizes"]:  # Then every input is NHWC.
            array = (array - np.array(tensor["mean"])) / np.array(tensor["std"])
        if tensor["layout"] == "NHWC" or tensor.get("is_turned"):
            array = array.transpose(0, 3, 1, 2)
        return array.astype(tensor["dtype"])

    return lambda arrays: session(list(map(as_in_onnx, arrays, part["inputs"])))


RUNTIMES["onnxruntime"] = on_onnxruntime


class Simulator:
    """A vendor's simulator, in a process of its own, since its packages conflict with ours."""

    def __init__(self, python: str, folder: Path, part: Any) -> None:
        program = Path(shutil.which(python) or python).absolute()
        self._scratch = tempfile.TemporaryDirectory()
        self._files = Path(self._scratch.name)
        replies, writing = os.pipe()
        self._replies = os.fdopen(replies, "rb", buffering=0)
        job = json.dumps([str(folder), part, writing])
        path = os.pathsep.join([str(program.parent), *os.get_exec_path()])
        with (self._files / "log").open("wb") as log, os.fdopen(writing, "wb"):
            self._process = subprocess.Popen(
                [str(program), "-B", str(folder / "run.py"), "--serve", job],
                cwd=self._files,
                env={**os.environ, "PATH": path, "PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[writing],
                bufsize=0,
            )
        self._wait()

    def _wait(self) -> None:
        if not self._replies.read(1):
            lines = (self._files / "log").read_text(errors="replace").strip().splitlines()
            self.close()
            raise BundleError("The simulator stopped: " + (lines[-1] if lines else "no message"))

    def __call__(self, arrays: Any) -> Any:
        np.savez(self._files / "inputs.npz", *arrays)
        assert self._process.stdin is not None
        self._process.stdin.write(b"\n")
        self._wait()
        return read_arrays(self._files / "outputs.npz")

    def close(self) -> None:
        self._process.communicate()
        self._replies.close()
        self._scratch.cleanup()


def read_arrays(path: Path) -> list[Any]:
    with np.load(path) as stored:
        return [stored[f"arr_{index}"] for index in range(len(stored.files))]


def _migrated(manifest: Any) -> Any:
    """Version 1 resized with Pillow, and had no decoders and no state."""
    for size in manifest["sizes"]:
        size.update(decoders=[], decoded_parts=len(size["parts"]), test={"prepared": {}})
        size.update(why_no_answers="This bundle is from before there were decoders.")
    manifest.update(interpolation="pillow", pad_value=114, crop_from=None, state=[], chip_cores=1)
    return manifest


def read_manifest(folder: Path) -> Any:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
    except (OSError, ValueError) as error:
        raise BundleError(f"Cannot read manifest.json ({error}). Copy the whole bundle.") from None
    version = manifest.get("version") if isinstance(manifest, dict) else None
    if version not in (1, MANIFEST_VERSION):
        raise BundleError("manifest.json is of another version. Use the run.py that came with it.")
    return _migrated(manifest) if version == 1 else manifest


def is_intact(folder: Path, manifest: Any, name: str) -> bool:
    file = folder / name
    digest = file.is_file() and hashlib.sha256(file.read_bytes()).hexdigest()
    return bool(digest == manifest["sha256"][name])
