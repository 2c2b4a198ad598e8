"""The runner's answers: decoded, as JSON, and drawn on their picture."""

from __future__ import annotations

import colorsys
import json
import math
from typing import Any

import numpy as np

from ...frontend.pixels import colours_of
from ...tasks import decode

# The C runner writes them in the same order. A mask is an array, and stays out.
_JSON_KEYS = "box point text score class name classes points angle share embedding output".split()
_SHOWN_POINT = 0.5  # The least score of a keypoint that is drawn.


def answers_of(
    decoders: Any,
    outputs: Any,
    threshold: float | None = None,
    iou: float | None = None,
    mapping: Any = (1, 0, 1, 0),
    size: Any = None,
) -> list[dict[str, Any]]:
    """Decode. An answer with a "mask" also gets the "mask_box" that the map covers."""
    specs = [dict(spec) for spec in decoders]
    for spec in (x for x in specs if x["task"] == "boxes"):
        spec["threshold"] = spec["threshold"] if threshold is None else threshold
        spec["iou"] = spec["iou"] if iou is None or spec["iou"] is None else iou
    found = decode(specs, outputs, mapping, size)
    across, left, down, top = mapping
    for answer in (x for x in found if "mask" in x):
        spec = next(x for x in specs if answer.get("output") in (None, x["outputs"][0]))
        width, height = spec.get("input") or np.multiply(answer["mask"].shape[::-1], spec["unit"])
        answer["mask_box"] = [left, top, float(left + across * width), float(top + down * height)]
    return found


def rounded(value: Any) -> Any:
    """Numbers with six digits, and None for those that JSON lacks."""
    if isinstance(value, list):
        return [rounded(each) for each in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


def as_json(answers: Any, ascii_only: bool = False) -> str:
    """One line."""
    rows = [{key: rounded(x[key]) for key in _JSON_KEYS if key in x} for x in answers]
    return json.dumps(rows, ensure_ascii=ascii_only)


def _colour(answer: Any) -> tuple[int, ...]:
    hue = answer.get("class", 0) * 0.618 % 1
    return tuple(int(255 * x) for x in colorsys.hsv_to_rgb(hue, 0.85, 1))


def _corners(answer: Any) -> list[tuple[float, float]]:
    left, top, right, bottom = answer["box"]
    centre, angle = complex(left + right, top + bottom) / 2, answer.get("angle", 0)
    ends = (complex(x, y) for x, y in ((left, top), (right, top), (right, bottom), (left, bottom)))
    turned = (centre + (x - centre) * complex(math.cos(angle), math.sin(angle)) for x in ends)
    return [(x.real, x.imag) for x in turned]


def caption(answer: Any) -> str:
    """Such as "dog: 0.93". Empty for a point or an embedding."""
    keys = [key for key in ("text", "classes", "name", "class") if key in answer]
    score = f": {answer['score']:.2f}" if "score" in answer else ""
    return f"{answer[keys[0]]}{score}" if keys else ""


def _tint(image: Any, answer: Any) -> None:
    from PIL import Image

    left, top, right, bottom = (round(x) for x in answer["mask_box"])
    mask = Image.fromarray(answer["mask"].astype(np.uint8) * 110)
    image.paste(_colour(answer), (left, top), mask.resize((right - left or 1, bottom - top or 1)))


def draw(picture: Any, answers: Any) -> Any:
    """A Pillow image of a frame or an image, with the answers on it."""
    from PIL import Image, ImageDraw

    image = Image.fromarray(np.ascontiguousarray(colours_of(picture, 3)))
    for answer in (x for x in answers if "mask" in x):
        _tint(image, answer)
    pen, thickness = ImageDraw.Draw(image), max(1, max(image.size) // 400)
    for row, answer in reversed(list(enumerate(answers))):
        colour, place = _colour(answer), (2.0, 12.0 * row)
        if "box" in answer:
            corners = _corners(answer)
            pen.line(corners + corners[:1], colour, thickness)
            place = max(corners[0][0], 0) + 2, max(corners[0][1], 0)
        points = [x for x in answer.get("points", []) if x[2:] == [] or x[2] > _SHOWN_POINT]
        for point in points + ([answer["point"]] if "point" in answer else []):
            x, y, radius = point[0], point[1], thickness + 1
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
        # The built-in font has only Latin letters.
        text = caption(answer).encode("ascii", "replace").decode()
        pen.text((place[0] + 1, place[1] + 1), text, "black")
        pen.text(place, text, colour)
    return image
