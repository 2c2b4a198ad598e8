"""Where each toolchain's Python environment is. Each has its own, since their pins conflict."""

from __future__ import annotations

import hashlib
import inspect
import json
import os
import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from .errors import ToolchainError
from .files import cache_folder

_MARKER = "npuopt-ready.json"
_MARKER_VERSION = 1


class Tool:
    """A program that runs in a Python environment of its own."""

    name: str
    title: str
    version: str = ""
    python: str | None = None  # The version that we install it on. None if it is in no registry.
    source = "its maker"  # Where to get one that is in no registry.
    download = "about 1 GB"
    elsewhere: str  # What to do on a machine that it has no release for.

    @property
    def folder(self) -> Path:
        """Where its script and its pins are."""
        return Path(inspect.getfile(type(self))).parent

    def finish_install(self, home: Path) -> None:
        """Mend the environment that the pins were just installed in."""


@dataclass(frozen=True)
class Environment:
    """The places where one tool can be."""

    tool: Tool

    @property
    def variable(self) -> str:
        """Names the Python of an environment that the user already has."""
        return "NPUOPT_{}_PYTHON".format(re.sub(r"\W", "_", self.tool.name).upper())

    @property
    def pins(self) -> Path:
        """The packages to install on this kind of machine. Without the file, it cannot be."""
        machine = platform.machine()
        return self.tool.folder / ("pins.txt" if machine == "x86_64" else f"pins-{machine}.txt")

    @property
    def home(self) -> Path:
        """The environment that `npuopt toolchain install` makes."""
        return cache_folder() / "toolchains" / f"{self.tool.name}-{self.tool.version}"

    @property
    def how_to_get(self) -> str:
        own = f"set {self.variable} to the Python of an environment that has it"
        if self.tool.python is None:
            return f"Get it from {self.tool.source}, and {own}."
        return f"Run `npuopt toolchain install {self.tool.name}`, or {own}."

    def _stamp(self) -> dict[str, object]:
        pins = [line for line in self.pins.read_text().splitlines() if "==" in line]
        digest = hashlib.sha256("\n".join(pins).encode()).hexdigest()
        return {"version": _MARKER_VERSION, "pins": digest}

    def mark_ready(self, ready: bool) -> None:
        """Record whether our environment passed its trial. Without the mark it is never used."""
        if ready:
            (self.home / _MARKER).write_text(json.dumps(self._stamp()))
        else:
            (self.home / _MARKER).unlink(missing_ok=True)

    def installed(self) -> Path | None:
        """The Python of our own environment, if it is complete and has today's pins."""
        python = self.home / "bin" / "python"
        try:
            ready = json.loads((self.home / _MARKER).read_text()) == self._stamp()
        except (OSError, ValueError):
            return None
        return python if ready and python.exists() else None

    def locate(self) -> Path | None:
        """The Python that runs the toolchain: the user's own if they named one, or else ours."""
        if not (given := os.environ.get(self.variable)):
            return self.installed()
        path = Path(given).expanduser()
        # Links stay unresolved: a virtual environment's Python links to one without its packages.
        found = shutil.which(str(path / "bin" / "python" if path.is_dir() else path))
        if found is None:
            raise ToolchainError(
                f"{self.variable} is {given!r}, which is not a program. Set it to the Python of "
                f"an environment that has {self.tool.title}, or unset it."
            )
        return Path(found).absolute()

    def require(self) -> Path:
        """Like `locate`, but a missing toolchain is an error that says how to get it."""
        if python := self.locate():
            return python
        raise ToolchainError(f"{self.tool.title} is not installed. {self.how_to_get}")

    def variables(self, python: Path) -> dict[str, str]:
        """The environment variables that the tool's programs run with."""
        environment = dict(os.environ)
        if python.is_relative_to(self.home):
            for name in ("PYTHONPATH", "PYTHONHOME", "TPUC_ROOT"):
                environment.pop(name, None)
        environment.pop("PYTHONSAFEPATH", None)
        path = os.pathsep.join([str(python.parent), *os.get_exec_path()])
        steady = {"PYTHONUNBUFFERED": "1", "PYTHONHASHSEED": "0", "LC_ALL": "C.UTF-8"}
        return environment | steady | {"PATH": path}
