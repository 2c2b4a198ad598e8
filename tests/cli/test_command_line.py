"""Ordinary variety, quantised models and bad input, through the command line."""

import errno
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from npuopt.cli.main import main

X = np.random.default_rng(1).normal(size=(1, 3, 8, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def npuopt(cli):
    return lambda *words: cli(shlex.join(words))


def parse(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    return model


def net(shape="1,3,8,8"):
    random = np.random.default_rng(0)
    model = parse(
        f"""g (float[{shape}] x) => (float[N,4,?,?] y) {{
            a = Conv <kernel_shape=[3,3]> (x, w)
            b = BatchNormalization(a, gamma, gamma, gamma, gamma)
            y = Relu(b) }}""",
        w=random.normal(size=(4, 3, 3, 3)).astype(np.float32),
        gamma=random.uniform(0.5, 2, 4).astype(np.float32),
    )
    for node in model.graph.node:
        node.name = node.op_type.lower()
    return model


def saved(model, name="model.onnx", **options):
    onnx.save(model, name, **options)
    return name


def result(path, x=X):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    first, *others = session.get_inputs()
    feeds = {other.name: np.zeros(other.shape, np.float32) for other in others}
    return session.run(None, feeds | {first.name: x})[0]


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def assert_is_the_net(path):
    assert op_types(path) == ["Conv", "Relu"]
    np.testing.assert_allclose(result(path), result(net().SerializeToString()), atol=1e-5)


def unsorted(graph):
    graph.node.reverse()


def unnamed(graph):
    for node in graph.node:
        node.name = ""


def weights_as_inputs(graph):
    for weight in graph.initializer:
        graph.input.append(
            helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        )


def stale_shapes(graph):
    graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.FLOAT, [1, 4, 99, 99]))
    graph.output[0].type.tensor_type.shape.dim[2].dim_value = 99


def unused_input(graph):
    graph.input.append(helper.make_tensor_value_info("spare", TensorProto.FLOAT, [2]))


@pytest.mark.parametrize(
    "change", [unsorted, unnamed, weights_as_inputs, stale_shapes, unused_input]
)
def test_untidy_graphs_give_one_result(npuopt, change):
    model = net()
    change(model.graph)
    assert npuopt(saved(model), "-t", "rk1808")[0] == 0
    assert_is_the_net("model.rk1808.onnx")
    names = [value.name for value in onnx.load("model.rk1808.onnx").graph.input]
    assert names == (["x", "spare"] if change is unused_input else ["x"])


def test_chinese_paths_spaces_capitals_and_external_weights(npuopt):
    for folder in ("我的 模型", "输出"):
        Path(folder).mkdir()
    external = {"save_as_external_data": True, "location": "权重 1.bin", "size_threshold": 0}
    path = saved(net(), "我的 模型/人脸 v2.onnx", **external)

    assert npuopt(path, "-t", "RK1808", "-o", "输出/结果 1.onnx")[0] == 0

    Path("我的 模型/权重 1.bin").unlink()
    assert_is_the_net("输出/结果 1.onnx")


@pytest.mark.parametrize(
    "shape", ["1x3x8x8", "[1, 3, 8, 8]", "in:0=1,3,8,8", "in:0:1\uff0c3\uff0c8\uff0c8"]
)
def test_shapes_as_typed_give_the_same_bytes(npuopt, shape):
    model = net("N,3,H,W")
    model.graph.input[0].name = model.graph.node[0].input[0] = "in:0"
    for name, text in (("plain.onnx", "1,3,8,8"), ("typed.onnx", shape)):
        assert npuopt(saved(model), "-t", "rk1808", "--input-shape", text, "-o", name)[0] == 0
    assert Path("typed.onnx").read_bytes() == Path("plain.onnx").read_bytes()
    assert_is_the_net("typed.onnx")


def test_a_windows_list_of_assorted_images(npuopt):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (20, 10), 90).save("grey.jpg", exif=exif)
    Image.new("RGBA", (5, 5), (1, 2, 3, 4)).save("透明 1.png")
    Path("list.txt").write_bytes("grey.jpg\r\n\r\n透明 1.png\r\n".encode("utf-8-sig"))

    code, text = npuopt(saved(net()), "-t", "rk1808", "--data", "list.txt", "--std", "255")

    assert code == 0
    assert "on 2 " in text
    assert "random" not in text


