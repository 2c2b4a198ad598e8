"""All that differs between vendors, so that no other code asks which one it has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import onnx_ir as ir

from ..report.compilation import Interface
from ..rewrite.target import Target
from .estimate import Estimate
from .names import Origins
from .staging import Staged
from .toolchain import Toolchain

# Runs a command in the vendor's environment, and raises SubprocessError if it fails.
Shell = Callable[[list[str]], None]
# How scales reach a compiler: as a graph's Q/DQ pairs, or as a table beside a float model.
Handover = Literal["pairs", "table"]


class LoggedError(NamedTuple):
    """What a log says went wrong. `where` tells apart faults that are worded alike."""

    what: str
    where: str = ""


class CRuntime(NamedTuple):
    """What a bundle's C runner needs for one chip."""

    files: Sequence[Path]  # They define `npu_vendor`, as bundle/c/runtime.h describes it.
    library: str  # The vendor's, which is loaded on the board.


class LayerTime(NamedTuple):
    """What one layer took on a board."""

    name: str
    op: str
    place: str  # Such as NPU or CPU.
    microseconds: float


class CannotCombine(Exception):
    """Why one compiled file cannot serve several sizes."""


class Backend(Toolchain, ABC):
    """A vendor's toolchain: how to get it, what to give it, and how to read what it says.

    Beside the subclass's file lie `build.py`, which builds a folder under the vendor's Python
    without npuopt, `pins.txt` if npuopt can install the toolchain, and `runtime.py`, which ends
    a bundle's runner.
    """

    def ways_to_quantise(self, graph: ir.Graph) -> Sequence[Handover]:
        """How to hand it the scales of this float graph. The next is tried if a build fails."""
        return ["pairs" if self.takes_quantised_graph else "table"]

    @abstractmethod
    def stage(self, staged: Staged, folder: Path) -> Mapping[str, object]:
        """Write what `build.py` reads besides model.onnx. Returns more entries for build.json."""

    def read_estimate(self, log: str, folder: Path, origins: Origins) -> Estimate | None:
        """The cost of the model that was just built in `folder`."""
        return None

    def read_interface(self, log: str, artifact: Path, staged: Staged) -> Interface | None:
        """The inputs and outputs of the file that was just built."""
        return None

    def combine(self, builds: Sequence[tuple[Path, Path]], file: Path, run: Shell) -> Path | None:
        """Write one `file` for several sizes' compiled files, each given with its build folder.

        Returns a new build folder, if the file comes from one. Raises CannotCombine.
        """
        raise CannotCombine(f"{self.title} cannot put several in one")

    def c_runtime(self, target: Target) -> CRuntime | None:
        """None if its bundles have no C runner."""
        return None

    def read_layer_times(self, table: str) -> list[LayerTime]:
        """From the table that its runtime prints, which a bundle's benchmark saves."""
        return []

    def read_crash(self, log: str) -> LoggedError | None:
        """Why a build failed, where the vendor has a way of its own to say so."""
        return None

    def logged_error(self, log: str) -> LoggedError | None:
        """An error that the toolchain logs and then carries on from, which fails the build."""
        return None
