"""Finding, installing and outliving the toolchains."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from compiler_graphs import small_net

from npuopt import install_toolchain
from npuopt.cli import toolchain as command
from npuopt.cli.parser import make_parser
from npuopt.codegen import Environment
from npuopt.codegen.trial import try_toolchain
from npuopt.errors import InputError, ToolchainError
from npuopt.targets import compiler_for, get_backend, locate

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="The toolchains run on Linux.")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUOPT_CACHE", str(tmp_path / "my cache"))
    for name in ("RKNN1", "RKNN2", "TPU_MLIR"):
        monkeypatch.delenv(f"NPUOPT_{name}_PYTHON", raising=False)


def run(*arguments):
    return command.run(make_parser("toolchain").parse_args(arguments))


def place_of(name):
    return Environment(get_backend(name))


def half_install(name):
    python = place_of(name).home / "bin/python"
    python.parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    return python


def test_a_missing_toolchain_says_how_to_get_it(empty_cache, capsys):
    with pytest.raises(ToolchainError, match="npuopt toolchain install tpu-mlir"):
        compiler_for("bm1684")
    assert run("list") == 0
    assert capsys.readouterr().out.count("not installed") == 4


def test_an_install_counts_only_once_it_is_marked(empty_cache):
    python = half_install("rknn2")
    assert locate("rknn2") is None
    place_of("rknn2").mark_ready(True)
    assert locate("rknn2") == python


def test_the_users_own_environment_comes_first(empty_cache, monkeypatch, tmp_path):
    python = half_install("tpu-mlir")
    monkeypatch.setenv("NPUOPT_RKNN2_PYTHON", str(python.parent.parent))
    assert locate("rknn2") == python
    monkeypatch.setenv("NPUOPT_RKNN2_PYTHON", str(tmp_path / "nothing"))
    with pytest.raises(ToolchainError, match=r"NPUOPT_RKNN2_PYTHON .* not a program"):
        locate("rknn2")


@linux_only
def test_an_environment_without_the_toolkit_is_named(empty_cache, monkeypatch):
    monkeypatch.setenv("NPUOPT_RKNN2_PYTHON", sys.executable)
    with (
        compiler_for("rk3588") as compiler,
        pytest.raises(ToolchainError, match="No module named 'rknn'"),
    ):
        compiler.build(small_net()[0])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["install"], "Say which"),
        (["install", "rknn-2"], "Did you mean 'rknn2'"),
        (["install", "rk1808"], "no registry.*NPUOPT_RKNN1_PYTHON"),
    ],
)
def test_bad_calls(empty_cache, arguments, said):
    with pytest.raises(InputError, match=said):
        run(*arguments)


@linux_only
def test_arm64_has_pins_of_its_own_where_the_vendor_has_wheels(empty_cache, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert "torch==1.13.1" in place_of("rknn2").pins.read_text()
    with pytest.raises(ToolchainError, match="no release for Linux on aarch64"):
        install_toolchain("tpu-mlir")


@linux_only
def test_a_failed_install_leaves_nothing_that_counts(empty_cache, monkeypatch, tmp_path, python_of):
    python_of("3.10")
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    half_install("rknn2")
    with pytest.raises(ToolchainError, match="Installing RKNN-Toolkit2 failed"):
        install_toolchain("rknn2")
    assert locate("rknn2") is None


@linux_only
def test_a_second_install_waits_for_the_first_and_uses_it(empty_cache):
    toolchain, python = place_of("rknn2"), half_install("rknn2")
    waiting, found = threading.Event(), []
    second = threading.Thread(
        target=lambda: found.append(install_toolchain("rk3588", progress=lambda _: waiting.set()))
    )
    with (toolchain.home.parent / "rknn2.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        second.start()
        assert waiting.wait(60) and not found
        toolchain.mark_ready(True)
    second.join()
    assert found == [python]


@pytest.mark.vendor
@pytest.mark.parametrize("chip", ["rk3588", "bm1684"])
def test_the_trial_passes(installed, chip, tmp_path):
    name = installed(chip).toolchain
    try_toolchain(get_backend(name), installed(chip), locate(name), tmp_path / "log")
    assert "Wrote model" in (tmp_path / "log").read_text()


HANGS = """
import os, subprocess

class RKNN:
    def __init__(self, verbose):
        sleeper = subprocess.Popen(["sleep", "600"])
        with open(os.environ["STARTED"] + "~", "w") as file:
            file.write("%d %d %d %s" % (os.getppid(), os.getpid(), sleeper.pid, os.getcwd()))
        os.replace(os.environ["STARTED"] + "~", os.environ["STARTED"])
        sleeper.wait()
"""
BUILDS = """
import sys
from npuopt.targets import compiler_for
with compiler_for("rk1808") as compiler:
    compiler.build(sys.argv[1])
"""


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@linux_only
@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT"])
def test_a_hung_compiler_dies_with_its_parent(tmp_path, how):
    (tmp_path / "rknn").mkdir()
    (tmp_path / "rknn/api.py").write_text(HANGS)
    (tmp_path / "m.onnx").write_bytes(small_net()[0].SerializeToString())
    started = tmp_path / "started"
    settings = {"NPUOPT_RKNN1_PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", BUILDS, "m.onnx"],
        cwd=tmp_path,
        env=os.environ | settings | {"STARTED": str(started)},
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        assert eventually(started.exists)
        parent.send_signal(signal.Signals[how])

    *pids, scratch = started.read_text().split(maxsplit=3)
    assert eventually(lambda: not any(map(is_running, pids)))
    assert not Path(scratch).parent.exists()
