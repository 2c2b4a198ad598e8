"""Telling which of the usual layouts a detector's outputs have."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .box_tables import (
    Layout,
    Table,
    cells_at,
    describe,
    grid,
    level,
    pyramid,
    split_levels,
    stride_of,
    tables_of,
)
from .clues import Clues, named, sums_to_one
from .shipping import Spec

Picture = tuple[int, int]

_FEWEST_ANCHORS = 48
_BINS = (8, 16, 17)  # Of NanoDet and PicoDet, of YOLOv8, and of YOLOv6 and PP-YOLOE.
# MediaPipe's anchors in a cell, by stride: BlazeFace and palms, full-range faces, and poses.
_MEDIAPIPE = ({8: 2, 16: 6}, {4: 1}, {8: 2, 16: 2, 32: 6})
# For anchors of unknown size and place, so that each is only ever matched with itself.
_FAR_APART = {"columns": 256, "stride": 64, "repeats": 1, "offset": 0}


def find_layouts(clues: Clues) -> Iterator[Layout]:
    """The first layout that fits. A second reads the sums of scores that some exporters add."""
    if clues.picture is None:
        return
    tables = list(tables_of(clues))
    for find in (_listed, _listed_apart, _by_stride, _apart, _joined, _one_map):
        if layouts := list(find(clues, clues.picture, tables)):
            yield from layouts
            return


def _coding(box: Table, picture: Picture) -> tuple[str, Sequence[float]] | None:
    """How finished boxes are written, and their unit. None if these are no boxes."""
    values = box.values[box.values.any(axis=1)]
    if not len(values):
        return "corners", (1, 1)
    unit = picture if np.quantile(np.abs(values), 0.9) < 2 else (1, 1)
    if np.mean(values[:, 2:] >= values[:, :2]) > 0.98:
        return "corners", unit
    is_sized = np.mean(values[:, 2:] > 0) > 0.98 and np.mean(values[:, :2] > 0) > 0.9
    return ("centre", unit) if is_sized else None


def _heads(clues: Clues, rest: Table, tables: Sequence[Table]) -> tuple[dict[str, Table], Spec]:
    """What the columns after the scores hold: a mask's coefficients, an angle, or points."""
    if prototypes := _prototypes(tables, rest.width):
        return {"mask": rest}, {"prototypes": prototypes.name}
    if rest.width == 1:
        return {"angle": rest}, {}
    told = clues.literal("kpt_shape")
    has_scores = rest.width % 3 == 0 and rest.width > 0 and rest.values[:, 2::3].max(initial=0) <= 1
    size = (
        told[-1] if isinstance(told, list) and told[-1:] in ([2], [3]) else 3 if has_scores else 2
    )
    return {"points": rest}, {"point_size": size}


def _is_whole_head(heads: dict[str, Table], more: Spec) -> bool:
    return "points" not in heads or heads["points"].width % more["point_size"] == 0


def _prototypes(tables: Sequence[Table], width: int | None = None) -> Table | None:
    maps = (x for x in tables if x.stride in (4, 8) and x.place["row"] == 1 and x.width >= 8)
    return next((x for x in maps if width in (None, x.width)), None)


def _is_ranked(clues: Clues, table: Table) -> bool:
    flags = clues.literal("args")
    is_told = clues.literal("end2end") is True or (isinstance(flags, dict) and flags.get("nms"))
    chooses = clues.ends_in(table.name, "NonMaxSuppression", "TopK", "Loop")
    return bool(clues.asked or is_told or chooses)


def _listed_coding(
    box: Table, scores: Table, picture: Picture
) -> tuple[str, Sequence[float]] | None:
    """The rows that only fill a list may hold anything."""
    is_object = scores.values[:, 0] > 0.25
    if not is_object.any():
        return _coding(box, picture) or ("corners", (1, 1))
    return _coding(replace(box, values=box.values[is_object]), picture)


def _listed(clues: Clues, picture: Picture, tables: Sequence[Table]) -> Iterator[Layout]:
    """A row for each object, as NMS or a choice of the best leaves them. Rows of zeros pad it."""
    for table in (x for x in tables if x.width >= 6 and not x.stride):
        orders = [(table[:4], table[4:5], table[5:6], table[6:])]
        if table.width == 7 and table.values.any() and table[:1].values.max() <= 0:
            # These begin with the picture's number: YOLOv7's, and OpenVINO's.
            orders = [(table[1:5], table[6:], table[5:6], table[:0])]
            orders.append((table[3:], table[2:3], table[1:2], table[:0]))
        for box, scores, classes, rest in orders:
            has_classes = _is_ranked(clues, table) or (
                len(np.unique(classes.values)) > 1 and _coding(box, picture)
            )
            coding = _listed_coding(box, scores, picture)
            if not (has_classes and classes.is_whole and scores.is_fraction and coding):
                continue
            heads, more = _heads(clues, rest, tables)
            if _is_whole_head(heads, more):
                rows = level(
                    coding[1], None, {"box": box, "scores": scores, "class": classes} | heads
                )
                name = "centre" if "angle" in heads else coding[0]
                yield Layout(describe(clues, name, [rows], iou=None, **more), "its list of boxes")
                return


