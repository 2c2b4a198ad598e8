"""The INT8 trap: a Concat of very different ranges."""

import numpy as np
import onnx
import pytest
from compiler_graphs import conv, error, model_of, node, normal, run
from misfit_models import PICTURE, boxes_and_scores, run_chain, with_tail

import npuopt
from npuopt.codegen import Request

INT8_ONLY = "rv1106"
SAMPLES = [{"x": normal(1, 3, 12, 12, seed=seed)} for seed in range(4)]


def warnings(model, target=INT8_ONLY, **options):
    notes = npuopt.optimize(model, target, **options).report.notes
    return [note for note in notes if "small values in INT8" in note]


@pytest.mark.parametrize(("side", "is_trap"), [(640, True), (64, True), (-64, True), (16, False)])
def test_boxes_beside_scores_are_a_trap(side, is_trap):
    found = warnings(boxes_and_scores(side))
    assert len(found) == is_trap
    assert all("join (Concat)" in x and "scores" in x and "Add --split-host" in x for x in found)


def test_only_a_run_that_leaves_the_trap_in_int8_is_warned(tmp_path):
    assert not warnings(boxes_and_scores(), "rk1808")
    int8 = {"compile": npuopt.CompileOptions(quantize="int8"), "output": tmp_path / "m.onnx"}
    assert not warnings(boxes_and_scores(), "rk1808", data=SAMPLES, **int8)  # It is mended.
    by_vendor = npuopt.QuantizeOptions(calibration="vendor")
    assert warnings(boxes_and_scores(), "rk1808", data=SAMPLES, quantize=by_vendor, **int8)


def test_the_ranges_come_from_the_samples():
    feeds = {"a": normal(1, 4, 6, 6), "b": normal(1, 4, 6, 6, seed=1)}
    model = model_of([node("Concat", ["a", "b"], ["y"], axis=1)], feeds, ["y"])
    assert not warnings(model, data=[feeds])
    assert warnings(model, data=[feeds, feeds | {"a": feeds["a"] * 100}])


@pytest.mark.parametrize("filler", [0, 1e-6, -np.inf])
def test_padding_and_class_tokens_are_no_trap(filler):
    tail = [node("Concat", ["features", "more"], ["y"], axis=1)]
    more = np.full((1, 1, 10, 10), filler, np.float32)
    assert not warnings(with_tail(tail, ["y"], {"more": more}))


@pytest.mark.parametrize("target", ["rk3588", INT8_ONLY])
def test_a_split_cuts_before_the_trap(target):
    result = npuopt.optimize(boxes_and_scores(), target, split_host=True)
    assert result.report.exit_code == 0 and not any(
        "small values" in x for x in result.report.notes
    )
    assert {value.name for value in result.model.graph.output} == {"boxes", "scores"}
    assert "less than one of 255 steps" in result.report.host["causes"][0]["reason"]
    got = run_chain([result.model, result.post], PICTURE)["joined"]
    np.testing.assert_allclose(got, run(boxes_and_scores(), PICTURE)["joined"], rtol=1e-5)


def test_a_trap_deep_in_the_model_is_named_and_not_cut():
    model = boxes_and_scores(after=[conv("joined", "w3", "y", size=3)])
    result = npuopt.optimize(model, INT8_ONLY, split_host=True)
    assert result.post is None and result.report.exit_code == 0
    for found in (warnings(model), warnings(model, split_host=True)):
        assert len(found) == 1 and "--split-host" not in found[0]


@pytest.mark.parametrize(("scale", "is_trap"), [(500, True), (2, False)])
def test_no_pass_merges_a_trap_out_of_sight(scale, is_trap):
    heads = [conv("features", "wide", "boxes"), conv("features", "narrow", "scores")]
    tail = [*heads, node("Concat", ["boxes", "scores"], ["y"], axis=1)]
    weights = {"wide": normal(16, 16, 1, 1) * scale, "narrow": normal(16, 16, 1, 1, seed=1)}
    model = with_tail(tail, ["y"], weights)
    result = npuopt.optimize(model, "rk3588", split_host=True, enable=["merge-siblings"])
    assert (result.post is not None) == is_trap
    assert any(x.name == "merge-siblings" and x.kept for x in result.report.passes) != is_trap


@pytest.mark.vendor
@pytest.mark.parametrize(("bias", "border"), [(0, "scores"), (-12, "logits")])
def test_the_scores_survive_int8_only_with_the_cut(compiler_for, tmp_path, bias, border):
    """Faint scores do not even survive a Sigmoid on the NPU, so that moves too."""
    compiler, model, sample = compiler_for("rk3588"), boxes_and_scores(bias=bias), SAMPLES[0]
    request = Request("int8", calibration=SAMPLES, feeds=[sample])
    scores = run(model, sample)["joined"][:, 4:]

    whole = compiler.build(npuopt.optimize(model, "rk3588").model, request=request)
    assert not whole.outputs[0]["joined"][:, 4:].any() and scores.all()

    int8 = {"compile": npuopt.CompileOptions(quantize="int8"), "output": tmp_path / "m.onnx"}
    report = npuopt.optimize(model, "rk3588", split_host=True, data=SAMPLES, **int8).report
    assert report.exit_code == 0 and report.compilation["checked"]
    assert {check["name"] for check in report.compilation["outputs"]} == {"boxes", border}
    part = compiler.build(tmp_path / "m.onnx", request=request).outputs[0]
    joined = run(onnx.load(tmp_path / "m.post.onnx"), part)["joined"]
    assert error(joined[:, 4:], scores) < 0.03
