"""Decoders that read the NPU's outputs, in place of a host part that only decodes them.

The likely ones are tried beside the host part, on made-up scores. One that always gives the same
answers is kept, and the runners then need no onnxruntime for those.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...irgraph.query import Array, is_op, optional_operand, scalar
from ...tasks import decode
from ...verify.interpreter import interpret
from ...verify.runtime import CannotRun
from .answers import as_json
from .self_test import are_alike
from .tracing import Spec, Trace

Outputs = Mapping[str, Array]

_HEADS = ("points", "angle", "mask")
_FIELDS = {"heatmaps": ("maps",), "points": ("x", "y", "score")}
_MOST_LEVELS, _MOST_TRIED = 16, 200
_TRIALS, _PLANTED = 3, 40


def native_decoders(
    host: ir.Graph, decoders: Sequence[Spec], outputs: Outputs
) -> list[Spec] | None:
    """`outputs` are the NPU's, for some input. None if the host does more than decoders can."""
    if not all(value.name in outputs for value in host.inputs):
        return None
    try:
        trace, found = Trace(host, outputs), []
        for spec in decoders:
            tried = itertools.islice(filter(None, _candidates(host, trace, spec)), _MOST_TRIED)
            found.append(next((x for x in tried if _agrees(host, outputs, spec, x)), None))
    except CannotRun:
        return None
    return [x for x in found if x] if all(found) else None


def _candidates(host: ir.Graph, trace: Trace, spec: Spec) -> Iterator[Spec | None]:
    moved: Iterable[Spec | None]
    moved = [_moved_boxes(trace, spec)] if spec["task"] == "boxes" else _moved(trace, spec)
    if spec["task"] == "boxes" and "class" in spec["levels"][0]:
        moved = itertools.chain(moved, _before_selection(host, trace, spec))
    for each in filter(None, moved):
        yield each
        if each.get("activation") == "none" and each["task"] != "boxes":
            yield from (each | {"activation": x} for x in ("sigmoid", "softmax"))
        elif each["task"] == "masks" and 0 < (each["threshold"] or 0) < 1:
            yield each | {"threshold": float(np.log(each["threshold"] / (1 - each["threshold"])))}


def _reading(spec: Spec, fields: Sequence[Spec | None]) -> Spec:
    names = [*(x["output"] for x in fields if x), *filter(None, [spec.get("prototypes")])]
    return spec | {"outputs": list(dict.fromkeys(names))}


def _whole_output(trace: Trace, name: str) -> str | None:
    """The NPU's output that holds the same elements in the same order."""
    if name not in trace.places or not (field := trace.field(trace.places[name].reshape(1, -1))):
        return None
    is_whole = np.array_equal(trace.places[field["output"]].ravel(), trace.places[name].ravel())
    return str(field["output"]) if is_whole else None


def _moved(trace: Trace, spec: Spec) -> list[Spec | None]:
    """A decoder of anything but boxes, reading the same numbers where the NPU leaves them."""
    if spec["task"] in ("classes", "embeddings"):
        name = _whole_output(trace, spec["outputs"][0])
        return [spec | {"outputs": [name]}] if name else []
    count = spec.get("count") or spec.get("steps") or spec["rows"] * spec["columns"]
    tables = {
        x: trace.table(spec[x], count) for x in _FIELDS.get(spec["task"], ["scores"]) if spec[x]
    }
    choices = [tables]
    if spec["task"] == "masks":  # The host may take the ArgMax.
        choices += [{"scores": x} for x in trace.tables() if len(x) == count]
    found = [
        {k: None if x is None else trace.field(x) for k, x in each.items()} for each in choices
    ]
    return [_reading(spec | x, list(x.values())) for x in found if all(x.values())]


def _levels(trace: Trace, level: Spec, tables: Mapping[str, Array]) -> list[Spec] | None:
    """A level for each run of rows that lies evenly in the NPU's outputs."""
    runs = list(itertools.islice(trace.stretches(list(tables.values())), _MOST_LEVELS + 1))
    if len(runs) > (1 if level["grid"] else _MOST_LEVELS):
        return None
    levels = []
    for rows in runs:
        fields = {key: trace.field(table[rows]) for key, table in tables.items()}
        if not fields["box"]:
            halves = np.array_split(tables["box"][rows], 2, axis=1)
            fields["box"], fields["box_end"] = map(trace.field, halves)
        if not all(fields.values()):
            return None
        own = {"count": rows.stop - rows.start, "unit": level["unit"], "grid": level["grid"]}
        if trace.is_squashed[tables["scores"][rows.start, 0]]:  # Perhaps of one stride alone.
            own["activation"] = "sigmoid"
        levels.append(own | fields)
    return levels


def _fields_of(level: Spec) -> dict[str, Spec]:
    return {key: x for key, x in level.items() if isinstance(x, dict) and "output" in x}


def _with_levels(trace: Trace, spec: Spec, levels: list[Spec]) -> Spec | None:
    if spec["prototypes"]:
        name = _whole_output(trace, spec["prototypes"])
        if not name or trace.places[name].shape != trace.places[spec["prototypes"]].shape:
            return None
        spec = spec | {"prototypes": name}
    fields = [field for level in levels for field in _fields_of(level).values()]
    return _reading(spec | {"levels": levels}, fields)


