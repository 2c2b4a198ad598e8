"""The files that Hugging Face's transformers saves beside a model."""

from __future__ import annotations

import json
import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from .record import Usage

_PREPROCESSOR, CONFIG = "preprocessor_config.json", "config.json"
_MOST_BYTES = 16 << 20
_FILTERS = {2: "pillow", 3: "pillow-bicubic"}
_WARPED_FROM = 384  # ConvNeXt crops only smaller pictures.
_MALFORMED = (OSError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


def candidates(model: Path, names: tuple[str, ...] = (_PREPROCESSOR, CONFIG)) -> list[Path]:
    """Where the files may be. A hub's repository keeps its exports in a folder called onnx."""
    folder = model.absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    return [each / name for each in folders for name in names]


def _find(model: Path, name: str) -> Path | None:
    return next((path for path in candidates(model, (name,)) if path.is_file()), None)


def _read(path: Path) -> Any:
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError("it is too big")
    return json.loads(path.read_bytes())


def metadata(model: ir.Model, file: Path) -> dict[str, str]:
    """The classes' names, for an export that has transformers' name for their scores."""
    path = _find(file, CONFIG)
    if path and any(value.name == "logits" for value in model.graph.outputs):
        with suppress(*_MALFORMED, RecursionError):
            by_number = _read(path)["id2label"]
            names = [str(by_number[str(number)]) for number in range(len(by_number))]
            if not all(re.fullmatch(r"LABEL_\d+", name) for name in names):
                return {"names": repr(names)}
    return {}


def usage(model: ir.Model, file: Path) -> Usage | None:
    """Only for an input of transformers' own name, since any model may lie beside such a file."""
    path = _find(file, _PREPROCESSOR)
    if path is None or all(value.name != "pixel_values" for value in model.graph.inputs):
        return None
    try:
        config = _read(path)
        return _with_resizing(_with_colours(Usage(path.name), config), config)
    except (*_MALFORMED, RecursionError) as error:
        cause = f"{type(error).__name__}: {error}"
        return Usage(path.name, doubt=f"It cannot be read ({cause}). Give --mean and --std.")


def _numbers(value: Any) -> list[float]:
    return [float(each) for each in (value if isinstance(value, list) else [value] * 3)]


def _with_colours(found: Usage, config: dict[str, Any]) -> Usage:
    """A pixel becomes ((pixel * factor - offset) - mean) / std."""
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    offset = 1 if config.get("rescale_offset") and config.get("do_rescale", True) else 0
    mean, std = _numbers(0), _numbers(1)
    if config.get("do_normalize", "image_mean" in config):
        mean, std = _numbers(config["image_mean"]), _numbers(config["image_std"])
    if config.get("include_top"):  # EfficientNet divides a second time.
        std = [first * second for first, second in zip(std, _numbers(config["image_std"]))]
    if not all(map(math.isfinite, (*mean, *std, factor))) or min(*std, factor) <= 0:
        raise ValueError("its mean, std or factor is out of range")
    is_flipped = config.get("do_flip_channel_order", config.get("do_flip_channels"))
    step = -1 if is_flipped else 1
    return replace(
        found,
        mean=tuple(round((each + offset) / factor, 4) for each in mean[::step]),
        std=tuple(round(each / factor, 4) for each in std[::step]),
        channel_order="bgr" if is_flipped else None,
    )


def _sides(size: Any) -> tuple[int, int]:
    """Older files give one number for both."""
    if isinstance(size, dict):
        size = [size["height"], size["width"]] if "height" in size else size["shortest_edge"]
    height, width = map(int, size if isinstance(size, list) else [size, size])
    if min(height, width) < 1:
        raise ValueError("its size is below 1")
    return height, width


def _with_resizing(found: Usage, config: dict[str, Any]) -> Usage:
    size, resample = config.get("size"), config.get("resample", 2)
    kind = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    if not (size and config.get("do_resize", True)):
        return found
    found = replace(found, interpolation=_FILTERS.get(resample))
    keys = set(size) if isinstance(size, dict) else set()
    is_cropped = config.get("do_center_crop") and config.get("crop_size")
    is_free = keys - {"height", "width", "shortest_edge"} or config.get("max_size")
    if is_free or (keys == {"shortest_edge"} and not (is_cropped or config.get("crop_pct"))):
        return replace(found, doubt="It gives each picture a size of its own: choose --resize.")
    sides = _sides(size)
    before, cut = min(sides), _sides(config["crop_size"]) if is_cropped else sides
    if kind.startswith("Levit"):
        before = int(before * 256 / 224)
    elif config.get("crop_pct") and (is_cropped or before < _WARPED_FROM):
        before = int(before / config["crop_pct"])
    elif not is_cropped or ("height" in keys and cut == sides):
        is_padded = config.get("do_pad") or config.get("keep_aspect_ratio")
        doubt = "It may keep a picture's proportions, or pad it: see --resize." if is_padded else ""
        return replace(found, size=sides, resize="stretch", doubt=doubt)
    doubt = "It stretches before it crops, and npuopt does not." if "height" in keys else ""
    return replace(found, size=cut, resize="crop", crop_ratio=before / min(cut), doubt=doubt)
