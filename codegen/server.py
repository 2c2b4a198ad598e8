"""Our end of the vendor's process, which aborts, hangs and litters where it can do no harm."""

from __future__ import annotations

import json
import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from select import select
from typing import Any

from ..environments import Environment
from ..errors import ToolchainError
from .backend import Backend

_START_TIMEOUT = 600


@dataclass(frozen=True)
class Ending:
    """How a job ended."""

    built: bool  # The compiler had finished, so whatever went wrong did so in the simulator.
    status: int | None  # Negative for a signal, and None if the time ran out.


class Server:
    """A process that has imported a toolchain, and runs one build folder at a time."""

    def __init__(self, backend: Backend, python: Path, scratch: Path) -> None:
        if os.name != "posix":
            raise ToolchainError(f"npuopt runs {backend.title} only on Linux, or under WSL.")
        self._group: int | None = None
        log = scratch / "start.log"
        reading, writing = os.pipe()
        self._replies = os.fdopen(reading, "rb", buffering=0)
        program = Path(__file__).with_name("worker.py")
        try:
            with log.open("wb") as output:
                self._process = subprocess.Popen(
                    [python, program, backend.folder, str(writing)],
                    cwd=scratch,
                    env=Environment(backend).variables(python),
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    pass_fds=[writing],
                    start_new_session=True,  # Ctrl-C is ours to handle.
                )
        except OSError as error:
            self._replies.close()
            raise _cannot_start(backend, python, error.strerror or str(error)) from None
        finally:
            os.close(writing)
        try:
            if self._reply(_START_TIMEOUT) is None:
                lines = log.read_text(errors="replace").strip().splitlines()
                raise _cannot_start(backend, python, lines[-1] if lines else "it gave no answer")
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, folder: Path, log: Path, timeout: float, simulation_timeout: float) -> Ending:
        limits = {"timeout": timeout, "simulation_timeout": simulation_timeout}
        job = json.dumps({"folder": str(folder), "log": str(log), **limits})
        assert self._process.stdin is not None
        try:
            with suppress(BrokenPipeError):
                os.write(self._process.stdin.fileno(), job.encode() + b"\n")
            if started := self._reply(None):
                self._group = started["group"]
            ending = self._reply(None)
        except BaseException:
            self.close()
            raise
        if ending is None:  # Someone killed the server itself.
            self.close()
            return Ending(built=False, status=self._process.returncode or 1)
        self._group = None
        return Ending(ending["built"], ending["status"])

    def _reply(self, timeout: float | None) -> dict[str, Any] | None:
        line = self._replies.readline() if select([self._replies], [], [], timeout)[0] else b""
        return json.loads(line) if line else None

    def close(self) -> None:
        if self._group is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._group, signal.SIGKILL)
            self._group = None
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._replies.close()


def _cannot_start(backend: Backend, python: Path, cause: str) -> ToolchainError:
    cure = f"Set {Environment(backend).variable} to the Python of an environment that has it."
    if python.is_relative_to(Environment(backend).home):
        cure = f"Run `npuopt toolchain install {backend.name} --force`."
    return ToolchainError(f"{backend.title} does not start in {python}: {cause}. {cure}")
