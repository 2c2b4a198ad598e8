"""From a picture to an input's pixels.

A bundle's runner holds a copy, so this is Python 3.6. Its C runner gives the very same bytes.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

# Named, so that Pillow never hands a file to an outside program as it does for PostScript.
PICTURE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF")
_PILLOW_FILTERS = {"pillow": 2, "pillow-bicubic": 3}  # Pillow has moved their names.
_MOST_PIXELS = 1 << 28


class Frame:
    """A camera's pixels as an array of bytes: "rgb", "bgr", "grey" or "nv12".

    NV12 has half as many rows again as the picture, and is BT.601 of limited range.
    """

    def __init__(self, pixels: Any, format: str) -> None:
        self.pixels, self.format = np.asarray(pixels), format.lower()
        shape, rest = self.pixels.shape, {"rgb": (3,), "bgr": (3,), "grey": (), "nv12": ()}
        if self.format not in rest:
            raise ValueError(f"There is no format {format!r}. Choose from {', '.join(rest)}.")
        fits = len(shape) > 1 and all(shape) and shape[2:] == rest[self.format]
        if self.format == "nv12":
            fits = fits and shape[0] % 3 == 0 and shape[1] % 2 == 0
        if not fits or self.pixels.dtype != np.uint8:
            raise ValueError(f"{self.pixels.dtype} {list(shape)} is no frame of {format} bytes.")
        self.size = shape[1], shape[0] * 2 // 3 if self.format == "nv12" else shape[0]

    def colours(self, channels: int, places: Any = None) -> Any:
        """Rows of grey, RGB or RGBA pixels. `places` has the rows and the columns, if not all."""
        if self.format == "nv12":
            pixels = _from_nv12(self.pixels, *(places or map(np.arange, self.size[::-1])))
        else:
            pixels = _picked(self.pixels, places)
        if self.format == "grey":
            pixels = np.broadcast_to(pixels[..., None], (*pixels.shape, 3))
        if self.format == "bgr":
            pixels = pixels[..., ::-1]
        if channels == 1:
            grey = (pixels.dot(np.array([19595, 38470, 7471], np.int32)) + 0x8000) >> 16
            return grey.astype(np.uint8)[..., None]
        return pixels if channels == 3 else np.dstack([pixels, np.full_like(pixels[..., 0], 255)])


def _picked(pixels: Any, places: Any) -> Any:
    return pixels if places is None else pixels[places[0]].take(places[1], axis=1)


def _from_nv12(planes: Any, rows: Any, columns: Any) -> Any:
    """In 20 bits, as OpenCV has it."""
    y = _picked(planes, (rows, columns)).astype(np.int32)
    light, pairs = (y - 16).clip(0, None) * 1220542 + (1 << 19), len(planes) * 2 // 3 + rows // 2
    u, v = (_picked(planes, (pairs, x)).astype(np.int32) - 128 for x in (columns & ~1, columns | 1))
    tints = 1673527 * v, -852492 * v - 409993 * u, 2116026 * u
    return np.dstack([((light + tint) >> 20).clip(0, 255).astype(np.uint8) for tint in tints])


def _eight_bit(image: Any) -> Any:
    """Scale deep images down. Pillow's own conversion would clip them to white."""
    from PIL import Image

    if image.mode == "F":
        raise ValueError("it has float pixels, whose range is unknown. Save it as .npy")
    if not image.mode.startswith("I"):
        return image
    return Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))


def colours_of(picture: Any, channels: int) -> Any:
    """A frame or a Pillow image as rows of grey, RGB or RGBA pixels."""
    if isinstance(picture, Frame):
        return picture.colours(channels)
    return np.atleast_3d(_eight_bit(picture).convert({1: "L", 3: "RGB", 4: "RGBA"}[channels]))


def upright(image: Any) -> Any:
    """The picture, turned as its camera's note says."""
    from PIL import ImageOps

    return ImageOps.exif_transpose(image) or image


def picture_size(shape: tuple[int, ...], axis: int) -> tuple[int, int]:
    """The width and height of an input whose channels are on `axis`."""
    height, width = shape[-3:-1] if axis == len(shape) - 1 else shape[-2:]
    return width, height


