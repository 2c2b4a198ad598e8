"""A vendor is one folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import npuopt
from npuopt.testing import ModelBuilder, op_types

VENDOR = """
from ...codegen import Backend
from ...passes.faults.products import no_outer_product
from ...rewrite.constraint import WRONG, Measured
from ...rewrite.cost import CostModel
from ...rewrite.target import Target

class Toy(Backend):
    name, title, suffix = "toy", "Toy", ".toy"

    def stage(self, staged, folder):
        return {}

class OneMillisecondEach(CostModel):
    lanes = _conv = _cast = _node = lambda *_: 1000
    _output = lambda *_: 0

steps = {"max_stride": 2, "max_dilation": 2, "dilation_surplus": 1}
cost = OneMillisecondEach(source="a guess", error=2, **steps)
fault = Measured("Toy 1").fault(no_outer_product, shows=WRONG)
TARGETS = (Target(name="toy1", toolchain="toy", limits=(fault,), engine=cost),)
BACKENDS = (Toy(),)
"""
SCRIPT = """
import json, shutil
import numpy as np, onnxruntime

def preload():
    pass

def main(on_built):
    settings = json.load(open("build.json"))
    shutil.copy("model.onnx", "model.toy")
    print("Wrote model.toy")
    on_built()
    for n in range(settings["test_samples"]):
        feeds = {x: np.load(f"test/{n}-input-{i}.npy") for i, x in enumerate(settings["inputs"])}
        outputs = onnxruntime.InferenceSession("model.toy").run(None, feeds)
        np.savez(f"test/{n}-simulated.npz", *outputs)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Toolchains run on Linux.")
def test_one_folder_brings_a_chip_a_fault_a_cost_and_a_build(tmp_path):
    unneeded = shutil.ignore_patterns(".*", "tests", "bench", "docs", "build", "*.egg-info")
    package = shutil.copytree(Path(npuopt.__file__).parent, tmp_path / "npuopt", ignore=unneeded)
    (folder := package / "targets/toy").mkdir()
    (folder / "__init__.py").write_text(VENDOR)
    (folder / "build.py").write_text(SCRIPT)
    net = ModelBuilder()
    onnx.save(
        net.finish(net.op("MatMul", net.input([4, 1]), net.input([1, 5]))), tmp_path / "m.onnx"
    )

    done = subprocess.run(
        [sys.executable, "-m", "npuopt", "m.onnx", "-t", "toy1", "--compile"],
        cwd=tmp_path,
        env=os.environ | {"NPUOPT_TOY_PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert op_types(onnx.load(tmp_path / "m.toy1.toy", format="protobuf")) == ["Mul"]
    assert "Time: 1 ms in FP32" in done.stdout
