"""`npuopt toolchain install|list`."""

from __future__ import annotations

import argparse
import os
from functools import partial
from typing import TYPE_CHECKING

from ..errors import InputError, ToolchainError

if TYPE_CHECKING:
    from ..codegen import Environment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["install", "list"])
    parser.add_argument(
        "names",
        nargs="*",
        metavar="TOOLCHAIN",
        help="rknn2 (Rockchip), tpu-mlir (Sophgo) or tflite (for .tflite files);"
        " a chip's name stands for its toolchain",
    )
    parser.add_argument("--force", action="store_true", help="install again from nothing")


def run(args: argparse.Namespace) -> int:
    from ..codegen import Environment
    from ..driver.plugins import load_extensions
    from ..driver.toolchains import install_toolchain, tool_for
    from ..frontend.tflite import CONVERTER
    from ..targets import BACKENDS
    from .console import make_console, say

    added, console = load_extensions(args.plugins or ()), make_console()
    backends = list(dict.fromkeys(tool_for(name, added) for name in args.names))
    if args.action == "list":
        for backend in backends or (*BACKENDS, *added.backends, CONVERTER):
            say(console, f"{backend.name:<9} {backend.title}: {_state(Environment(backend))}")
        return 0
    if not backends:
        known = " or ".join(each.name for each in BACKENDS if each.python)
        raise InputError(f"Say which toolchain to install: {known}.")
    for backend in backends:
        place, show = Environment(backend), partial(say, console)
        with console.status("Working"):
            install_toolchain(
                backend.name, force=args.force, plugins=args.plugins or (), progress=show
            )
        show(f"{backend.title} {backend.version} is ready in {place.home}")
        if os.environ.get(place.variable):
            show(f"{place.variable} is set, and takes its place until you unset it.")
    return 0


def _state(place: Environment) -> str:
    try:
        python = place.locate()
    except ToolchainError as error:
        return str(error)
    if python is None:
        return f"not installed. {place.how_to_get}"
    if python.is_relative_to(place.home):
        return f"{place.tool.version} is installed in {place.home}"
    return f"{place.variable} names {python}"
