"""What the samples say of inputs whose sizes the model leaves open."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..irgraph.query import Shape
from . import arrays, sample_files
from .recordings import Recordings, is_recording
from .samples import Media, listing_errors
from .sentences import Sentences

OpenShape = Sequence[int | None]


class FirstSample:
    """Looks at --data before the model's shapes are settled, and reads no more than it must."""

    def __init__(self, data: Sequence[Path] | Mapping[str, Any], media: Media) -> None:
        """`data` is the paths, or the first sample itself."""
        self._data, self._media = data, media

    def _rows(self, names: Sequence[str]) -> list[sample_files.Row]:
        assert not isinstance(self._data, Mapping)
        has_text = self._media.tokenizer is not None
        with listing_errors(self._data[0]):
            return [row for x in self._data for row in sample_files.find(x, names, [], has_text)]

    @cached_property
    def _sentences(self) -> Sentences | None:
        return Sentences(self._media.tokenizer) if self._media.tokenizer else None

    def holds(self, names: Sequence[str]) -> bool:
        """Whether it has an array or a file of its own for each of these inputs."""
        if isinstance(self._data, Mapping):
            return set(names) <= set(self._data)
        try:
            row = self._rows(names)[0]
        except InputError:  # They are read again, for the inputs that they are meant for.
            return False
        with listing_errors(row[0]):
            return bool(row[1:]) or arrays.has_arrays_for(row[0], names)

    def filled(
        self, name: str, sizes: OpenShape, names: Sequence[str], *, is_step: bool
    ) -> Shape | None:
        """`sizes` with the open ones as the samples have them. `names` are all that they feed."""
        if isinstance(self._data, Mapping):
            return _filled(sizes, np.shape(self._data[name])) if name in self._data else None
        rows = self._rows(names)
        files = [row[names.index(name) if row[1:] else 0] for row in rows]
        if not files[0].is_file():
            return None
        with listing_errors(files[0]):
            stored = arrays.stored_shape(files[0], name, names if len(rows[0]) == 1 else [name])
            if stored is not None:
                return _filled(sizes, stored)
            if sizes.count(None) > 1 or is_step:
                return None  # How much a model takes at each step is not for its samples to say.
            if recordings := list(filter(is_recording, files)):
                length = Recordings(self._media.sample_rate, None).fitting_length(recordings)
            elif self._sentences and (texts := list(filter(sample_files.is_prose, files))):
                length = self._sentences.fitting_length(texts)
            else:
                return None
        return tuple(size or length for size in sizes)


def _filled(sizes: OpenShape, stored: Shape) -> Shape | None:
    """The stored array may lack the batch, or stack samples on it or on an axis before it."""
    wanted = sizes[len(stored) < len(sizes) :]
    if not 0 <= len(stored) - len(wanted) <= 1 or 0 in stored:
        return None
    found = (*sizes[: len(sizes) - len(wanted)], *stored[len(stored) - len(wanted) :])
    if any(size not in (None, other) for size, other in zip(sizes[1:], found[1:])):
        return None
    return tuple(size or other or 1 for size, other in zip(sizes, found))
