"""Finding a model's tasks: the user's word first, then the graph and its metadata, then values."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import InputError, unknown_name
from .base import Task
from .boxes import Boxes
from .classes import Classes
from .clues import Clues
from .custom import Custom, Scorer, UserTask
from .decoding import Decoding
from .embeddings import Embeddings
from .general import General
from .heatmaps import Heatmaps
from .hidden import Hidden
from .identities import Identities
from .judge import Tasks, rows_of
from .masks import Masks
from .multilabel import MultiLabel
from .pictures import Pictures
from .points import Points
from .simcc import SimCC
from .text import Text
from .tokens import Tokens
from .values import Values

# Each is offered the outputs that those before it left, so the more particular come first.
_KINDS = (
    *(Boxes, SimCC, Text, Decoding, Tokens, Hidden, Heatmaps, Masks, Points),
    *(Identities, Embeddings, Classes, Pictures, MultiLabel),
)
_BY_NAME: dict[str, Sequence[type[Task]]] = {kind.name: [kind] for kind in _KINDS}
_BY_NAME |= {"heatmaps": [SimCC, Heatmaps], "pixels": [Masks, Tokens], General.name: []}
NAMES = tuple(sorted(_BY_NAME))

_MOST_LOOKED_AT = 16
_MOST_NUMBERS = 1 << 24  # Of the samples that are looked at together.


def require_task(wanted: str | Scorer | None) -> None:
    """Refuse a mistyped name."""
    if isinstance(wanted, str) and wanted not in NAMES:
        raise unknown_name("task", wanted, NAMES)


def recognise(
    model: ir.Model,
    reference: Iterable[Mapping[str, Any]],
    wanted: str | Scorer | None = None,
    *,
    made_up: bool = False,
    plugins: Sequence[UserTask] = (),
    state: Collection[str] = (),
) -> Tasks:
    """Tasks that claim every output. `reference` has each sample's float outputs, and its inputs.

    They show what varies between samples, so give all that there are. Of inputs that were
    `made_up`, only the size of the outputs is believed. Outputs that are `state` hold no answers.
    """
    require_task(wanted)
    stream = iter(reference)
    first = next(stream)
    names = [str(value.name) for value in model.graph.outputs]
    numbers = sum(x.size for name, x in rows_of(first, 1)[0].items() if name in names)
    more = min(_MOST_LOOKED_AT, max(_MOST_NUMBERS // max(numbers, 1), 2)) - 1
    looked_at = [first, *itertools.islice(stream, more)]
    batch = _batch(Clues(model, rows_of(first, 1), names, made_up))
    rows = [row for sample in looked_at for row in rows_of(sample, batch)]
    clues = Clues(model, rows, list(dict.fromkeys(names)), made_up)
    floats = [name for name in clues.free if rows[0][name].dtype.kind == "f"]
    general = {name: (General if name in floats else Values)(name, clues) for name in clues.free}
    with np.errstate(all="ignore"):
        unread = [x for x in floats if x in state] if set(clues.free) - set(state) else []
        clues.free = [name for name in clues.free if name not in unread]
        found = list(_find(clues, wanted, plugins))
        for task in (*found, *general.values()):
            task.open_outputs = clues.open_outputs
        tasks = Tasks(found, general, batch, made_up)
        for sample in itertools.chain(looked_at, stream):
            tasks.see(sample)
    return tasks


def _batch(clues: Clues) -> int:
    """The size of an axis that the first input and every output begin with, or else 1."""
    shape = next(map(clues.input_shape, clues.model.graph.inputs), ())
    if len(shape) not in (2, 4):  # A sequence may have its steps first.
        return 1
    outputs = [clues.samples[0][name].shape[:1] for name in clues.free]
    return max(shape[0], 1) if set(outputs) == {(shape[0],)} else 1


def _find(clues: Clues, wanted: str | Scorer | None, own: Sequence[UserTask]) -> Iterator[Task]:
    def claim(tasks: Iterable[Task]) -> Iterator[Task]:
        for task in tasks:
            clues.free = [name for name in clues.free if name not in task.outputs]
            yield task

    if callable(wanted):
        own = [wanted if isinstance(wanted, UserTask) else UserTask(wanted), *own]
    yield from claim(Custom(each, clues) for each in dict.fromkeys(own))
    if isinstance(wanted, str) and _BY_NAME[wanted]:
        # Outputs that plainly have the task come first, so that the word does not spread to others.
        for clues.asked in (False, True):
            found = [x for kind in _BY_NAME[wanted] for x in claim(kind.find(clues))]
            if found:
                break
        if not found:
            raise InputError(
                f"The outputs have no layout that --task {wanted} can read. Choose --task signal,"
                " or write a task of your own for --plugin."
            )
        for task in found:
            task.by = task.by or "--task"
        clues.asked = False
        yield from found
    for kind in () if wanted == General.name else _KINDS:
        yield from claim(kind.find(clues))
