"""The compilers obey the quantiser's scales, and their simulators match its model."""

import json
import re

import numpy as np
import pytest
from int8_models import PICTURE, detector, encoder, mobile_net, samples, sentences, weight
from text_models import model

import npuopt

pytestmark = pytest.mark.vendor
STATISTICS = {"mean": (110, 112, 108), "std": (30, 32, 34)}
RAW = [{"x": np.clip(x["x"] * 30 + 110, 0, 255).round()} for x in samples(8)]


def build(source, chip, tmp_path, compile=(), outputs=(), **options):
    return npuopt.optimize(
        source,
        chip,
        output=tmp_path / "m.onnx",
        data=RAW,
        outputs=outputs,
        compile=npuopt.CompileOptions("int8", keep_script=True, **dict(compile)),
        **STATISTICS,
        quantize=npuopt.QuantizeOptions(**options),
    ).report


@pytest.mark.parametrize(("chip", "gap"), [("bm1684", 1e-5), ("bm1684x", 0.02), ("rk3588", 0.02)])
def test_the_simulator_gives_the_int8_models_numbers(installed, tmp_path, chip, gap):
    source = mobile_net(spread=5, bias=3)
    report = build(source, installed(chip), tmp_path, outputs=["m"], max_slowdown=0)
    assert report.compilation["checked"] and report.compilation["outputs"][0]["error"] < gap


@pytest.mark.parametrize("chip", ["bm1684", "rk3588"])
def test_a_compiled_detector_keeps_its_scores(installed, tmp_path, chip):
    report = build(detector(), installed(chip), tmp_path, {"min_cosine": 0.9999})
    (check,) = report.compilation["outputs"]
    assert report.exit_code == 0 and check["verdict"] == "agrees" and not check["detail"]


def test_a_chip_without_floats_keeps_a_detectors_scores_in_int16(installed, tmp_path):
    report = build(detector(), installed("rv1106"), tmp_path)
    assert report.exit_code == 0 and report.compilation["checked"]
    assert {"INT8", "INT16"} <= set((tmp_path / "m.rknn.log").read_text().split())


def test_a_resize_stays_in_int8_between_layers_in_int16(installed, tmp_path):
    body = 'a = Conv(x, v) b = Resize<mode="linear">(a, , twice) y = Conv(b, w)'
    weights = {"v": weight(8, 3, 1, 1), "w": weight(8, 8, 1, 1), "twice": np.float32([1, 1, 2, 2])}
    report = build(model(PICTURE, body, **weights), installed("rv1106"), tmp_path, max_loss=0.9)
    lifted = {x.op_type for x in report.accuracy.layers if x.in_floats}
    assert report.compilation.ok and lifted == {"Conv"}


def test_an_output_with_a_long_name_compiles(installed, tmp_path):
    source = model(PICTURE, "y = Conv(x, v)", v=weight(8, 3, 1, 1))
    source.graph.node[0].output[0] = source.graph.output[0].name = "model/layer_" * 12
    assert build(source, installed("rk3588"), tmp_path).compilation.checked


def test_what_a_compiler_spoils_in_int8_stays_in_floats(installed, tmp_path):
    weights = {"v": weight(8, 3, 1, 1), "w": weight(8, 8, 2, 2), "c": (8,)}
    source = model(PICTURE, "b = Conv(x, v) a = Relu(b) y = ConvTranspose(a, w, c)", **weights)
    report = build(source, installed("bm1684"), tmp_path, {"timeout": 120}, max_slowdown=0)
    assert report.exit_code == 0 and report.compilation["checked"]
    assert any(layer["in_floats"] for layer in report.accuracy["layers"])


def test_a_mel_filter_bank_compiles_though_it_is_never_negative(installed, tmp_path):
    body = "c = Conv(x, v) p = Mul(c, c) r = Reshape(p, rows) t = Transpose<perm=[0,2,1]>(r)"
    weights = {"v": weight(65, 3, 1, 1), "bank": np.abs(weight(65, 40)), "rows": [1, 65, -1]}
    source = model(PICTURE, f"{body} y = MatMul(t, bank)", **weights)
    report = build(source, installed("bm1684x"), tmp_path, max_slowdown=0)
    assert report.compilation["checked"]


UNSIGNED = {
    "conv": "y = Conv(a, positive)",
    "dense": "p = MaxPool<kernel_shape=[4,4], strides=[4,4]>(a) f = Flatten(p) y = MatMul(f, wide)",
    "constant": "s = Sigmoid(b) y = Add(s, two)",
}


