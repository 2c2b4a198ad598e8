"""What a bundle's self-test expects of the preparation and of the decoders."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .answers import answers_of, as_json
from .probes import made_up_picture
from .self_test import prepared_crc, stored_outputs

_MOST_BOXES = 20
_LEAST_SCORE = 1e-12


def _test_threshold(answers: list[dict[str, Any]]) -> float:
    """A made-up picture holds no object, so this is low enough for some boxes to pass.

    It lies in a clear gap between two scores, where no rounding moves a box across it.
    """
    scores = sorted((x["score"] for x in answers if "box" in x and "score" in x), reverse=True)
    pairs = itertools.pairwise([*scores, 0.0][: _MOST_BOXES + 1])
    return min((min((a + b) / 2, 1) for a, b in pairs if a > 1.001 * b), default=_LEAST_SCORE)


def expectations(folder: Path, size: Mapping[str, Any], how: Mapping[str, Any]) -> dict[str, Any]:
    """The manifest's entry. The expected answers go in a file, one on each line."""
    pictures = [tensor for tensor in size["inputs"] if tensor["channel_axis"] is not None]
    entry: dict[str, Any] = {
        "prepared": {x["name"]: prepared_crc(made_up_picture(), x, how) for x in pictures}
    }
    outputs, decoders = stored_outputs(folder, size), size["decoders"]
    read = [outputs.get(name) for spec in decoders for name in spec["outputs"]]
    if read and all(x is not None and np.isfinite(x).all() for x in read):
        entry["threshold"] = _test_threshold(answers_of(decoders, outputs, _LEAST_SCORE))
        entry["answers"] = f"{size['name']}/answers.jsonl"
        lines = (as_json([x]) + "\n" for x in answers_of(decoders, outputs, entry["threshold"]))
        (folder / entry["answers"]).write_text("".join(lines), encoding="utf-8", newline="\n")
    return entry
