"""`install_toolchain`, by a toolchain's name or a chip's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ..codegen import Backend
from ..codegen.trial import try_toolchain
from ..environments import Tool
from ..errors import InputError
from ..frontend.tflite import CONVERTER, try_converter
from ..installer import install
from ..targets import BUILT_IN, get_backend, get_target
from .options import PathLike
from .plugins import Extensions, load_extensions


def tool_for(name: str, added: Extensions) -> Tool:
    """The converter or the backend of this name, or the backend of the chip of this name."""
    if name.lower() == CONVERTER.name:
        return CONVERTER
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
    """Install a vendor's toolchain or the TFLite converter, if need be, and return its Python."""
    added = load_extensions(plugins)
    backend = tool_for(name, added)
    if not isinstance(backend, Backend):
        return install(backend, lambda python, log: try_converter(python), progress, force=force)
    chips = [each for each in (*BUILT_IN, *added.targets) if each.toolchain == backend.name]
    if not chips:
        raise InputError(f"No target names {backend.name} as its toolchain. Define one.")
    return install(backend, partial(try_toolchain, backend, chips[0]), progress, force=force)
