"""The vendors' toolchains, each in a process and an environment of its own."""

from .compiler import Build, Compiler
from .estimate import Estimate, Layer
from .folder import write_build_folder
from .request import Request, check_request
from .toolchains import TOOLCHAINS, Toolchain, get_toolchain, locate

__all__ = [
    "TOOLCHAINS",
    "Build",
    "Compiler",
    "Estimate",
    "Layer",
    "Request",
    "Toolchain",
    "check_request",
    "get_toolchain",
    "locate",
    "write_build_folder",
]
