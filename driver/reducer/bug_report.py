"""The reduced model, and a folder that a vendor can run without npuopt."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from ...codegen import write_build_folder
from ...codegen.earlier import publish_folder, require_replaceable
from ...errors import InputError
from ...files import publish, require_writable, staging
from ...report.text import printable
from ..plan import Plan
from .trials import Outcome


@dataclass(frozen=True)
class Reduction:
    """The answer of `reduce`. If nothing failed, it has no model and no nodes."""

    toolchain: str
    cause: str  # How the vendor fails. If it does not: why its results were not checked, or "".
    builds: int
    nodes_before: int
    model: onnx.ModelProto | None = None
    nodes: list[tuple[str, str]] = field(default_factory=list)  # The user's names, and operators.
    minimal: bool = False  # No single node can go. False if the budget ended first.
    random_weights: bool = False
    random_inputs: bool = False
    files: list[str] = field(default_factory=list)


def require_room(path: Path, keep: Sequence[Path]) -> None:
    """Fail before the search if its results could not be written, or would replace an input."""
    require_writable(path, keep=keep)
    folder = path.with_suffix(".build")
    if folder == path:
        raise InputError(f"-o names the ONNX file, so give {path.with_suffix('.onnx')}.")
    if any(file.resolve().is_relative_to(folder.resolve()) for file in keep):
        raise InputError(f"{folder} holds an input, and would be replaced. Choose another -o.")
    require_replaceable(folder)


def privacy(found: Reduction) -> str:
    """What of the user's own the files hold."""
    if found.random_inputs:
        return "Its weights and float inputs are random."
    if found.random_weights:
        return "Its weights are random. Its inputs are activations of the original model."
    return "It holds weights and activations of the original model."


def write_bug_report(found: Reduction, best: Outcome, plan: Plan, path: Path) -> list[str]:
    """Write `path` and the folder beside it. Returns both."""
    folder = path.with_suffix(".build")
    with staging(path) as drafts:
        file, draft = drafts / path.name, drafts / folder.name
        file.write_bytes(best.proto.SerializeToString())
        write_build_folder(best.proto, draft, plan.target, plan.backend, best.request)
        shutil.copyfile(best.log, draft / "vendor.log")
        (draft / "README.txt").write_text(_readme(found, best, plan), encoding="utf-8")
        publish_folder(draft, folder)
        publish(file, path)
    return [str(path), str(folder)]


def _readme(found: Reduction, best: Outcome, plan: Plan) -> str:
    steps = ["To repeat it, run `python build.py` where the toolchain is installed."]
    if best.request.feeds:
        steps.append("It prints the simulator's error against onnxruntime's outputs in test/.")
    lines = [
        f"{plan.backend.title}, {plan.target.name}, {best.request.precision}",
        "",
        found.cause,
        "",
        f"model.onnx has these nodes. {privacy(found)}",
        *(f"  {op_type}  {name}" for name, op_type in found.nodes),
        "",
        *steps,
        "vendor.log is the log of one such run.",
    ]
    return "".join(f"{printable(line)}\n" for line in lines)
