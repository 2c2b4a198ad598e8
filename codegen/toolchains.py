"""The vendor toolchains, and where each one's Python environment is."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..errors import ToolchainError, unknown_name

_MARKER = "npuopt-ready.json"
_MARKER_VERSION = 1


@dataclass(frozen=True)
class Toolchain:
    """A vendor's compiler. Each lives in an environment of its own, since their pins conflict."""

    name: str
    title: str
    version: str
    variable: str  # Names the Python of an environment that the user already has.
    suffix: str
    python: str | None  # The version that we install it on; None if it is in no registry.

    @property
    def pins(self) -> Path:
        return Path(__file__).with_name(f"pins-{self.name}.txt")

    @property
    def script(self) -> Path:
        """The build script: we run this very file, and users get a copy."""
        return Path(__file__).parent / "workers" / f"build_{self.name.replace('-', '_')}.py"

    @property
    def home(self) -> Path:
        """The environment that `npuopt toolchain install` makes."""
        return cache_folder() / "toolchains" / f"{self.name}-{self.version}"

    @property
    def how_to_get(self) -> str:
        own = f"set {self.variable} to the Python of an environment that has it"
        if self.python is None:
            return f"Get it from github.com/rockchip-linux/rknn-toolkit, and {own}."
        return f"Run `npuopt toolchain install {self.name}`, or {own}."


TOOLCHAINS = {
    toolchain.name: toolchain
    for toolchain in (
        Toolchain("rknn1", "RKNN-Toolkit", "1.x", "NPUOPT_RKNN1_PYTHON", ".rknn", None),
        Toolchain("rknn2", "RKNN-Toolkit2", "2.5.0", "NPUOPT_RKNN2_PYTHON", ".rknn", "3.10"),
        Toolchain("tpu-mlir", "TPU-MLIR", "1.30.2", "NPUOPT_TPU_MLIR_PYTHON", ".bmodel", "3.10"),
    )
}


def get_toolchain(name: str) -> Toolchain:
    if name.lower() not in TOOLCHAINS:
        raise unknown_name("toolchain", name, TOOLCHAINS)
    return TOOLCHAINS[name.lower()]


def cache_folder() -> Path:
    if chosen := os.environ.get("NPUOPT_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "npuopt"


def _stamp(toolchain: Toolchain) -> dict[str, object]:
    pins = [line for line in toolchain.pins.read_text().splitlines() if "==" in line]
    digest = hashlib.sha256("\n".join(pins).encode()).hexdigest()
    return {"version": _MARKER_VERSION, "pins": digest}


def mark_ready(toolchain: Toolchain, ready: bool) -> None:
    """Record whether the environment passed its trial. Without the mark it is never used."""
    marker = toolchain.home / _MARKER
    if ready:
        marker.write_text(json.dumps(_stamp(toolchain)))
    else:
        marker.unlink(missing_ok=True)


def installed_python(toolchain: Toolchain) -> Path | None:
    """The Python of our own environment, if it is complete and has today's pins."""
    python = toolchain.home / "bin" / "python"
    try:
        ready = json.loads((toolchain.home / _MARKER).read_text()) == _stamp(toolchain)
    except (OSError, ValueError):
        return None
    return python if ready and python.exists() else None


def _users_python(toolchain: Toolchain, given: str) -> Path:
    path = Path(given).expanduser()
    # Links stay unresolved: a virtual environment's Python is a link to one without its packages.
    found = shutil.which(str(path / "bin" / "python" if path.is_dir() else path))
    if found is None:
        raise ToolchainError(
            f"{toolchain.variable} is {given!r}, which is not a program. Set it to the Python of "
            f"an environment that has {toolchain.title}, or unset it."
        )
    return Path(found).absolute()


def locate(name: str) -> Path | None:
    """The Python that runs a toolchain: the user's own if they named one, else ours, else None."""
    toolchain = get_toolchain(name)
    if given := os.environ.get(toolchain.variable):
        return _users_python(toolchain, given)
    return installed_python(toolchain)


def require(name: str) -> Path:
    """Like `locate`, but a missing toolchain is an error that says how to get it."""
    python = locate(name)
    if python is None:
        toolchain = get_toolchain(name)
        raise ToolchainError(f"{toolchain.title} is not installed. {toolchain.how_to_get}")
    return python
