"""Reruns, signals, and flags as a hurried user gives them: nothing is lost or left stale."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from compiler_graphs import between_convs, node, small_net
from PIL import Image

import npuopt
from npuopt.cli.flags import keywords, rows_named
from npuopt.cli.parser import make_parser, split_command

posix = pytest.mark.skipif(os.name != "posix", reason="These signals and links are POSIX's.")


@pytest.fixture(autouse=True)
def folder(cli, monkeypatch):
    monkeypatch.delenv("NPUOPT_RKNN1_PYTHON", raising=False)
    onnx.save(small_net()[0], "m.onnx")
    for name, count in (("day", 2), ("night", 1)):
        Path(name).mkdir()
        for index in range(count):
            Image.new("RGB", (9, 9), (index, 50, 200)).save(f"{name}/{index}.png")


def test_a_rerun_moves_aside_what_the_user_put_or_changed_in_the_build_folder(cli):
    cli("m.onnx -t rk1808 -o o.onnx --compile")
    assert "is now in" not in cli("m.onnx -t rk1808 -o o.onnx --compile")[1]
    for name in ("build.py", "model.rknn"):
        Path("o.build", name).write_text("mine")

    _, said = cli("m.onnx -t rk1808 -o o.onnx --compile")

    assert {x.name: x.read_text() for x in Path("o.build.1").iterdir()} == {
        "build.py": "mine",
        "model.rknn": "mine",
    }
    assert "is now in o.build.1" in said and not Path("o.build/model.rknn").exists()


def test_a_compiled_file_of_another_model_is_named(cli):
    cli("m.onnx -t rk3588 -o o.onnx")
    Path("o.rknn").write_text("compiled")
    assert "earlier run" not in cli("m.onnx -t rk3588 -o o.onnx")[1]
    onnx.save(between_convs([node("Relu", ["a"], ["b"])])[0], "m.onnx")
    assert "o.rknn is from an earlier run" in cli("m.onnx -t rk3588 -o o.onnx")[1]


@pytest.mark.parametrize(
    "flags",
    [
        "--data day/0.png -o day/0.png",
        "--data day -o day/1.png",
        "--data list.json --report list.json",
        "--plugin mine.py -o mine.py",
    ],
)
def test_no_output_replaces_an_input(cli, flags):
    Path("list.json").write_text("day/0.png\n")
    Path("mine.py").write_text("import npuopt\nchip = npuopt.Target(name='mine')\n")
    before = {file: file.read_bytes() for file in Path().rglob("*.*") if file.suffix != ".pyc"}

    code, said = cli(f"m.onnx -t rk3588 {flags}")

    assert code == 2 and "is an input" in said
    assert before == {x: x.read_bytes() for x in Path().rglob("*.*") if x.suffix != ".pyc"}


def test_every_data_flag_counts(cli):
    assert "3 of your samples" in cli("m.onnx -t rk3588 --data day --data night")[1]


@pytest.mark.parametrize("data", ["--data day", "--data pixels.npy", ""])
@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ("--mean 0.4,0.5,0.6 --std 0.2", "--mean 102,127.5,153 --std 51"),
        ("--mean 0.5", "--mean 127.5 --std 255"),
        ("--mean 127.5 --std 0.0078125", "--mean 127.5 --std 128"),
    ],
)
def test_statistics_for_pixels_up_to_1_are_refused_with_a_cure(cli, data, flags, cure):
    np.save("pixels.npy", np.full(small_net()[1]["x"].shape, 200, np.uint8))

    code, said = cli(f"m.onnx -t rk3588 {data} {flags}")

    assert code == 2 and cure in said


def test_statistics_for_pixels_up_to_1_suit_such_arrays(cli):
    np.save("unit.npy", np.full(small_net()[1]["x"].shape, 0.7))
    assert cli("m.onnx -t rk3588 --data unit.npy --mean 0.5 --std 0.2")[0] == 0
    assert cli("m.onnx -t rk3588 --data day --mean 102,127.5,153 --std 51")[0] == 0


@pytest.mark.parametrize(
    "line",
    [
        "m.onnx -t x --mean -1,2,-3 --std 4",
        "--mean -1 2 -3 --std 4 m.onnx -t x",
        "-t x --std=4 --mean=-1, 2, -3 m.onnx",
        "--mean [-1, 2, -3e0] m.onnx -t x --std 4",
        "-t x --mean -1 2 -3 check m.onnx --std 4",
    ],
)
def test_numbers_may_be_negative_and_flags_may_come_first(line):
    name, rest = split_command(line.split())
    args = make_parser(name).parse_args(rest)
    assert (name, args.model) == ("check" if "check" in line else None, "m.onnx")
    assert keywords(args, rows_named("mean", "std")) == {"mean": (-1, 2, -3), "std": (4,)}


def test_a_value_that_is_a_commands_name_is_no_command():
    assert split_command(["--data", "check", "m.onnx", "passes"])[0] is None


def test_a_flag_that_is_overridden_is_mentioned(cli):
    assert "rk3588 counts, and rk1808 does not" in cli("m.onnx -t rk1808 -t rk3588")[1]


@posix
def test_a_model_in_the_hubs_cache_is_read_through_its_links(cli):
    for name in ("blobs", "snapshot"):
        Path(name).mkdir()
    external = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(small_net()[0], "snapshot/m.onnx", **external)
    for number, file in enumerate(sorted(Path("snapshot").iterdir())):
        file.rename(f"blobs/{number}")
        file.symlink_to(f"../blobs/{number}")

    assert cli("snapshot/m.onnx -t rk3588 -o o.onnx")[0] == 0
    assert npuopt.compare("m.onnx", "o.onnx").same


# The step stands for a call into onnxruntime: C code, which no Python handler interrupts.
STUCK = """
import ctypes, pathlib, signal, sys
from npuopt.cli.main import main
from npuopt.driver import job