def test_results_that_are_never_negative_keep_their_upper_half(installed, tmp_path):
    weights = {"v": weight(8, 3, 1, 1), "positive": np.abs(weight(8, 8, 1, 1)), "two": 2.0}
    ends = [body.replace("y =", f"y{index} =") for index, body in enumerate(UNSIGNED.values())]
    body = f"b = Conv(x, v) a = Relu(b) {' '.join(ends)}"
    source = model(PICTURE, body, wide=np.abs(weight(128, 4)), **weights)
    report = build(source, installed("bm1684"), tmp_path, max_slowdown=0)
    errors = [check["error"] for check in report.compilation["outputs"]]
    assert len(errors) == 3 and max(errors) < 0.01


def test_a_constant_that_widens_the_range_is_added_without_overflow(installed, tmp_path):
    body = "b = Conv(x, v) t = Tanh(b) y = Add(t, low)"
    source = model(PICTURE, body, v=weight(8, 3, 1, 1), low=-5.0)
    report = build(source, installed("bm1684"), tmp_path, max_slowdown=0)
    assert report.compilation.outputs[0].error < 0.01
    assert not any("parted" in note for note in report.notes)


TRANSFORMER = """
    b = Conv(x, v) r = Reshape(b, flat) t = Transpose<perm=[0, 2, 1]>(r)
    q = MatMul(t, wq) s = MatMul(q, r) p = Softmax<axis=-1>(s) a = MatMul(p, t)
    h = MatMul(a, up) g = Relu(h) d = MatMul(g, down) e = Add(d, c) y = Add(e, t)
"""


@pytest.mark.parametrize("chip", ["rk3588", "rk3566"])
def test_a_transformer_builds_with_its_linear_layers_in_int8(installed, tmp_path, chip):
    weights = {"v": weight(16, 3, 1, 1), "wq": weight(16, 16) / 8, "flat": np.array([1, 16, -1])}
    weights |= {"up": weight(16, 32), "down": weight(32, 16), "c": (16,)}
    report = build(
        model(PICTURE, TRANSFORMER, **weights), installed(chip), tmp_path, max_slowdown=0
    )
    assert report.exit_code == 0 and report.compilation["checked"]
    assert re.search(r"ConvRelu +INT8", (tmp_path / "m.rknn.log").read_text())


def test_attention_without_a_mask_builds_from_its_pairs(installed, tmp_path):
    body = """b = Conv(x, v) r = Reshape(b, heads) q, k, u = Split<axis=2>(r)
        t = Transpose<perm=[0,1,3,2]>(q) s = MatMul(t, k) p = Softmax<axis=-1>(s)
        n = Transpose<perm=[0,1,3,2]>(u) a = MatMul(p, n) m = Transpose<perm=[0,1,3,2]>(a)
        c = Reshape(m, square) y = Conv(c, w)"""
    weights = {"v": weight(192, 3, 1, 1) / 2, "w": weight(8, 64, 1, 1)}
    source = model(PICTURE, body, heads=[1, 2, 96, 256], square=[1, 64, 16, 16], **weights)
    built = build(source, installed("rk3588"), tmp_path, max_slowdown=0).compilation
    assert built.checked and not any("went in a table" in note for note in built.notes)
    assert re.search(r"exSDPAttention +FLOAT16", (tmp_path / "m.rknn.log").read_text())


def test_a_dense_layer_keeps_a_scale_for_each_channel(installed, tmp_path):
    body = "b = Conv(x, v) r = Reshape(b, rows) a = MatMul(r, uneven) y = Tanh(a)"
    uneven = weight(16, 256) / 2
    uneven[0] = 0
    uneven[0, 0] = 30
    source = model(PICTURE, body, v=weight(8, 3, 1, 1), rows=[1, 8, 256], uneven=uneven.T)
    built = build(source, installed("bm1684x"), tmp_path, max_slowdown=0).compilation
    assert built.outputs[0].error < 0.04


def test_the_simulator_keeps_a_transformer_with_loud_channels(installed, tmp_path):
    compile = npuopt.CompileOptions("int8")
    options = {"data": sentences(32), "output": tmp_path / "m.onnx", "compile": compile}
    report = npuopt.optimize(encoder(), installed("rk3588"), **options).report
    assert report.exit_code == 0 and report.compilation["outputs"][0]["error"] < 0.05
    assert not any("went in a table" in note for note in report.compilation["notes"])
    assert len(re.findall(r"\bConv\w* +INT8", (tmp_path / "m.rknn.log").read_text())) == 4


