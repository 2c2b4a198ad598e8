"""Bundles, run by their own runner: on onnxruntime, the simulators and a stand-in runtime."""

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
from c_runner import lines_of, sanitized_runner, software_device
from compiler_graphs import conv, error, model_of, node, normal, run, small_net
from misfit_models import nms_detector
from PIL import Image
from text_models import model

import npuopt
from npuopt.codegen.bundle.folder import write_manifest
from npuopt.codegen.bundle.self_test import excess
from npuopt.codegen.bundle.sessions import onnx_session
from npuopt.frontend.images import Preparation, read_image
from npuopt.targets import locate

CHIPS = ["rk3588", "bm1684x"]
HOW = Preparation("bgr", "letterbox")
STATISTICS = {"mean": (100, 110, 120), "std": (50, 60, 70)}

# It has the lite runtime's signatures, and computes with the model that the compiler was given.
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


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    path = tmp_path_factory.mktemp("photos") / "照片 1.png"
    for seed, file in enumerate([path, *(path.with_name(f"{x}.png") for x in range(7))]):
        pixels = np.random.default_rng(seed).integers(0, 256, (15, 24, 3), np.uint8)
        Image.fromarray(pixels).save(file)
    return path


@pytest.fixture(scope="module", params=CHIPS)
def made(request, installed, photo, tmp_path_factory):
    """The bundle of a detector whose NMS is on the host."""
    target, folder = installed(request.param), tmp_path_factory.mktemp("made")
    options = npuopt.CompileOptions(bundle=folder / "bundle", cores=target.cores)
    settings = {
        "data": photo.parent,
        "split_host": True,
        "channel_order": "bgr",
        "resize": "letterbox",
    }
    result = npuopt.optimize(
        nms_detector(), target, output=folder / "m.onnx", compile=options, **settings, **STATISTICS
    )
    assert result.report.exit_code == 0
    return folder / "bundle", ["--on", "simulator", "--python", str(locate(target.toolchain))]


@pytest.fixture
def bundle(made, tmp_path):
    return Path(shutil.copytree(made[0], tmp_path / "my 'copy' $x"))


