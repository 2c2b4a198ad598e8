"""What the benchmark measures of one model. Each part gives plain data."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from builds import Builds
from corpus import Model, file_of

import npuopt
from npuopt.files import atomic

CHIPS = ("rk3588", "bm1684")
PEERS = ("onnxsim", "onnxslim")
TOOLS = ("npuopt", *PEERS)
STRICT_CHIP = "rk1808"
UNSPLIT = {"max_depthwise_kernel": 31}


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
        arguments = {
            "npuopt": [source, "-t", "rk3588", "-o", out, *bound],
            "onnxsim": [source, out, "1"],
            "onnxslim": [source, out, "--model-check"],
        }[tool]
        environment = os.environ | {"PYTHONPYCACHEPREFIX": str(self.work / "bytecode")}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        stopwatch = [sys.executable, "-S", Path(__file__).with_name("stopwatch.py")]
        command = [*stopwatch, Path(sys.executable).with_name(tool), *arguments]
        out.unlink(missing_ok=True)
        line = subprocess.check_output(command, env=environment, cwd=out.parent, text=True)
        code, seconds, megabytes = map(float, line.split())
        return code == 0 and out.exists(), seconds, megabytes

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

    def _cost(self, chip: str, path: Path | None) -> dict[str, Any] | None:
        """Cycles, traffic and CPU layers. None if the file does not compile."""
        cost = None if path is None else self.builds[chip].cost(path)
        if cost is None or cost.failure:
            return None
        return {"cycles": cost.cycles, "kb": cost.traffic_kb, "cpu": cost.cpu_layers}

    def _optimize(self, model: Model, chip: str, **options: Any) -> tuple[npuopt.Report, Any]:
        """npuopt's report, and the cost of its result on a chip that has a compiler here."""
        options |= {"input_values": model.values}
        options["dequantize"] = model.is_quantised and npuopt.get_target(chip).toolchain != "rknn2"
        with self._scratch_file() as out:
            report = npuopt.optimize(file_of(model, self.work), chip, output=out, **options).report
            return report, self._cost(chip, out) if chip in self.builds else None

    def legal(self, model: Model) -> dict[str, bool]:
        """Whose result the strictest chip takes."""
        files = {"as is": file_of(model, self.work)}
        files |= {peer: self._peer_output(peer, model) for peer in PEERS}
        found = {name: path is not None and _is_legal(path) for name, path in files.items()}
        return found | {"npuopt": self._optimize(model, STRICT_CHIP)[0].exit_code == 0}

    def speed(self, model: Model) -> dict[str, Any]:
        """For each chip, the estimate without npuopt and with it."""
        return {chip: self._speed_on(chip, model) for chip in CHIPS}

    def _speed_on(self, chip: str, model: Model) -> dict[str, Any]:
        target = npuopt.get_target(chip)
        lifted = {name: value for name, value in UNSPLIT.items() if target.has(name)}
        as_is = self._cost(chip, file_of(model, self.work))
        fix = {"skip": list(target.preferences), "limits": lifted}
        report, after = self._optimize(model, chip)
        found = {
            "as is": as_is,
            "baseline": as_is or self._optimize(model, chip, **fix)[1],
            "npuopt": after,
            "weights": report.after.weight_bytes / report.before.weight_bytes,
        }
        if lifted and any(each.name == "split-kernels" and each.kept for each in report.passes):
            found["unsplit"] = self._optimize(model, chip, limits=lifted)[1]
        return found

    def peers(self, model: Model) -> dict[str, Any]:
        """For each chip, the estimate of each peer's result."""
        files = {peer: self._peer_output(peer, model) for peer in PEERS}
        return {chip: {peer: self._cost(chip, files[peer]) for peer in PEERS} for chip in CHIPS}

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
        return not any(problem.blocks for problem in npuopt.check(path, STRICT_CHIP))
    except npuopt.NpuoptError:
        return False
