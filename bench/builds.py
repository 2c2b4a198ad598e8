"""Vendor builds, remembered by the hash of the file, so that nothing is compiled twice."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from npuopt.codegen import Compiler, Request
from npuopt.errors import InputError
from npuopt.files import atomic
from npuopt.targets import get_target

_TIMEOUT = 900  # Seconds.


@dataclass(frozen=True)
class Cost:
    """What a compiler made of one file. `failure` is empty if it compiled."""

    failure: str = ""
    cycles: int = 0
    traffic_kb: float = 0
    cpu_layers: int = 0
    # The operator, name, cycles, traffic and place of each layer, for finding what to speed up.
    layers: list[tuple[str, str, int, float, str]] = field(default_factory=list)


def digest(path: Path) -> str:
    """The hash of a model's file, and of its weights' file if it has one."""
    files = [path, *path.parent.glob(f"{path.name}.data")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:24]


class Builds:
    """One chip's compiler, which starts only when a file is not in the cache."""

    def __init__(self, chip: str, work: Path) -> None:
        self.chip = chip
        self._folder = work / "builds"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._compiler: Compiler | None = None

    def __enter__(self) -> Builds:
        return self

    def __exit__(self, *error: object) -> None:
        if self._compiler:
            self._compiler.close()

    def cost(self, model: Path) -> Cost:
        """Compile the file in the chip's default precision, unless that has been done."""
        record = self._folder / f"{self.chip}-{digest(model)}.json"
        if not record.exists():
            cost = self._compile(model, record.with_suffix(".log"))
            with atomic(record) as draft:
                draft.write_text(json.dumps(asdict(cost)))
        return Cost(**json.loads(record.read_text()))

    def _compile(self, model: Path, log: Path) -> Cost:
        self._compiler = self._compiler or Compiler(get_target(self.chip))
        try:
            build = self._compiler.build(model, request=Request(timeout=_TIMEOUT), log=log)
        except InputError as refusal:
            return Cost(failure=str(refusal))
        estimate = build.estimate
        if not build.ok or estimate is None:
            return Cost(failure=build.cause or "it gave no estimate")
        layers = [
            (each.op, each.label, each.cycles, each.traffic_kb, "CPU" if each.on_cpu else "NPU")
            for each in estimate.layers
        ]
        return Cost("", estimate.total, estimate.traffic_kb, len(estimate.cpu_layers), layers)
