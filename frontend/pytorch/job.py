"""What the parent asks of the process that runs torch, and what it gets back."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..sniff import FileInfo


@dataclass(frozen=True)
class TorchOptions:
    input_shapes: Sequence[tuple[str | None, tuple[int, ...]]] = ()
    trust_pickle: bool = False
    source: Path | None = None
    factory: str | None = None
    # The user's shell-quoted command line. A refusal repeats it with the flags that would work.
    command: str = ""


@dataclass(frozen=True)
class Conversion:
    onnx_path: Path
    notes: list[str]
    # The largest difference from PyTorch's own result, relative to the output's largest value.
    error: float


@dataclass(frozen=True)
class ExportJob:
    path: Path
    info: FileInfo
    options: TorchOptions
    folder: Path
    notes: list[str] = field(default_factory=list)

    def retry(self, *flags: str) -> str:
        """The end of a refusal: the command to run instead."""
        if not self.options.command:
            return f"Add: {' '.join(flags)}"
        return f"Run:\n  {self.options.command} {' '.join(flags)}"


def brief(error: BaseException) -> str:
    """An exception in one line. TorchScript puts the cause last, after a traceback of its own."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    line = lines[-1] if "TorchScript" in lines[0] else " ".join(lines[:3])
    line = re.sub(r", scope: [^`]*", "", line)  # The exporter's account of where a node came from.
    return line[:400].rstrip(".")
