"""Bundles, run by their own runner: on onnxruntime, on the simulators, and on stand-in runtimes."""

import ast
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from compiler_graphs import conv, error, model_of, node, normal, run, small_net
from misfit_models import nms_detector
from PIL import Image
from text_models import model

import npuopt
from npuopt.codegen.bundle.folder import runner_text, write_manifest
from npuopt.codegen.bundle.model import onnx_session
from npuopt.codegen.bundle.self_test import excess
from npuopt.frontend.images import Preparation, read_image
from npuopt.targets import get_backend, locate

CHIPS = ["rk3588", "bm1684x"]
HOW = Preparation("bgr", "letterbox")
STATISTICS = {"mean": (100, 110, 120), "std": (50, 60, 70)}

# Each has its vendor's signatures, and computes with the model that the compiler was given.
STAND_IN = """
import json, numpy as np, onnxruntime
from pathlib import Path

def session(path):
    folder = Path(path).with_suffix(".build")
    settings = json.loads((folder / "build.json").read_text())
    return onnxruntime.InferenceSession(str(folder / "model.onnx")), settings
"""
LITE = """
class RKNNLite:
    def load_rknn(self, path, key_path=None):
        self.model, self.settings = session(path)
        return 0
    def init_runtime(self, target=None, device_id=None, async_mode=False, core_mask=0):
        assert (target, core_mask) == (None, 7)
        return 0
    def inference(self, inputs, data_type=None, data_format=None, inputs_pass_through=None):
        (x,) = inputs
        assert x.dtype == np.uint8 and x.flags.c_contiguous and data_format is None
        x = (x - np.float32(self.settings["mean"])) / np.float32(self.settings["std"])
        return self.model.run(None, {"x": x.transpose(0, 3, 1, 2)})
    def release(self):
        pass
"""
SAIL = """
class IOMode:
    SYSIO = 3
class Engine:
    def __init__(self, path, tpu_id, mode):
        assert (type(path), tpu_id, mode) == (str, 0, 3)
        self.model = session(path)[0]
        manifest = json.loads((Path(path).parents[1] / "manifest.json").read_text())
        self.names = [x["stored"]["name"] for x in manifest["sizes"][0]["parts"][0]["outputs"]]
    def get_graph_names(self):
        return ["model"]
    def process(self, graph_name, input_tensors, core_list=()):
        assert all(x.dtype == np.float32 for x in input_tensors.values())
        return dict(sorted(zip(self.names, self.model.run(None, input_tensors))))
"""


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    path = tmp_path_factory.mktemp("photos") / "照片 1.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (15, 24, 3), np.uint8)).save(path)
    return path


@pytest.fixture(scope="module", params=CHIPS)
def made(request, installed, photo, tmp_path_factory):
    """The bundle of a detector whose NMS is on the host."""
    target, folder = installed(request.param), tmp_path_factory.mktemp("made")
    options = npuopt.CompileOptions(bundle=folder / "bundle", cores=target.cores)
    settings = {"data": photo, "split_host": True, "channel_order": "bgr", "resize": "letterbox"}
    result = npuopt.optimize(
        nms_detector(), target, output=folder / "m.onnx", compile=options, **settings, **STATISTICS
    )
    assert result.report.exit_code == 0
    return folder / "bundle", ["--on", "simulator", "--python", str(locate(target.toolchain))]


@pytest.fixture
def bundle(made, tmp_path):
    return Path(shutil.copytree(made[0], tmp_path / "my 'copy' $x"))


def runner(folder, *words, site=""):
    command = [sys.executable, str(folder / "run.py"), *map(str, words)]
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout + done.stderr


def assert_originals_boxes(file, photo):
    mean, std = (np.float32(x).reshape(3, 1, 1) for x in STATISTICS.values())
    want = run(nms_detector(), {"x": (read_image(photo, (1, 3, 12, 12), 1, HOW) - mean) / std})
    with np.load(file) as got:
        assert got.files == ["kept", "boxes"] and len(want["kept"]) > 10
        assert error(got["boxes"], want["boxes"]) < 0.002
        assert {*map(tuple, got["kept"])} == {*map(tuple, want["kept"])}


@pytest.mark.vendor
def test_a_copy_passes_and_gives_the_originals_boxes_on_the_simulator(made, bundle, photo):
    code, said = runner(bundle, "--self-test", photo, "-o", bundle / "out.npz", *made[1])

    assert code == 0 and "self-test passed" in said, said
    assert_originals_boxes(bundle / "out.npz", photo)


