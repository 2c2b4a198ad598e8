"""The program `run`: its pool, its state, the failures that it reports, and how it is built."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from c_runner import (
    STRICT,
    TEST_SOURCES,
    echo_bundle,
    echo_size,
    lines_of,
    refusal,
    require_program,
    sanitized,
    saved,
    succeed,
)

from npuopt.codegen.bundle.folder import C_SOURCES
from npuopt.targets import BUILT_IN, get_backend

PICTURE = echo_size({"y": (1, 1, 2, 2)}, picture=True)
STATEFUL = echo_size({"x": (1, 2), "h": (1, 2, 1, 2)})


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my 'bundle' $x")
    state = [{"input": "h_in", "output": "h", "most": 3}]
    constants = echo_bundle(folder, [PICTURE, STATEFUL], state=state)
    (folder / "c").mkdir()
    return sanitized(folder / "c/run", constants, TEST_SOURCES / "echo.c")


@pytest.fixture
def frames(tmp_path):
    """Seven frames of NV12, each darker than the last."""
    levels = [[235 - 30 * index] * 4 + [128, 128] for index in range(7)]
    (tmp_path / "frames.yuv").write_bytes(np.uint8(levels).tobytes())
    return [tmp_path / "frames.yuv", "--nv12", "2x2"]


def test_a_pool_takes_a_core_for_each_context_and_keeps_the_order(program, frames):
    command = [str(x) for x in (program, *frames, "--contexts", 4, "--json")]
    # A darker frame is done sooner.
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PAUSE": "1e5"}
    )

    assert [x for x in done.stderr.splitlines() if "core" in x] == [f"core {x}" for x in "0120"]
    assert done.stdout == succeed(program, *frames, "--json").decode()
    assert len(set(done.stdout.splitlines())) == 7


def test_state_starts_from_zeros_and_is_carried(program, tmp_path):
    files = saved(tmp_path, [np.float32([[index, 0]]) for index in range(3)])

    runs = lines_of(program, *files, ADD="1", TYPE="4", SCALE="0.5", ZERO_POINT="-7", LANES="8")

    assert [x["values"] for x, _ in runs] == [[1, 1], [2, 1], [3, 1]]
    assert [h["values"] for _, h in runs] == [[1] * 4, [2] * 4, [3] * 4]
    assert "The cache is full" in refusal(program, *files, files[0], ADD="1")


def test_a_failure_is_reported_even_if_the_runtime_only_logs_it(program, frames):
    assert "echo_run returned -5" in refusal(program, *frames, STATUS="-5")
    assert "returned 0, but logged: E ECHO: no" in refusal(program, *frames, LOG="E ECHO: no")
    assert "logged: E ECHO" in refusal(program, *frames, "--contexts", 2, LOG="E ECHO")
    unwatched = {"NPU_IGNORE_LOG": "1"}
    assert "returned 3" in refusal(program, *frames, "--contexts", 2, STATUS="3", **unwatched)
    assert len(lines_of(program, *frames, LOG="E ECHO: no", **unwatched)) == 7
    assert len(lines_of(program, *frames, LOG="W ECHO: " + "long " * 200)) == 7


def test_mistakes_get_one_line(program, frames, tmp_path):
    files = {
        "short.ppm": b"P6\n4 4\n255\nabc",
        "deep.ppm": b"P6\n1 1\n65535\nabcdef",
        "huge.ppm": b"P6\n99999999999999999999 1\n255\n",
        "open.ppm": b"P6 # no end",
        "photo.jpg": b"\xff\xd8\xff",
        "empty": b"",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    wrong, fortran, right = saved(tmp_path, [np.zeros(3), np.zeros((2, 3)).T, np.zeros((1, 2))])
    (tmp_path / "cut.npy").write_bytes(right.read_bytes()[:-3])
    for words, cause in [
        ([], "Give a file"),
        (["--jsn"], "no option --jsn"),
        ([tmp_path / "none.ppm"], "No such file"),
        ([tmp_path], "not a plain file"),
        ([tmp_path / "short.ppm"], "cut short"),
        *(([tmp_path / f"{x}.ppm"], "no PPM of 8 bits") for x in ("deep", "huge", "open")),
        *(([tmp_path / x], "Convert it") for x in ("photo.jpg", "empty")),
        *(([x], "damaged") for x in (fortran, tmp_path / "cut.npy")),
        ([wrong, "--size", 1], "takes the shape [1, 2], not [3]"),
        ([right, "--contexts", 2], "carries no state"),
        ([*frames, "--size", 1], "is no picture"),
        ([*frames, "--size", 2], "from 0 to 1"),
        ([*frames, "--threshold", "0,5"], "from 0 to 1"),
        ([*frames, "--contexts", 65], "from 1 to 64"),
        ([*frames, "--bundle", tmp_path], "Copy the whole bundle"),
        ([*frames, "-o", "out.npz"], "redirect --json"),
        ([frames[0], "--nv12", "4x4"], "Check --nv12"),
        ([frames[0], "--nv12", "3x2"], "even width"),
        ([frames[0], "--nv12"], "even width"),
    ]:
        assert cause in refusal(program, *words)
    assert "--bundle" in refusal(shutil.copy(program, tmp_path), *frames)


@pytest.mark.parametrize("compiler", ["aarch64-linux-gnu-gcc", "arm-linux-gnueabihf-gcc"])
def test_it_cross_builds_with_no_warning_for_every_runtime(tmp_path, compiler):
    require_program(compiler)
    require_program("make")
    folder = shutil.copytree(C_SOURCES, tmp_path / "my c")
    echo_bundle(folder, [PICTURE])
    runtimes = {tuple(get_backend(x.toolchain).c_runtime(x).files) for x in BUILT_IN}
    assert len(runtimes) == 4

    for files in runtimes:
        copies = [shutil.copy2(file, folder / file.name) for file in files]
        succeed("make", "-C", folder, f"CC={compiler}", f"CFLAGS={' '.join(STRICT)}")
        assert (folder / "run").read_bytes()[18] == (183 if "64" in compiler else 40)
        for copy in copies:
            copy.unlink()


def test_a_cmake_project_in_cpp_links_the_library(tmp_path):
    require_program("cmake")
    require_program("g++")
    folder = shutil.copytree(C_SOURCES, tmp_path / "c")
    echo_bundle(folder, [PICTURE])
    shutil.copy(TEST_SOURCES / "echo.c", folder)
    (tmp_path / "app.cpp").write_text(
        '#include "npu.h"\nint main(int, char **words) { return !npu_open(words[1], nullptr); }'
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.10)\nproject(app CXX)\nadd_subdirectory(c)\n"
        "add_executable(app app.cpp)\ntarget_link_libraries(app npu)\n"
    )

    succeed("cmake", "-S", tmp_path, "-B", tmp_path / "build", "-DCMAKE_BUILD_TYPE=Debug")
    succeed("cmake", "--build", tmp_path / "build")

    succeed(tmp_path / "build/app", folder)
