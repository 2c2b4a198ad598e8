"""The verdict is on the last thing that the run made, and is never good without evidence."""

import sys
from pathlib import Path

import numpy as np
import pytest
from text_models import model

import npuopt

PLUGIN = """
import npuopt
from npuopt.codegen.folder import write_dataset

class Acme(npuopt.Backend):
    name, title, suffix = "acme", "Acme's compiler", ".acme"

    def stage(self, staged, folder):
        write_dataset(staged, folder, " ")
        return {}

acme = Acme()
chip = npuopt.Target(name="acme1", toolchain="acme", precisions=("fp16", "int8"))
"""
# A vendor whose simulator is onnxruntime, and then FLAW.
SCRIPT = """
import json, shutil
import numpy as np, onnxruntime

def preload():
    pass

def main(on_built):
    shutil.copy("model.onnx", "model.acme")
    print("Wrote model.acme")
    on_built()
    for n in range(json.load(open("build.json"))["test_samples"]):
        x = np.load(f"test/{n}-input-0.npy")
        [y] = onnxruntime.InferenceSession("model.acme").run(None, {"x": x})
        FLAW
        np.savez(f"test/{n}-simulated.npz", y)
"""
ROWS = np.random.default_rng(0).standard_normal((64, 1, 16)).astype(np.float32)
# A cosine cannot see an error beside this offset.
OFFSET = model("float[1,16] x", "m = MatMul(x, w) y = Add(m, c)", w=(16, 6), c=np.full(6, 500, "f"))

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Toolchains run on Linux.")


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUOPT_ACME_PYTHON", sys.executable)
    (tmp_path / "acme.py").write_text(PLUGIN)

    def build(flaw="pass", rows=ROWS, source=OFFSET, mean=(), **settings):
        (tmp_path / "build.py").write_text(SCRIPT.replace("FLAW", flaw))
        return npuopt.optimize(
            source,
            "acme1",
            output=tmp_path / "m.onnx",
            plugins=[tmp_path / "acme.py"],
            data=None if rows is None else [{"x": row} for row in rows],
            mean=mean,
            compile=npuopt.CompileOptions(**settings),
        ).report

    return build


def test_the_vendors_calibration_is_measured_on_samples_that_it_did_not_get(build, tmp_path):
    report = build(quantize="int8")

    assert (report.exit_code, report.verdict.outcome) == (0, "good")
    assert report.compilation.losses[0].samples == 16
    folder = tmp_path / "m.build"
    seen, tested = (
        {x.tobytes() for x in map(np.load, folder.glob(f"{each}/*-input-0.npy"))}
        for each in ("calibration", "test")
    )
    assert len(seen) == 48 and not seen & tested


@pytest.mark.parametrize("min_cosine", [None, 0.99])
def test_lost_answers_fail_however_high_the_cosine(build, min_cosine):
    report = build("y = np.full_like(y, 500)", quantize="int8", min_cosine=min_cosine)

    assert report.compilation.outputs[0].cosine > 0.99
    assert (report.exit_code, report.verdict.outcome) == (5, "lost")
    assert Path(report.compilation.artifact).exists()


def test_one_sample_is_no_evidence_for_a_calibration(build):
    report = build(rows=ROWS[:1].repeat(8, 0), quantize="int8")
    assert report.exit_code == 6 and "too few" in report.verdict.deciding.advice


def test_the_loudest_sample_is_simulated_wherever_it_stands(build):
    rows = ROWS.copy()
    rows[41] *= 100
    assert build("y *= np.nan if abs(x).max() > 50 else 1", rows).exit_code == 4


def test_a_file_that_no_simulator_ran_is_unknown_unless_that_was_asked_for(build):
    silent, declined = build("continue"), build(simulate=False)

    assert silent.verdict.outcome == declined.verdict.outcome == "unknown"
    assert (silent.exit_code, declined.exit_code) == (6, 0)
    assert "--no-simulate" in silent.verdict.deciding.advice


def test_min_cosine_bounds_a_float_build_too(build):
    plain, flaw = model("float[1,16] x", "y = Relu(x)"), "y[0, 0] += 1e-3"
    assert build(flaw, source=plain).exit_code == 0
    assert build(flaw, source=plain, min_cosine=1).exit_code == 4


def test_a_model_with_a_mean_is_tried_on_pictures_without_data(build, tmp_path):
    source = model("float[1,3,32,32] x", "y = Conv(x, w)", w=(4, 3, 3, 3))

    assert build(rows=None, source=source, mean=[128]).exit_code == 0
    pixels = np.load(tmp_path / "m.build/test/0-input-0.npy")
    assert np.array_equal(pixels, pixels.clip(0, 255).round()) and pixels.std() > 30
