"""Vendor builds, remembered by the hash of the file, so that nothing is compiled twice."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from npuopt.codegen import Compiler, Estimate, Request
from npuopt.errors import InputError
from npuopt.files import atomic
from npuopt.frontend.source import Source
from npuopt.targets import compiler_for, get_target
from npuopt.verify.inputs import made_up_samples

_TIMEOUT = 900  # Seconds.


@dataclass(frozen=True)
class Cost:
    """What a compiler made of one file. `failure` is empty if it compiled."""

    failure: str = ""
    microseconds: float = 0
    cpu_layers: int = 0

    @classmethod
    def of(cls, estimate: Estimate | None, chip: str) -> Cost:
        """The predicted time of what was built."""
        time = estimate and estimate.microseconds(get_target(chip).engine)
        if estimate is None or not time:
            return cls("it gave no estimate")
        return cls("", time, len(estimate.cpu_layers))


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

    def cost(self, model: Path, precision: str) -> Cost:
        """Compile the file with the vendor's own calibration, unless that has been done."""
        record = self._folder / f"{self.chip}-{precision}-{digest(model)}.json"
        if not record.exists():
            cost = self._compile(model, precision, record.with_suffix(".log"))
            with atomic(record) as draft:
                draft.write_text(json.dumps(asdict(cost)))
        return Cost(**json.loads(record.read_text()))

    def _compile(self, model: Path, precision: str, log: Path) -> Cost:
        self._compiler = self._compiler or compiler_for(self.chip)
        try:
            # The time hardly depends on the scales, so one made-up sample is calibration enough.
            samples = [next(made_up_samples(Source(model).load().graph))[0]]
            request = Request(precision, samples if precision == "int8" else (), timeout=_TIMEOUT)
            build = self._compiler.build(model, request=request, log=log)
        except InputError as refusal:
            return Cost(str(refusal))
        return Cost(build.cause) if build.cause else Cost.of(build.estimate, self.chip)
