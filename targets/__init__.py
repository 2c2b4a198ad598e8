"""The vendors. Each is a folder here, found by itself, with its `TARGETS` and its `BACKENDS`."""

from __future__ import annotations

import importlib
import pkgutil
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from ..codegen import Backend, Compiler, Environment
from ..errors import InputError, unknown_name
from ..rewrite.target import Target

_VENDORS = [importlib.import_module(f".{x.name}", __name__) for x in pkgutil.iter_modules(__path__)]
BUILT_IN: tuple[Target, ...] = tuple(each for vendor in _VENDORS for each in vendor.TARGETS)
BACKENDS: tuple[Backend, ...] = tuple(each for vendor in _VENDORS for each in vendor.BACKENDS)


def get_target(name: str | Target, extra: Iterable[Target] = ()) -> Target:
    """The target of this name, in any letter case."""
    if isinstance(name, Target):
        return name
    known = {target.name.lower(): target for target in (*BUILT_IN, *extra)}
    key = unicodedata.normalize("NFKC", name).strip().lower()
    found = known.get(key)
    if found is None:
        raise unknown_name("target", key, known)
    return found


def get_backend(name: str, extra: Iterable[Backend] = ()) -> Backend:
    """The backend of this name, in any letter case."""
    known = {backend.name.lower(): backend for backend in (*BACKENDS, *extra)}
    if not name:
        raise InputError("The target names no toolchain, so it cannot be compiled for. Name one.")
    if name.lower() not in known:
        raise unknown_name("toolchain", name, known)
    return known[name.lower()]


def locate(name: str) -> Path | None:
    """The Python that runs a built-in toolchain, if there is one."""
    return Environment(get_backend(name)).locate()


def compiler_for(chip: str | Target) -> Compiler:
    """A built-in toolchain's compiler for this chip."""
    target = get_target(chip)
    return Compiler(target, get_backend(target.toolchain))