def _listed_apart(clues: Clues, picture: Picture, tables: Sequence[Table]) -> Iterator[Layout]:
    """The same in two or three outputs, as torchvision, MMDeploy and RT-DETR have it."""
    for table in (x for x in tables if x.width in (4, 5) and _is_ranked(clues, x)):
        columns = [x for x in tables if x.width == 1 and len(x.values) == len(table.values)]
        columns.sort(key=lambda x: not named(x.name, "label|class"))
        classes = next((x for x in columns if x.is_whole), None)
        others = [table[4:]] if table.width == 5 else [x for x in columns if x is not classes]
        scores = next((x for x in others if x.is_fraction), None)
        if classes and scores and (coding := _listed_coding(table[:4], scores, picture)):
            rows = level(coding[1], None, {"box": table[:4], "scores": scores, "class": classes})
            spec = describe(clues, coding[0], [rows], iou=None)
            # How many there are changes with each doubtful one, and the boxes show it.
            spec["outputs"] += [x for x in clues.free if named(x, "^num_?(det|box)")]
            yield Layout(spec, "its lists of boxes")
            return


def _activation(clues: Clues, scores: Table) -> Spec | None:
    """How scores become probabilities. None unless most rows then see nothing."""
    winners = scores.values.argmax(axis=1)
    background = max((0, scores.width - 1), key=lambda index: np.sum(winners == index))
    has_background = scores.width > 1 and np.mean(winners == background) > 0.7
    if has_background and sums_to_one(scores.values, 1):
        return {"background": background}
    if scores.is_sparse and (clues.is_squashed(scores.name) or clues.asked or scores.values.any()):
        return {}
    if scores.is_fraction:
        return None
    if scores.are_sparse_logits:
        return {"activation": "sigmoid"}
    return {"activation": "softmax", "background": background} if has_background else None


def _apart(clues: Clues, picture: Picture, tables: Sequence[Table]) -> Iterator[Layout]:
    """Boxes in one output and scores in another: SSD, BlazeFace, DETR."""
    tables = [x for x in tables if (x.count or 0) >= _FEWEST_ANCHORS and not x.stride]
    for box in sorted((x for x in tables if x.width >= 4), key=lambda x: x.width):
        for scores in (x for x in tables if x is not box and x.count == box.count):
            if (more := _activation(clues, scores)) is None:
                continue
            if box.width == 4 and (coding := _coding(box, picture)):
                # Queries that learn one object each need no suppression.
                more |= {"iou": None} if named(box.name, "pred_boxes") else {}
                rows = level(coding[1], None, {"box": box, "scores": scores})
                yield Layout(describe(clues, coding[0], [rows], **more), "its boxes and scores")
                return
            if layout := _anchored(clues, picture, box, scores, more):
                yield layout
                return


def _anchored(
    clues: Clues, picture: Picture, box: Table, scores: Table, more: Spec
) -> Layout | None:
    """Offsets from anchors that the model does not hold."""
    parts = {"box": box[:4], "scores": scores, "points": box[4:]}
    for anchors in _MEDIAPIPE if scores.width == 1 and box.width % 2 == 0 else ():
        if box.count == sum(n * math.prod(cells_at(picture, s)) for s, n in anchors.items()):
            levels = [x | {"unit": [1, 1]} for x in split_levels(picture, anchors, 0.5, parts)]
            spec = describe(clues, "centre", levels, threshold=0.5, iou=0.3, **more)
            return Layout(spec, "MediaPipe's anchors")
    if box.width != 4 or box.is_fraction:
        return None
    # SSD's offsets are in tenths of the anchor, so they are compared anchor by anchor.
    rows = level((0.1, 0.1), _FAR_APART, {"box": box, "scores": scores})
    spec = describe(clues, "anchor", [rows], iou=None, **more)
    return Layout(spec, "its offsets and scores", can_ship=False)


