"""A compiler's fault with its workaround switched off is found, and kept out of the file."""

import json

import pytest
from compiler_graphs import normal
from text_models import model

import npuopt
from npuopt.driver.steps import parting

pytestmark = pytest.mark.vendor
BODY = "h = Gemm(x, a) r = Relu(h) w = Gemm(r, b, c) t = Tanh(w) y = Gemm(t, d)"


def test_the_layer_at_fault_is_found_both_ways_and_kept_in_floats(installed, tmp_path, monkeypatch):
    bisected, alone = [], parting._Probe.wrong_alone

    def both_ways(probe):
        bisected.append(probe.first_apart().name)
        return alone(probe)

    monkeypatch.setattr(parting._Probe, "wrong_alone", both_ways)
    weights = {"a": normal(16, 8) / 4, "b": normal(8, 8190) / 3, "c": normal(8190)}
    source = model("float[1,16] x", BODY, d=normal(8190, 8) / 90, **weights)

    report = npuopt.optimize(
        source,
        installed("bm1684"),
        output=tmp_path / "m.onnx",
        data=[{"x": normal(1, 16, seed=seed)} for seed in range(24)],
        limits={"whole_last_lane": None},
        compile=npuopt.CompileOptions("int8"),
        quantize=npuopt.QuantizeOptions(max_loss=50),
    ).report

    assert report.exit_code == 0 and report.compilation.checked and bisected == ["w"]
    assert any("parted from the INT8 model at Gemm_w (Gemm)." in note for note in report.notes)
    assert json.loads((tmp_path / "m.ranges.json").read_text())["floats"] == ["w"]
