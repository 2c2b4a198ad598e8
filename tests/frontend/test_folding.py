"""Mean and std, folded into the first Conv, give the same results up to the very borders."""

import json

import numpy as np
import pytest
from compiler_graphs import error, normal, run
from int8_models import PADDED, PICTURE, int8_error, samples, weight
from text_models import model

import npuopt
from npuopt.frontend.folding import Fold
from npuopt.frontend.normalization import Normalization
from npuopt.frontend.onnx_file import read_onnx
from npuopt.irgraph.edit import Splicer
from npuopt.irgraph.shapes import refresh
from npuopt.irgraph.store import to_proto

MEAN, STD = np.float32([124, 116, 104]), np.float32([58, 57, 40])
WEIGHTS = {"w": weight(6, 3, 3, 3), "each": weight(6, 1, 3, 3), "b": (6,)}
WEIGHTS |= {"wide": weight(6, 12, 2, 2), "bands": [1, 12, 4, 16], "rows": [1, 2, 24, 16]}
LAST = "float[1,16,16,3] x"


def folded(port, body, mean=MEAN):
    used = {name: data for name, data in WEIGHTS.items() if f" {name}" in body}
    source = model(port, body, **used)
    loaded = read_onnx(source).model
    for node in loaded.graph:
        refresh(node)
    sizes = (1, 1, 1, 3) if port == LAST else (1, 3, 1, 1)
    by = Normalization(mean.reshape(sizes), STD.reshape(sizes))
    return source, loaded, by, Fold.of(loaded.graph.inputs[0], by)


@pytest.mark.parametrize(
    ("port", "body", "mean", "added"),
    [
        (PICTURE, "y = Conv(x, w)", MEAN, 0),
        (PICTURE, "y = Conv<group=3>(x, each, b) y1 = Conv(x, w, b)", MEAN, 0),
        (PICTURE, "a = Reshape(x, bands) y = Conv<strides=[2,2]>(a, wide)", MEAN, 0),
        (PICTURE, f"y = Conv<{PADDED}>(x, w, b)", 0 * MEAN, 0),
        (PICTURE, f"y = Conv<{PADDED}>(x, w, b) y1 = Conv(x, w)", MEAN, 1),
        (LAST, f"a = Transpose<perm=[0,3,1,2]>(x) y = Conv<{PADDED}>(a, w)", MEAN, 1),
    ],
)
def test_the_folded_model_takes_raw_values(port, body, mean, added):
    source, loaded, by, fold = folded(port, body, mean)
    fold.apply(Splicer(loaded))
    raw = normal(*loaded.graph.inputs[0].shape) * 60 + 128
    got, want = run(to_proto(loaded), {"x": raw}), run(source, {"x": by.apply(raw)})
    assert all(error(got[name], want[name]) < 1e-5 for name in want)
    assert len(loaded.graph) == len(source.graph.node) + added and fold.is_free == (not added)


@pytest.mark.parametrize(
    "body",
    [
        "a = Tanh(x) y = Conv(a, w)",
        "y = Conv(x, w) y1 = Relu(x)",
        "a = Reshape(x, rows) y = Conv<group=2>(a, each)",  # A channel then holds two colours.
    ],
)
def test_only_convs_with_one_mean_to_a_channel_take_it(body):
    assert folded(PICTURE, body)[3] is None


def test_int8_for_a_chip_that_would_normalise_in_floats_rounds_no_pixel(tmp_path):
    source = model(PICTURE, f"y = Conv<{PADDED}>(x, w)", w=WEIGHTS["w"])
    raw = [{"x": np.rint(each["x"] * 50 + 120).clip(0, 255)} for each in samples(8)]
    options = {"data": raw, "mean": MEAN.tolist(), "std": STD.tolist()}

    def quantized(**more):
        quantize = npuopt.QuantizeOptions(**more)
        output = tmp_path / f"{len(more)}.onnx"
        return npuopt.optimize(source, "bm1684x", output=output, quantize=quantize, **options).int8

    def steps(int8):
        return {x.name: x.raw_data for x in int8.graph.initializer if x.name.endswith(".scale")}

    first = quantized()
    feeds = [{"x": (x["x"] - MEAN[:, None, None]) / STD[:, None, None]} for x in raw]
    assert steps(first)["x.scale"] == np.float32(1).tobytes()
    assert int8_error(source, first, feeds) < 0.03
    assert steps(quantized(ranges=tmp_path / "0.ranges.json")) == steps(first)
    entry = {"low": -2.56, "high": 2.54, "scale": 0.02, "zero_point": 0, "dtype": "int8"}
    (tmp_path / "old.json").write_text(json.dumps({"version": 1, "ranges": {"x": entry}}))
    assert steps(quantized(ranges=tmp_path / "old.json"))["x.scale"] == np.float32(0.02).tobytes()