def _joined(clues: Clues, picture: Picture, tables: Sequence[Table]) -> Iterator[Layout]:
    """One table with a box and its scores in each row: the YOLOs, RT-DETR and NanoDet-Plus."""
    for table in tables:
        if (table.count or 0) < _FEWEST_ANCHORS or table.width < 5 or table.stride:
            continue
        if not (clues.is_squashed(table.name) or clues.asked):
            continue
        strides = dict.fromkeys(pyramid(picture, table.count), 1)
        if layout := _yolo(clues, picture, table, tables, strides):
            yield layout
            return
        if strides and table[:-32].is_sparse and not table[-32:].is_fraction:
            parts = {"box": table[-32:], "scores": table[:-32]}
            spec = describe(clues, "distances", split_levels(picture, strides, 0, parts), bins=8)
            yield Layout(spec, "NanoDet's layout")
            return


def _yolo(
    clues: Clues, picture: Picture, table: Table, tables: Sequence[Table], strides: dict[int, int]
) -> Layout | None:
    box, end = table[:4], _end_of_scores(clues, table, tables)
    # Offsets from a cell stay small where finished boxes run across the picture.
    is_raw = bool(strides) and not _follows_cells(box, picture, min(strides))
    coding = ("log_size", (1, 1)) if is_raw else _coding(box, picture)
    classes, is_joined = table[5:end], clues.ends_in(table.name, "Concat")
    has_three = bool(pyramid(picture, table.count, repeats=3))
    has_objectness = classes.width > 0 and (
        has_three or is_raw or not classes.is_sparse or bool(np.all(table[4:5].values == 1))
    )
    if clues.names(end - 4):
        has_objectness = False
    parts = {"box": box, "scores": classes if has_objectness else table[4:end]}
    best = parts["scores"].values.max(axis=1, initial=0)
    if has_objectness:
        parts["objectness"] = table[4:5]
        best = best * table.values[:, 4]
    heads, more = _heads(clues, table[end:], tables)
    is_plausible = end > 4 and np.mean(best > 0.35) < 0.3 and _is_whole_head(heads, more)
    if coding is None or not is_plausible or (is_raw and np.abs(box.values).mean() > 4):
        return None
    # Numbers that all came through one Sigmoid or Softmax are no boxes beside scores.
    if not (is_raw or _spans(box, coding[1], picture)) or (table.is_fraction and not is_joined):
        return None
    if is_raw:
        levels = split_levels(picture, strides, 0, parts | heads)
    else:
        levels = [level(coding[1], None, parts | heads)]
        if not strides and not has_three and coding[1] != (1, 1) and table.place["column"] == 1:
            more["iou"] = None  # RT-DETR's queries.
    return Layout(describe(clues, coding[0], levels, **more), "YOLO's layout")


def _spans(box: Table, unit: Sequence[float], picture: Picture) -> bool:
    """Whether there are boxes across much of the picture."""
    low, high = np.quantile(box.values[:, :2], (0.02, 0.98), axis=0) * unit / picture
    return bool(np.all(high - low > 0.25))


def _follows_cells(box: Table, picture: Picture, stride: int) -> bool:
    columns, rows = cells_at(picture, stride)
    lefts = box.rows(0, columns * rows).values[:, 0].reshape(-1, columns).mean(axis=0)
    return bool(np.ptp(lefts) > 0 and np.corrcoef(lefts, np.arange(columns))[0, 1] > 0.95)


def _end_of_scores(clues: Clues, table: Table, tables: Sequence[Table]) -> int:
    """The column after the last probability."""
    end = table.width
    if (prototypes := _prototypes(tables)) and end - prototypes.width > 4:
        end -= prototypes.width
    if clues.model.metadata_props.get("task") == "obb":
        end -= 1
    lows, highs = table.values.min(axis=0), table.values.max(axis=0)
    return next((x for x in range(4, end) if lows[x] < -1e-3 or highs[x] > 1.001), end)


def _by_stride(clues: Clues, picture: Picture, tables: Sequence[Table]) -> Iterator[Layout]:
    """Outputs for each stride: YuNet, SCRFD, NanoDet, and YOLOs that leave out their decoding."""
    for repeats in (1, 2):
        groups = defaultdict(list)
        for table in tables:
            if stride := table.stride or stride_of(picture, table.count, repeats):
                groups[stride].append(table)
        widths = [sorted(x.width for x in group) for group in groups.values()]
        if len(groups) < 2 or any(each != widths[0] for each in widths):
            continue
        found = [_roles(clues, groups[stride]) for stride in sorted(groups)]
        if not all(found) or any(x and found[0] and x[1:] != found[0][1:] for x in found):
            continue
        levels, sums = [], []
        for stride, roles in zip(sorted(groups), found):
            assert roles is not None
            parts, coding, more = roles
            is_centred = coding == "distances" and repeats == 1
            cells, unit = grid(picture, stride, 0.5 * is_centred, repeats), (stride, stride)
            if total := parts.pop("sum", None):
                sums.append(level(unit, cells, {"box": parts["box"], "scores": total}))
            if coding == "anchor":
                levels += _anchor_levels(parts["box"])
            else:
                levels.append(level(unit, cells, parts))
        spec = describe(clues, coding, levels, **more)
        yield Layout(spec, "its outputs for each stride", can_ship=coding != "anchor")
        if sums:
            yield Layout(describe(clues, coding, sums, **more), "its sums of scores", False)
        return


