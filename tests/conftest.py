import os
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from uv import find_uv_bin

from npuopt import targets
from npuopt.cli.main import main
from npuopt.codegen import Environment
from npuopt.irgraph.query import Declined, require
from npuopt.targets import get_backend, get_target

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
# Seeded, so that a failure repeats. HYPOTHESIS_PROFILE=explore searches further, at random.
settings.register_profile("seeded", derandomize=True, max_examples=30, **_COMMON)
settings.register_profile("quick", derandomize=True, max_examples=5, **_COMMON)
settings.register_profile("explore", derandomize=False, max_examples=300, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))
os.environ["NPUOPT_CACHE_GB"] = "0"  # No test may get another's results.


def pytest_addoption(parser):
    parser.addoption("--share", default="1/1", metavar="K/N", help="run the Kth of every N tests")


def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("--share").split("/"))
    items[:] = items[first - 1 :: step]


@pytest.fixture(scope="session", autouse=True)
def note_refusals():
    """With NPUOPT_TEST_REFUSALS naming a folder, notes there each line that declined a rewrite."""
    folder, lines = os.environ.get("NPUOPT_TEST_REFUSALS"), set()

    def note(self, *reason):
        frame = sys._getframe(1)
        frame = frame.f_back if frame.f_code is require.__code__ else frame
        lines.add(f"{frame.f_code.co_filename}:{frame.f_lineno}\n")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Declined, "__init__", note)
        yield
    if folder:
        Path(folder).mkdir(exist_ok=True)
        Path(folder, f"{os.getpid()}.txt").write_text("".join(lines), "utf-8")


@pytest.fixture(scope="session")
def installed():
    """Gives a chip's target, or skips the test if its toolchain is missing."""

    def target_of(chip):
        target = get_target(chip)
        place = Environment(get_backend(target.toolchain))
        if os.environ.get("NPUOPT_TEST_TOOLCHAIN", target.toolchain) != target.toolchain:
            pytest.skip("NPUOPT_TEST_TOOLCHAIN names another toolchain.")
        if place.locate() is None:
            pytest.skip(f"{place.tool.title} is not installed. {place.how_to_get}")
        return target

    return target_of


@pytest.fixture(scope="session")
def compiler_for(installed):
    compilers = {}
    with ExitStack() as stack:

        def get(chip):
            if chip not in compilers:
                compilers[chip] = stack.enter_context(targets.compiler_for(installed(chip)))
            return compilers[chip]

        yield get


@pytest.fixture(scope="session")
def python_of():
    """Gives a Python of a version, as uv finds it, or skips the test."""

    def find(version):
        ask = [find_uv_bin(), "python", "find", "--no-project", version]
        found = subprocess.run(
            ask, env=os.environ | {"PYENV_VERSION": version}, capture_output=True
        )
        if found.returncode:
            pytest.skip(f"There is no Python {version} here.")
        return Path(os.fsdecode(found.stdout.strip()))

    return find


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs a command line in an empty folder. Gives its exit code and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def call(command):
        capfd.readouterr()
        code = main(shlex.split(command.removeprefix("npuopt ")))
        return code, "".join(capfd.readouterr())

    return call
