"""Fits rk3588's rates to the timings in layers.csv: `python bench/boards/fit.py`. Needs scipy."""

from __future__ import annotations

import csv
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from npuopt import get_target
from npuopt.targets.rockchip.cost import load as rk
from npuopt.targets.rockchip.cost.nodes import RockchipCost

# One author's runs share a board, so they are left out together.
SAME_BOARD = {"attention": "vit-b", "slim-unet": "unet", "resnet-generator": "rf-detr"}
EXCERPTS = ("rf-detr", "resnet-generator", "damo-yolo")
SHORT_LAYER = 50  # Microseconds. Only such layers show what the fixed cost is.
CHIP = get_target("rk3588").engine


@dataclass(frozen=True)
class Timing:
    """One row of layers.csv."""

    run: str
    kind: str
    width: int
    source: tuple[int, ...]
    second: tuple[int, ...]
    output: tuple[int, ...]
    count: int
    microseconds: float

    @property
    def board(self) -> str:
        return SAME_BOARD.get(self.run, self.run)

    @property
    def is_on_npu(self) -> bool:
        """A Reshape that took no time to speak of moved nothing, and is no layer."""
        is_free = self.kind == "reshape" and self.microseconds < 5
        return not (self.kind.startswith("cpu") or self.kind == "output" or is_free)

    def load(self) -> rk.Load:
        width, thousands = self.width, math.prod(self.output) / 1000
        if self.kind.startswith("conv"):
            return self._conv_load()
        if self.kind == "attention":
            scores = self.source[0] * self.source[3] * self.second[3]
            return rk.Load(softmax=scores / 1000, heads=self.source[0])
        tensors = {
            "copy": [self.output] * 2,
            "split": [self.source] * 2,
            "binary": [self.source, self.second, self.output],
        }.get(self.kind, [self.source, self.output])
        load = rk.moving(width, *tensors)
        return {
            "curve": rk.with_lookup(load, self.output, width),
            "pool": load._replace(pooled_kb=rk.kilobytes(self.source, width)),
            "softmax": load._replace(softmax=thousands),
            "norm": load._replace(norm=thousands),
            "transpose": load._replace(transposed=thousands),
            "reshape": load._replace(reshaped=thousands),
        }.get(self.kind, load)

    def _conv_load(self) -> rk.Load:
        assert isinstance(CHIP, RockchipCost)
        filters, depth, *kernel = self.second
        is_depthwise = filters == 1 and self.output[1] > 1
        lanes = CHIP.int8_lanes if self.width == 1 else CHIP.float_lanes
        counts = math.prod(kernel), math.prod(self.output[2:]), 0 if is_depthwise else depth
        load = rk.convolving(self.source, self.output, *counts, self.width, lanes)
        if "curve" in self.kind:
            load = rk.with_lookup(load, self.output, self.width)
        return rk.with_operand(load, self.output, self.width) if "sum" in self.kind else load


def read_timings() -> list[Timing]:
    def sizes(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split("x"))) if text else ()

    with Path(__file__).with_name("layers.csv").open() as file:
        return [
            Timing(run, kind, int(width), *map(sizes, shapes), int(count), float(time))
            for run, kind, width, *shapes, count, time in list(csv.reader(file))[1:]
        ]


def fit(timings: Sequence[Timing]) -> rk.Rates:
    """The rates with the least error in the logarithm. Boards count alike, and long layers most.

    Profiling adds to every layer, by an amount of each board's own. So each board gets its own
    fixed cost, and the least of them is the chip's.
    """
    boards = sorted({each.board for each in timings})
    board = np.array([boards.index(each.board) for each in timings])
    loads = np.array([each.load() for each in timings])
    measured = np.array([each.microseconds for each in timings])
    spent = measured * [each.count for each in timings]
    weights = (spent / np.bincount(board, spent)[board]) ** 0.25

    def errors(logarithms: np.ndarray) -> np.ndarray:
        rates, fixed = np.split(np.exp(logarithms), [loads.shape[1]])
        predicted = fixed[board] + np.linalg.norm(loads * rates, axis=1)
        return np.asarray(weights * np.log(predicted / measured))

    start = np.concatenate([np.zeros(loads.shape[1]), np.full(len(boards), 3)])
    found = np.exp(least_squares(errors, start, loss="soft_l1", f_scale=0.03).x)
    rates, fixed = np.split([float(f"{rate:.3g}") for rate in found], [loads.shape[1]])
    shown = np.bincount(board, measured < SHORT_LAYER) >= 10
    return rk.Rates(float(fixed[shown].min()), rk.Load(*rates.tolist()))


def main() -> None:
    timings = read_timings()
    layers = [each for each in timings if each.is_on_npu]
    print(fit(layers))
    for kind in sorted({each.kind for each in timings if each.kind.startswith("cpu")}):
        rows = [each for each in timings if each.kind == kind]
        rate = statistics.median(1000 * each.microseconds / math.prod(each.output) for each in rows)
        print(f"{kind}: {rate:.3g} ns for each element, from {len(rows)} rows")
    outputs = [each for each in timings if each.kind == "output" and each.microseconds > 20]
    rate = statistics.median(t.microseconds / rk.kilobytes(t.source, t.width) for t in outputs)
    print(f"output: {rate:.3g} us for each kilobyte")

    factors = []
    for run in dict.fromkeys(each.run for each in layers if each.run not in EXCERPTS):
        own = [each for each in layers if each.run == run]
        rates = fit([each for each in layers if each.board != own[0].board])
        predicted = sum(each.count * rates.microseconds(each.load()) for each in own)
        ratio = predicted / sum(each.count * each.microseconds for each in own)
        factors.append(max(ratio, 1 / ratio))
        print(f"{run}, with its board left out: {ratio:.2f} of the measured time")
    print(f"Off by {statistics.median(factors):.2f} at the median, and {max(factors):.2f} at worst")


if __name__ == "__main__":
    main()
