"""Run the conversion in a child process, so that a crash or a user's code cannot touch ours."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from ...errors import CheckError, InputError
from ..sniff import FileInfo
from . import refusals
from .job import Conversion, ExportJob, TorchOptions

_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONHASHSEED": "0",
    # Both YOLO code bases run pip and use the network on import, unless told not to.
    "YOLO_AUTOINSTALL": "False",
    "YOLOv5_AUTOINSTALL": "False",
    "YOLO_OFFLINE": "True",
}
# The child gets our import path. With -m it would look in the current folder first.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.worker import main; main()"


def convert(path: Path, info: FileInfo, options: TorchOptions, folder: Path) -> Conversion:
    """Convert a PyTorch file to an ONNX file in `folder`, and check it against PyTorch."""
    job = ExportJob(path, info, options, folder)
    refusals.require_convertible(job)
    return run_in_child(job)


def run_in_child(job: ExportJob) -> Conversion:
    request = asdict(job)
    request["info"]["kind"] = job.info.kind.name
    request["options"]["input_shapes"] = list(job.options.input_shapes)
    answer_path = job.folder / "answer.json"
    answer_path.unlink(missing_ok=True)
    child = subprocess.run(
        [sys.executable, "-c", _START, *filter(None, sys.path)],
        input=json.dumps(request, default=str).encode(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | _ENVIRONMENT,
    )
    try:
        answer = json.loads(answer_path.read_text())
        answer_path.unlink()
    except (OSError, ValueError):
        last = child.stdout.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise InputError(
            f"PyTorch stopped with status {child.returncode} while converting {job.path}"
            f"{f' ({last})' if last else ''}. Check that the file is whole, that memory and disk "
            "suffice, and that `import torch` works."
        ) from None
    if "failure" in answer:
        raise (CheckError if answer["differs"] else InputError)(answer["failure"])
    return Conversion(job.folder / answer["name"], answer["notes"], answer["error"])
