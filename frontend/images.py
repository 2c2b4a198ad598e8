"""Image files as arrays in a model's size, layout and channel order."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError, unknown_name
from .pixels import PICTURE_FORMATS, picture_size, pixels_of, upright

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in ("jpg", "jpeg", "jfif", "png", "bmp", "webp", "tif", "tiff", "ppm", "pgm", "gif")
)


RESIZES = ("stretch", "letterbox", "pad", "crop")
INTERPOLATIONS = ("opencv", "pillow", "pillow-bicubic")
_PADDING = ("letterbox", "pad")
_YOLO_GREY = 114


@dataclass(frozen=True)
class Preparation:
    """How a picture becomes an input, before mean and std. None is what suits `resize`."""

    channel_order: str = "rgb"
    resize: str = "stretch"
    interpolation: str | None = None
    pad_value: int | None = None
    crop_from: int | None = None  # The shorter side, before the centre is cropped.

    def __post_init__(self) -> None:
        if self.channel_order not in ("rgb", "bgr"):
            raise InputError(
                f"There is no channel order {self.channel_order!r}. Choose rgb or bgr."
            )
        if self.resize not in RESIZES:
            raise unknown_name("way to resize", self.resize, RESIZES)
        if self.interpolation not in (None, *INTERPOLATIONS):
            raise unknown_name("interpolation", str(self.interpolation), INTERPOLATIONS)
        if self.pad_value is not None and self.resize not in _PADDING:
            raise InputError("--pad-value is for padding. Add --resize letterbox or --resize pad.")
        if self.pad_value is not None and self.pad_value not in range(256):
            raise InputError(f"--pad-value is a byte, from 0 to 255, and not {self.pad_value}.")
        if self.crop_from is not None and self.resize != "crop":
            raise InputError("--crop-from is for cropping. Add --resize crop.")
        if self.crop_from is not None and self.crop_from not in range(1, 16385):
            raise InputError(f"--crop-from takes 1 to 16384 pixels, and not {self.crop_from}.")

    @property
    def settings(self) -> dict[str, Any]:
        """With the defaults filled in, as a manifest has them."""
        # The detectors and text readers that pad were trained on OpenCV's pixels.
        usual = "opencv" if self.resize in _PADDING else "pillow"
        return asdict(self) | {
            "interpolation": self.interpolation or usual,
            "pad_value": _YOLO_GREY if self.pad_value is None else int(self.pad_value),
        }

    def require_fit(self, shape: tuple[int, ...], axis: int) -> None:
        """Refuse a crop that is larger than what it is taken from."""
        side = min(picture_size(shape, axis))
        if self.crop_from is not None and self.crop_from < side:
            raise InputError(
                f"--crop-from {self.crop_from} is less than the input's {side} pixels. Give the"
                " size that pictures have before the crop, such as 256 for 224."
            )


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """The axis of an image's 1, 3 or 4 channels, in [N]CHW or [N]HWC. None if there is none."""
    if len(shape) not in (3, 4):
        return None
    first, last = len(shape) - 3, len(shape) - 1
    if shape[first] == 1 and shape[last] == 3 and len(shape) == 4:
        return last  # One row of colour pixels is likelier than a grey image 3 pixels wide.
    return next((axis for axis in (first, last) if shape[axis] in (1, 3, 4)), None)


@contextmanager
def opened(path: Path) -> Iterator[Image]:
    """Open an image. Only its header is read until the pixels are asked for."""
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Odd EXIF blocks and large photographs are fine.
            with Image.open(path, formats=PICTURE_FORMATS) as image:
                yield image
    except UnidentifiedImageError:
        raise InputError(
            f"{path} is not an image ({', '.join(PICTURE_FORMATS)}), a .npy file or a .npz file. "
            "Convert it, or leave it out of --data."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read the image {path}: {str(error).rstrip('.')}. "
            "Replace it, or leave it out of --data."
        ) from None


def read_image(path: Path, shape: tuple[int, ...], axis: int, how: Preparation) -> NDArray[Any]:
    """Pixels from 0 to 255, upright, fitted to `shape` and repeated over its batch."""
    how.require_fit(shape, axis)
    with opened(path) as image:
        return np.ascontiguousarray(pixels_of(upright(image), shape, axis, how.settings))
