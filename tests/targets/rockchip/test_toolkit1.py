"""The RK1808 family's script, under a real old Python, against a stand-in for the toolkit.

RKNN-Toolkit 1.x is in no registry. The stand-in has its documented signatures and records calls.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from compiler_graphs import pictures, small_net
from ruamel.yaml import YAML
from text_models import model

import npuopt
from npuopt.codegen import Request, write_build_folder
from npuopt.errors import InputError
from npuopt.targets import compiler_for, get_target
from npuopt.targets.rockchip.toolkit1 import BACKEND

STAND_IN = """
import json, os

def note(call, **arguments):
    with open(os.environ["CALLS"], "a") as file:
        file.write(json.dumps([call, arguments]) + "\\n")
    if os.environ.get("FAIL_AT") != call:
        return 0
    print("E " + os.environ.get("SAY", "it will not do"))
    return -1

class RKNN:
    def __init__(self, verbose=False, verbose_file=None):
        pass
    def config(self, *, mean_values=None, std_values=None, reorder_channel=None,
               target_platform=None, batch_size=100, quantized_dtype="asymmetric_quantized-u8",
               quantize_input_node=False, merge_dequant_layer_and_output_node=False):
        note("config", mean=mean_values, std=std_values, order=reorder_channel,
             chips=target_platform, batch=batch_size, type=quantized_dtype,
             integer_io=[quantize_input_node, merge_dequant_layer_and_output_node])
    def load_rknn(self, *, path):
        return note("load_rknn", found=os.path.isfile(path))
    def export_rknn_precompile_model(self, *, export_path):
        return note("export_rknn_precompile_model")
    def load_onnx(self, *, model):
        return note("load_onnx", found=os.path.isfile(model))
    def build(self, *, do_quantization=True, dataset="dataset.txt"):
        files = open(dataset).read().split() if do_quantization else []
        return note("build", quantize=do_quantization, found=[os.path.isfile(f) for f in files])
    def export_rknn(self, *, export_path):
        with open(export_path, "w") as file:
            file.write("RKNN")
        return note("export_rknn")
    def init_runtime(self, target=None, rknn2precompile=False):
        return note("init_runtime", target=target, precompile=rknn2precompile)
    def inference(self, *, inputs, data_type, data_format):
        note("inference", shapes=[x.shape for x in inputs], type=data_type, format=data_format)
        return [inputs[0][:, :1, :10, :10].repeat(8, axis=1)]
    def release(self):
        note("release")
"""
# The profile has the form of the vendor's example of hybrid quantisation.
HYBRID = """
    def hybrid_quantization_step1(self, *, dataset):
        keys = ["x_5:out0", "Relu_stem/Relu_3:out0", "Conv_head/Conv_2:out0"]
        keys += ["Conv_stem/Conv_4:" + port for port in ("out0", "weight", "bias")]
        with open("test.quantization.cfg", "w") as file:
            print("customized_quantize_layers:", file=file)
            print("    Conv_stem/Conv_4: dynamic_fixed_point-i16", file=file)
            print("quantize_parameters:", file=file)
            for key in [*keys, "attach_Conv_head/Conv/out0_0:out0"]:
                print("    '@" + key + "': {scale: [0.5], zero_point: [0]}", file=file)
        return note("hybrid_quantization_step1")
    def hybrid_quantization_step2(self, model_input, data_input, model_quantization_cfg, dataset):
        return note("hybrid_quantization_step2", profile=open(model_quantization_cfg).read())