def qdq():
    """Per-channel weights, and a Relu that lives only in the output's range."""
    random = np.random.default_rng(0)
    return parse(
        """g (float[1,3,8,8] x) => (float[1,4,6,6] y) {
            xq = QuantizeLinear(x, xs, xz)  xd = DequantizeLinear(xq, xs, xz)
            w = DequantizeLinear <axis=0> (wq, ws, wz)
            a = Conv <kernel_shape=[3,3]> (xd, w)
            aq = QuantizeLinear(a, ys, yz)  y = DequantizeLinear(aq, ys, yz) }""",
        wq=random.integers(-127, 127, (4, 3, 3, 3), np.int8),
        ws=np.float32([0.001, 0.002, 0.003, 0.004]),
        wz=np.zeros(4, np.int8),
        xs=np.float32(0.03),
        xz=np.int8(0),
        ys=np.float32(0.02),
        yz=np.int8(-128),
    )


def test_toolkit2_keeps_the_quantisers(npuopt):
    assert npuopt(saved(qdq()), "-t", "rk3588", "-o", "out.onnx")[0] == 0
    assert sorted(op_types("out.onnx")) == sorted(op_types("model.onnx"))
    np.testing.assert_array_equal(result("out.onnx"), result("model.onnx"))


@pytest.mark.parametrize("target", ["rv1126", "bm1684"])
def test_other_chips_need_dequantize(npuopt, target):
    code, text = npuopt(saved(qdq()), "-t", target, "-o", "out.onnx")
    assert code == 1
    assert "--dequantize" in text

    code, text = npuopt("model.onnx", "-t", target, "-o", "out.onnx", "--dequantize")

    assert code == 0
    assert "not exact" in text
    assert "the outputs differ by" in text
    assert "per-channel" in text or target == "bm1684"
    assert "QuantizeLinear" not in op_types("out.onnx")
    np.testing.assert_allclose(result("out.onnx"), result("model.onnx"), atol=0.06)


def edited(change, model=None):
    model = model or net()
    change(model)
    return model.SerializeToString()


def external(location):
    def change(model):
        weight = model.graph.initializer[0]
        onnx.external_data_helper.set_external_data(weight, location)
        weight.ClearField("raw_data")

    return edited(change)


def nested(depth):
    body = "y0 = Relu(x)"
    for level in range(depth):
        then = f"t () => (float[1] y{level}) {{ {body} }}"
        other = f"e () => (float[1] n{level}) {{ n{level} = Neg(x) }}"
        body = f"y{level + 1} = If (c) <then_branch = {then}, else_branch = {other}>"
    return parse(f"g (float[1] x, bool c) => (float[1] y{depth}) {{ {body} }}").SerializeToString()


def untyped(model):
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.UNDEFINED


