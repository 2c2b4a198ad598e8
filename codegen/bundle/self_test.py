"""The runner's self-test: whether this machine gives what the simulator gave."""

from __future__ import annotations

import json
import statistics
import time
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ...frontend.pixels import Frame, pixels_of
from .answers import answers_of, as_json
from .model import Model
from .sessions import BundleError, is_intact, read_arrays

# A board may round in its own way, but by no more than this many times what the simulator does.
_MARGIN = 3
_LEAST_CHANNEL = 32  # Elements. The error of a smaller slice is mostly chance.
_TIMED_RUNS, _TIMED_MS = 10, 1000
_DAMAGE = (BundleError, OSError, ValueError, zipfile.BadZipFile)


def excess(got: Any, stored: Any, exact: Any, tolerance: float, step: float) -> float:
    """The error over what is allowed, in the whole tensor or its worst channel. Above 1 fails.

    `stored` is the simulator's output, `exact` the float model's, and `step` an integer's worth.
    Each channel is judged alone, since a detector's boxes would drown its scores.
    """
    if got.shape != stored.shape:
        return np.inf
    counted = np.isfinite(stored) & np.isfinite(exact)
    got, stored, exact = (np.where(counted, x, 0).astype(float) for x in (got, stored, exact))
    axes = {1, got.ndim - 1} if got.ndim > 1 else set()
    worst, least = 0.0, 1e-3 * tolerance * np.abs(stored).max(initial=0)
    for axis in [None, *(x for x in axes if got.size >= _LEAST_CHANNEL * max(got.shape[x], 1))]:
        others = None if axis is None else tuple(set(range(got.ndim)) - {axis})
        error, rounding, scale = (
            np.sqrt(np.mean(np.square(x), others)) if x.size else np.zeros(())
            for x in (got - stored, exact - stored, stored)
        )
        allowed = _MARGIN * rounding + tolerance * scale + step / 2 + least + 1e-30
        worst = max(worst, np.where(np.isfinite(error), error / allowed, np.inf).max())
    return float(worst)


def _verdict(agrees: bool) -> str:
    return "agrees      " if agrees else "DIFFERS     "


def read_test_picture(path: Path) -> Frame:
    """Without Pillow, which a board that is given frames may not have."""
    _, sides, _, pixels = path.read_bytes().split(b"\n", 3)
    width, height = map(int, sides.split())
    return Frame(np.frombuffer(pixels, np.uint8).reshape(height, width, 3), "rgb")


def prepared_crc(picture: Frame, tensor: Any, how: Any) -> int:
    """The checksum of what a picture becomes for an input."""
    pixels = pixels_of(picture, tuple(tensor["shape"]), tensor["channel_axis"], how)
    return zlib.crc32(pixels.tobytes())


def stored_outputs(folder: Path, size: Any) -> dict[str, Any]:
    """What the parts give for their first samples in exact floats, which keep small scores."""
    known: dict[str, Any] = {}
    for part in size["parts"]:
        for sample in part["samples"][:1]:
            arrays = read_arrays(folder / sample)[-len(part["outputs"]) :]
            known.update(zip((tensor["name"] for tensor in part["outputs"]), arrays))
        copies = part.get("copies", {})
        known.update({name: known[x] for name, x in copies.items() if x in known})
    return known


def are_alike(a: Any, b: Any) -> bool:
    """Whether two pieces of JSON are equal, but for the last digits of numbers."""
    if isinstance(a, dict) and isinstance(b, dict):
        return set(a) == set(b) and all(are_alike(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(are_alike, a, b))
    if isinstance(a, (int, float)) and isinstance(b, (int, float)):
        return abs(a - b) <= 1e-3 + 1e-4 * abs(b)
    return bool(a == b)


def _test_preparation(model: Model, size: Any) -> bool:
    passed, expected = True, size["test"]["prepared"]
    for tensor in (x for x in size["inputs"] if x["name"] in expected):
        picture = read_test_picture(model.folder / model.manifest["test_picture"])
        agrees = prepared_crc(picture, tensor, model.manifest) == expected[tensor["name"]]
        print(f"{_verdict(agrees)}the preparation of {tensor['name']!r}")
        passed = passed and agrees
    return passed


def _test_decoder(model: Model, size: Any) -> bool:
    """On stored outputs. Scores that differ in the last bit may change places."""
    if not size["test"].get("answers"):
        return True
    lines = (model.folder / size["test"]["answers"]).read_bytes().splitlines()
    expected = [json.loads(line)[0] for line in lines]
    outputs = stored_outputs(model.folder, size)
    found = json.loads(as_json(answers_of(size["decoders"], outputs, size["test"]["threshold"])))
    agrees = len(found) == len(expected)
    agrees = agrees and all(any(are_alike(x, each) for each in expected) for x in found)
    print(f"{_verdict(agrees)}the decoder, on {len(found)} answers")
    return agrees


def _test_part(model: Model, part: Any) -> tuple[bool, float]:
    """Whether a part agrees, and its median time in milliseconds."""
    count, ends = len(part["inputs"]), len(part["outputs"])
    worst, culprit, inputs = 0.0, "", None
    for sample in part["samples"]:
        arrays = read_arrays(model.folder / sample)
        inputs, stored, exact = arrays[:count], arrays[count:][:ends], arrays[count + ends :]
        for tensor, *results in zip(part["outputs"], model.run_part(part, inputs), stored, exact):
            step = tensor.get("stored", {}).get("scale") or 0
            found = excess(*results, tolerance=part["tolerance"], step=step)  # type: ignore[misc]
            worst, culprit = max((worst, culprit), (found, tensor["name"]))
    if inputs is None:
        print(f"not tested  {part['file']}: onnxruntime gave no fixed result for it")
        return True, 0
    times: list[float] = []
    while model.on != "simulator" and len(times) < _TIMED_RUNS and sum(times) < _TIMED_MS:
        start = time.perf_counter()
        model.run_part(part, inputs)
        times.append(1000 * (time.perf_counter() - start))
    took = statistics.median(times or [0])
    print(
        f"{_verdict(worst <= 1)}{part['file']} against"
        f" {part['reference']}: {culprit!r} is off by {worst:.2g} times what rounding allows"
        + (f"; {took:.3g} ms" if times else "")
    )
    return worst <= 1, took


def self_test(model: Model) -> bool:
    """Check the files, the preparation, the decoder and each part. Prints what it finds."""
    passed = True
    for name in model.manifest["sha256"]:
        is_left_out = not (model.folder / name).parent.exists() and ".build/" in name
        if not (is_left_out or is_intact(model.folder, model.manifest, name)):
            print(f"CHANGED     {name} is missing, or is not the file that was checked")
            passed = False
    for size in model.manifest["sizes"]:
        for what, test in (("the preparation", _test_preparation), ("the decoder", _test_decoder)):
            try:
                passed = test(model, size) and passed
            except _DAMAGE as error:
                print(f"FAILS       {what}: {error}")
                passed = False
        total = 0.0
        for part in size["parts"]:
            try:
                agrees, took = _test_part(model, part)
            except _DAMAGE as error:
                print(f"FAILS       {part['file']}: {error}")
                agrees, took = False, 0
            passed, total = passed and agrees, total + took
        if total:
            print(f"{size['name']} takes {total:.3g} ms on {model.on}, summed over its parts")
    print(f"The self-test {'passed' if passed else 'FAILED'} on {model.on}.")
    return passed
