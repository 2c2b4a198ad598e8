"""Both runners on Sophgo's real runtimes, which compute on the vendor's software devices."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from c_runner import (
    STRICT,
    lines_of,
    refusal,
    require_program,
    sanitized_runner,
    software_device,
    succeed,
)
from square_scenes import BLUE, RED, scene, square_finder, write_scenes

import npuopt
from npuopt.codegen.bundle.measured import read_measured
from npuopt.codegen.bundle.self_test import are_alike

pytestmark = pytest.mark.vendor

LETTERS = "红蓝" + "abcdefghijklmnopqrstuvwxyz0123456789"


@pytest.fixture(scope="module", params=["bm1688", "cv181x"])
def made(request, installed, tmp_path_factory):
    """A bundle, a frame, and the variables of its device."""
    target, folder = installed(request.param), tmp_path_factory.mktemp("real")
    write_scenes(folder / "photos")
    scene((1, 1, RED), (3, 0, BLUE), (6, 3, RED)).save(folder / "frame.ppm")
    (folder / "letters.txt").write_bytes("\r\n".join(LETTERS).encode("utf-8-sig"))
    options = npuopt.CompileOptions(bundle=folder / "b", class_names=folder / "letters.txt")
    prepared = {"data": folder / "photos", "std": [255], "resize": "letterbox"}
    result = npuopt.optimize(
        square_finder(["y", "y1", "y2"]),
        target,
        output=folder / "m.onnx",
        compile=options,
        **prepared,
    )
    assert result.report.exit_code == 0
    return folder / "b", folder / "frame.ppm", software_device(folder, request.param)


def test_c_and_python_find_the_boxes_the_class_and_the_text(made):
    bundle, frame, device = made

    pooled = [frame, frame, "--contexts", 2]  # On bm1688, one on each core.

    in_c, again = lines_of(sanitized_runner(bundle), *pooled, **device)
    in_python = lines_of(sys.executable, bundle / "run.py", *pooled, **device)

    assert in_c == again and are_alike([in_c, in_c], in_python)
    found = {name: [x for x in in_c if x["output"] == name] for name in ("y", "y1", "y2")}
    boxes = sorted([*x["box"], x["class"]] for x in found["y"])
    squares = [[32, 32, 64, 64, 0], [96, 0, 128, 32, 1], [192, 96, 224, 128, 0]]
    np.testing.assert_allclose(boxes, squares, atol=0.6)
    assert [x["class"] for x in found["y1"]] == [0, 1, 2]
    assert [x["text"] for x in found["y2"]] == ["红蓝红"]


def test_the_self_test_passes_and_a_benchmark_is_saved(made, tmp_path):
    bundle, _, device = made
    words = ["--self-test", "--benchmark", "--frames", 1, "-o", tmp_path / "times.json"]

    # As on a PCIe card, whose memory cannot be mapped.
    said = succeed(sanitized_runner(bundle), *words, env=os.environ | device | {"NPU_COPY": "1"})

    assert said.count(b"agrees") == 3 and b"self-test passed" in said
    found = read_measured(tmp_path / "times.json")
    assert (found.frame, found.contexts) == ("1920x1080 nv12", 2)
    assert min(found.steps["infer"]) > 0 < found.pool_frames_per_second and found.estimate_ms


@pytest.mark.parametrize("made", ["cv181x"], indirect=True)
def test_the_walk_throughs_program_prints_the_boxes(made, tmp_path):
    require_program("make")
    bundle, _, device = made
    page = (Path(__file__).parents[3] / "docs/walks.md").read_text(encoding="utf-8")
    (source,) = re.findall(r"```c\n(.*?)```", page, re.DOTALL)
    (tmp_path / "boxes.c").write_text(source)
    (tmp_path / "detector").symlink_to(bundle)
    succeed("make", "-C", bundle / "c", "libnpu.a", f"CFLAGS=-O2 {' '.join(STRICT)}")
    succeed(
        *re.search(r"^\S*gcc( boxes\.c.*)", page, re.MULTILINE).expand(r"gcc\1").split(),
        cwd=tmp_path,
    )
    light, chroma = np.full((1080, 1920), 102, np.uint8), np.full((540, 960, 2), 128, np.uint8)
    light[300:540, 720:960], chroma[150:270, 360:480] = 81, (90, 240)  # Red.

    frames = 2 * (light.tobytes() + chroma.tobytes())
    said = succeed(tmp_path / "boxes", input=frames, cwd=tmp_path, env=os.environ | device)

    boxes = [x for x in re.findall(r"class 0 .* at (.*)", said.decode()) if x != "0 0 0 0"]
    assert len(source.splitlines()) <= 20 and len(boxes) == 2
    np.testing.assert_allclose(np.float32(boxes[0].split()), [720, 300, 960, 540], atol=3)


@pytest.mark.parametrize("made", ["cv181x"], indirect=True)
def test_the_c_self_test_sees_each_kind_of_damage(made, tmp_path):
    program, device = sanitized_runner(made[0]), made[2]

    def after(pattern, change):
        copy = shutil.copytree(made[0], tmp_path / str(len(list(tmp_path.iterdir()))))
        (file,) = copy.glob(pattern)
        change(file)
        command = [program, "--self-test", "--bundle", copy]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | device)
        assert done.returncode == 1
        return [x for x in done.stdout.splitlines()[:-1] if not x.startswith("agrees")]

    def cut(file):
        file.write_bytes(file.read_bytes()[:-99])

    def darken(file):
        file.write_bytes(file.read_bytes()[:-9000] + bytes(9000))

    def move_a_box(file):
        (first,), *rest = map(json.loads, file.read_text("utf-8").splitlines())
        first["box"][0] += 1
        file.write_text(
            "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in [[first], *rest]), "utf-8"
        )

    def swap_colours(file):
        first, *rest = np.load(file).values()
        np.savez(file, first[:, ::-1].copy(), *rest)

    for pattern, change, cause in [
        ("*/npu.cvimodel", cut, "CHANGED"),
        ("*/npu.sample0.npz", lambda x: x.write_bytes(x.read_bytes()[:9000]), "FAILS"),
        ("test.ppm", darken, "DIFFERS     the preparation"),
        ("*/answers.jsonl", move_a_box, "DIFFERS     the decoder"),
        ("*/npu.sample0.npz", swap_colours, "DIFFERS     1x3x64x64/npu.cvimodel"),
    ]:
        (line,) = after(pattern, change)
        assert line.startswith(cause)
    damaged, frame = tmp_path / "0", made[1]
    assert "Copy the bundle again" in refusal(program, frame, "--bundle", damaged, **device)
    assert "Copy the bundle again" in refusal(sys.executable, damaged / "run.py", frame, **device)
