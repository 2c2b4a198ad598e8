"""What --mean and --std mean, on every back end: (x - mean) / std, in the model's channel order."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .images import channel_axis

Array = NDArray[Any]
Sample = Mapping[str, Array]

_GLANCE = 8  # Samples that show whether an input holds pixels.
_DARKEST_WHITE = 32


@dataclass(frozen=True)
class InputSpec:
    """One input of a model."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"{self.name!r} ({np.dtype(self.dtype)} {list(self.shape)})"

    @property
    def image_axis(self) -> int | None:
        """The axis of the channels, if this is a batch of images."""
        return channel_axis(self.shape) if len(self.shape) == 4 else None


def check_statistics(mean: Sequence[float], std: Sequence[float]) -> None:
    if not all(math.isfinite(number) for number in (*mean, *std)):
        raise InputError("--mean and --std take finite numbers.")
    if any(number <= 0 for number in std):
        raise InputError("--std must be above 0: inputs are divided by it.")
    if min(len(mean), len(std)) > 1 and len(mean) != len(std):
        raise InputError(
            f"--mean has {len(mean)} numbers and --std has {len(std)}. "
            "Give each one number, or one for each channel."
        )


@dataclass(frozen=True)
class Normalization:
    """One input's mean and std, shaped to broadcast against it."""

    mean: Array
    std: Array

    def apply(self, array: Array) -> Array:
        return np.asarray((array - self.mean) / self.std, array.dtype)

    def undo(self, array: Array) -> Array:
        return np.asarray(array * self.std + self.mean, array.dtype)


def _statistics_axis(spec: InputSpec, count: int) -> int:
    for axis in [spec.image_axis] if spec.image_axis else [1, len(spec.shape) - 1, 0]:
        if 0 <= axis < len(spec.shape) and spec.shape[axis] == count:
            return axis
    raise InputError(
        f"--mean or --std has {count} numbers, but the input {spec} has no {count} channels. "
        "Give one number, or one for each channel."
    )


def normalizations(
    inputs: Sequence[InputSpec], mean: Sequence[float], std: Sequence[float]
) -> dict[str, Normalization]:
    """The inputs that `mean` and `std` are for: the images, or every float input if none is one."""
    check_statistics(mean, std)
    count = max(len(mean), len(std))
    if count == 0:
        return {}
    floats = [spec for spec in inputs if np.dtype(spec.dtype).kind == "f"]
    if not floats:
        listed = ", ".join(map(str, inputs))
        raise InputError(
            f"--mean and --std need a float input, but the model has {listed}. Leave them out."
        )
    found = {}
    for spec in [spec for spec in floats if spec.image_axis] or floats:
        axis = _statistics_axis(spec, count) if count > 1 else None
        layout = [count if index == axis else 1 for index in range(len(spec.shape))]
        means, stds = (np.broadcast_to(v, count).reshape(layout) for v in (mean or [0], std or [1]))
        found[spec.name] = Normalization(means.astype(np.float32), stds.astype(np.float32))
    return found


def require_pixel_scale(
    inputs: Sequence[InputSpec],
    mean: Sequence[float],
    std: Sequence[float],
    samples: Sequence[Sample],
    *,
    has_pictures: bool,
) -> None:
    """Refuse a mean or std for values from 0 to 1, where the model will be fed 0 to 255."""
    unit_mean, unit_std = any(0 < x < 1 for x in mean), any(x < 1 for x in std)
    if not (unit_mean or unit_std):
        return
    by_input = normalizations(inputs, mean, std)
    specs = [spec for spec in inputs if spec.name in by_input]
    if not (has_pictures or any(takes_pixels(spec, samples) for spec in specs)):
        return
    if max(mean, default=0) > 1:  # Some tools take the factor that pixels are multiplied by.
        std = [1 / x if x < 0.05 else 255 * x if x < 1 else x for x in std]
    else:
        mean = [255 * x for x in mean]
        std = [1 / x if x < 0.05 else 255 * x if x <= 1 else x for x in std or [1]]
    flags = {"--mean": mean, "--std": std}
    wanted = [f"{flag} {','.join(f'{x:g}' for x in each)}" for flag, each in flags.items() if each]
    raise InputError(
        "--mean and --std do not suit pictures, which run from 0 to 255 and become"
        f" (x - mean) / std. You probably want {' '.join(wanted)}. If the board will feed values"
        " from 0 to 1, give such arrays with --data."
    )


def takes_pixels(spec: InputSpec, samples: Sequence[Sample]) -> bool:
    """Whether its samples run from 0 to 255. Without any, whether it has a picture's shape."""
    axis = channel_axis(spec.shape)
    if axis is None or not len(samples):
        return spec.image_axis is not None and spec.shape[spec.image_axis] == 3
    arrays = [sample[spec.name] for sample in samples[:_GLANCE]]
    low, high = min(x.min(initial=0) for x in arrays), max(x.max(initial=0) for x in arrays)
    return bool(low >= 0 and _DARKEST_WHITE <= high <= 255)


def normalize(sample: Sample, by_input: Mapping[str, Normalization]) -> dict[str, Array]:
    """What the ONNX model takes, given what the compiled one takes."""
    return {name: by_input[name].apply(x) if name in by_input else x for name, x in sample.items()}
