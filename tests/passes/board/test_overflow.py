"""Tensors that leave FP16's range, and epsilons that it rounds away."""

import numpy as np
import pytest
from compiler_graphs import normal, run
from hypothesis import given, settings
from hypothesis import strategies as st
from text_models import model

import npuopt
from npuopt.codegen import Request
from npuopt.frontend.source import Source
from npuopt.irgraph.query import is_constant, readers
from npuopt.verify import Runnable

SAMPLES = [{"x": normal(1, 4, 6, 6, seed=seed)} for seed in range(2)]
SILENT = [*SAMPLES, {"x": np.zeros((1, 4, 6, 6), np.float32)}]
NORM = "s = Mul(a, a) t = Conv(s, w) r = Sqrt(t) y = Div(a, r)"
MEAN_SQUARE = "s = Pow(c, two) m = ReduceMean<axes=[3]>(s) t = Add(m, small) r = Sqrt(t)"
RMS = f"c = Tanh(x) {MEAN_SQUARE} i = Div(one, r) y = Mul(c, i)".replace("Tanh(x)", "Add(a, a)")
LAYER_NORM = f"u = ReduceMean<axes=[3]>(a) c = Sub(a, u) {MEAN_SQUARE} y = Div(c, r)"
LOUD = {
    NORM: "rescale_overflow",
    "s = Mul(a, a) p = MaxPool<kernel_shape=[2,2]>(s) y = InstanceNormalization(p, b, b)": (
        "rescale_overflow"
    ),
    "s = Mul(a, a) t = ReduceSum(s, last) y = Div(s, t)": "rescale_overflow",
    "s = MatMul(a, a) l, r = Split<axis=1>(s) j = Concat<axis=2>(l, r) y = Conv(j, tiny)": (
        "rescale_overflow"
    ),
    "s = Mul(a, a) t = Clip(s, one) y = Log(t)": "rescale_overflow",
    RMS: "rescale_norm",
    LAYER_NORM: "rescale_norm",
    f"h = Mul(a, a) {RMS.replace('Add(a, a)', 'Add(h, a)')}": "rescale_norm",
}
FAINT = [NORM, RMS.replace("small", "dust"), "s = Mul(a, a) t = Conv(s, w) y = Log(t)"]
EPSILONS = [
    "s = Mul(a, a) t = Add(s, dust) y = Log(t)",
    "s = Mul(a, a) t = Clip(s, dust) y = Log(t)",
    "r = ReduceL2<axes=[1]>(a) t = Clip(r, dust) y = Div(a, t)",
    "r = ReduceL2<axes=[1]>(a) t = Add(r, dust) y = Div(a, t)",
    "s = Mul(a, a) t = Conv(s, w) u = Add(t, dust) r = Sqrt(u) y = Div(a, r)",
    "s = Mul(a, a) t = Conv(s, w) u = Add(t, dust) y = Log(u)",
    "s = Mul(a, a) t = Conv(s, w) u = Add(t, dust) r = Sqrt(u) i = Div(two, r) y = Mul(i, a)",
]


def optimized(body, gain, chip="rk3588", **options):
    weights = {"w": (4, 4, 1, 1), "b": (4,), "one": 1.0, "two": 2.0, "last": [3]}
    weights |= {"tiny": np.full((3, 2, 1, 1), 2**-10, np.float32), "small": 1e-6, "dust": 1e-12}
    text = f"a = Mul(x, gain) {body}"
    before = model("float[1,4,6,6] x", text, 17, gain=float(gain), mask=-1e9, ash=1e-30, **weights)
    return before, npuopt.optimize(before, chip, **{"data": SAMPLES} | options)


def in_fp16(proto, sample):
    """The output, with every tensor really rounded to FP16."""

    def rounded(value, data):
        is_exponent = is_constant(value) and readers(value, "Pow")
        if data.dtype != np.float32 or is_exponent:
            return data
        with np.errstate(over="ignore"):
            return data.astype(np.float16).astype(np.float32)

    return Runnable(Source(proto).load).interpret(sample, rounded)["y"]


def is_right(got, want, within):
    return bool(np.linalg.norm(got - want) <= within * np.linalg.norm(want))


def assert_mended(before, result, samples):
    wanted = [run(before, sample)["y"] for sample in samples]

    def all_right(compute, within):
        return all(is_right(compute(x), want, within) for x, want in zip(samples, wanted))

    assert result.report.exit_code == 0
    assert not all_right(lambda x: in_fp16(before, x), 0.02)
    assert all_right(lambda x: in_fp16(result.model, x), 0.02)
    assert all_right(lambda x: run(result.model, x)["y"], 1e-5)


def rules_of(result):
    return {each.rule for each in result.report.rewrites if each.kept}


def said(result):
    return " ".join(note for note in result.report.notes if "FP16" in note)


@pytest.mark.parametrize(("body", "rule"), LOUD.items())
@settings(max_examples=2)
@given(gain=st.integers(400, 1200))
def test_what_overflows_is_rescaled(body, rule, gain):
    before, result = optimized(body, gain)

    assert_mended(before, result, SAMPLES)
    assert rule in rules_of(result) and "overflows" in said(result)


