"""Building a toolchain's pinned environment in the user's cache folder."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .environments import Environment, Tool
from .errors import InputError, ToolchainError

Progress = Callable[[str], None]
# Given the new Python and a file to log to, raises ToolchainError unless the tool works.
Trial = Callable[[Path, Path], None]


def install(tool: Tool, trial: Trial, progress: Progress, *, force: bool) -> Path:
    """Install a toolchain unless it is there already, and return its Python."""
    place = Environment(tool)
    if tool.python is None:
        raise InputError(f"{tool.title} {tool.version} is in no registry. {place.how_to_get}")
    if sys.platform != "linux" or not place.pins.is_file():
        raise ToolchainError(
            f"{tool.title} has no release for {platform.system()} on {platform.machine()}. Use"
            f" x86-64 Linux, or {tool.elsewhere}"
        )
    try:
        with _locked(place, progress) as lock:
            if not force and (python := place.installed()):
                return python
            return _Installer(place, tool.python, lock, progress).run(trial)
    except OSError as error:
        raise ToolchainError(
            f"Cannot install into {place.home.parent}: {error.strerror or error}. "
            "Make room there, or set NPUOPT_CACHE to another folder."
        ) from None


@contextmanager
def _locked(place: Environment, progress: Progress) -> Iterator[int]:
    """Hold the toolchain's lock. The system drops it when its holders die, so it is never stale."""
    import fcntl

    place.home.parent.mkdir(parents=True, exist_ok=True)
    with (place.home.parent / f"{place.tool.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress(f"Waiting for another install of {place.tool.title}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()


class _Installer:
    """One attempt. It starts from nothing, so whatever an interrupted one left does not matter."""

    def __init__(self, place: Environment, version: str, lock: int, progress: Progress) -> None:
        self.place, self.version, self.lock, self.progress = place, version, lock, progress
        self.log = place.home.parent / f"{place.tool.name}-install.log"

    def run(self, trial: Trial) -> Path:
        place, tool, python = self.place, self.place.tool, self.place.home / "bin" / "python"
        self.log.write_text("")
        place.mark_ready(False)
        shutil.rmtree(place.home, ignore_errors=True)
        self.progress(f"Finding or downloading Python {self.version}")
        if failure := self._uv("venv", "--no-project", "--python", self.version, str(place.home)):
            raise ToolchainError(
                f"{tool.title} needs Python {self.version}, and uv could not provide it: "
                f"{failure} Put python{self.version} on PATH, then try again."
            )
        self.progress(f"Installing {tool.title} {tool.version} ({tool.download} to download)")
        pins = ("--no-deps", "--compile-bytecode", "--requirement", place.pins.name)
        if failure := self._uv("pip", "install", "--python", str(python), *pins):
            raise ToolchainError(
                f"Installing {tool.title} failed: {failure} Check the network and the free "
                f"space (UV_DEFAULT_INDEX names a mirror), then try again. The log is {self.log}."
            )
        tool.finish_install(place.home)
        self.progress("Trying it")
        trial(python, self.log.with_name(f"{tool.name}-trial.log"))
        place.mark_ready(True)
        return python

    def _uv(self, *arguments: str) -> str | None:
        """Run uv, showing its steps. Returns what went wrong, if anything."""
        from uv import find_uv_bin

        lines: list[str] = []
        with (
            self.log.open("a") as log,
            subprocess.Popen(
                [find_uv_bin(), "--color", "never", *arguments],
                cwd=self.place.pins.parent,  # uv splits the path of a list at spaces.
                env=os.environ | {"PYENV_VERSION": self.version},  # Or its shim refuses to run.
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                pass_fds=[self.lock],  # If we are killed, the next install waits for uv to end.
            ) as process,
        ):
            assert process.stdout is not None
            try:
                for line in process.stdout:
                    log.write(line)
                    lines.append(line.strip())
                    if line.startswith(("Downloading", "Installed", "Bytecode")):
                        self.progress(line.strip())
            except BaseException:
                process.kill()
                raise
        if process.returncode == 0:
            return None
        first = next((i for i, line in enumerate(lines) if line.startswith("error")), -2)
        return " ".join(lines[first:][:3]).removeprefix("error: ").rstrip(".")[:400] + "."
