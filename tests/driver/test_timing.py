"""The predicted time in the report, and the tail that the host would run sooner."""

import numpy as np
import onnx
import pytest
from misfit_models import nms_detector
from speed_blocks import block
from text_models import model

import npuopt
from npuopt.cli.main import main
from npuopt.testing import op_types


def test_the_time_is_predicted_in_both_precisions_and_is_stored(tmp_path):
    report = npuopt.optimize(block("patches")[0], "rk3588").report

    assert [each.precision for each in report.times] == ["int8", "fp16"]
    assert all(0 < each.after < each.before / 2 for each in report.times)
    report.save(tmp_path / "report.json")
    assert npuopt.Report.load(tmp_path / "report.json").times == report.times
    assert f"{report.times[0].after / 1000:.3g} ms" in report.to_html()


def test_the_terminal_calls_it_an_estimate_and_gives_its_error(tmp_path, capsys):
    onnx.save(block("stem")[0], tmp_path / "m.onnx")
    assert main([str(tmp_path / "m.onnx"), "-t", "bm1684"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "Estimated time: INT8" in printed and "FP32" in printed and "off by a factor" in printed


def test_an_illegal_model_gets_no_time_until_it_is_split():
    assert not npuopt.optimize(nms_detector(), "rk3588").report.times
    times = npuopt.optimize(nms_detector(), "rk3588", split_host=True).report.times
    assert times[0].before is None and times[0].after > 0


def test_forms_that_lose_in_float_are_taken_only_for_a_quantised_model():
    body = "t = Conv<pads=[1,1,1,1]>(x, w) r = Relu(t) y = Conv<strides=[2,2]>(r, v)"
    before = model("float[1,4,64,64] x", body, w=(16, 4, 3, 3), v=(16, 16, 2, 2))
    data = [{"x": np.random.default_rng(seed).normal(size=(1, 4, 64, 64))} for seed in range(4)]

    def packs(**options):
        report = npuopt.optimize(before, "rk3588", **options).report
        return any(each.name == "pack-pixels" and each.kept for each in report.passes)

    assert packs(quantize=npuopt.QuantizeOptions(), data=data) and not packs()


def upscaler(factor):
    body = f"t = Conv<pads=[1,1,1,1]>(x, w) y = DepthToSpace<blocksize={factor}>(t)"
    return model("float[1,32,32,32] x", body, w=(3 * factor**2, 32, 3, 3))


def test_a_final_pixel_shuffle_is_offered_to_the_host_and_moves_when_asked():
    plain = npuopt.optimize(upscaler(4), "rk3588").report
    split = npuopt.optimize(upscaler(4), "rk3588", split_host=True)

    assert any("--split-host" in note and " ms" in note for note in plain.notes)
    assert split.report.exit_code == 0 and op_types(split.post) == ["DepthToSpace"]
    assert split.report.times[0].after < plain.times[0].after / 2


@pytest.mark.parametrize("split_host", [False, True])
def test_a_cheap_tail_stays(split_host):
    before = model("float[1,256,8,8] x", "t = Conv(x, w) y = Flatten(t)", w=(8, 256, 7, 7))
    result = npuopt.optimize(before, "rk3588", split_host=split_host)
    assert result.post is None and not any("would save" in note for note in result.report.notes)


def test_a_chip_with_no_cost_model_gets_no_time():
    assert npuopt.optimize(block("stem")[0], npuopt.Target(name="mine")).report.times == []


@pytest.mark.vendor
@pytest.mark.parametrize("chip", ["rk3588", "bm1684"])
def test_the_final_time_is_that_of_the_compiled_layers(installed, tmp_path, chip):
    build = npuopt.CompileOptions(simulate=False)
    output = tmp_path / "m.onnx"
    report = npuopt.optimize(block("stem")[0], installed(chip), output=output, compile=build).report

    assert report.final_time.after == report.compilation.microseconds != report.times[-1].after
    assert any("most frames" in note for note in report.notes) == (chip == "rk3588")
