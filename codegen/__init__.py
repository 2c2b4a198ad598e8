"""The vendors' toolchains, each in a process and an environment of its own."""

from ..environments import Environment
from .backend import Backend
from .compiler import Build, Compiler
from .estimate import Estimate
from .folder import write_build_folder
from .request import Request

__all__ = [
    "Backend",
    "Build",
    "Compiler",
    "Environment",
    "Estimate",
    "Request",
    "write_build_folder",
]