@pytest.mark.vendor
@pytest.mark.parametrize("on", ["onnxruntime", "board"])
def test_it_runs_on_onnxruntime_and_makes_the_runtimes_calls(bundle, photo, tmp_path, on):
    for file, text in (("rknnlite/api.py", LITE), ("sophon/sail.py", SAIL)):
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).write_text(STAND_IN + text)

    words = ["--self-test", photo, "-o", bundle / "out.npz", "--on", on]
    code, said = runner(bundle, *words, site=tmp_path)

    assert code == 0 and f" ms on {on}" in said, said
    assert_originals_boxes(bundle / "out.npz", photo)


@pytest.mark.vendor
def test_one_changed_weight_fails_by_its_checksum_and_by_its_results(made, bundle):
    def change_a_weight(file, kind):
        weights = onnx.numpy_helper.to_array(nms_detector().graph.initializer[1])
        data, numbers = file.read_bytes(), sorted(weights.astype(kind).ravel(), key=abs)
        weight = next(x for x in reversed(numbers) if data.count(x.tobytes()) == 1)
        file.write_bytes(data.replace(weight.tobytes(), (-weight).tobytes()))

    (file,) = (x for x in bundle.glob("*/npu.*") if x.suffix in (".rknn", ".bmodel"))
    change_a_weight(file, np.float16 if file.suffix == ".rknn" else np.float32)
    code, said = runner(bundle, "--self-test", "--on", "onnxruntime")
    assert code == 1 and "CHANGED" in said

    if file.suffix == ".rknn":  # Its simulator runs what the file was built from.
        change_a_weight(file.with_suffix(".build") / "model.onnx", np.float32)
    write_manifest(bundle, json.loads((bundle / "manifest.json").read_text()))
    code, said = runner(bundle, "--self-test", *made[1])
    assert code == 1 and "DIFFERS" in said and "CHANGED" not in said


@pytest.mark.vendor
def test_mistakes_get_one_line(bundle, tmp_path):
    np.save(tmp_path / "small.npy", np.zeros((1, 3, 4, 4)))
    (tmp_path / "text.jpg").write_text("no picture")
    on_host = ["--on", "onnxruntime"]
    for words, cause in [
        (["--self-test"], "on the board. Elsewhere, use --on onnxruntime"),
        (on_host, "one file for each of the inputs ['x']"),
        ([tmp_path / "small.npy", *on_host], "takes the shape [1, 3, 12, 12]"),
        ([tmp_path / "text.jpg", *on_host], "text.jpg"),
        ([tmp_path / "small.npy", "--size", "3", *on_host], "no size 3"),
    ]:
        code, said = runner(bundle, *words)
        assert code == 2 and cause in said and said.count("\n") == 1

    for file in (*bundle.glob("*/post.onnx"), *bundle.glob("*/npu.sample0.npz")):
        file.write_bytes(file.read_bytes()[:200])
    code, said = runner(bundle, "--self-test", *on_host)
    assert code == 1 and said.count("CHANGED") == said.count("FAILS") == 2

    (bundle / "manifest.json").write_text('{"version": 2}')
    assert "another version" in runner(bundle, "--self-test")[1]


@pytest.mark.vendor
def test_odd_names_and_outputs_that_the_file_leaves_out(installed, tmp_path):
    name, feeds = 'file "\n$(x)', {"x": normal(1, 4, 6, 6), "unused": normal(2)}
    nodes = [conv("x", "w", name), node("Identity", [name], ["again"])]
    nodes.append(node("Identity", ["k"], ["fixed"]))
    weights = {"w": normal(8, 4, 1, 1), "k": np.int64([1, 2])}
    model = model_of(nodes, feeds, [name, "again", "fixed", "unused"], weights)
    options = npuopt.CompileOptions(bundle=tmp_path / "b")
    npuopt.optimize(model, installed("rk3566"), output=tmp_path / "m.onnx", compile=options)

    with runpy.run_path(str(tmp_path / "b/run.py"))["Model"](tmp_path / "b", "onnxruntime") as ours:
        got = ours.run(feeds)

    want = run(model, feeds)
    assert list(got) == list(want)
    assert all(error(got[key], want[key]) < 1e-6 for key in want)


