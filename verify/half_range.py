"""What FP16's range does to a model: numbers past 65,504, and those too small to keep digits."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ..irgraph.intervals import interval
from ..irgraph.query import Array, is_constant, is_op, readers, scalar
from .inputs import Sample
from .interpreter import Disturb
from .models import Runnable
from .noise import is_setting

_GREATEST = float(np.finfo(np.float16).max)
_STEP = 2.0**-24  # Between the numbers below the next.
_LEAST_NORMAL = 2.0**-14
_COARSE = 2.0**-17  # Below this a number has under 7 bits.
_FAINT = 2.0**-12
_MASK = 1e8  # Positive numbers this large stand for "left out", as any far below zero may.
_MOST_TRIED = 8
_USERS = ("Add", "Conv", "ConvTranspose", "Div", "Gather", "Gemm", "MatMul", "Mul", "Sub")


@dataclass
class Extent:
    """What the samples gave one tensor."""

    peak: float = 0.0  # The greatest finite magnitude, masks aside.
    is_signed: bool = False
    least: float = math.inf  # The least magnitude above 0, if a reader magnifies small numbers.


@dataclass
class Survey:
    """The extent of each tensor, and the samples that take one furthest out of range."""

    extents: dict[ir.Value, Extent] = field(default_factory=lambda: defaultdict(Extent))
    troubled: list[int] = field(default_factory=list)
    least_taken: float = _STEP  # By the chip's Log.

    @property
    def coarse(self) -> float:
        """The size below which a number that is magnified may do harm."""
        return max(_COARSE, self.least_taken)

    def overflowing(self) -> dict[ir.Value, float]:
        """With their peaks."""
        return {value: x.peak for value, x in self.extents.items() if x.peak > _GREATEST}

    def magnified(self) -> list[ir.Value]:
        """Those whose smallest numbers FP16 blurs, and a root, logarithm or division magnifies."""
        return [value for value, extent in self.extents.items() if extent.least < self.coarse]

    def faint(self) -> list[ir.Value]:
        """Those that are small throughout. A constant that is added is an epsilon, or no matter."""
        found = [value for value, extent in self.extents.items() if 0 < extent.peak < _FAINT]
        return [x for x in found if not (is_constant(x) and _is_only_added(x))]


def _is_only_added(value: ir.Value) -> bool:
    return all(is_op(x, "Add", "Sub") or value not in x.inputs[:2] for x in readers(value))


def _is_magnified(value: ir.Value) -> bool:
    def magnifies(node: ir.Node) -> bool:
        if is_op(node, "Pow"):
            return (scalar(node.inputs[1]) or 1) < 1
        return is_op(node, "Div", "Log", "Reciprocal", "Sqrt") and node.inputs[-1] is value

    return any(map(magnifies, readers(value)))


def _holds_numbers(value: ir.Value, data: Array) -> bool:
    if data.dtype.kind != "f" or not data.size or is_setting(value):
        return False
    return not is_constant(value) or bool(readers(value, *_USERS))


def _counted(value: ir.Value, data: Array) -> Array:
    """Which elements are numbers. A mask's become the largest in FP16, and mask just as well."""
    if interval(value).is_masked:
        return np.asarray((data >= -_GREATEST) & (data < _MASK))
    return np.asarray(np.isfinite(data))


def survey(
    model: Runnable, samples: Iterable[Sample], tensors: Collection[ir.Value], least_taken: float
) -> Survey:
    """Watch these tensors on every sample. Raises CannotRun."""
    found, peaks, leasts = Survey(least_taken=least_taken), list[float](), list[float]()
    magnified = set(filter(_is_magnified, tensors))

    def watch(value: ir.Value, data: Array) -> Array:
        is_known = is_constant(value) and len(peaks) > 1
        if is_known or value not in tensors or not _holds_numbers(value, data):
            return data
        low, high, extent = float(data.min()), float(data.max()), found.extents[value]
        if not -_GREATEST <= low <= high <= _GREATEST:
            numbers = data[_counted(value, data)]
            low, high = float(numbers.min(initial=0)), float(numbers.max(initial=0))
        extent.peak, peaks[-1] = max(extent.peak, -low, high), max(peaks[-1], -low, high)
        extent.is_signed |= low < 0
        if value in magnified and low < found.coarse:
            sizes = np.abs(data)
            least = float(sizes.min(initial=math.inf, where=sizes > 0))
            extent.least, leasts[-1] = min(extent.least, least), min(leasts[-1], least)
        return data

    for sample in samples:
        peaks.append(0)
        leasts.append(math.inf)
        model.interpret(sample, watch)
    loud = [int(x) for x in np.argsort(peaks)[::-1][:_MOST_TRIED] if peaks[x] > _GREATEST]
    quiet = [int(x) for x in np.argsort(leasts)[:_MOST_TRIED] if leasts[x] < found.coarse]
    found.troubled = list(dict.fromkeys([*loud, *quiet, *([0] if found.faint() else [])]))
    return found


def within_range(
    large: Collection[ir.Value], small: Collection[ir.Value], least_taken: float
) -> Disturb:
    """Lets the first tensors overflow and the second underflow. Nothing else is rounded."""

    def disturb(value: ir.Value, data: Array) -> Array:
        held = data
        if value in large:
            beyond = np.copysign(np.where(_counted(value, data), np.inf, _GREATEST), data)
            held = np.where(np.abs(data) > _GREATEST, beyond, held)
        if value in small:
            with np.errstate(all="ignore"):
                held = np.where(np.abs(data) < _LEAST_NORMAL, np.rint(data / _STEP) * _STEP, held)
            if least_taken > _STEP and readers(value, "Log"):
                held = np.where(held >= 0, np.maximum(held, least_taken), held)
        return np.asarray(held, data.dtype)

    return disturb
