"""The pictures on which the float and the INT8 answers differ most, for the HTML report."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...codegen.bundle.answers import answers_of, caption, draw
from ...frontend.pixels import Frame
from ...report.accuracy import Example, Shown
from ...tasks import Tasks
from ...verify.models import Results
from ..baseline import input_specs
from ..job import Job
from ..probing import picture_axis
from ..reading import preparation_of

Pair = tuple[Results, Results]

_MOST_SHOWN, _MOST_CAPTIONS = 4, 8
_LONGER_SIDE = 480


class Gallery:
    """Watches the samples while they are measured, and keeps the results of the worst."""

    def __init__(self, job: Job, tasks: Tasks) -> None:
        self._job, self._tasks = job, tasks
        self._decoders = [spec for spec in tasks.decoders if spec["task"] != "embeddings"]
        specs = input_specs(job.original.model.graph) if self._decoders else []
        axes = ((spec.name, picture_axis(job, spec)) for spec in specs)
        self._input = next(((name, axis) for name, axis in axes if axis is not None), None)
        self._worst: dict[int, tuple[float, Pair]] = {}

    def watching(self, indices: Sequence[int], pairs: Iterable[Pair]) -> Iterator[Pair]:
        """The same pairs. `indices` are those of their samples."""
        for index, pair in zip(indices, pairs):
            if self._input:
                self._worst[index] = self._tasks.divergence(*pair), pair
                ranked = sorted(self._worst.items(), key=lambda each: -each[1][0])
                self._worst = dict(ranked[:_MOST_SHOWN])
            yield pair

    def examples(self) -> list[Example]:
        """The worst first."""
        files = self._job.sample_files
        return [
            Example(
                files[index].name if len(files) == len(self._job.samples) else f"sample {index}",
                *(self._shown(index, outputs) for outputs in pair),
            )
            for index, (divergence, pair) in self._worst.items()
            if np.isfinite(divergence)
        ]

    def _picture(self, index: int) -> Any:
        """As the model sees it."""
        from PIL import Image

        assert self._input is not None
        name, axis = self._input
        pixels = np.moveaxis(self._job.samples[index][name], axis, -1)
        pixels = pixels.reshape(pixels.shape[-3:]).clip(0, 255).astype(np.uint8)
        if pixels.shape[-1] == 1:
            return Image.fromarray(pixels[..., 0])
        colours = Frame(pixels[..., :3], preparation_of(self._job.options).channel_order).colours(3)
        return Image.fromarray(np.ascontiguousarray(colours))

    def _shown(self, index: int, outputs: Results) -> Shown:
        picture, file = self._picture(index), io.BytesIO()
        scale = _LONGER_SIDE / max(picture.size)
        picture = picture.resize([max(1, round(scale * side)) for side in picture.size])
        answers = answers_of(
            self._decoders, outputs, mapping=(scale, 0, scale, 0), size=picture.size
        )
        draw(picture, [x for x in answers if {"box", "point"} & x.keys()]).save(
            file, "JPEG", quality=85
        )
        captions = [text for text in map(caption, answers) if text]
        more = [f"and {len(captions) - _MOST_CAPTIONS} more"] if captions[_MOST_CAPTIONS:] else []
        text = ", ".join([*captions[:_MOST_CAPTIONS], *more]) if answers else "nothing"
        return Shown(base64.b64encode(file.getvalue()).decode(), text)
