"""The decoders that a bundle ships: those that measured the model, with the user's names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...frontend.sample_files import text_of
from ...irgraph.query import shape
from ...tasks import Tasks
from ..job import Job
from ..settings import Settings

Spec = dict[str, Any]


def shipped_decoders(job: Job, tasks: Tasks, asked: Settings) -> list[Spec]:
    """Names that do not fit the model are refused here, before the long steps."""
    decoders = list(tasks.decoders)
    names_file = asked.build.class_names if asked.build else None
    if names_file is None:
        return decoders
    path, counts = Path(names_file), [_class_count(job, spec) for spec in decoders]
    if not any(x != 0 for x in counts):
        raise InputError("The model's answers have no classes to name. Leave out --class-names.")
    text = text_of(path) if path.is_file() else None
    if text is None:
        raise InputError(f"{path} is no text file. --class-names takes one with a name a line.")
    lines = [line.rstrip("\r") for line in text.removeprefix("\ufeff").split("\n")]
    found = [_names(lines, spec, count) for spec, count in zip(decoders, counts)]
    if not any(found):
        has = " or ".join(str(count) for count in counts if count)
        raise InputError(
            f"{path} has {sum(map(bool, lines))} names, and the model has {has} classes. Give one"
            " name on each line, in the model's order."
        )
    return [spec | {"names": names} if names else spec for spec, names in zip(decoders, found)]


def _class_count(job: Job, spec: Spec) -> int | None:
    """None if the model gives classes as numbers, so that their count is unknown."""
    if spec["task"] == "classes":
        outputs = job.original.model.graph.outputs
        return math.prod(shape(next(x for x in outputs if x.name == spec["outputs"][0])))
    if spec["task"] == "boxes":
        level, has_background = spec["levels"][0], spec["background"] is not None
        return None if "class" in level else int(level["scores"]["width"] - has_background)
    if spec["task"] == "masks" and spec["scores"]["width"] == 1:
        return None if spec["threshold"] is None else 2
    return int(spec["scores"]["width"]) if spec["task"] in ("masks", "text") else 0


def _names(lines: Sequence[str], spec: Spec, count: int | None) -> list[str] | None:
    if spec["task"] != "text":
        names = [line.strip() for line in lines if line.strip()]
        return names if count in (None, len(names)) else None
    # An alphabet may have a space, and leaves out the blank. PaddleOCR's leaves out the space too.
    letters, blank = [line for line in lines if line], spec["blank"]
    if len(letters) + 2 == count:
        letters.append(" ")
    if len(letters) + 1 == count:
        letters.insert(blank, "")
    return letters if len(letters) == count else None