def check(*arguments):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() if {deaf} else [])
    pathlib.Path("started").touch()
    ctypes.CDLL(None).sleep(600)

job.Job.check = check
for number in (signal.SIGINT, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
sys.exit(main())
"""


@posix
@pytest.mark.parametrize(
    ("name", "deaf"), [("SIGINT", False), ("SIGHUP", False), ("SIGTERM", True)]
)
def test_a_signal_ends_the_run_and_leaves_the_old_files_as_they_were(name, deaf):
    for file in ("o.onnx", "o.rknn"):
        Path(file).write_text("old")
    number = getattr(signal, name)
    call = [sys.executable, "-c", STUCK.format(deaf=deaf), "m.onnx", "-t", "rk3588", "-o", "o.onnx"]
    with subprocess.Popen(call, env=os.environ | {"TMPDIR": str(Path.cwd())}) as process:
        while process.poll() is None and not Path("started").exists():
            time.sleep(0.05)
        process.send_signal(number)
        try:
            assert process.wait(120) == 128 + number
        finally:
            process.kill()
    assert not list(Path().glob("*npuopt-*")) and Path("o.onnx").read_text() == "old"


def test_the_library_saves_what_the_command_would(cli):
    cli("m.onnx -t rk1808 -o command.onnx")
    result = npuopt.optimize("m.onnx", "rk1808")

    assert result.save("library.onnx") == [Path("library.onnx")]
    for name in ("r.json", "r.html"):
        result.report.save(name)

    assert Path("library.onnx").read_bytes() == Path("command.onnx").read_bytes()
    assert npuopt.Report.load("r.json").to_html() == Path("r.html").read_text(encoding="utf-8")
    ranges = {"x": npuopt.Range(-1.0, 1.0, np.float32(1 / 127).item(), 0, "int8")}
    npuopt.write_ranges(ranges, "r.ranges.json")
    assert npuopt.read_ranges("r.ranges.json") == ranges
