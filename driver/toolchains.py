"""`install_toolchain`, by a toolchain's name or a chip's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from ..codegen import Backend
from ..codegen.install import install
from ..errors import InputError
from ..targets import BUILT_IN, get_backend, get_target
from .options import PathLike
from .plugins import Extensions, load_extensions


def backend_for(name: str, added: Extensions) -> Backend:
    """The backend of this name, or that of the chip of this name."""
    try:
        name = get_target(name, added.targets).toolchain
    except InputError:
        name = name.replace("_", "-")
    return get_backend(name, added.backends)


def install_toolchain(
    name: str,
    *,
    force: bool = False,
    plugins: Sequence[PathLike] = (),
    progress: Callable[[str], None] = lambda step: None,
) -> Path:
    """Install a vendor's toolchain unless it is there already, and return its Python."""
    added = load_extensions(plugins)
    backend = backend_for(name, added)
    chips = [each for each in (*BUILT_IN, *added.targets) if each.toolchain == backend.name]
    if not chips:
        raise InputError(f"No target names {backend.name} as its toolchain. Define one.")
    return install(backend, chips[0], progress, force=force)
