"""Boxes: a detector's objects, with their points, masks or angles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..irgraph.query import Array
from ..report.losses import Figure
from .base import SATURATED, Tallies, Task, ramp, share
from .box_layouts import find_layouts
from .clues import Clues, Outputs
from .shipping import Answer, Spec, _decode_class, _decode_field, _decode_scores, ships

Rows = dict[str, Array]  # "box", "score", "class" and any others, with a row for each object.

_THRESHOLDS = np.linspace(0.25, 0.65, 9)[:, None]  # Those that users choose.
_DOUBT = 0.1  # A score this near to the threshold may fall either way.
_LEAST_SCORE = 0.15


@ships
def _decode_level(spec: Spec, level: Spec, outputs: Outputs, least: float) -> Rows:
    """The rows of one table whose score is over `least`."""
    count = level["count"]
    if count is None:
        count = np.size(outputs[level["box"]["output"]]) // level["box"]["row"]
    scores = _decode_field(outputs, level["scores"], count)
    if spec["activation"] == "softmax":
        scores = _decode_scores(scores, "softmax")
    if spec["background"] is not None:
        scores = np.delete(scores, spec["background"], axis=1)
    squash = "sigmoid" if level.get("activation", spec["activation"]) == "sigmoid" else "none"
    is_each = spec.get("every_class")  # If not, a row stands for its best class alone.
    best = _decode_scores(scores if is_each else scores.max(axis=1, keepdims=True), squash)
    if "objectness" in level:
        best = best * _decode_scores(_decode_field(outputs, level["objectness"], count), squash)
    if spec["root"]:
        best = np.sqrt(best.clip(0, None))
    kept, columns = np.nonzero(best > least)
    keys = [key for key in level if key in ("box", "class", "points", "angle", "mask")]
    rows = {key: _decode_field(outputs, level[key], count)[kept] for key in keys}
    if "box_end" in level:  # The second half of each box lies elsewhere.
        rest = _decode_field(outputs, level["box_end"], count)[kept]
        rows["box"] = np.hstack([rows["box"], rest])
    classes = columns if is_each else scores[kept].argmax(axis=1)
    classes = rows["class"][:, 0].round() if "class" in rows else classes
    rows.update({"score": best[kept, columns], "class": classes.astype(int)})

    grid, origins = level["grid"], np.zeros((len(kept), 2))
    if grid:
        cells = kept // grid["repeats"]
        places = np.stack([cells % grid["columns"], cells // grid["columns"]], axis=1)
        origins = (places + grid["offset"]) * grid["stride"]
    rows["box"] = _decode_corners(spec, rows["box"], origins, np.array(level["unit"]))
    if "points" in rows:
        size = spec["point_size"]
        points = rows["points"].reshape(len(kept), level["points"]["width"] // size, size)
        points[..., :2] = origins[:, None] + points[..., :2] * level["unit"]
        rows["points"] = points
    return rows


@ships
def _decode_corners(spec: Spec, values: Array, origins: Array, unit: Array) -> Array:
    """Left, top, right and bottom."""
    if spec["bins"] > 1:
        chances = _decode_scores(values.reshape(-1, 4, spec["bins"]), "softmax")
        values = chances.dot(np.arange(spec["bins"]))
    first, second = values[:, :2] * unit, values[:, 2:] * unit
    if spec["coding"] == "corners":
        return np.hstack([first, second])
    if spec["coding"] == "distances":
        return np.hstack([origins - first, origins + second])
    if spec["coding"] == "log_size":
        second = np.exp(values[:, 2:].clip(None, 20)) * unit
    if spec["coding"] == "anchor":  # Of unknown size, which is taken as 1.
        second = np.exp(2 * second.clip(None, 10))
    if spec["coding"] == "squashed":
        first = np.tanh(values[:, :2]) * unit
        second = _decode_scores(values[:, 2:], "sigmoid") * spec["input"]
    return np.hstack([origins + first - second / 2, origins + first + second / 2])


@ships
def _decode_rows(spec: Spec, outputs: Outputs, least: float) -> Rows:
    """The rows of every level whose score is over `least`."""
    levels = [_decode_level(spec, level, outputs, least) for level in spec["levels"]]
    return {key: np.concatenate([level[key] for level in levels]) for key in levels[0]}


@ships
def _decode_overlaps(one: Rows, index: int, others: Rows) -> Array:
    """The IoU of one box with others. For turned boxes it is ProbIoU, between two Gaussians."""
    box, boxes = one["box"][index : index + 1], others["box"]
    sides = [(x[:, 2:] - x[:, :2]).clip(0, None) for x in (box, boxes)]
    if "angle" not in one:
        shared = np.minimum(box[:, 2:], boxes[:, 2:]) - np.maximum(box[:, :2], boxes[:, :2])
        shared = shared.clip(0, None).prod(axis=1)
        return np.asarray(shared / (sides[0].prod(axis=1) + sides[1].prod(axis=1) - shared + 1e-12))
    a = b = c = 0.0
    for size, angle in zip(sides, (one["angle"][index], others["angle"][:, 0])):
        (wide, high), cos, sin = size.T**2 / 12, np.cos(angle), np.sin(angle)
        a, b = a + wide * cos**2 + high * sin**2, b + wide * sin**2 + high * cos**2
        c = c + (wide - high) * cos * sin
    x, y = (box[:, :2] + box[:, 2:] - boxes[:, :2] - boxes[:, 2:]).T / 2
    joint, areas = a * b - c**2 + 1e-12, sides[0].prod(axis=1) * sides[1].prod(axis=1) / 36
    distance = (a * y**2 + b * x**2 - 2 * c * x * y) / (4 * joint)
    distance = distance + np.log(joint / (areas + 1e-12)) / 2
    return np.asarray(1 - np.sqrt(1 - np.exp(-distance.clip(0, 100))))


@ships
def _decode_objects(spec: Spec, outputs: Outputs, least: float) -> Rows:
    """The best row of each object, the most confident first."""
    rows = _decode_rows(spec, outputs, least)
    order = np.argsort(-rows["score"], kind="mergesort")[:3000]
    rows = {key: values[order] for key, values in rows.items()}
    is_left, kept = np.ones(len(order), bool), []
    for index in range(len(order)):
        if is_left[index]:
            kept.append(index)
            if len(kept) == spec["most"]:
                break
            if spec["iou"] is not None:
                is_same = _decode_overlaps(rows, index, rows) > spec["iou"]
                is_left &= ~(is_same & (rows["class"] == rows["class"][index]))
    return {key: values[kept] for key, values in rows.items()}


@ships
def _decode_instance(spec: Spec, outputs: Outputs, rows: Rows, index: int) -> Array:
    """An object's mask, at the size of the prototypes."""
    prototypes = np.asarray(outputs[spec["prototypes"]], np.float32)[0]
    height, width = prototypes.shape[1:]
    left, top, right, bottom = rows["box"][index] * ([width, height] * 2) / (spec["input"] * 2)
    y, x = np.ogrid[:height, :width]
    is_inside = (x >= left) & (x < right) & (y >= top) & (y < bottom)
    return np.asarray(is_inside & (np.tensordot(rows["mask"][index], prototypes, 1) > 0))


