"""Compiling any number of graphs with one vendor process."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..environments import Environment
from ..files import atomic
from ..frontend.normalization import Array
from ..irgraph.names import all_values
from ..report.compilation import Interface
from ..rewrite.target import Target
from .backend import Backend
from .estimate import Estimate
from .failures import Failure, clean, describe, explain
from .folder import ModelSource, fill
from .request import Request
from .server import Ending, Server
from .staging import Staged


@dataclass(frozen=True)
class Build:
    """What came of one build. `ok` says that nothing crashed, not that the outputs are right."""

    log: Path
    artifact: Path | None = None
    cause: str | None = None  # One line, if it failed.
    signature: str | None = None  # Equal for builds that fail in the same way.
    estimate: Estimate | None = None
    outputs: tuple[dict[str, Array], ...] = ()  # For each feed that the simulator finished.
    not_simulated: str | None = None  # Why some feeds have no outputs, though nothing failed.
    notes: tuple[str, ...] = ()
    interface: Interface | None = None
    probed: dict[str, Array] | None = None  # The simulator's outputs for the request's probe.
    calibrated: bytes | None = None  # What the toolchain made of the samples, for a bundle.

    @property
    def ok(self) -> bool:
        return self.cause is None


class Compiler:
    """A target's vendor compiler, kept warm: `with Compiler(...) as c: c.build(...)`.

    A missing toolchain is a ToolchainError and a bad request an InputError. Whatever the vendor's
    code does with a model is a `Build`. One build runs at a time.
    """

    def __init__(self, target: Target, backend: Backend, *, python: Path | None = None) -> None:
        self.target = target
        self.backend = backend
        self._artifact = "model" + self.backend.suffix_for(target)
        self._python = python or Environment(self.backend).require()
        self._scratch = tempfile.TemporaryDirectory(prefix="npuopt-", ignore_cleanup_errors=True)
        self._server: Server | None = None
        self._builds = 0

    def __enter__(self) -> Compiler:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._scratch.cleanup()

    def build(
        self,
        model: ModelSource,
        out: Path | None = None,
        request: Request | None = None,
        *,
        log: Path | None = None,
    ) -> Build:
        """Compile `model`, and write `out` if that and the simulator end well.

        The log goes to `log`, or else beside `out`, or else where it lasts until `close`.
        """
        request = request or Request()
        self._builds += 1
        scratch = Path(self._scratch.name)
        scratch.mkdir(mode=0o700, exist_ok=True)
        folder, raw_log = scratch / str(self._builds), scratch / f"{self._builds}.log"
        log = log or (out.with_name(out.name + ".log") if out else raw_log)
        try:
            staged = fill(model, folder, self.target, request, self.backend)
            if not (self._server and self._server.alive):
                self._server = Server(self.backend, self._python, scratch)
            raw_log.touch()
            ending = self._server.run(folder, raw_log, request.timeout, request.simulation_timeout)
            text = clean(raw_log.read_bytes().decode(errors="replace"))
            raw_log.unlink()
            with atomic(log) as draft:
                draft.write_text(text, encoding="utf-8")
            build = self._read(Build(log, notes=tuple(staged.notes)), text, folder, staged, ending)
            if build.ok and out:
                with atomic(out) as draft:
                    shutil.copyfile(folder / self._artifact, draft)
                build = replace(build, artifact=out)
            return build
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _read(self, build: Build, log: str, folder: Path, staged: Staged, ending: Ending) -> Build:
        backend, status = self.backend, ending.status or 0
        artifact = folder / self._artifact
        compiling, _, simulating = log.partition(f"Wrote {artifact.name}\n")
        names = [*staged.origins, *(str(value.name) for value in all_values(staged.model.graph))]
        if not ending.built and ending.status is None:
            cause = f"it did not finish in {staged.request.timeout:g} s"
            return _failed(build, Failure(cause, "compile: out of time"))
        if not ending.built:
            return _failed(build, describe(explain(compiling, status, backend), "compile", names))
        build = replace(build, estimate=backend.read_estimate(compiling, folder, staged.origins))
        if fault := backend.logged_error(compiling):
            return _failed(build, describe(fault, "compile", names))
        if not artifact.is_file() or artifact.stat().st_size == 0:
            return _failed(
                build, Failure("it reported success and wrote no file", "compile: no file")
            )
        if failure := _unloadable(build.estimate, self.target):
            return _failed(build, failure)
        build = replace(build, interface=backend.read_interface(compiling, artifact, staged))
        # A toolkit may have no simulator, which is no fault of the model's. A refusal is one.
        if status or (backend.refusal and backend.refusal in simulating):
            failure = describe(explain(simulating, status, backend), "simulate", names)
            return _failed(build, replace(failure, cause=f"in the simulator, {failure.cause}"))
        if backend.calibration_file and (folder / backend.calibration_file).is_file():
            build = replace(build, calibrated=(folder / backend.calibration_file).read_bytes())
        return _with_outputs(build, folder, staged, ending)


def _failed(build: Build, failure: Failure) -> Build:
    return replace(build, cause=failure.cause, signature=failure.signature)


def _unloadable(estimate: Estimate | None, target: Target) -> Failure | None:
    """The compiler gives the CPU layers that a small runtime lacks, and the simulator runs them."""
    if estimate is None or target.cpu_layers is None:
        return None
    lacking = [layer for layer in estimate.cpu_layers if layer.op not in target.cpu_layers]
    if not lacking:
        return None
    named = ", ".join(f"{layer.label} ({layer.op})" for layer in lacking[:3])
    more = f" and {len(lacking) - 3} more" if lacking[3:] else ""
    return Failure(
        f"it put {named}{more} on the CPU, and the runtime of {target.name} has no such layer, so"
        " the board would not load the file. End the model before it with --outputs, or build for"
        " a smaller input",
        f"compile: {lacking[0].op} on the CPU",
    )


def _with_outputs(build: Build, folder: Path, staged: Staged, ending: Ending) -> Build:
    outputs, request = [], staged.request
    for number, sample in enumerate(request.simulated):
        path = folder / "test" / f"{number}-simulated.npz"
        if not path.exists() and number == len(request.feeds):
            break
        if not path.exists():
            why = "this release of the toolkit has no simulator, or it did not start"
            if ending.status is None:
                why = f"the simulator did not finish in {request.simulation_timeout:g} s"
            build = replace(build, not_simulated=why)
            break
        with np.load(path) as stored:
            arrays = [stored[f"arr_{index}"] for index in range(len(stored.files))]
        if len(arrays) != len(staged.outputs):
            cause = f"the compiled model has {len(arrays)} outputs, not {len(staged.outputs)}"
            return _failed(build, Failure(cause, "simulate: wrong number of outputs"))
        outputs.append(staged.results(arrays, sample))
    count = len(request.feeds)
    return replace(build, outputs=tuple(outputs[:count]), probed=next(iter(outputs[count:]), None))