def runner(folder, *words, site="", **variables):
    command = [sys.executable, str(folder / "run.py"), *map(str, words)]
    environment = os.environ | {"PYTHONPATH": str(site), **variables}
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
    (tmp_path / "rknnlite").mkdir()
    (tmp_path / "rknnlite/api.py").write_text(STAND_IN + LITE)
    device = software_device(tmp_path, "bm1684x") if any(bundle.glob("*/*.bmodel")) else {}

    words = ["--self-test", photo, "-o", bundle / "out.npz", "--on", on]
    code, said = runner(bundle, *words, site=tmp_path, **device)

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
def test_mistakes_get_one_line(bundle, photo, tmp_path):
    np.save(tmp_path / "small.npy", np.zeros((1, 3, 4, 4)))
    (tmp_path / "text.jpg").write_text("no picture")
    on_host = ["--on", "onnxruntime"]
    for words, cause in [
        ([photo], "board. Elsewhere, use --on onnxruntime"),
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

    (bundle / "manifest.json").write_text('{"version": 99}')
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
    if chip.startswith("bm"):
        Image.open(photo).save("a.ppm")
        program = sanitized_runner(Path("b").absolute())
        ((got,),) = lines_of(program, "a.ppm", **software_device(Path.cwd(), chip))
        ((want,),) = lines_of(sys.executable, "b/run.py", photo, "--on", "onnxruntime")
        assert got["shape"] == want["shape"] == [1, 8, 14, 22]
        assert error(np.array(got["values"]), np.array(want["values"])) < 1e-4


@pytest.mark.vendor
def test_a_small_chip_gets_a_bundle_that_simulates_with_no_sample_or_path(installed, cli):
    python, model = locate(installed("rv1106").toolchain), small_net()[0]
    model.graph.node[0].doc_string = model.doc_string = 'File "/home/alice/net.py", line 4'
    onnx.helper.set_metadata_props(model.graph.node[1], {"stack": "/home/alice/net.py"})
    onnx.save(model, "m.onnx")
    shape = [x.dim_value for x in model.graph.input[0].type.tensor_type.shape.dim]
    samples = np.random.default_rng(0).integers(0, 256, (8, *shape[1:]), np.uint8)
    np.save("samples.npy", samples)

    code, said = cli(
        "m.onnx -t rv1106 --data samples.npy --std 255 --bundle b"
        " --quantize int8 --calibration vendor"
    )

    assert code == 0, said
    held = b"".join(file.read_bytes() for file in Path("b").rglob("*") if file.is_file())
    rows = [x[0, 0].astype(kind).tobytes() for x in samples for kind in (np.uint8, np.float32)]
    assert not [x for x in (b"alice", bytes(Path.cwd()), *rows) if x in held]
    code, said = runner(Path("b"), "--self-test", "--on", "simulator", "--python", python)
    assert code == 0 and "is off by 0 times" in said, said


NHWC_LAYERS = "t = Transpose<perm=[0,3,1,2]>(a) c = Conv(t, w)"
NHWC_MODELS = {
    "float": (f"a = Identity(x) {NHWC_LAYERS} y = Relu(c)", STATISTICS),
    # As a quantised .tflite is: bytes in, and bytes out.
    "uint8": (
        f"""a = DequantizeLinear(x, step, middle) w = DequantizeLinear(q, step, zero) {NHWC_LAYERS}
        y = QuantizeLinear(c, step, middle)""",
        {},
    ),
}


@pytest.mark.vendor
@pytest.mark.parametrize("kind", NHWC_MODELS)
def test_an_nhwc_picture_goes_to_the_runtime_as_it_is(installed, photo, tmp_path, kind):
    (body, statistics), target = NHWC_MODELS[kind], installed("rk3588")
    weights = {"step": np.float32(1 / 128), "middle": np.uint8(128), "zero": np.int8(0)}
    weights["q"] = np.int8(40 * normal(8, 3, 1, 1).clip(-3, 3))
    nhwc = model(
        f"{kind}[1,6,10,3] x", body, **weights, **{"w": (8, 3, 1, 1)} if statistics else {}
    )
    options = {"compile": npuopt.CompileOptions(bundle=tmp_path / "b"), "data": photo.parent}
    npuopt.optimize(nhwc, target, output=tmp_path / "m.onnx", **options, **statistics)
    pixels = read_image(photo, (1, 6, 10, 3), 3, Preparation())
    x = np.float32(pixels - statistics["mean"]) / statistics["std"] if statistics else pixels
    want = run(nhwc, {"x": x.astype("float32" if statistics else kind)})["y"]

    for on in ("onnxruntime", "simulator"):
        library = runpy.run_path(str(tmp_path / "b/run.py"))
        with library["Model"](tmp_path / "b", on, locate(target.toolchain)) as ours:
            got = ours.run(photo)["y"]
        assert got.dtype == want.dtype and error(np.float32(got), np.float32(want)) < 0.01
    (part,) = ours.manifest["sizes"][0]["parts"]
    assert part["outputs"][0].get("own_zero_point") == (None if statistics else 128)


@pytest.mark.vendor
def test_a_model_of_token_ids_gets_a_bundle(installed, tmp_path):
    body = "rows = Gather(table, ids) y = MatMul(rows, w)"
    tokens = model("int64[1,6] ids", body, table=(30, 16), w=(16, 16))
    options = npuopt.CompileOptions(bundle=tmp_path / "b")

    npuopt.optimize(tokens, installed("rk3588"), output=tmp_path / "m.onnx", compile=options)

    (part,) = json.loads((tmp_path / "b/manifest.json").read_text())["sizes"][0]["parts"]
    assert part["inputs"][0]["stored"]["dtype"] == "int64"
    assert runner(tmp_path / "b", "--self-test", "--on", "onnxruntime")[0] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--bundle mine", "is no bundle"),
        ("--bundle .", "inside the bundle"),
        ("--bundle no/where", "does not exist"),
        ("--size 1,3,12,12 --size 1,3,12,12", "given twice"),
        ("--size 1,3,12,12 --input-shape 1,3,12,12", "leave out --input-shape"),
        ("--bundle b --class-names mine/notes.txt", "no classes to name"),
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


def test_a_q_dq_part_does_not_saturate_on_the_host(tmp_path):
    body = """q = QuantizeLinear(x, one, zero) a = DequantizeLinear(q, one, zero)
        b = DequantizeLinear(w, one, zero) c = Conv(a, b)
        r = QuantizeLinear(c, step, zero) y = DequantizeLinear(r, step, zero)"""
    scales = {"one": np.float32(1), "step": np.float32(127 * 64), "zero": np.int8(0)}
    weights = np.full((16, 64, 1, 1), 127, np.int8)
    onnx.save(model("float[1,64,4,4] x", body, 13, w=weights, **scales), tmp_path / "m.onnx")

    (y,) = onnx_session(tmp_path / "m.onnx")([np.full((1, 64, 4, 4), 120, np.float32)])

    assert (y == 120 * 127 * 64).all()


@pytest.mark.vendor
def test_a_bundle_holds_a_plain_build_on_request(installed, tmp_path):
    stem = (
        "a = Conv<pads=[1,1,1,1]>(x, v) b = Relu(a) y = Conv<pads=[1,1,1,1], strides=[2,2]>(b, w)"
    )
    source = model("float[1,3,96,96] x", stem, v=(8, 3, 3, 3), w=(8, 8, 3, 3))
    folder = tmp_path / "bundle"
    options = npuopt.CompileOptions(bundle=folder, with_plain=True)

    made = npuopt.optimize(source, installed("rk3588"), output=tmp_path / "m.onnx", compile=options)

    fast, plain = (next(x.glob("1x*/npu.build/model.onnx")) for x in (folder, folder / "plain"))
    assert made.report.exit_code == 0
    assert fast.read_bytes() != plain.read_bytes()
    assert runner(folder / "plain", "--self-test", "--on", "onnxruntime")[0] == 0
