"""The file that a runner's --benchmark saves on a board, as npuopt reads it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import InputError
from .benchmark import BENCHMARK_STEPS, BENCHMARK_VERSION

_NEEDED: dict[str, Any] = dict.fromkeys(("runner", "on", "chip", "size"), str)
_NEEDED |= {"frames": int, "frames_per_second": float}
_OPTIONAL: dict[str, Any] = dict.fromkeys(("runtime", "governor", "frame", "layer_table"), str)
_OPTIONAL |= dict.fromkeys(("megahertz", "estimate_ms", "pool_frames_per_second"), float)
_OPTIONAL["contexts"] = int


@dataclass(frozen=True)
class Measured:
    """Times are in milliseconds. What a runner could not tell is None."""

    runner: str
    on: str  # "board", or what stood in for one.
    chip: str
    size: str
    runtime: str | None
    megahertz: float | None
    governor: str | None
    frame: str | None
    frames: int
    estimate_ms: float | None  # npuopt's, for the NPU's work.
    steps: dict[str, tuple[float, float]]  # The median and the mean of each.
    frames_per_second: float
    contexts: int | None
    pool_frames_per_second: float | None
    layer_table: str | None  # As the runtime prints it.


def read_measured(path: Path) -> Measured:
    """Raises InputError for any other file."""
    try:
        found = json.loads(path.read_bytes())
        if found["version"] != BENCHMARK_VERSION and "runner" in found:
            raise InputError(f"{path} is of version {found['version']}. Use a newer npuopt.")
        facts = {key: kind(found[key]) for key, kind in _NEEDED.items()}
        facts |= {k: None if found[k] is None else kind(found[k]) for k, kind in _OPTIONAL.items()}
        steps = {name: found["steps"][name] for name in BENCHMARK_STEPS}
        times = {name: (float(x["median_ms"]), float(x["mean_ms"])) for name, x in steps.items()}
        return Measured(steps=times, **facts)
    except (ValueError, LookupError, TypeError):
        raise InputError(
            f"{path} is no benchmark. Make one on the board, with a bundle's `c/run --benchmark`."
        ) from None