def _moved_boxes(trace: Trace, spec: Spec) -> Spec | None:
    levels = []
    for level in spec["levels"]:
        found = {key: trace.table(x, level["count"] or 0) for key, x in _fields_of(level).items()}
        tables = {key: x for key, x in found.items() if x is not None and x.size}
        more = _levels(trace, level, tables) if len(tables) == len(found) else None
        if more is None:
            return None
        levels += more
    return _with_levels(trace, spec, levels)


def _selection(host: ir.Graph, spec: Spec) -> Spec:
    """The settings of the host's own NMS, or of its choice of the best."""
    limits = [spec["threshold"]]
    limits += [scalar(x.inputs[1]) for x in host if is_op(x, "Greater", "GreaterOrEqual")]
    iou, most = None, spec["levels"][0]["count"] or spec["most"]
    for node in (x for x in host if is_op(x, "NonMaxSuppression")):
        iou = scalar(optional_operand(node, 3)) or 0.0
        most = min(most, int(scalar(optional_operand(node, 2)) or most))
        limits.append(scalar(optional_operand(node, 4)))
    threshold = max(x for x in limits if x is not None and x < 1)
    return {"threshold": threshold, "iou": iou, "most": most}


def _arrangements(trace: Trace, widths: Mapping[str, int]) -> Iterator[dict[str, Array]]:
    """Tables with a row for each anchor, that may be the boxes, the scores and the heads."""
    tables = sorted((x for x in trace.tables() if len(x) > x.shape[1]), key=len, reverse=True)
    extra = sum(widths.values())
    for table in tables:
        alike = [x for x in tables if len(x) == len(table) and x is not table]
        flat = (x for x in tables if x.shape[1] == 1 and len(x) > len(table))
        alike += [x.reshape(len(table), -1) for x in flat if len(x) % len(table) == 0]
        choices: list[Any] = [
            [x for x in alike if x.shape[1] == width] for width in widths.values()
        ]
        if table.shape[1] == 4:
            presences: list[Any] = [{}, *({"objectness": x} for x in alike if x.shape[1] == 1)]
            for scores, presence, *heads in itertools.product(alike, presences, *choices):
                yield {"box": table, "scores": scores, **presence, **dict(zip(widths, heads))}
        elif table.shape[1] > 4 + extra:
            box, scores, rest = np.split(table, [4, table.shape[1] - extra], axis=1)
            found = {"box": box, **dict.fromkeys(widths, rest)}
            yield found | {"scores": scores}
            if scores.shape[1] > 1:
                yield found | {"objectness": scores[:, :1], "scores": scores[:, 1:]}


def _before_selection(host: ir.Graph, trace: Trace, spec: Spec) -> Iterator[Spec | None]:
    """For a host that lists the objects: decoders of the anchors that it chooses them from."""
    listed, settings = spec["levels"][0], spec | _selection(host, spec)
    widths = {key: listed[key]["width"] for key in _HEADS if key in listed}
    for tables in _arrangements(trace, widths):
        for unit in ([1, 1], spec["input"]):
            levels = _levels(trace, {"unit": unit, "grid": None}, tables)
            for coding, every in itertools.product(("corners", "centre"), (False, True)):
                more = {"coding": coding, "every_class": every}
                yield _with_levels(trace, settings | more, levels) if levels else None


def _planted(spec: Spec, outputs: Outputs, seed: int) -> dict[str, Array]:
    """The outputs with made-up scores: neighbours of one class and of two, and rows with two."""
    random = np.random.default_rng(seed)
    changed = {name: np.array(array, np.float32, order="C") for name, array in outputs.items()}
    if spec["task"] != "boxes" or spec["activation"] == "softmax":
        for array in (changed[name] for name in spec["outputs"]):
            array += random.normal(0, array.std() or 1, array.shape)
        return changed
    for level in spec["levels"]:
        are_logits = level.get("activation", spec["activation"]) == "sigmoid"
        count = min(level["count"], _PLANTED // len(spec["levels"]))
        rows = random.integers(level["count"] - count + 1) + np.arange(count)
        for field in (level[key] for key in ("scores", "objectness") if key in level):
            flat = changed[field["output"]].reshape(-1)
            for chosen in (rows, rows[::3]):
                columns = random.integers(min(field["width"], 3), size=len(chosen))
                chances = random.uniform(
                    0.05 if field is level["scores"] else 0.7, 0.99, len(chosen)
                )
                values = np.log(chances / (1 - chances)) if are_logits else chances
                flat[field["start"] + chosen * field["row"] + columns * field["column"]] = values
    return changed


def _agrees(host: ir.Graph, outputs: Outputs, spec: Spec, native: Spec) -> bool:
    has_found = False
    for seed in range(_TRIALS):
        given = _planted(native, outputs, seed)
        feeds = {x: given[str(x.name)].astype(outputs[str(x.name)].dtype) for x in host.inputs}
        results = interpret(host, feeds, list(host.outputs))
        with np.errstate(all="ignore"):
            want = decode([spec], given | {str(x.name): y for x, y in zip(host.outputs, results)})
            got = decode([native], given)
        if not _are_same(want, got):
            return False
        has_found = has_found or bool(want)
    return has_found


def _are_same(want: list[Spec], got: list[Spec]) -> bool:
    if not are_alike(json.loads(as_json(got)), json.loads(as_json(want))):
        return False
    return all(np.array_equal(a["mask"], b["mask"]) for a, b in zip(want, got) if "mask" in a)
