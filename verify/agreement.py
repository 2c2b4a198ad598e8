"""Whether a simulator's outputs agree with onnxruntime's, allowing for the chip's arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..irgraph.query import Array
from ..report.compilation import OutputCheck

AGREES, DIFFERS, NOT_CHECKED = "agrees", "differs", "not checked"

# Relative L2 errors. A real fault can be as small as 0.005.
LEAST_BOUND = {"fp32": 2e-4, "fp16": 2e-3, "bf16": 1.6e-2}
GREATEST_BOUND = 0.25  # Past this a result is of no use, even if rounding explains it.
# An error above this could be a real fault, and still hide behind the model's own rounding.
TELLING_BOUND = {"fp32": 0.01, "fp16": 0.05, "bf16": 0.1}
NOISE_MARGIN = 3
_CHANNEL_MARGIN = 10
_LEAST_CHANNEL = 32  # Elements. The error of a smaller slice is mostly chance.
_MASKED = -1e9


@dataclass(frozen=True)
class Pair:
    """Two results for the same samples, stacked, with what cannot be compared set to zero."""

    want: Array
    got: Array
    whole: bool

    @classmethod
    def of(cls, expected: Sequence[Array], actual: Sequence[Array]) -> Pair:
        """Stack results that all have one shape."""
        want, got = (np.stack(arrays).astype(np.float64) for arrays in (expected, actual))
        # An attention mask's -3.4e38 would drown every real number beside it.
        left_out = ~np.isfinite(want) | ((want <= _MASKED) & (got <= -np.finfo(np.float16).max))
        whole = expected[0].dtype.kind in "iub"
        return cls(np.where(left_out, 0, want), np.where(left_out, 0, got), whole)

    @property
    def error(self) -> float:
        """Relative L2; for whole numbers, the share that differ."""
        if self.whole:
            return float(np.mean(self.want != self.got))
        scale = np.linalg.norm(self.want) or np.sqrt(self.want.size)
        return float(np.linalg.norm(self.got - self.want) / scale)

    @property
    def cosine(self) -> float:
        """The lowest cosine similarity over the samples."""

        def of(want: Array, got: Array) -> float:
            sizes = np.linalg.norm(want) * np.linalg.norm(got)
            return float(np.vdot(want, got) / sizes if sizes else np.array_equal(want, got))

        return min(1.0, *map(of, self.want, self.got))

    def channels(self) -> Iterator[tuple[int, Array, Array]]:
        """For each axis that may hold channels: it, and both results with a row for each."""
        shape = self.want.shape[1:]
        for axis in sorted({1, len(shape) - 1}) if len(shape) > 1 and not self.whole else ():
            if shape[axis] > 1 and self.want.size >= _LEAST_CHANNEL * shape[axis]:
                want, got = (np.moveaxis(x, axis + 1, 0) for x in (self.want, self.got))
                yield axis, want.reshape(shape[axis], -1), got.reshape(shape[axis], -1)

    def worst_channel(self) -> tuple[float, str]:
        """One figure for a whole tensor is blind to YOLO's scores beside its boxes."""
        worst = (0.0, "")
        for axis, want, got in self.channels():
            sizes = np.linalg.norm(want, axis=1)
            if sizes.any():
                scales = np.maximum(sizes, np.quantile(sizes[sizes > 0], 0.5, method="lower"))
                errors = np.linalg.norm(got - want, axis=1) / scales
                worst = max(worst, (float(errors.max()), f"index {errors.argmax()} of axis {axis}"))
        return worst


def _beyond_measure(
    name: str, expected: Sequence[Array], actual: Sequence[Array]
) -> OutputCheck | None:
    """The verdict on outputs for which no error can be worked out."""
    for want, got in zip(expected, actual, strict=True):
        if want.shape != got.shape:
            shapes = f"its shape is {list(got.shape)}, not {list(want.shape)}"
            return OutputCheck(name, DIFFERS, detail=shapes)
    if not any(np.isfinite(want).any() for want in expected):
        return OutputCheck(name, NOT_CHECKED, detail="the original gives no numbers for it")
    if not all(np.isfinite(Pair.of([w], [g]).got).all() for w, g in zip(expected, actual)):
        return OutputCheck(name, DIFFERS, detail="it holds NaN or infinity; the original does not")
    return None