@pytest.mark.parametrize("body", FAINT)
def test_what_underflows_is_rescaled(body):
    before, result = optimized(body, 1e-4)

    assert_mended(before, result, SAMPLES)
    assert "underflows" in said(result)


@pytest.mark.parametrize("body", EPSILONS)
@settings(max_examples=2)
@given(gain=st.integers(1, 9))
def test_a_lost_epsilon_is_made_good_with_no_sample_that_needs_it(body, gain):
    before, result = optimized(body, gain, data=None)

    assert_mended(before, result, SILENT[2:])
    assert not rules_of(npuopt.optimize(result.model, "rk3588"))


@pytest.mark.vendor
def test_a_chip_that_takes_no_subnormal_numbers_is_right_on_silence(compiler_for):
    body = (
        "s = Mul(a, a) t = Add(s, small) l = Log(t) u = Clip(s, dust) q = Div(s, u) y = Add(l, q)"
    )
    before, result = optimized(body, 1, "bm1688", data=None)

    build = compiler_for("bm1688").build(result.model, request=Request(feeds=SILENT[2:]))

    assert is_right(build.outputs[0]["y"], run(before, SILENT[2])["y"], 0.002)


@pytest.mark.parametrize("body", [RMS, LAYER_NORM])
def test_a_norm_gets_a_guard_only_for_a_sample_that_needs_one(body):
    body = body.replace("small", "dust")
    assert "floor_divisor" not in rules_of(optimized(body, 1)[1])

    assert_mended(*optimized(body, 1, data=SILENT), SILENT)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("h = Tanh(a) t = Add(h, dust) y = Div(x, t)", "may be negative"),
        ("t = Clip(a, ash) y = Div(x, t)", "does not even hold"),
    ],
)
def test_a_divisor_with_no_root_for_fp16_gets_no_floor(body, reason):
    assert reason in str(optimized(body, 3, data=None)[1].report.passes)


def test_the_one_loud_sample_of_many_is_found():
    samples = [SAMPLES[0]] * 40
    samples[22] = {"x": SAMPLES[1]["x"] * 300}

    assert_mended(*optimized(NORM, 1, data=samples), samples[21:23])


def test_without_samples_the_bounds_of_pixels_decide():
    """A made-up picture stays well within FP16, and a white one does not."""
    body = "a = Conv(x, v) s = Mul(a, a) t = ReduceSum(s, last) r = Sqrt(t) y = Div(a, r)"
    before = model("float[1,3,8,8] x", body, v=np.full((1, 3, 3, 3), 0.034, np.float32), last=[3])

    result = npuopt.optimize(before, "rk3588", mean=[128])

    assert_mended(before, result, [{"x": np.full((1, 3, 8, 8), 127, np.float32)}])


@pytest.mark.parametrize(
    ("body", "gain", "reason"),
    [
        ("y = Mul(a, a)", 500, "is an input or output"),
        ("s = Mul(a, a) y = Sin(s)", 500, "Sin does not scale"),
        ("s = Mul(a, a) t = Mul(s, s) y = Div(s, t)", 900, "too far past"),
        ("h = Tanh(a) s = Mul(h, gain) e = Exp(s) y = Log(e)", 20, "Exp does not scale"),
    ],
)
def test_what_cannot_be_rescaled_fails_the_run(body, gain, reason):
    report = optimized(body, gain)[1].report

    assert report.exit_code == 5 and "overflows" in report.verdict.deciding.summary
    assert reason in str(report.passes) and "could not, since" in report.verdict.deciding.advice


def test_an_overflow_on_a_made_up_input_leaves_the_verdict_unknown():
    assert optimized("y = Mul(a, a)", 500, data=None)[1].report.exit_code == 6


def test_an_int8_build_fails_only_for_its_layers_in_floats(tmp_path):
    (table := tmp_path / "table.json").write_text('{"version": 2, "ranges": {}, "floats": []}')

    def fault(body, gain):
        options = {"quantize": npuopt.QuantizeOptions(ranges=table), "skip": "rescale-overflow"}
        return optimized(body, gain, **options)[1].report.range_fault

    assert fault(NORM, 500).error > 0.05 and fault(NORM, 1e-4)
    assert not fault("s = Mul(a, a) y = Conv(s, w)", 1e-4)


@pytest.mark.parametrize(
    ("body", "gain", "options"),
    [
        (NORM, 2, {}),
        (NORM, 500, {"chip": "bm1684"}),
        ("t = Add(a, mask) y = Softmax(t)", 2, {}),
        ("n = Neg(a) e = Exp(n) t = Add(e, one) y = Div(x, t)", 9, {}),
    ],
    ids=["small", "fp32", "mask", "harmless"],
)
def test_nothing_is_done_where_nothing_is_harmed(body, gain, options):
    result = optimized(body, gain, **options)[1]

    assert not said(result) and result.report.exit_code == 0


def test_a_fault_survives_the_reports_file(tmp_path):
    report = optimized(NORM, 500, skip="rescale-overflow")[1].report
    report.save(tmp_path / "r.json")

    assert report.exit_code == 5
    assert npuopt.Report.load(tmp_path / "r.json").range_fault == report.range_fault