def test_a_gated_activation_between_products_needs_no_transpose(installed, tmp_path):
    body = """
        n = LayerNormalization(x, gain) a = MatMul(n, first) b = MatMul(n, second)
        t = Tanh(a) g = Mul(t, b) d = MatMul(g, down) r = Add(d, x) y = LayerNormalization(r, gain)
    """
    weights = {"first": weight(32, 64), "second": weight(32, 64, seed=1), "down": weight(64, 32)}
    source = model("float[1,16,32] x", body, 17, gain=np.ones(32, np.float32), **weights)
    data = [{"x": x} for x in np.random.default_rng(0).standard_normal((16, 1, 16, 32), np.float32)]
    options = {"output": tmp_path / "m.onnx", "compile": npuopt.CompileOptions("int8")}

    report = npuopt.optimize(source, installed("rk3588"), data=data, **options).report

    layers = re.findall(r"\] \d+ +(\w+) +\w+ +[NC]PU ", (tmp_path / "m.rknn.log").read_text())
    products = [at for at, layer in enumerate(layers) if layer.startswith("Conv")]
    assert report.compilation.checked and len(products) == 3
    assert "Transpose" not in layers[products[0] : products[-1]]


def test_an_edited_range_is_obeyed_before_a_product_over_tokens(installed, tmp_path):
    weights = {"v": weight(8, 3, 1, 1), "square": weight(16, 16)}
    source = model(PICTURE, "b = Conv(x, v) a = Relu(b) y = MatMul(a, square)", **weights)
    build(source, installed("rk3588"), tmp_path, max_slowdown=0)
    table = json.loads((tmp_path / "m.ranges.json").read_text())
    table["ranges"]["a"]["high"] /= 8
    (tmp_path / "edited.json").write_text(json.dumps(table))
    report = build(source, "rk3588", tmp_path, ranges=tmp_path / "edited.json")
    (check,) = report.compilation["outputs"]
    assert check["error"] < 0.05 and check["bound"] > 0.5  # Near the INT8 model, far from floats.


def test_the_vendors_calibration_is_one_flag_away(installed, tmp_path):
    report = build(mobile_net(), installed("rk3588"), tmp_path, calibration="kl_divergence")
    settings = json.loads((tmp_path / "m.build/build.json").read_text())
    assert report.compilation.ok and not (tmp_path / "m.int8.onnx").exists()
    assert settings["method"] == "kl_divergence" and settings["calibration_samples"] < len(RAW)
    assert report.compilation.losses[0].samples == len(RAW)


def test_a_qdq_model_that_does_not_build_goes_by_table(installed, tmp_path):
    """The toolkit fails on a 1-D Conv in floats between two Q/DQ pairs."""
    weights = {"v": weight(8, 3, 1, 1), "flat": np.array([1, 8, -1]), "c": (8,)}
    body = "b = Conv(x, v) f = Reshape(b, flat) g = Tanh(f) m = Conv(g, w, c) h = Tanh(m)"
    source = model(
        PICTURE, f"{body} y = Conv(h, u)", w=weight(8, 8, 3), u=weight(8, 8, 3), **weights
    )
    build(source, installed("rk3588"), tmp_path, max_slowdown=0)
    table = json.loads((tmp_path / "m.ranges.json").read_text())
    (tmp_path / "edited.json").write_text(json.dumps(table | {"floats": ["m"]}))
    report = build(source, "rk3588", tmp_path, ranges=tmp_path / "edited.json")
    assert report.exit_code == 0 and report.compilation["checked"]
    assert any("went in a table" in note for note in report.compilation["notes"])
    assert json.loads((tmp_path / "m.build/build.json").read_text())["floats"] == ["m"]


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_mean_and_std_cost_no_layer_in_floats(installed, tmp_path, precision):
    source = model(PICTURE, "y = Conv<strides=[2,2]>(x, w)", w=weight(8, 3, 2, 2))
    options = {"data": RAW, "output": tmp_path / "m.onnx", **STATISTICS}
    compile = npuopt.CompileOptions(precision)
    built = npuopt.optimize(
        source, installed("bm1684"), compile=compile, **options
    ).report.compilation
    assert built.checked and built.outputs[0].error < 1e-4 and built.layers
    assert not any("mean and std" in str(layer) for layer in built.layers)
