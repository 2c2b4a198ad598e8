"""The C runner prepares the very pixels that calibration and the Python runner do."""

import subprocess

import numpy as np
import pytest
from c_runner import TEST_SOURCES, sanitized, succeed
from hypothesis import example, given, settings
from hypothesis import strategies as st

from npuopt.frontend.images import INTERPOLATIONS, RESIZES, Preparation
from npuopt.frontend.pixels import Frame, pixels_of

FORMATS = ("rgb", "bgr", "nv12", "grey")


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    program = tmp_path_factory.mktemp("c") / "prepare"
    return sanitized(program, TEST_SOURCES / "prepare.c", has_main=True)


@st.composite
def preparations(draw):
    resize = draw(st.sampled_from(RESIZES))
    return Preparation(
        draw(st.sampled_from(FORMATS[:2])),
        resize,
        draw(st.sampled_from(INTERPOLATIONS)),
        draw(st.integers(0, 255)) if resize in ("letterbox", "pad") else None,
        draw(st.none() | st.integers(40, 60)) if resize == "crop" else None,
    )


def sides(most):
    return st.tuples(st.integers(1, most), st.integers(1, most))


@settings(max_examples=settings().max_examples * 6)
@given(
    preparations(),
    sides(90),
    sides(40),
    st.sampled_from(FORMATS),
    st.sampled_from([1, 3, 4]),
    st.booleans(),
)
@example(Preparation(resize="letterbox"), (96, 54), (32, 32), "nv12", 3, True)
@example(Preparation(resize="letterbox"), (96, 54), (32, 32), "bgr", 3, False)
@example(Preparation(interpolation="opencv"), (96, 40), (32, 20), "rgb", 3, False)
def test_c_gives_pythons_bytes(prepare, how, own, wanted, kind, channels, channels_last):
    width, height = (side + side % 2 * (kind == "nv12") for side in own)
    rows = height * 3 // 2 if kind == "nv12" else height
    row = width * (3 if kind in FORMATS[:2] else 1)
    padded = np.random.default_rng(0).integers(0, 256, (rows, row + 5), np.uint8)
    frame = Frame(padded[:, :row].reshape((rows, width, 3)[: 2 if row == width else 3]), kind)
    shape = (2, *wanted[::-1], channels) if channels_last else (2, channels, *wanted[::-1])
    axis, set_to = 3 if channels_last else 1, how.settings

    numbers = [FORMATS.index(how.channel_order), RESIZES.index(how.resize)]
    numbers += [INTERPOLATIONS.index(set_to["interpolation"]), set_to["pad_value"]]
    numbers += [how.crop_from or 0, *shape, axis, FORMATS.index(kind), width, height, row + 5]
    data = padded.tobytes()[:-5]  # The last row needs no padding.
    got = succeed(prepare, *numbers, len(data), input=data)

    np.testing.assert_array_equal(
        np.frombuffer(got, np.uint8).reshape(shape), pixels_of(frame, shape, axis, set_to)
    )


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        ("0 8 8 8", "a row has 24 bytes"),
        ("2 7 8 0", "even sides"),
        ("0 0 8 0", "from 1 to 32768"),
        ("0 8 40000 0", "from 1 to 32768"),
        ("9 8 8 0", "unknown format"),
    ],
)
def test_a_frame_that_cannot_be_is_refused(prepare, frame, cause):
    command = [prepare, *f"0 0 0 0 0 1 3 4 4 1 {frame} 1".split()]
    done = subprocess.run(command, input="x", capture_output=True, text=True)
    assert done.returncode == 1 and cause in done.stderr
