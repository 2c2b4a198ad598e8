"""Hidden states: a vector at each step of a sequence, which later layers or a pooling read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..irgraph.query import Array
from .base import ASKED, Task, real_steps
from .clues import Clues, Outputs, long_axes, named
from .decoding import TOKEN_ERRORS
from .embeddings import Embeddings, Moved, _decode_direction

_LEAST_WIDTH = 32
_CACHE = r"present|past|cache|key_values"
_SPEECH = r"input_features|input_values|audio|speech|mel|wav"


class Hidden(Embeddings):
    """The pooled vector's neighbours, or the steps' own noise if that is more. Not of padding.

    A sentence is the mean of its real tokens, and a picture is its class token.
    """

    name, measure = "hidden", "the neighbours"

    def __init__(self, output: str, by: str, mask: str | None, has_class_token: bool) -> None:
        super().__init__(output, by)
        self.decoder, self.mask, self.has_class_token = None, mask, has_class_token
        self.is_cache = named(output, _CACHE)
        self.moments: list[Array] = []

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        for name, stack in clues.stacks():
            sizes = long_axes(stack)
            is_sequence = len(sizes) == 2 and stack.shape[-1] >= _LEAST_WIDTH
            is_cache = named(name, _CACHE) and clues.takes_tokens and len(sizes) > 1
            if clues.asked and len(sizes) > 1:
                by = ASKED
            elif is_cache or (is_sequence and named(name, "hidden|token_emb|encoder_out")):
                by = "its name"
            elif is_sequence and clues.ends_in(name, "LayerNormalization", "RMSNormalization"):
                by = "its last norm"
            else:
                continue
            mask = clues.mask_of(sizes[0]) if len(sizes) == 2 else None
            task = cls(name, by, mask, clues.picture is not None and sizes[0] % 2 == 1)
            if clues.takes(_SPEECH):  # On whisper-tiny, a point is about one token error in 100.
                task.limit = TOKEN_ERRORS
            yield task

    def _steps(self, reference: Outputs, outputs: Outputs) -> Array:
        states = outputs[self.outputs[0]].astype(np.float64)
        return states.reshape(-1, states.shape[-1])[real_steps(reference, self.mask)]

    def vector(self, reference: Outputs, outputs: Outputs) -> Array:
        steps = self._steps(reference, outputs)
        return _decode_direction(steps[0] if self.has_class_token else steps.mean(axis=0))

    def see(self, reference: Outputs) -> None:
        super().see(reference)
        steps = self._steps(reference, reference)
        self.moments.append(np.stack([steps.mean(axis=0), np.mean(steps**2, axis=0)]))

    @cached_property
    def variances(self) -> Array:
        """Of each column, so that a few loud ones cannot hide the rest."""
        means, squares = np.mean(self.moments, axis=0)
        variances = squares - means**2
        return np.asarray(np.maximum(variances, max(float(np.median(variances)), 1e-30)))

    def _steps_noise(self, reference: Outputs, other: Outputs) -> float:
        errors = self._steps(reference, other) - self._steps(reference, reference)
        return float(np.mean(errors**2 / self.variances))

    def tally(self, reference: Outputs, other: Outputs) -> Moved:
        pooled, noise = super().tally(reference, other), self._steps_noise(reference, other)
        if self.is_cache:  # Nothing pools it.
            return replace(pooled, noise=noise, neighbours=0)
        return replace(pooled, noise=max(noise, pooled.noise))

    def divergence(self, reference: Outputs, other: Outputs) -> float:
        pooled = 0 if self.is_cache else super().divergence(reference, other)
        return pooled + self._steps_noise(reference, other) / 8
