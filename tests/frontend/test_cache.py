import runpy

import numpy as np
import onnx
import onnxruntime
import pytest
from speech_models import decoder, recurrent, save_tokenizer

import npuopt
from npuopt.errors import CheckError, InputError

PAST, PRESENT = "past_key_values.0.key", "present.0.key"
TOKENS = np.array([[4, 9, 9, 1, 0, 7]])


def session(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize("has_counters", [True, False])
def test_a_fixed_cache_gives_the_originals_logits_at_every_step(has_counters):
    result = npuopt.optimize(decoder(has_counters), "rk3588", cache_length=6)
    original, fixed = session(decoder(has_counters)), session(result.model)
    grown, count = np.zeros((1, 0, 8), "f"), np.zeros(1, np.int64)
    kept = np.zeros((1, 5, 8), "f")

    for step in range(6):
        token = {"input_ids": TOKENS[:, [step]]}
        counters = {"attention_mask": np.ones((1, step + 1), np.int64), "position_ids": [[step]]}
        want, grown = original.run(None, token | {PAST: grown} | (counters if has_counters else {}))
        got, kept, count = fixed.run(None, token | {PAST: kept, "past_length": count})
        np.testing.assert_allclose(got, want, atol=1e-5)

    assert result.report.legal and result.report.state.most_steps == 6
    assert result.report.state.pairs == {PAST: PRESENT, "past_length": "present_length"}


def test_the_result_is_recognised_again_and_compares_equal():
    result = npuopt.optimize(decoder(), "rk3588", cache_length=6)
    assert npuopt.optimize(result.model, "bm1684x").report.state == result.report.state
    assert npuopt.compare(decoder(), result.model, cache_length=6).same


def test_a_cache_that_a_mask_cannot_hide_is_refused():
    mixing = "u = Softmax(biased)  mean = ReduceMean(u)  w = Add(u, mean)"
    with pytest.raises(CheckError, match="differs from the original at step 0"):
        npuopt.optimize(decoder(mixing=mixing), "rk3588", cache_length=6)


def test_a_sum_in_another_order_is_no_difference():
    mixing = """u = Softmax(biased)  total = ReduceSum(u)  rest = Sub(total, unit)
        gain = Constant<value_float=3000.0>()  loud = Mul(rest, gain)  by = Add(loud, unit)
        w = Mul(u, by)"""
    assert npuopt.optimize(decoder(mixing=mixing), "rk3588", cache_length=12).report.legal


def test_each_line_of_text_is_a_sequence(tmp_path):
    pytest.importorskip("tokenizers")
    (tmp_path / "lines.txt").write_text("the cat sat on a mat\ncat\n")
    data = {"data": tmp_path / "lines.txt", "tokenizer": save_tokenizer(tmp_path / "t.json")}

    report = npuopt.optimize(decoder(), "rk3588", cache_length=6, **data).report

    assert "The state was rolled through 9 steps of 2 sequences." in report.notes


def test_without_the_flag_a_growing_cache_keeps_its_inputs():
    shapes = {"input_ids": [1, 1], PAST: [1, 3, 8], "attention_mask": [1, 4]}
    report = npuopt.optimize(decoder(), "rk3588", input_shapes=shapes).report
    assert report.state is None and len(report.after.inputs) == 4
    assert any("--cache-length" in note for note in report.notes)


@pytest.mark.vendor
def test_a_bundle_carries_the_cache_until_it_is_full(installed, tmp_path):
    installed("rk3588")
    build = {"compile": npuopt.CompileOptions(bundle=tmp_path / "b"), "output": tmp_path / "m.onnx"}
    assert npuopt.optimize(decoder(False), "rk3588", cache_length=6, **build).report.exit_code == 0
    run, original = runpy.run_path(str(tmp_path / "b/run.py")), session(decoder(False))

    with run["Model"](tmp_path / "b", on="onnxruntime") as model:
        for _ in range(2):
            grown = np.zeros((1, 0, 8), "f")
            for token in TOKENS.reshape(-1, 1, 1):
                want, grown = original.run(None, {"input_ids": token, PAST: grown})
                np.testing.assert_allclose(model.run(token)["logits"], want, atol=1e-4)
            with pytest.raises(run["BundleError"], match="full after 6 steps"):
                model.run(token)
            model.reset()


def fixed_length():
    model = decoder()
    model.graph.input[1].type.tensor_type.shape.dim[1].CopyFrom(
        onnx.TensorShapeProto.Dimension(dim_value=3)
    )
    return model


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (decoder, {"cache_length": None}, "--cache-length 256"),
        (decoder, {"cache_length": 13}, "does not run for 13 steps"),
        (decoder, {"cache_length": 4096}, "from 2 to 2048"),
        (decoder, {"input_shapes": {"input_ids": [1, 4]}}, "sets the shape of 'input_ids'"),
        (decoder, {"data": [{"input_ids": [[1]]}] * 7}, "7 steps, and the cache holds 6"),
        (recurrent, {}, "needs inputs `past_key_values`"),
        (fixed_length, {}, "no one open axis"),
    ],
)
def test_refusals_name_the_cause(model, options, message):
    with pytest.raises(InputError, match=message):
        npuopt.optimize(model(), "rk3588", **{"cache_length": 6} | options)