@pytest.mark.vendor
@pytest.mark.parametrize("chip", CHIPS)
def test_several_sizes_share_one_file_and_the_runner_chooses(installed, cli, photo, chip):
    installed(chip)
    model = small_net()[0]
    for value in (*model.graph.input, *model.graph.output):
        for axis in (2, 3):
            value.type.tensor_type.shape.dim[axis].dim_param = f"{value.name}{axis}"
    onnx.save(model, "m.onnx")
    sizes = "--size 1,3,32,32 --size 1,3,16,24 --size x:1,3,8,8"

    code, said = cli(f"m.onnx -t {chip} {sizes} --std 255 --bundle b --report r.json")

    assert code == 0 and "share one compiled file" in " ".join(said.split()), said
    assert len([*Path("b").glob("*/npu.rknn"), *Path("b").glob("*/npu.bmodel")]) == 1
    assert Path(f"m.{chip}.1x3x8x8.onnx").is_file() and Path("r.1x3x16x24.json").is_file()
    assert "[1, 8, 14, 22]" in runner(Path("b"), photo, "--on", "onnxruntime")[1]
    assert "[1, 8, 6, 6]" in runner(Path("b"), photo, "--size", "2", "--on", "onnxruntime")[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--bundle mine", "is no bundle"),
        ("--bundle .", "inside the bundle"),
        ("--bundle no/where", "does not exist"),
        ("--size 1,3,12,12 --size 1,3,12,12", "given twice"),
        ("--size 1,3,12,12 --input-shape 1,3,12,12", "leave out --input-shape"),
        ("--compile --cores 4", "1 to 3 cores"),
        ("--compile --integer-io", "Add --quantize int8"),
        ("--compile --vendor-option mean_values=[1]", "Use --mean"),
        ("--compile --vendor-option 'a;b=1'", "no name of an option"),
        ("--compile --quantize bf16", "no bf16 mode"),
    ],
)
def test_a_call_that_cannot_work_is_refused_at_once(cli, flags, cause):
    onnx.save(small_net()[0], "m.onnx")
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()

    code, said = cli(f"m.onnx -t rk3588 {flags}")

    assert code == 2 and cause in " ".join(said.split())
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "mine"]


def test_the_self_test_sees_lost_scores_beside_large_boxes_but_allows_rounding():
    exact = np.abs(normal(1, 8, 400)) * np.float32([[300]] * 4 + [[0.1]] * 4)
    stored, board = (exact * (1 + 0.01 * normal(1, 8, 400, seed=seed)) for seed in (1, 2))
    lost = board * np.float32([[1]] * 7 + [[0]])

    assert excess(board, stored, exact, 0.02, 0) < 1 < excess(lost, stored, exact, 0.02, 0)
    assert excess(board * np.nan, stored, exact, 0.02, 0) == np.inf


@pytest.mark.parametrize("toolchain", ["rknn1", "rknn2", "tpu-mlir"])
def test_the_runner_is_one_file_for_an_old_python(toolchain):
    tree = ast.parse(runner_text(get_backend(toolchain)), feature_version=(3, 7))

    imports = [x for x in ast.walk(tree) if isinstance(x, ast.Import | ast.ImportFrom)]
    assert not any(getattr(x, "level", 0) or "npuopt" in ast.unparse(x) for x in imports)
    names = [x.name for x in tree.body if isinstance(x, ast.FunctionDef | ast.ClassDef)]
    assert len(names) == len(set(names))


def test_a_q_dq_part_does_not_saturate_on_the_host(tmp_path):
    body = """q = QuantizeLinear(x, one, zero) a = DequantizeLinear(q, one, zero)
        b = DequantizeLinear(w, one, zero) c = Conv(a, b)
        r = QuantizeLinear(c, step, zero) y = DequantizeLinear(r, step, zero)"""
    scales = {"one": np.float32(1), "step": np.float32(127 * 64), "zero": np.int8(0)}
    weights = np.full((16, 64, 1, 1), 127, np.int8)
    onnx.save(model("float[1,64,4,4] x", body, 13, w=weights, **scales), tmp_path / "m.onnx")

    (y,) = onnx_session(tmp_path / "m.onnx")([np.full((1, 64, 4, 4), 120, np.float32)])

    assert (y == 120 * 127 * 64).all()
