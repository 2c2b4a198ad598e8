"""The C runner's use of Rockchip's layouts and types, on stand-ins that give their inputs back."""

from pathlib import Path

import numpy as np
import pytest
from c_runner import echo_bundle, echo_size, lines_of, refusal, sanitized, saved

from npuopt.targets import get_backend, get_target

SHAPE, MEAN = (1, 3, 5, 7), [0, 10, 20]


@pytest.mark.parametrize(
    ("chip", "stand_in"), [("rv1106", "toolkit2"), ("rv1103b", "toolkit2"), ("rk1808", "toolkit1")]
)
def test_frames_and_arrays_come_back_normalised(tmp_path, chip, stand_in):
    target = get_target(chip)
    runtime = get_backend(target.toolchain).c_runtime(target)
    size = echo_size(
        {"a": SHAPE, "b": SHAPE}, picture=True, mean=MEAN, std=[0.5] * 3, layout="NHWC"
    )
    sources = [echo_bundle(tmp_path, [size], chip=chip, library=runtime.library)]
    sources += [x for x in runtime.files if x.suffix == ".c"]
    sources.append(Path(__file__).with_name("c") / f"{stand_in}_echo.c")
    flags = ["-rdynamic", "-Wno-unused-parameter", f"-I{runtime.files[0].parent}"]
    program = sanitized(tmp_path / "run", *sources, flags=flags)
    pixels = np.random.default_rng(0).integers(0, 100, SHAPE, np.uint8)
    (tmp_path / "a.ppm").write_bytes(b"P6 7 5 255\n" + pixels[0].transpose(1, 2, 0).tobytes())
    below_zero = pixels - np.float32(50)  # These are no bytes, so the runtime must not get bytes.
    files = saved(tmp_path, [pixels[:, ::-1].copy(), below_zero])

    for given, arrays in [
        ((tmp_path / "a.ppm", files[0]), (pixels, pixels[:, ::-1])),
        ((files[1], files[1]), (below_zero, below_zero)),
    ]:
        if chip == "rv1103b" and arrays[0] is below_zero:
            assert "takes only bytes" in refusal(program, *given)
            continue
        (outputs,) = lines_of(program, *given)
        want = [((x - np.reshape(MEAN, (3, 1, 1))) / 0.5).ravel().tolist() for x in arrays]
        assert [x["values"] for x in outputs] == want