def _one_map(clues: Clues, picture: Picture, tables: Sequence[Table]) -> Iterator[Layout]:
    """FastestDet's: an objectness, a raw box, and classes after a Softmax."""
    for table in (x for x in tables if x.width > 5 and clues.ends_in(x.name, "Softmax")):
        is_raw = not table[1:5].is_fraction
        if table.stride and is_raw and table[:1].is_sparse and sums_to_one(table[5:].values, 1):
            parts = {"objectness": table[:1], "box": table[1:5], "scores": table[5:]}
            rows = level((table.stride,) * 2, grid(picture, table.stride, 0), parts)
            # Its own decoder weighs the two scores by powers, which a bundle's does not.
            yield Layout(describe(clues, "squashed", [rows]), "FastestDet's layout", False)


def _anchor_levels(table: Table) -> list[Spec]:
    """YOLOv5's three anchors in each cell, whose sizes are not in the model."""
    width, levels = table.width // 3, []
    for each in (table[first : first + width] for first in range(0, table.width, width)):
        parts = {"box": each[:4], "objectness": each[4:5], "scores": each[5:]}
        unit = 1 if each.is_fraction else 0.25
        levels.append(level((unit, unit), _FAR_APART, parts))
    return levels


def _roles(clues: Clues, group: Sequence[Table]) -> tuple[dict[str, Table], str, Spec] | None:
    """What each table of one stride holds, the boxes' coding, and further settings."""
    if len(group) == 1:
        return _roles_within(group[0])
    scored = [x for x in group if x.is_fraction and clues.is_squashed(x.name)]
    scored = [x for x in scored if x.width != 4 or x.is_sparse]
    more: dict[str, Any] = {}
    if not scored:
        scored, more = [x for x in group if x.are_sparse_logits], {"activation": "sigmoid"}
    rest = [x for x in group if not any(x is each for each in scored)]
    box = next((x for x in rest if x.width == 4 or x.width / 4 in _BINS), None)
    if box is None or len(scored) not in (1, 2):
        return None
    scored.sort(key=lambda x: (-x.width, named(x.name, "obj")))
    parts = {"box": box, "scores": scored[0]}
    if scored[1:] and scored[1].width == 1:
        is_sum = np.allclose(scored[0].values.sum(axis=1).clip(0, 1), scored[1].values.T, atol=1e-3)
        parts["sum" if is_sum else "objectness"] = scored[1]
        more["root"] = not is_sum and scored[0].width == 1
    if not more.get("activation") and not any(x.is_sparse for x in scored):
        return None
    if points := next((x for x in rest if x is not box and x.width == 10), None):
        parts["points"] = points
    if box.width > 4:
        return parts, "distances", more | {"bins": box.width // 4}
    return parts, "log_size" if "objectness" in parts else "distances", more


def _roles_within(table: Table) -> tuple[dict[str, Table], str, Spec] | None:
    """One map holds all of a stride: YOLOv5's, YOLOX's or YOLOv8's head before its decoding."""
    third = table.width // 3
    if table.width % 3 == 0 and third > 5:
        presences = [table[x + 4 : x + 5] for x in range(0, table.width, third)]
        if table.is_fraction and all(x.is_sparse for x in presences):
            return {"box": table}, "anchor", {"iou": None}
        is_rare = all(np.median(x.values) < -3 for x in presences)
        if is_rare and all(abs(np.median(table[x : x + 2].values)) < 1 for x in (0, third)):
            return {"box": table}, "anchor", {"iou": None, "activation": "sigmoid"}
    if table.width > 64 and np.median(table[64:].values) < -3 < np.median(table[:64].values):
        more = {"bins": 16, "activation": "sigmoid"}
        return {"box": table[:64], "scores": table[64:]}, "distances", more
    if table.width > 5 and table[4:].is_fraction and table[4:5].is_sparse:
        return {"box": table[:4], "objectness": table[4:5], "scores": table[5:]}, "log_size", {}
    return None