def placement(own: tuple[int, int], wanted: tuple[int, int], how: Any) -> tuple[int, int, int, int]:
    """The width and height that a whole picture gets, and its left and top on the input."""
    if how["resize"] == "stretch":
        return wanted[0], wanted[1], 0, 0
    if how["resize"] == "crop":  # As torchvision's Resize and CenterCrop round.
        width, height = (side * (how["crop_from"] or min(wanted)) // min(wanted) for side in wanted)
        if own[0] * height <= own[1] * width:
            height = width * own[1] // own[0]
        else:
            width = height * own[0] // own[1]
        return width, height, round((wanted[0] - width) / 2), round((wanted[1] - height) / 2)
    scale = min(wanted[0] / own[0], wanted[1] / own[1])
    width, height = (max(1, round(scale * side)) for side in own)
    if how["resize"] == "pad":
        return width, height, 0, 0
    return width, height, (wanted[0] - width) // 2, (wanted[1] - height) // 2


def to_picture(own: tuple[int, int], wanted: tuple[int, int], how: Any) -> tuple[float, ...]:
    """The factor and the shift from the input's x to the picture's, and those of y."""
    width, height, left, top = placement(own, wanted, how)
    across, down = own[0] / width, own[1] / height
    return across, -left * across, down, -top * down


def _opencv_taps(own: int, resized: int, is_row: bool) -> Any:
    """Two places and two weights of 11 bits. Only along a row does an edge take all the weight."""
    centres = ((np.arange(resized) + 0.5) * (1 / (resized / own)) - 0.5).astype(np.float32)
    below = np.floor(centres)
    beyond = centres - below
    if is_row:
        beyond[(below < 0) | (below >= own - 1)] = 0
    places = np.stack([below, below + 1]).astype(int).clip(0, own - 1)
    return places, np.rint(np.stack([1 - beyond, beyond]) * 2048).astype(np.int32)


def _as_opencv(pick: Any, own: tuple[int, int], width: int, height: int) -> Any:
    """cv2.resize with INTER_LINEAR, to the last bit. `pick` gives chosen rows and columns."""
    columns, across = _opencv_taps(own[0], width, is_row=True)
    rows, down = _opencv_taps(own[1], height, is_row=False)
    if not across[1].any() and not down[1].any():
        return pick((rows[0], columns[0]))
    total = 2
    for places, weights in zip(rows, down):
        narrowed = sum(pick((places, x)) * by[:, None] for x, by in zip(columns, across))
        total += (narrowed >> 4) * weights[:, None, None] >> 16
    return total >> 2


def _resized(picture: Any, channels: int, width: int, height: int, interpolation: str) -> Any:
    if interpolation == "opencv" and isinstance(picture, Frame):  # Convert only what is read.
        return _as_opencv(partial(picture.colours, channels), picture.size, width, height)
    pixels = colours_of(picture, channels)
    if interpolation == "opencv":
        return _as_opencv(partial(_picked, pixels), picture.size, width, height)
    from PIL import Image

    # Band by band, or Pillow would blacken the colour under transparent pixels.
    bands = (Image.fromarray(np.ascontiguousarray(x)) for x in pixels.transpose(2, 0, 1))
    # The rows first. Left to itself, each release of Pillow has its own order, and rounds by it.
    kind = _PILLOW_FILTERS[interpolation]
    narrowed = (band.resize((width, band.height), kind) for band in bands)
    return np.dstack([np.asarray(band.resize((width, height), kind)) for band in narrowed])


def pixels_of(picture: Any, shape: tuple[int, ...], axis: int, how: Any) -> Any:
    """Pixels from 0 to 255, fitted to `shape` and repeated over its batch.

    `how` has the channel_order, resize, interpolation, pad_value and crop_from.
    """
    wanted = picture_size(shape, axis)
    width, height, left, top = placement(picture.size, wanted, how)
    if width * height > _MOST_PIXELS:
        raise ValueError(f"it is too narrow to crop: it would first grow to {width}x{height}")
    resized = _resized(picture, shape[axis], width, height, how["interpolation"])
    seen = resized[max(-top, 0) : wanted[1] - top, max(-left, 0) : wanted[0] - left]
    pixels = np.full((wanted[1], wanted[0], shape[axis]), how["pad_value"], np.uint8)
    pixels[max(top, 0) : top + height, max(left, 0) : left + width] = seen
    if how["channel_order"] == "bgr" and shape[axis] > 1:
        pixels[..., :3] = pixels[..., 2::-1].copy()
    return np.broadcast_to(pixels if axis == len(shape) - 1 else pixels.transpose(2, 0, 1), shape)
