"""The conventions of resizing, against what OpenCV 5.1 and torchvision 0.28 were seen to give."""

import zlib

import numpy as np
import pytest

from npuopt.errors import InputError
from npuopt.frontend.images import Preparation
from npuopt.frontend.pixels import Frame, pixels_of, placement, to_picture

NOISE = (np.arange(54 * 70 * 3) ** 2 % 251).astype(np.uint8).reshape(54, 70, 3)


@pytest.mark.parametrize(
    ("size", "crc"),
    [
        ((32, 20), 3798114464),
        ((35, 27), 2841758224),
        ((14, 18), 3735734961),
        ((101, 77), 2496098548),
    ],
)
def test_opencvs_resize_to_the_last_bit(size, crc):
    how = Preparation(interpolation="opencv").settings
    assert zlib.crc32(pixels_of(Frame(NOISE, "rgb"), (*size[::-1], 3), 2, how).tobytes()) == crc


def test_opencvs_nv12():
    assert zlib.crc32(Frame(NOISE[..., 0], "nv12").colours(3).tobytes()) == 2406940546


@pytest.mark.parametrize(
    ("how", "own", "placed"),
    [
        (Preparation(resize="letterbox"), (500, 375), (224, 168, 0, 28)),
        (Preparation(resize="pad"), (375, 500), (168, 224, 0, 0)),
        (Preparation(resize="crop"), (500, 375), (298, 224, -37, 0)),
        (Preparation(resize="crop", crop_from=256), (500, 375), (341, 256, -58, -16)),
    ],
)
def test_where_a_picture_lies_and_the_way_back(how, own, placed):
    assert placement(own, (224, 224), how.settings) == placed

    width, height, left, top = placed
    across, x, down, y = to_picture(own, (224, 224), how.settings)
    assert (across * left + x, down * top + y) == pytest.approx((0, 0))
    assert (across * (left + width) + x, down * (top + height) + y) == pytest.approx(own)


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"interpolation": "open-cv"}, "opencv"),
        ({"pad_value": 0}, "Add --resize letterbox"),
        ({"resize": "pad", "pad_value": 256}, "from 0 to 255"),
        ({"crop_from": 256}, "Add --resize crop"),
        ({"resize": "crop", "crop_from": 0}, "1 to 16384"),
        ({"resize": "crop", "crop_from": 200}, "less than the input's 224"),
    ],
)
def test_settings_that_cannot_work_are_refused(how, cause):
    with pytest.raises(InputError, match=cause):
        Preparation(**how).require_fit((1, 3, 224, 224), 1)