MALFORMED = "g (float x, float[1,1,1] w) => (float y) { y = ConvTranspose(x, w) }"
GOOD = net().SerializeToString()
HUGE = "g (float[1,3,99999,99999] x) => (float[1,3,?,?] y) { y = Relu(x) }"
BAD = {
    "missing": (None, [], "does not exist"),
    "empty": (b"", [], "is empty"),
    "truncated": (GOOD[:300], [], "truncated"),
    "cut before its opset": (GOOD[:-6], [], "truncated"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", [], "git lfs pull"),
    "html": (b"<!DOCTYPE html><html>", [], "HTML page"),
    "keras": (b"\x89HDF\r\n\x1a\n", [], "Keras"),
    "caffe": (b"\n\x05LeNet\xa2\x06\x07\n\x05conv1", [], "Caffe"),
    "rknn": (b"RKNN\0\0\0\0", [], "already compiled"),
    "bmodel": (b"\xee\xaa\x55\xff\0\0\0\0", [], "already compiled"),
    "new opset": (edited(lambda m: setattr(m.opset_import[0], "version", 99)), [], "opset 99"),
    "weights missing": (external("w.bin"), [], "w.bin, which is missing"),
    "weights outside": (external("../w.bin"), [], "../w.bin, which is outside"),
    "cycle": (edited(lambda m: m.graph.node[0].input.__setitem__(0, "y")), [], "cycle"),
    "undefined": (edited(lambda m: m.graph.node[2].input.__setitem__(0, "lost")), [], "'lost'"),
    "garbled name": (GOOD.replace(b"conv", b"\xbe\xed\xbb\xfd"), [], "not UTF-8"),
    "untyped input": (edited(untyped), [], "not a plain tensor"),
    "malformed node": (parse(MALFORMED).SerializeToString(), [], "not a valid ConvTranspose"),
    "unknown input": (GOOD, ["--input-shape", "image:1,3,8,8"], "x [1,3,8,8]"),
    "wrong rank": (GOOD, ["--input-shape", "3,8,8"], "x [1,3,8,8]"),
    "bad shape": (GOOD, ["--input-shape", "1,3,H,W"], "fixed sizes"),
    "dynamic height": (net("1,3,H,8").SerializeToString(), [], "--input-shape x:"),
    "target": (GOOD, ["-t", "rk3858"], "Did you mean 'rk35"),
    "pass": (GOOD, ["--skip", "fold-batchnrom"], "Did you mean 'fold-batchnorm'"),
    "output is input": (GOOD, ["-o", "./model.onnx"], "would be overwritten"),
    "output nowhere": (GOOD, ["-o", "no/out.onnx"], "Cannot write"),
    "data missing": (GOOD, ["--data", "none.txt"], "none.txt does not exist"),
    "tensor size": (parse(HUGE).SerializeToString(), [], "--limit max_tensor_bytes="),
    "node count": (GOOD, ["--limit", "max_nodes=2"], "--limit max_nodes=3"),
    "nesting": (nested(20), [], "--limit max_nesting=20"),
}


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_one_message_and_changes_nothing(capfd, case):
    data, flags, says = BAD[case]
    if data is not None:
        Path("model.onnx").write_bytes(data)
    Path("out.onnx").write_text("earlier")
    before = files()

    code = main(["model.onnx", "-t", "rk1808", "-o", "out.onnx", *flags])

    out, error = capfd.readouterr()
    assert (code, out) == (2, "")
    assert says in error
    assert len(error.splitlines()) == 1
    assert files() == before


@pytest.mark.parametrize(
    ("failure", "expected"),
    [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 2)],
)
def test_a_failure_at_the_last_step_leaves_no_partial_file(npuopt, monkeypatch, failure, expected):
    def fail(*_):
        raise failure

    saved(net())
    Path("out.onnx").write_text("earlier")
    before = files()
    monkeypatch.setattr(Path, "replace", fail)
    assert npuopt("model.onnx", "-t", "rk1808", "-o", "out.onnx")[0] == expected
    assert files() == before


def test_a_write_that_the_system_cuts_short_leaves_no_partial_file():
    resource = pytest.importorskip("resource")
    saved(net())
    Path("out.onnx").write_text("earlier")
    before = files()

    done = subprocess.run(
        [sys.executable, "-B", "-m", "npuopt", "model.onnx", "-t", "rk1808", "-o", "out.onnx"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)),
        capture_output=True,
        text=True,
    )

    assert done.returncode == 2
    assert "Cannot write out.onnx" in done.stderr
    assert "Traceback" not in done.stderr
    assert files() == before
