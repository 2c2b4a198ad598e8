"""Each step of the quantiser wins accuracy where it should, on samples that it never saw."""

import re
import tracemalloc

import numpy as np
import pytest
from compiler_graphs import normal, run
from int8_models import (
    PADDED,
    PICTURE,
    detector,
    int8_error,
    mobile_net,
    quantize,
    samples,
    weight,
)
from onnx.numpy_helper import to_array
from text_models import model

import npuopt
from npuopt.driver.yardstick import Roles

UNSEEN = samples(16, seed=9)


def steps_of(result):
    return {step["step"]: step for step in result.report.accuracy["steps"]}


@pytest.mark.parametrize("chip", ["bm1684", "rk1808"])
def test_uneven_channels_are_equalised(chip):
    source = mobile_net(spread=7)
    plain, tuned = (quantize(source, chip, samples(n), max_slowdown=0) for n in (3, 24))
    steps = steps_of(tuned)
    assert list(steps_of(plain)) == ["plain rounding"]
    assert steps["compensated rounding"]["kept"] and steps["equalisation (preview)"]["kept"]
    assert int8_error(source, tuned.int8, UNSEEN) < int8_error(source, plain.int8, UNSEEN) / 5


def test_a_step_is_kept_only_if_it_lowers_the_divergence():
    steps = quantize(mobile_net(), "rk3588", samples(24), max_loss=0.01).report.accuracy.steps
    made = [step for step in steps if "preview" not in step.step]
    best = made[0].divergence
    for step in made[1:]:
        assert not step.kept or step.divergence < best
        best = step.divergence if step.kept else best
    assert {step.kept for step in made} == {True, False}


def test_the_search_stops_once_the_loss_is_well_within_the_limit():
    source = model(PICTURE, "y = Conv(x, w)", w=weight(8, 3, 1, 1))
    data = [{"x": np.tanh(each["x"])} for each in samples(16)]
    easy, hard = (quantize(source, "rk3588", data, max_loss=x) for x in (50, 0.01))
    assert list(steps_of(easy)) == ["plain rounding"] and "compensated rounding" in steps_of(hard)
    assert not any(layer.share for layer in easy.report.accuracy.layers)


def test_bias_correction_takes_out_the_mean_error():
    source = model(PICTURE, "y = ConvTranspose(x, w)", w=weight(3, 8, 1, 1, spread=12))
    data = [{"x": sample["x"] + np.float32([400, 0, 0]).reshape(3, 1, 1)} for sample in samples(8)]
    plain, fitted = (
        quantize(source, "rk1808", each, max_loss=0.1).int8 for each in (data[:3], data)
    )
    want = run(source, data[0])["y"]
    before, after = ((run(x, data[0])["y"] - want).mean(axis=(2, 3)).std() for x in (plain, fitted))
    assert after < before / 3


def one_bad_layer():
    """A SiLU stops equalisation, so the first Conv's uneven filters cannot be mended."""
    body = f"""[bad] a = Conv(x, w1) b = Sigmoid(a) c = Mul(a, b) d = Conv(c, w2) e = Relu(d)
        f = Conv<{PADDED}>(e, w3) g = Relu(f) y = Conv<{PADDED}>(g, w4)"""
    first = weight(8, 3, 1, 1)
    first[0] *= 300
    second = weight(64, 8, 1, 1)
    second[:, 0] /= 3000
    return model(
        PICTURE, body, w1=first, w2=second, w3=weight(192, 64, 3, 3), w4=weight(64, 192, 3, 3)
    )


def test_layers_are_lifted_only_if_the_verdict_needs_it_and_within_the_time_allowed():
    source, data = one_bad_layer(), samples(16)
    strict, free = (quantize(source, "rk3588", data, max_slowdown=x) for x in (0, 100))
    assert strict.report.exit_code == 5 and strict.report.accuracy.layers[0].node == "bad"
    assert not any(layer.in_floats for layer in strict.report.accuracy.layers)
    found = free.report.accuracy
    assert found.layers[0].in_floats and not all(layer.in_floats for layer in found.layers)
    assert found.ok and 1 < found.microseconds / found.all_int8_microseconds <= 2
    assert int8_error(source, free.int8, UNSEEN) < int8_error(source, strict.int8, UNSEEN) / 5
    lax = quantize(source, "rk3588", data, max_loss=200).report.accuracy
    assert not any(layer.in_floats for layer in lax.layers)


def test_the_advice_names_a_slowdown_that_is_enough():
    source, data = one_bad_layer(), samples(16)
    advice = quantize(source, "rk3588", data, max_slowdown=0).report.accuracy.advice
    percent = re.match(
        r"Try --max-slowdown (\d+): .* points, in an estimated 1\.\d\d times", advice
    )
    assert quantize(source, "rk3588", data, max_slowdown=int(percent[1])).report.exit_code == 0


