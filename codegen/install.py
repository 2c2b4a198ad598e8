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

from ..errors import InputError, ToolchainError
from .toolchains import Toolchain, get_toolchain, installed_python, mark_ready

Progress = Callable[[str], None]

# TPU-MLIR bundles Ubuntu 22.04's C library, which breaks every program on a newer system.
_BUNDLED_LIBC = ("libc.so.6", "libm.so.6", "libpthread.so.0")


def install(name: str, progress: Progress = lambda step: None, *, force: bool = False) -> Path:
    """Install a toolchain unless it is there already, and return its Python."""
    toolchain = get_toolchain(name)
    if toolchain.python is None:
        raise InputError(f"{toolchain.title} 1.x is in no registry. {toolchain.how_to_get}")
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise ToolchainError(
            f"npuopt can install {toolchain.title} only on x86-64 Linux. Use such a machine, "
            f"or set {toolchain.variable} to the Python of an environment that has it."
        )
    try:
        with _locked(toolchain, progress) as lock:
            if not force and (python := installed_python(toolchain)):
                return python
            return _Installer(toolchain, toolchain.python, lock, progress).run()
    except OSError as error:
        raise ToolchainError(
            f"Cannot install into {toolchain.home.parent}: {error.strerror or error}. "
            "Make room there, or set NPUOPT_CACHE to another folder."
        ) from None


@contextmanager
def _locked(toolchain: Toolchain, progress: Progress) -> Iterator[int]:
    """Hold the toolchain's lock. The system drops it when its holders die, so it is never stale."""
    import fcntl

    toolchain.home.parent.mkdir(parents=True, exist_ok=True)
    with (toolchain.home.parent / f"{toolchain.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress(f"Waiting for another install of {toolchain.title}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()


def find_python(version: str) -> Path | None:
    """A working Python of this version, from our own, PATH, pyenv, conda or uv."""
    home, program = Path.home(), f"python{version}"
    pyenv = Path(os.environ.get("PYENV_ROOT") or home / ".pyenv")
    condas = [home / name for name in (".conda", "miniconda3", "anaconda3", "miniforge3")]
    condas += [Path(os.environ[v]) for v in ("MAMBA_ROOT_PREFIX", "CONDA_ROOT") if v in os.environ]
    candidates = [
        Path(sys.base_prefix) / "bin" / program,
        *(Path(folder) / program for folder in os.get_exec_path()),
        *sorted(pyenv.glob(f"versions/*/bin/{program}"), reverse=True),
        *(conda / "bin" / program for conda in condas),
        *(path for conda in condas for path in sorted(conda.glob(f"envs/*/bin/{program}"))),
        *sorted(home.glob(f".local/share/uv/python/cpython-*/bin/{program}"), reverse=True),
    ]
    # A pyenv shim exists even when it cannot run, and stands for another file when it can.
    question = "import sys; print('%d.%d' % sys.version_info[:2]); print(sys.executable)"
    for candidate in candidates:
        if os.access(candidate, os.X_OK):
            answer = subprocess.run([candidate, "-c", question], capture_output=True, text=True)
            lines = answer.stdout.splitlines()
            if len(lines) == 2 and lines[0] == version:
                return Path(lines[1])
    return None


class _Installer:
    """One attempt. It starts from nothing, so whatever an interrupted one left does not matter."""

    def __init__(self, toolchain: Toolchain, version: str, lock: int, progress: Progress) -> None:
        self.toolchain, self.version, self.lock, self.progress = toolchain, version, lock, progress
        self.log = toolchain.home.parent / f"{toolchain.name}-install.log"
        self.python = toolchain.home / "bin" / "python"

    def run(self) -> Path:
        toolchain = self.toolchain
        self.log.write_text("")
        mark_ready(toolchain, False)
        shutil.rmtree(toolchain.home, ignore_errors=True)
        self._make_environment()
        self.progress(f"Installing {toolchain.title} {toolchain.version} (about 1 GB to download)")
        pins = ("--no-deps", "--compile-bytecode", "--requirement", toolchain.pins.name)
        if failure := self._uv("pip", "install", "--python", str(self.python), *pins):
            raise ToolchainError(
                f"Installing {toolchain.title} failed: {failure} Check the network and the free "
                f"space (UV_DEFAULT_INDEX names a mirror), then try again. The log is {self.log}."
            )
        for library in toolchain.home.glob("lib/*/site-packages/tpu_mlir/lib/third_party/*"):
            if library.name in _BUNDLED_LIBC:
                library.unlink()
        self.progress("Compiling and simulating a tiny model")
        from .trial import try_toolchain

        try_toolchain(toolchain, self.python, self.log.with_name(f"{toolchain.name}-trial.log"))
        mark_ready(toolchain, True)
        return self.python

    def _make_environment(self) -> None:
        self.progress(f"Looking for Python {self.version}")
        base = find_python(self.version)
        self.progress(f"Using {base}" if base else f"Downloading Python {self.version}")
        home = str(self.toolchain.home)
        if failure := self._uv("venv", "--no-project", "--python", str(base or self.version), home):
            raise ToolchainError(
                f"{self.toolchain.title} needs Python {self.version}, and uv could not provide it: "
                f"{failure} Put python{self.version} on PATH, or run `pyenv install "
                f"{self.version}` or `conda create -n py python={self.version}`, then try again."
            )

    def _uv(self, *arguments: str) -> str | None:
        """Run uv, showing its steps. Returns what went wrong, if anything."""
        from uv import find_uv_bin

        lines: list[str] = []
        with (
            self.log.open("a") as log,
            subprocess.Popen(
                [find_uv_bin(), "--color", "never", *arguments],
                cwd=self.toolchain.pins.parent,  # uv splits the path of a list at spaces.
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