def distance(expected: Sequence[Array], actual: Sequence[Array]) -> Pair:
    """How far one output lies from another over some samples: see `error` and `cosine`."""
    if len({want.shape for want in expected}) == 1:
        return Pair.of(expected, actual)
    return Pair.of(*([np.concatenate([x.ravel() for x in xs])] for xs in (expected, actual)))


def judge_by_rounding(
    name: str,
    expected: Sequence[Array],
    actual: Sequence[Array],
    precision: str,
    rounded: Callable[[], Iterator[Sequence[Array]]],
) -> OutputCheck:
    """Judge a float build. `rounded` gives what the original makes with the chip's rounding.

    Those runs are slow, so they are asked for only while the error is above the bound.
    """
    if check := _beyond_measure(name, expected, actual):
        return check
    pair = distance(expected, actual)
    error, (channel_error, channel) = pair.error, pair.worst_channel()
    bound = 0.0 if pair.whole else LEAST_BOUND[precision]
    channel_bound = _CHANNEL_MARGIN * max(LEAST_BOUND["fp16"], LEAST_BOUND[precision])
    noise, runs = 0.0, rounded()
    while (error > bound or channel_error > channel_bound) and (run := next(runs, None)):
        if _beyond_measure(name, expected, run) is None:
            moved = distance(expected, run)
            noise = max(noise, moved.error)
            # A tie may go either way, even when that is all of a tiny output.
            bound = max(bound, noise * pair.whole, min(NOISE_MARGIN * noise, GREATEST_BOUND))
            channel_bound = max(channel_bound, _CHANNEL_MARGIN * moved.worst_channel()[0])

    check = OutputCheck(name, AGREES, error, bound, None if pair.whole else pair.cosine)
    if error > bound:
        what = "share of wrong values" if pair.whole else "relative error"
        detail = f"its {what} is {error:.2g}, over the bound of {bound:.2g}"
        if noise * NOISE_MARGIN > error:
            detail += f"; {precision.upper()} rounding alone does that to this model"
        return replace(check, verdict=DIFFERS, detail=detail)
    if channel_error > channel_bound:
        detail = f"{channel} has a relative error of {channel_error:.2g}, over {channel_bound:.2g}"
        return replace(check, verdict=DIFFERS, detail=detail)
    if error > TELLING_BOUND[precision]:
        detail = (
            f"on these inputs {precision.upper()} rounding alone moves it by {noise:.2g}, which"
            " would hide a fault. Give typical samples with --data"
        )
        return replace(check, verdict=NOT_CHECKED, detail=detail)
    return replace(check, bound=min(bound, TELLING_BOUND[precision]))


def judge_by_cosine(
    name: str, expected: Sequence[Array], actual: Sequence[Array], least: float
) -> OutputCheck:
    """Judge a quantised build."""
    if check := _beyond_measure(name, expected, actual):
        return check
    pair = distance(expected, actual)
    if pair.whole:
        if pair.error == 0:
            return OutputCheck(name, AGREES, 0.0)
        detail = f"{pair.error:.0%} of its whole numbers differ, which a cosine cannot judge"
        return OutputCheck(name, NOT_CHECKED, pair.error, detail=detail)
    check = OutputCheck(name, AGREES, pair.error, None, cosine := pair.cosine)
    if cosine < least:
        detail = f"its cosine similarity is {cosine:.4f}, under {least:g}"
        return replace(check, verdict=DIFFERS, detail=detail)
    for axis, want, got in pair.channels():
        lost = int(np.sum((np.ptp(got, axis=1) == 0) & (np.ptp(want, axis=1) > 0)))
        if lost * 10 >= len(want):
            detail = f"one INT8 scale flattens {lost} of its {len(want)} channels (axis {axis})"
            return replace(check, detail=detail + " to constants, which the cosine does not show")
    return check
