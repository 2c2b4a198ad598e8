"""Made-up inputs for a bundle's self-test. A bundle is handed on, so it holds no user's sample."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from ...frontend.normalization import Array, Sample
from ...frontend.pixels import Frame

TEST_PICTURE = "test.ppm"
_WIDTH, _HEIGHT = 403, 301  # Odd, and no simple multiple of an input's size.
_MOST_SAMPLES = 16


@cache
def made_up_picture() -> Frame:
    """Shapes of all sizes on a gradient, with grain, so that any change of resizing shows."""
    random = np.random.default_rng(0)
    y, x = np.mgrid[:_HEIGHT, :_WIDTH]
    pixels = np.dstack([40 + 170 * x // _WIDTH, 60 + 130 * y // _HEIGHT, 200 - (x + y) // 5])
    for number, radius in enumerate(range(90, 4, -3)):
        across, down = abs(x - random.integers(_WIDTH)), abs(y - random.integers(_HEIGHT))
        distance = np.hypot(across, down) if number % 2 else np.maximum(across, 2 * down)
        pixels[distance < radius] = random.integers(0, 256, 3)
    grain = random.integers(-6, 7, pixels.shape)
    return Frame((pixels + grain).clip(0, 255).astype(np.uint8), "rgb")


def write_test_picture(folder: Path) -> None:
    header = f"P6\n{_WIDTH} {_HEIGHT}\n255\n".encode()
    (folder / TEST_PICTURE).write_bytes(header + made_up_picture().pixels.tobytes())


def some_of(samples: Sequence[Sample], name: str) -> Array:
    """The first few samples' values for one input, stacked."""
    return np.stack([sample[name] for sample in itertools.islice(samples, _MOST_SAMPLES)])


def noise_like(stacked: Array) -> Array:
    """One input with the samples' mean, spread and range, which tells nothing else of them."""
    finite = stacked[np.isfinite(stacked)].astype(float)
    noise = np.random.default_rng(0).normal(size=stacked.shape[1:])
    if finite.size and finite.std():
        noise = (finite.mean() + finite.std() * noise).clip(finite.min(), finite.max())
    return np.asarray(noise, stacked.dtype)