def test_a_picture_stays_8_bit_before_a_layer_in_floats():
    pixels = [{"x": np.rint(each["x"] * 40 + 128).clip(0, 255)} for each in samples(16)]
    for data, is_picture in ((pixels, True), ([{"x": x["x"] + 0.25} for x in pixels], False)):
        options = {"mean": [128], "std": [40], "quantize": npuopt.QuantizeOptions()}
        result = npuopt.optimize(one_bad_layer(), "rk3588", data=data, **options)
        (reader,) = (node for node in result.int8.graph.node if "x" in node.input)
        assert result.report.accuracy.layers[0].in_floats
        assert (reader.op_type == "QuantizeLinear") == is_picture


@pytest.mark.parametrize(("ending", "low"), [("y = Sigmoid(j)", -10), ("y = Identity(j)", -200)])
def test_a_logit_gets_no_steps_where_its_probability_no_longer_changes(ending, low):
    body = f"""a = Conv(x, w, b) c = Reshape(a, row) d = Conv(x, v) e = Reshape(d, row)
        j = Concat<axis=1>(c, e) {ending}"""
    weights = {"w": weight(1, 3, 1, 1) * 60, "b": [-100.0], "v": weight(1, 3, 1, 1) * 9}
    source = model(PICTURE, body, row=[1, -1], **weights)
    int8 = quantize(source, "rk1808", samples(3), task="signal").int8
    stored = {tensor.name: to_array(tensor) for tensor in int8.graph.initializer}
    least = -stored["a.scale"] * stored["a.zero"]
    assert least < low if low < -10 else low < least < -6


@pytest.mark.parametrize("chip", ["rk1808", "rk3588", "bm1684"])
def test_scores_survive_beside_boxes(chip):
    result = quantize(detector(), chip, samples(2))
    got, want = (run(each, UNSEEN[0])["y"] for each in (result.int8, detector()))
    assert want[0, 4:].max() > 0.3
    assert np.abs(got - want)[0, 4:].max() < 0.1 and np.abs(got - want)[0, :4].max() < 1
    assert not any("Warning" in note for note in result.report.notes)
    assert any("stay in floats" in note for note in result.report.notes)


def test_a_chip_without_floats_fails_on_the_trap_and_names_the_cure():
    report = quantize(detector(), "rv1106b", samples(32)).report
    assert report.exit_code == 5 and report.accuracy["advice"].startswith("Try --split-host")
    options = {"data": samples(32), "quantize": npuopt.QuantizeOptions(), "split_host": True}
    report = npuopt.optimize(detector(), "rv1106b", **options).report
    assert report.exit_code == 0 and report.accuracy["task"] == "boxes"


def test_an_output_that_one_scale_flattens_is_a_trap_without_a_concat():
    sizes = np.float32([640] * 4 + [0.5] * 4).reshape(8, 1, 1)
    source = model(PICTURE, "a = Conv(x, w) b = Sigmoid(a) y = Mul(b, k)", w=(8, 3, 1, 1), k=sizes)
    report = npuopt.optimize(source, "rk3588", split_host=True).report
    assert report.is_split and "4 of its 8 channels" in report.host["causes"][0]["reason"]


def test_no_range_or_weight_is_fitted_to_the_held_out_samples():
    data = samples(32)
    changed = list(data)
    for index in Roles.deal(range(32)).held_out:
        changed[index] = {"x": data[index]["x"] * 3}
    source = model(PICTURE, "a = Conv(x, w) y = Relu(a)", w=weight(8, 3, 3, 3))
    first, second = (quantize(source, "bm1684", x, max_loss=0.01) for x in (data, changed))
    assert steps_of(first)["compensated rounding"]["kept"]
    assert first.int8.SerializeToString() == second.int8.SerializeToString()
    assert first.report.accuracy["values"] != second.report.accuracy["values"]


def test_memory_does_not_grow_with_the_samples(tmp_path):
    source = model("float[1,3,48,48] x", "a = Conv(x, w) y = Relu(a)", w=weight(8, 3, 1, 1))
    peaks = []
    for count in (128, 512):
        np.save(tmp_path / "x.npy", normal(count, 3, 48, 48))
        tracemalloc.start()
        quantize(source, "rk3588", tmp_path / "x.npy")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize(("between", "is_rounded"), [("Add(p, tiny)", False), ("Conv(p, v)", True)])
def test_a_light_layer_between_float_layers_stays_in_floats(between, is_rounded):
    body = f"c = Conv(x, w) p = Pow(c, two) m = {between} r = Sqrt(m) y = Conv(r, u)"
    weights = {"w": weight(4, 3, 1, 1), "v": np.abs(weight(4, 4, 1, 1)), "u": weight(4, 4, 1, 1)}
    source = model(PICTURE, body, two=2.0, tiny=1e-3, **weights)

    int8 = quantize(source, "rk3588", samples(3)).int8

    readers = [node.op_type for node in int8.graph.node if "p" in node.input]
    assert (readers == ["QuantizeLinear"]) == is_rounded
