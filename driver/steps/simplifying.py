"""onnx-simplifier as one more pass, kept only if the whole model still gives the same results."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import onnx_ir as ir

from ...errors import NpuoptError
from ...frontend.source import Source
from ...irgraph.store import ir_version_for, save, weight_bytes
from ...report.data import PassReport, Refusal, Rewrite
from ...verify.models import Runnable
from ..baseline import Baseline
from ..job import Job
from ..plan import SIMPLIFIER

# In a process of its own, because it prints, and aborts on some models.
_SCRIPT = """
import sys, onnx, onnxsim
model, _ = onnxsim.simplify(onnx.load(sys.argv[1]), tensor_size_threshold="512KB")
onnx.save(model, sys.argv[2])
"""


def _interface(graph: ir.Graph) -> list[tuple[str | None, ir.DataType | None]]:
    return [(value.name, value.dtype) for value in (*graph.inputs, *graph.outputs)]


def simplify_model(job: Job) -> Job:
    """Have the rules begin from onnx-simplifier's result, if that is right."""
    job.options.progress("Running onnx-simplifier", None)
    path, report = _simplify(job.load(), job.baseline, job.scratch)
    if path is None:
        reason = report.declined[0].reason if report.declined else report.rewrites[0].detail
        return job.noting(f"onnx-simplifier's result was dropped: {reason}.", passes=[report])
    return job.starting_from(path).noting(passes=[report])


def _simplify(model: ir.Model, baseline: Baseline, scratch: Path) -> tuple[Path | None, PassReport]:
    """The simplified model's file if it passes the check, and the record of the attempt."""
    report = PassReport(SIMPLIFIER, "Run onnx-simplifier, and check its result as a whole.")
    before, after = scratch / "unsimplified.onnx", scratch / "simplified.onnx"

    def declined(reason: str) -> tuple[None, PassReport]:
        report.declined.append(Refusal(SIMPLIFIER, "the whole model", reason))
        return None, report

    model.ir_version = max(4, min(model.ir_version, ir_version_for(model.opset_imports[""])))
    save(model, before)
    command = [sys.executable, "-c", _SCRIPT, str(before), str(after)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=scratch)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2][:200]
        return declined(f"it failed: {last_line or f'exit status {done.returncode}'}")
    source = Source(after)
    try:
        graph = source.load().graph
    except NpuoptError as error:
        return declined(f"its result does not load: {error}")
    if _interface(graph) != _interface(model.graph):
        return declined("it changed the model's inputs or outputs")
    if weight_bytes(graph) > 2 * weight_bytes(model.graph) + (1 << 18):
        return declined("it swelled the file")
    found = baseline.compare(Runnable(source.load, after))
    kept = found.verdict == "verified"
    report.rewrites.append(
        Rewrite(
            SIMPLIFIER,
            "the whole model",
            found.verdict,
            kept,
            found.error,
            found.tolerance,
            found.detail,
        )
    )
    return (after if kept else None), report