@ships
def decode_boxes(spec: Spec, outputs: Outputs) -> list[Answer]:
    """The objects, the most confident first."""
    rows, answers = _decode_objects(spec, outputs, spec["threshold"]), []
    for index, score in enumerate(rows["score"].tolist()):
        answer = {"box": rows["box"][index].tolist(), "score": score}
        answer.update(_decode_class(spec, rows["class"][index]))
        if "points" in rows:
            answer["points"] = rows["points"][index].tolist()
        if "angle" in rows:
            answer["angle"] = float(rows["angle"][index, 0])
        if "mask" in rows:
            answer["mask"] = _decode_instance(spec, outputs, rows, index)
        answers.append(answer)
    return answers


@dataclass(frozen=True)
class _Side:
    """What one model found in one sample."""

    outputs: Outputs
    rows: Rows


class Boxes(Task):
    """F1 against the float model's objects, over the usual thresholds of score.

    An object is found in part if its box, its points or its mask moved.
    """

    name, measure = "boxes", "F1"

    def __init__(self, spec: Spec, by: str, can_ship: bool) -> None:
        super().__init__(spec["outputs"], by, spec if can_ship else None)
        self.spec, first = spec, spec["levels"][0]
        self.is_ranked = "class" in first  # Then near ties change the order of its rows.
        if spec["activation"] == "sigmoid":
            names = {level["scores"]["output"] for level in spec["levels"]}
            names -= {level["box"]["output"] for level in spec["levels"]}
            self.needed = dict.fromkeys(sorted(names), (-SATURATED, SATURATED))

    @classmethod
    def find(cls, clues: Clues) -> Iterator[Task]:
        return (cls(layout.spec, layout.by, layout.can_ship) for layout in find_layouts(clues))

    def tally(self, reference: Outputs, other: Outputs) -> Array:
        """For each object: its score before and after, how much of it is kept, and its IoU."""
        want, got = (
            _Side(x, _decode_objects(self.spec, x, _LEAST_SCORE)) for x in (reference, other)
        )
        is_free = np.ones(len(got.rows["score"]), bool)
        pairs: list[tuple[Any, ...]] = []
        for index, score in enumerate(want.rows["score"]):
            can_match = is_free & (got.rows["class"] == want.rows["class"][index])
            overlaps = _decode_overlaps(want.rows, index, got.rows) * can_match
            if overlaps.max(initial=0) > 0.3:
                is_free[match := int(overlaps.argmax())] = False
                kept = ramp(overlaps[match], 0.4, 0.65) * self._details(want, index, got, match)
                pairs.append((score, got.rows["score"][match], kept, overlaps[match]))
            else:
                pairs.append((score, 0, 0, 0))
        pairs += [(0, score, 0, 0) for score in got.rows["score"][is_free]]
        return np.array(pairs, float).reshape(-1, 4)

    def _details(self, want: _Side, index: int, got: _Side, match: int) -> float:
        """How much of an object's points and mask is kept."""
        kept = 1.0
        if "points" in want.rows:
            before, after = want.rows["points"][index], got.rows["points"][match]
            sides = want.rows["box"][index, 2:] - want.rows["box"][index, :2]
            side = np.sqrt(np.abs(sides.prod())) + 1e-9
            lost = ramp(np.linalg.norm((after - before)[:, :2], axis=1) / side, 0.08, 0.2)
            if before.shape[1] == 3:
                changed = ramp(np.abs(after - before)[:, 2], 0.25, 0.5)
                lost = np.maximum(lost * (before[:, 2] > 0.5), changed)
            kept *= 1 - float(lost.mean())
        if "mask" in want.rows:
            before = _decode_instance(self.spec, want.outputs, want.rows, index)
            after = _decode_instance(self.spec, got.outputs, got.rows, match)
            overlap = (np.sum(before & after) + 1) / (np.sum(before | after) + 1)
            kept *= float(ramp(overlap, 0.4, 0.7))
        return kept

    def loss(self, tallies: Tallies) -> float:
        before, after, kept, _ = np.concatenate(tallies).T
        is_sure, is_found = before > _THRESHOLDS + _DOUBT, after > _THRESHOLDS
        right = np.sum(is_sure * is_found * kept)
        # A box that is in the wrong place is both missed and made up.
        extra = np.where(before < _THRESHOLDS - _DOUBT, 1, is_sure * (1 - kept))
        wrong = is_sure.sum() - right + np.sum(is_found * extra)
        return float(100 * wrong / (2 * right + wrong or 1))

    def unseen(self, tallies: Tallies) -> float:
        """Few objects may lack one that is nearly lost, unless the errors are tiny."""
        before, after, _, overlaps = np.concatenate(tallies).T
        is_sure = before > _THRESHOLDS[0] + _DOUBT
        errors = np.hypot(after - before, (1 - overlaps) / 3)[is_sure]
        return float(100 / is_sure.sum() * min(1, np.median(errors) / _DOUBT))

    def lack(self, tallies: Tallies) -> str:
        has_objects = np.any(np.concatenate(tallies)[:, 0] > _THRESHOLDS[0] + _DOUBT)
        return "" if has_objects else "the float model finds no object in these samples"

    def divergence(self, reference: Outputs, other: Outputs) -> float:
        """The squared errors of the scores, and of the likely boxes in units of their own size."""
        if self.is_ranked:
            before, after, _, overlaps = self.tally(reference, other).T
            total = np.sum((after - before) ** 2 + before**2 * (1 - overlaps) ** 2 / 9)
            return float(total / (1 + np.sum(before**2)))
        want, got = (_decode_rows(self.spec, x, -np.inf) for x in (reference, other))
        if len(want["score"]) != len(got["score"]):  # A score that is NaN has no row.
            return np.inf
        weights = want["score"].clip(0, 1) ** 2
        sides = (want["box"][:, 2:] - want["box"][:, :2]).clip(1e-6)
        moved = _bounded((got["box"] - want["box"]) / np.tile(sides, 2)).mean(axis=1)
        moved += want["class"] != got["class"]
        if "points" in want:
            shifts = (got["points"] - want["points"])[..., :2]
            moved += _bounded(shifts / sides.max(axis=1)[:, None, None]).mean(axis=(1, 2)) * 2
        if "angle" in want:
            moved += _bounded(got["angle"] - want["angle"])[:, 0]
        if "mask" in want:
            name = self.spec["prototypes"]
            for a, b in ((want["mask"], got["mask"]), (reference[name], other[name])):
                moved += np.mean((a - b) ** 2) / (a.var() + 1e-12) / 4
        total = np.sum((got["score"] - want["score"]) ** 2) + np.sum(weights * moved)
        return float(total / (1 + weights.sum()))

    def figures(self, tallies: Tallies) -> list[Figure]:
        before, after, _, overlaps = np.concatenate(tallies).T
        found = ((after > _THRESHOLDS[0]) & (overlaps > 0.5))[before > _THRESHOLDS[0] + _DOUBT]
        return [share(f"found, of {len(found)} objects,", found)]

    def comparable(self, outputs: Outputs) -> Outputs:
        """Without objects, the best score is all that a ranked list holds."""
        if not self.is_ranked:
            return outputs
        scores = self.spec["levels"][0]["scores"]["output"]
        best = _decode_rows(self.spec, outputs, -np.inf)["score"].max(initial=0)
        return {**outputs, **dict.fromkeys(self.outputs, np.ones(1)), scores: np.array([1 + best])}


def _bounded(errors: Array) -> Array:
    return np.asarray(np.minimum(errors**2, 1))
