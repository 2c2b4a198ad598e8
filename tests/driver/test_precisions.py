import re
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from speech_models import parsed, recurrent, weights

import npuopt
from npuopt.codegen import Environment
from npuopt.driver.choosing import choose
from npuopt.driver.job import started
from npuopt.driver.options import Options
from npuopt.driver.plan import make_plan
from npuopt.errors import InputError
from npuopt.report.data import PredictedTime


def dense(rows):
    text = f"(float[1,{rows},64] x) => (float[1,{rows},64] y) {{ y = MatMul(x, W) }}"
    return parsed(text, W=weights(64, 64))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-t rk3576 --vendor-option quantized_dtype=w4a16", "quantized_dtype has no effect.*w4a16"),
        ("-t rk3588 --quantize int8 --vendor-option quantized_method=layer", "vendor calibrates"),
        ("-t rk3588 --vendor-option auto_hybrid_cos_thresh=0.9", "Add --vendor-option auto_hybrid"),
        ("-t rk3566 --vendor-option single_core_mode", "no effect on rk3566"),
        ("-t bm1684x --vendor-option q_group_size=32", "no effect in fp32"),
        ("-t rk3588 --quantize w4a16", "rk3588 has no w4a16 mode"),
        ("-t bm1684x --quantize w8f16", "would change nothing.*multiple of 64 inputs"),
        ("-t rk3588 --quantize auto --no-simulate", "leave out --no-simulate"),
        ("-t rk3588 --quantize auto --size 1,16 1,16", "one precision"),
    ],
)
def test_what_would_have_no_effect_is_refused(cli, tmp_path, flags, message):
    onnx.save(recurrent(), tmp_path / "m.onnx")
    np.savez(tmp_path / "a.npz", x=weights(4, 16), h=weights(4, 16))

    code, said = cli(f"m.onnx --data a.npz --compile {flags}")

    assert code == 2 and re.search(message, " ".join(said.split()))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.npz", "m.onnx"]


@pytest.mark.parametrize("precision", ["w4f16", "auto"])
def test_a_precision_that_is_measured_needs_samples(tmp_path, precision):
    build = {"compile": npuopt.CompileOptions(precision), "output": tmp_path / "m.onnx"}
    with pytest.raises(InputError, match="--data"):
        npuopt.optimize(dense(1), "bm1688", **build)


@pytest.mark.parametrize(
    ("rows", "good", "tried", "chosen"),
    [
        (1, {"int8": 3, "w4f16": 2, "w8f16": 2.5, "fp16": 5}, "int8 w4f16", "w4f16"),
        (1, {"w8f16": 2.5, "fp16": 5}, "int8 w4f16 w8f16", "w8f16"),
        (64, {"int8": 3, "w4f16": 2, "fp16": 5}, "int8", "int8"),
        (64, {"int8": 6, "fp16": 5}, "int8 fp16", "fp16"),
        (64, {"fp32": 9}, "int8 fp16 bf16 fp32", "fp32"),
        (64, {}, "int8 fp16 bf16 fp32", "fp16"),
    ],
)
def test_auto_tries_only_what_could_win_and_keeps_the_fastest(
    monkeypatch, rows, good, tried, chosen
):
    monkeypatch.setattr(Environment, "require", lambda _: None)
    data, asked = [{"x": np.ones((1, rows, 64))}], []
    options = Options(data=data, compile=npuopt.CompileOptions("auto"))

    def attempt(wishes):
        asked.append(precision := wishes.compile.quantize)
        report = SimpleNamespace(
            exit_code=0 if precision in good else 5,
            verdict=SimpleNamespace(deciding=SimpleNamespace(outcome="judged")),
            final_time=PredictedTime(precision, None, good.get(precision, 1), 1, ""),
            times=[PredictedTime("fp16", None, 5, 1, "")],
        )
        return SimpleNamespace(report=report, precision=precision)

    with started(dense(rows), options) as job:
        best, _ = choose(job, make_plan("bm1688", options), options, attempt)

    assert (asked, best.precision) == (tried.split(), chosen)


@pytest.mark.vendor
def test_auto_passes_over_what_loses_and_publishes_one_build(installed, tmp_path):
    installed("rk3576")
    random = np.random.default_rng(0)
    data = [{"x": random.standard_normal((1, 1, 64))} for _ in range(32)]
    build = {"compile": npuopt.CompileOptions("auto"), "output": tmp_path / "m.onnx"}
    strict = npuopt.QuantizeOptions(max_loss=0.1, max_slowdown=0)

    report = npuopt.optimize(dense(1), "rk3576", data=data, quantize=strict, **build).report

    assert report.exit_code == 0 and report.compilation.precision == "fp16"
    assert re.search("INT8: lost.* W4A16: lost.* FP16: good", " ".join(report.notes))
    assert sorted(x.name for x in tmp_path.iterdir()) == ["m.onnx", "m.rknn", "m.rknn.log"]