"""
BUILD = ["config", "load_onnx", "build", "export_rknn"]


@pytest.fixture(scope="module")
def old_python(python_of):
    return Path(os.environ.get("NPUOPT_TEST_OLD_PYTHON") or python_of("3.7"))


@pytest.fixture
def toolkit(old_python, tmp_path, monkeypatch):
    """A Python in which `rknn.api` is the stand-in. Call its `calls` for what was recorded."""
    (tmp_path / "site/rknn").mkdir(parents=True)
    (tmp_path / "site/rknn/api.py").write_text(STAND_IN)
    python = tmp_path / "python"
    site, real = shlex.quote(str(tmp_path / "site")), shlex.quote(str(old_python))
    python.write_text(f'#!/bin/sh\nPYTHONPATH={site} exec {real} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("NPUOPT_RKNN1_PYTHON", str(python))
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    return python


@pytest.fixture
def needs_numpy(old_python):
    if subprocess.run([old_python, "-c", "import numpy"], capture_output=True).returncode:
        pytest.skip("Set NPUOPT_TEST_OLD_PYTHON to a Python 3.6 or 3.7 that has numpy.")


def calls(tmp_path):
    return dict(json.loads(line) for line in (tmp_path / "calls").read_text().splitlines())


def test_the_script_makes_the_documented_calls(toolkit, tmp_path):
    samples, folder = pictures(3), tmp_path / "a 文件夹"
    request = Request("int8", samples, (1, 2, 3), (4,))
    write_build_folder(small_net()[0], folder, get_target("rv1126"), BACKEND, request)

    subprocess.run([toolkit, folder / "build.py"], cwd=tmp_path, check=True)

    made = calls(tmp_path)
    assert list(made) == [*BUILD, "release"]
    statistics = {"mean": [[1, 2, 3]], "std": [[4, 4, 4]]}
    usual = {"order": None, "type": "asymmetric_quantized-u8", "integer_io": [False, False]}
    assert made["config"] == {**statistics, **usual, "chips": ["rv1126"], "batch": 3}
    assert made["load_onnx"] == {"found": True}
    assert made["build"] == {"quantize": True, "found": [True] * 3}
    first = (folder / "dataset.txt").read_text().split()[0]
    assert np.array_equal(np.load(folder / first), samples[0]["x"].transpose(0, 2, 3, 1))
    assert (folder / "model.rknn").exists()


def test_the_script_builds_in_int16_and_precompiles_on_a_board(toolkit, tmp_path):
    folder, request = tmp_path / "build", Request("int16", pictures(20))
    notes = write_build_folder(small_net()[0], folder, get_target("rk1808"), BACKEND, request)

    subprocess.run([toolkit, folder / "build.py", "--precompile"], check=True)

    made = calls(tmp_path)
    assert (made["config"]["type"], made["config"]["batch"]) == ("dynamic_fixed_point-i16", 5)
    assert list(made)[-3:] == ["load_rknn", "init_runtime", "export_rknn_precompile_model"]
    assert made["init_runtime"] == {"target": "rk1808", "precompile": True}
    assert any("--precompile" in note for note in notes)


def qlinear(kernel=3, scales=0.02, middle="QLinearConv(q, s, z, w, k, z, s, z)"):
    body = f"q = QuantizeLinear(x, s, z) c = {middle} y = DequantizeLinear(c, s, z)"
    whole = np.random.default_rng(0).integers(0, 256, (4, 3, kernel, kernel), np.uint8)
    return model("float[1,3,12,12] x", body, 11, s=0.05, z=np.uint8(128), w=whole, k=scales)


def test_per_tensor_qlinear_layers_are_built_as_they_are(toolkit, tmp_path):
    options = npuopt.CompileOptions(simulate=False)
    result = npuopt.optimize(qlinear(), "rk1808", output=tmp_path / "m.onnx", compile=options)

    assert result.report.exit_code == 0 and result.report.compilation["precision"] == "int8"
    assert calls(tmp_path)["build"] == {"quantize": False, "found": []}
    assert calls(tmp_path)["config"]["integer_io"] == [True, True]


@pytest.mark.parametrize(
    ("change", "limit"),
    [
        ({"kernel": 9}, "max_integer_kernel"),
        ({"scales": [0.02] * 4}, "per_tensor_scales"),
        ({"middle": "Identity(q)"}, "no_quantiser_pairs"),
    ],
)
def test_other_quantised_graphs_are_refused_with_the_cure(change, limit):
    problems = npuopt.check(qlinear(**change), "rk1808")

    assert {each.constraint for each in problems} == {limit}
    assert "--dequantize" in problems[0].advice


def test_compile_uses_the_users_environment(toolkit, tmp_path):
    with compiler_for("rk1808") as compiler:
        build = compiler.build(small_net()[0], tmp_path / "m.rknn")

    assert build.ok and build.artifact.read_text() == "RKNN"
    assert calls(tmp_path)["build"] == {"quantize": False, "found": []}
    assert calls(tmp_path)["config"]["mean"] is None


@pytest.mark.parametrize("step", BUILD[1:])
def test_a_step_that_returns_failure_stops_the_build(toolkit, tmp_path, monkeypatch, step):
    monkeypatch.setenv("FAIL_AT", step)
    with compiler_for("rk1808") as compiler:
        build = compiler.build(small_net()[0], tmp_path / "m.rknn")

    assert build.cause == "it will not do" and not (tmp_path / "m.rknn").exists()
    assert list(calls(tmp_path)) == [*BUILD[: BUILD.index(step) + 1], "release"]


def test_the_simulator_gets_floats_in_the_models_layout(toolkit, needs_numpy, tmp_path):
    model, feeds = small_net()
    with compiler_for("rk1808") as compiler:
        build = compiler.build(model, request=Request(feeds=[feeds]))

    wanted = {"shapes": [[1, 3, 12, 12]], "type": "float32", "format": "nchw"}
    assert calls(tmp_path)["inference"] == wanted
    assert np.array_equal(build.outputs[0]["y"][0, 5], feeds["x"][0, 0, :10, :10])


@pytest.mark.parametrize(("said", "ok"), [("no device", True), ("RKNN_ERR_MODEL_INVALID", False)])
def test_a_missing_simulator_is_not_a_refused_model(toolkit, monkeypatch, said, ok):
    monkeypatch.setenv("FAIL_AT", "init_runtime")
    monkeypatch.setenv("SAY", said)
    model, feeds = small_net()
    with compiler_for("rk1808") as compiler:
        build = compiler.build(model, request=Request(feeds=[feeds]))

    assert (build.ok, build.outputs) == (ok, ())
    assert "no simulator" in build.not_simulated if ok else said in build.cause


def test_ranges_go_into_the_profile_between_the_two_hybrid_steps(tmp_path):
    (tmp_path / "rknn").mkdir()
    (tmp_path / "rknn/api.py").write_text(STAND_IN + HYBRID)
    request = Request("int8", pictures(1), ranges={"x": (-1, 4.1), "b": (0, 5.1)}, floats=["y"])
    write_build_folder(small_net()[0], tmp_path / "b", get_target("rk1808"), BACKEND, request)

    settings = {"PYTHONPATH": str(tmp_path), "CALLS": str(tmp_path / "calls")}
    subprocess.run([sys.executable, tmp_path / "b/build.py"], env=os.environ | settings, check=True)

    made = calls(tmp_path)
    assert "build" not in made and "export_rknn" in made
    profile = YAML().load(made["hybrid_quantization_step2"]["profile"])
    head = ["Conv_head/Conv_2", "attach_Conv_head/Conv/out0_0"]
    assert profile["customized_quantize_layers"] == dict.fromkeys(head, "float32")
    entries = profile["quantize_parameters"]
    scales = {key: round(entry["scale"][0], 6) for key, entry in entries.items()}
    assert entries["@x_5:out0"]["zero_point"] == [50] and scales["@x_5:out0"] == 0.02
    assert scales["@Relu_stem/Relu_3:out0"] == 0.02
    assert (scales["@Conv_stem/Conv_4:weight"], scales["@Conv_stem/Conv_4:bias"]) == (0.5, 0.01)


def test_a_batch_size_is_refused_where_the_second_step_would_get_it(tmp_path):
    batch = {"rknn_batch_size": 2}
    request = Request("int8", pictures(1), ranges={"x": (-1, 4)}, vendor_options=batch)

    with pytest.raises(InputError, match="--calibration vendor"):
        write_build_folder(small_net()[0], tmp_path / "b", get_target("rk1808"), BACKEND, request)


def test_a_build_folder_replaces_only_another(tmp_path):
    model, target = small_net()[0], get_target("rk1808")
    write_build_folder(model, tmp_path / "b", target, BACKEND, Request("int8", pictures(1)))
    write_build_folder(model, tmp_path / "b", target, BACKEND)
    assert [path.name for path in tmp_path.iterdir()] == ["b"]
    assert not (tmp_path / "b/calibration").exists()
    with pytest.raises(InputError, match="in the way"):
        write_build_folder(model, tmp_path, target, BACKEND)


def test_a_bundle_has_its_c_runtime_and_none_of_the_samples(toolkit, needs_numpy, cli):
    onnx.save(small_net()[0], "m.onnx")
    np.save("samples.npy", np.concatenate([sample["x"] for sample in pictures(8)]))

    cli("m.onnx -t rv1126 --data samples.npy --std 255 --quantize int16 --no-simulate --bundle b")

    assert "librknn_api.so" in Path("b/c/constants.c").read_text()
    assert Path("b/c/rknn_api_1.c").is_file() and not [*Path("b").rglob("*.npy")]
