"""The runner's --benchmark. The C runner saves the same file, with the layers' times too."""

from __future__ import annotations

import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from ...frontend.pixels import Frame
from .model import Model
from .pool import Pool
from .self_test import read_test_picture

BENCHMARK_VERSION = 1
BENCHMARK_STEPS = ("prepare", "infer", "decode")
PLAIN = "plain"  # The folder of a second bundle, which was built without the speed passes.
_CAMERA = (1920, 1080)


def _made_up(model: Model, size: Any) -> dict[str, Any]:
    """For a picture, the test picture as a camera's frame, without colour. For the rest, zeros."""
    given: dict[str, Any] = {x["name"]: np.zeros(x["shape"], x["dtype"]) for x in size["inputs"]}
    for name in size["test"]["prepared"]:
        light = read_test_picture(model.folder / model.manifest["test_picture"]).pixels[..., 1]
        columns, rows = (np.arange(x) * own // x for x, own in zip(_CAMERA, light.shape[::-1]))
        chroma = np.full((_CAMERA[1] // 2, _CAMERA[0]), 128, np.uint8)
        given[name] = Frame(np.vstack([light[rows][:, columns], chroma]), "nv12")
    return {name: given[name] for name in model.input_names}


def _timed_steps(model: Model, given: dict[str, Any], size: int | None) -> Any:
    """Milliseconds."""
    model.reset()  # Or a cache would fill up.
    marks = [time.perf_counter()]
    chosen, raw = model.prepare(given, size)
    marks.append(time.perf_counter())
    known = model.compute(chosen, raw, chosen["decoded_parts"])
    marks.append(time.perf_counter())
    model.decoded(chosen, known, given)
    return 1000 * np.diff([*marks, time.perf_counter()])


def _devfreq(name: str) -> str | None:
    files = sorted(Path("/sys/class/devfreq").glob("*npu*/" + name))
    return files[0].read_text().strip() if files else None


def _pool_rate(pool: Pool, given: dict[str, Any], size: int | None, frames: int) -> float:
    def stream(count: int) -> None:
        list(pool.map(lambda model, _: _timed_steps(model, given, size), range(count)))

    stream(len(pool.models))
    start, count = time.perf_counter(), frames * len(pool.models)
    stream(count)
    return count / (time.perf_counter() - start)


def benchmark(
    model: Model, inputs: Any, size: int | None, frames: int, contexts: int | None, python: Any
) -> dict[str, Any]:
    """Time each step in one context, and then a pool. Without inputs it makes some up."""
    if inputs is None:
        size = size or 0
        inputs = _made_up(model, model.manifest["sizes"][size % len(model.manifest["sizes"])])
    given = model.opened(inputs)
    chosen = model.prepare(given, size)[0]
    times = np.array([_timed_steps(model, given, size) for _ in range(frames + 1)][1:])
    hertz = _devfreq("cur_freq")  # Now, since a governor lowers the clock of an idle NPU.
    picture = next((x for x in given.values() if not isinstance(x, np.ndarray)), None)
    kind = picture.format if isinstance(picture, Frame) else "rgb"
    estimates = [part.get("estimate_ms") for part in chosen["parts"] if part["on_npu"]]
    found = {
        "version": BENCHMARK_VERSION,
        "runner": "python",
        "on": model.on,
        "chip": model.manifest["chip"],
        "size": chosen["name"],
        "runtime": None,
        "megahertz": int(hertz) / 1e6 if hertz else None,
        "governor": _devfreq("governor"),
        "frame": None if picture is None else f"{picture.size[0]}x{picture.size[1]} {kind}",
        "frames": frames,
        "estimate_ms": sum(estimates) if all(estimates) else None,
        "steps": {
            name: {"median_ms": statistics.median(own), "mean_ms": statistics.mean(own)}
            for name, own in zip(BENCHMARK_STEPS, times.T.tolist())
        },
        "frames_per_second": 1000 * frames / float(times.sum()),
        "contexts": None,
        "pool_frames_per_second": None,
        "layer_table": None,
    }
    if not model.manifest["state"]:
        model.close()  # A small board has no memory for one context more.
        with Pool(model.folder, model.on, python, contexts) as pool:
            found["contexts"] = len(pool.models)
            found["pool_frames_per_second"] = _pool_rate(pool, given, size, frames)
    return found


def comparison(milliseconds: dict[str, float]) -> str:
    """Which of these builds to keep, by the median time of their inference."""
    fastest, second = sorted(milliseconds, key=milliseconds.__getitem__)[:2]
    times = f"{milliseconds[fastest]:.3g} ms, and {second} takes {milliseconds[second]:.3g}"
    return f"Keep {fastest}: its inference takes {times}."
