"""Building a bundle's C runner under sanitizers, and the environment of Sophgo's real runtimes."""

import json
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from npuopt.codegen.bundle.constants import constants_text
from npuopt.codegen.bundle.folder import C_SOURCES
from npuopt.frontend.images import Preparation
from npuopt.targets import locate

TEST_SOURCES = Path(__file__).with_name("codegen") / "bundle/c"
STRICT = "-std=c99 -Wall -Wextra -Wpedantic -Wshadow -Werror".split()
SANITIZED = [*STRICT, "-pthread", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def require_program(name):
    if not shutil.which(name):
        pytest.skip(f"There is no {name} here.")


def succeed(*command, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, timeout=300, **settings)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


@cache
def _objects():
    require_program("gcc")
    folder = tempfile.TemporaryDirectory()
    succeed("gcc", *SANITIZED, "-c", *C_SOURCES.rglob("*.c"), cwd=folder.name)
    return folder


def sanitized(program, *sources, has_main=False, flags=()):
    """Links these files with the library, and with the program `run` unless they have a main."""
    own = {x.stem for x in (C_SOURCES / "program").glob("*.c")} if has_main else ()
    objects = [x for x in Path(_objects().name).iterdir() if x.stem not in own]
    linked = [*objects, *flags, "-ldl", "-lm"]
    succeed("gcc", *SANITIZED, f"-I{C_SOURCES}", *sources, *linked, "-o", program)
    return program


@cache
def sanitized_runner(bundle):
    """The bundle's own constants and runtime, with the library that is built once."""
    own = [x for x in (bundle / "c").glob("*.c") if not (C_SOURCES / x.name).exists()]
    return sanitized(bundle / "c/sanitized", *own)


def lines_of(*command, **variables):
    """What a runner prints with --json: a list for each run."""
    printed = succeed(*command, "--json", env=os.environ | variables)
    return [json.loads(line) for line in printed.splitlines()]


def refusal(*command, **variables):
    """The last line of a runner that exits 2."""
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 2, done.stderr
    return done.stderr.splitlines()[-1]


def software_device(folder, chip):
    """The variables with which Sophgo's real runtime computes as this chip."""
    home = locate("tpu-mlir").parents[1]
    (libraries,) = home.glob("lib/python*/site-packages/tpu_mlir/lib")
    (private := folder / chip).mkdir(exist_ok=True)  # Simulations repoint the wheel's own link.
    if not (private / "libcmodel.so").is_symlink():
        (private / "libcmodel.so").symlink_to(libraries / f"libcmodel_{chip}.so")
    # The vendor's libraries leak, and free with the wrong call.
    options = "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0"
    return {"LD_LIBRARY_PATH": f"{private}:{libraries}", "ASAN_OPTIONS": options}


def echo_size(shapes, decoders=(), picture=False, mean=None, std=None, layout="as in ONNX"):
    """A manifest's size, for a file that gives each input NAME_in back as NAME."""

    def tensor(name, shape, layout="as in ONNX"):
        shape = [shape[i] for i in (0, 2, 3, 1)] if layout == "NHWC" else shape
        stored = {"name": name, "scale": None}
        return {
            "name": name,
            "shape": shape,
            "layout": layout,
            "stored": stored,
            "mean": mean,
            "std": std,
        }

    given = {f"{name}_in": list(shape) for name, shape in shapes.items()}
    part = {
        "on_npu": True,
        "file": "model",
        "inputs": [tensor(x, s, layout if len(s) == 4 else "as in ONNX") for x, s in given.items()],
        "outputs": [tensor(name, list(shape)) for name, shape in shapes.items()],
        "runtime_normalizes": mean is not None,
        "samples": [],
        "reference": "itself",
        "tolerance": 0.01,
    }
    statistics = {"channel_axis": 1, "mean": mean, "std": std}
    return {
        "name": "echo",
        "inputs": [{"name": name, "shape": shape, **statistics} for name, shape in given.items()],
        "parts": [part],
        "decoders": list(decoders),
        "why_no_answers": "It has no task.",
        "test": {"prepared": {next(iter(given)): 0} if picture else {}},
    }


def echo_bundle(folder, sizes, **entries):
    """Writes what the C runner needs of a bundle. Returns constants.c."""
    manifest = {"chip": "none", "library": "none", "test_picture": "test.ppm", "chip_cores": 3}
    manifest |= {"cores": None, "state": [], "sizes": sizes, **Preparation().settings, **entries}
    for size in sizes:
        (folder / size["parts"][0]["file"]).touch()
    (folder / "manifest.json").write_text("{}")
    (folder / "constants.c").write_text(constants_text(folder, manifest))
    return folder / "constants.c"


def saved(folder, arrays):
    paths = [folder / f"{index}.npy" for index in range(len(arrays))]
    for path, array in zip(paths, arrays):
        np.save(path, array)
    return paths
