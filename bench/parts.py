"""What the benchmark measures of one model. Each part gives plain data."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import shipped
from builds import Builds
from corpus import Model
from model_files import file_of

import npuopt
from npuopt import Report
from npuopt.files import atomic

PEERS = ("onnxsim", "onnxslim")
TOOLS = ("npuopt", *PEERS)
STRICT_CHIP = "rk1808"
# npuopt writes opset 11 for that chip, which every release of its toolkit reads. The last one reads
# these, so the peers are held to no more.
READABLE_OPSETS = {"min_opset": 8, "max_opset": 12}
UNSPLIT = {"max_depthwise_kernel": 31}


def timed(
    tool: str, source: Path, out: Path, work: Path, flags: Sequence[str] = ()
) -> tuple[bool, float, float, float]:
    """Whether the tool's command succeeded, its seconds, peak megabytes and processor seconds."""
    arguments = {
        "npuopt": [source, "-t", "rk3588", "-o", out, *flags],
        "onnxsim": [source, out, "1"],
        "onnxslim": [source, out, "--model-check"],
    }[tool]
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(work / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    stopwatch = [sys.executable, "-S", Path(__file__).with_name("stopwatch.py")]
    command = [*stopwatch, Path(sys.executable).with_name(tool), *arguments]
    out.unlink(missing_ok=True)
    line = subprocess.check_output(command, env=environment, cwd=out.parent, text=True)
    code, seconds, megabytes, processor = map(float, line.split())
    return code == 0 and out.exists(), seconds, megabytes, processor


@dataclass
class Bench:
    """The work folder, and a warm compiler for each chip."""

    work: Path
    repeats: int
    builds: dict[str, Builds] = field(default_factory=dict)

    @contextmanager
    def _scratch_file(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.work) as folder:
            yield Path(folder, "out.onnx")

    def _run(self, tool: str, model: Model, out: Path) -> tuple[bool, float, float]:
        """Whether the tool's command succeeded, its seconds and its peak megabytes."""
        source = file_of(model, self.work)
        bound = [f"--input-value={name}:{value}" for name, value in model.values.items()]
        return timed(tool, source, out, self.work, bound)[:3]

    def _peer_output(self, peer: str, model: Model) -> Path | None:
        """The peer's result, which no change to npuopt can alter. None if the peer fails."""
        folder = self.work / peer / model.name  # A peer may keep the weights in a second file.
        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            with atomic(folder) as draft:
                draft.mkdir()
                if not self._run(peer, model, draft / "out.onnx")[0]:
                    (draft / "out.onnx").unlink(missing_ok=True)
        return next(folder.glob("out.onnx"), None)

    def _times(self, chip: str, path: Path | None) -> dict[str, float | None]:
        """The microseconds in INT8 and in float. None where the file does not compile."""
        precisions = {"int8": "int8", "float": npuopt.get_target(chip).precisions[0]}
        costs = {key: path and self.builds[chip].cost(path, x) for key, x in precisions.items()}
        return {key: cost.microseconds or None if cost else None for key, cost in costs.items()}

    @contextmanager
    def _optimized(self, model: Model, chip: str, **options: Any) -> Iterator[tuple[Report, Path]]:
        """npuopt's report, and its result."""
        options |= {"input_values": model.values, "dequantize": model.is_quantised}
        with self._scratch_file() as out:
            result = npuopt.optimize(file_of(model, self.work), chip, output=out, **options)
            yield result.report, out

    def legal(self, model: Model) -> dict[str, bool]:
        """Whose result the strictest chip takes."""
        files = {"as is": file_of(model, self.work)}
        files |= {peer: self._peer_output(peer, model) for peer in PEERS}
        found = {name: path is not None and _is_legal(path) for name, path in files.items()}
        with self._optimized(model, STRICT_CHIP) as (report, _):
            return found | {"npuopt": report.exit_code == 0}

    def speed(self, model: Model) -> dict[str, Any]:
        """For each chip, the predicted time without npuopt and with it."""
        return {chip: self._speed_on(chip, model) for chip in model.chips}

    def _speed_on(self, chip: str, model: Model) -> dict[str, Any]:
        target = npuopt.get_target(chip)
        as_is = baseline = self._times(chip, file_of(model, self.work))
        if not all(as_is.values()):
            lifted = {name: value for name, value in UNSPLIT.items() if target.has(name)}
            smallest_fix = self._optimized(model, chip, skip=[*target.preferences], limits=lifted)
            with smallest_fix as (_, out):
                baseline = {key: as_is[key] or x for key, x in self._times(chip, out).items()}
        with self._optimized(model, chip) as (report, out):
            printed = {"int8" if x.precision == "int8" else "float": x for x in report.times}
            return {
                "as is": as_is,
                "baseline": baseline,
                "npuopt": self._times(chip, out),
                "printed before": {key: x.before for key, x in printed.items()},
                "printed after": {key: x.after for key, x in printed.items()},
            }

    def shipped(self, model: shipped.Trained) -> dict[str, Any]:
        """For each chip, the time of the vendor's own INT8 build and of npuopt's."""
        found = {chip: shipped.measure(model, x, self.work) for chip, x in self.builds.items()}
        return found | {"unseen": model.is_unseen}

    def peers(self, model: Model) -> dict[str, Any]:
        """For each chip, the predicted time of each peer's result."""
        files = {peer: self._peer_output(peer, model) for peer in PEERS}
        return {chip: {x: self._times(chip, files[x]) for x in PEERS} for chip in model.chips}

    def time(self, model: Model) -> dict[str, Any]:
        """Each tool's median seconds and peak memory. They take turns, after a warming run."""
        with self._scratch_file() as out:
            rounds = [
                {tool: self._run(tool, model, out) for tool in TOOLS}
                for _ in range(1 + self.repeats)
            ][1:]
        found: dict[str, Any] = dict.fromkeys(TOOLS)
        for tool in TOOLS:
            works, seconds, megabytes = zip(*(each[tool] for each in rounds))
            if all(works):
                found[tool] = {"s": statistics.median(seconds), "mb": statistics.median(megabytes)}
        return found


def _is_legal(path: Path) -> bool:
    try:
        target = npuopt.get_target(STRICT_CHIP).derive(STRICT_CHIP, **READABLE_OPSETS)
        return not any(problem.blocks for problem in npuopt.check(path, target))
    except npuopt.NpuoptError:
        return False
