"""--tune: what it accepts, and that its flags repeat its result."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from compiler_graphs import model_of, node, normal, pictures, small_net
from misfit_models import nms_detector

import npuopt
from npuopt.cli.main import main
from npuopt.codegen import Estimate
from npuopt.driver.budget import OutOfTime
from npuopt.driver.steps import tuning as tuning_step
from npuopt.driver.steps.tuning import objection
from npuopt.report.compilation import Layer
from npuopt.report.html import render
from npuopt.targets.rockchip.cost.table import Row
from npuopt.targets.rockchip.toolkit2.log import TableEstimate

ON_CPU = (Layer("slice", None, "Slice", 0, 0, True),)
DEFAULT = Estimate(1000, 100, ())


def patch_embedding():
    """RKNN's compiler estimates a far lower cost for it after `gather-pixels`."""
    embed = node("Conv", ["x", "w"], ["y"], kernel_shape=[16, 16], strides=[16, 16])
    return model_of([embed], {"x": normal(1, 3, 224, 224)}, ["y"], {"w": normal(192, 3, 16, 16)})


@npuopt.rule("Conv")
def add_an_idle_layer(conv, new):
    """Put an identity Conv after a layer, which only costs."""
    if not conv.outputs[0].is_graph_output() or conv.inputs[0].producer().op_type != "Relu":
        return None
    result = new.op("Conv", *conv.inputs, kernel_shape=[1, 1])
    idle = np.zeros((8, 8, 7, 7), np.float32)
    idle[:, :, 3, 3] = np.eye(8)
    return new.op("Conv", result, idle, kernel_shape=[7, 7], pads=[3] * 4)


HARMFUL = npuopt.Pass("harmful", "Slow it down.", [add_an_idle_layer], npuopt.Stage.SPEED, True)


def table(*rows):
    return TableEstimate(sum(row.cycles for row in rows), 0, (), rows=rows)


MAP = (1, 32, 80, 80)
CONV = Row("Conv", False, 1, (MAP, (32, 32, 3, 3)), MAP, 57_600, 209)
TRANSPOSE = Row("Transpose", False, 1, (MAP,), MAP, 0, 200)


@pytest.mark.parametrize(
    ("new", "best", "reason"),
    [
        (Estimate(900, 200, ()), DEFAULT, None),
        (Estimate(995, 50, ()), DEFAULT, "no gain"),
        (Estimate(1001, 50, ()), DEFAULT, "slower"),
        (Estimate(500, 50, ON_CPU), DEFAULT, "CPU"),
        (Estimate(500, 50, (), dynamic_layers=ON_CPU), DEFAULT, "omits"),
        (table(CONV, CONV), table(CONV, TRANSPOSE), None),  # Twice the cycles, and less time.
        (table(CONV, TRANSPOSE), table(CONV, CONV), "slower"),
    ],
)
def test_a_gain_must_be_one_of_time(new, best, reason):
    found = objection(new, best, npuopt.get_target("rk3588").engine)
    assert found is None if reason is None else reason in found


def test_without_the_toolchain_the_untuned_model_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NPUOPT_CACHE", str(tmp_path / "empty"))
    monkeypatch.delenv("NPUOPT_RKNN2_PYTHON", raising=False)
    onnx.save(small_net()[0], "m.onnx")
    assert main(["m.onnx", "-t", "rk3588", "--tune", "--report", "r.html"]) == 4
    assert "Tuning failed" in capsys.readouterr().out and Path("m.rk3588.onnx").exists()
    assert main(["m.onnx", "-t", "rk3588", "--budget", "9"]) == 2


def test_an_illegal_model_is_not_tuned():
    report = npuopt.optimize(nms_detector(), "rk3588", tune=True).report
    assert report.exit_code == 1 and "not tuned" in report.notes[-1]


@pytest.mark.vendor
def test_a_pass_that_helps_is_turned_on_and_the_flags_repeat_the_bytes(installed):
    target = installed("rk3588").derive("rk3588", preferences={})
    tuned = npuopt.optimize(patch_embedding(), target, tune=True)
    tuning = tuned.report.tuning

    assert tuned.report.exit_code == 0 and tuning["finished"]
    assert "gather-pixels" in tuning["enable"] and tuning["flags"] in render(tuned.report)
    assert tuning["trials"][1]["microseconds"] < tuning["trials"][0]["microseconds"] / 2
    again = npuopt.optimize(patch_embedding(), target, skip=tuning["skip"], enable=tuning["enable"])
    assert again.model == tuned.model != npuopt.optimize(patch_embedding(), target).model


@pytest.mark.vendor
def test_a_pass_that_hurts_is_turned_off_unless_the_user_asked_for_it(installed):
    target = installed("rk3588").derive("rk3588", preferences={"harmful": "a test"})
    options = {"rules": [HARMFUL], "tune": True}
    assert npuopt.optimize(small_net()[0], target, **options).report.tuning["skip"] == ["harmful"]
    asked = npuopt.optimize(small_net()[0], target, enable=["harmful"], **options).report
    assert not asked.tuning["skip"] and "harmful" in [x.name for x in asked.passes if x.kept]


@pytest.mark.vendor
def test_a_budget_that_ends_leaves_the_defaults(installed):
    report = npuopt.optimize(patch_embedding(), installed("rk3588"), tune=True, budget=1e-9).report
    assert report.exit_code == 0 and not report.tuning["finished"] and not report.tuning["flags"]
    assert "budget ended" in report.tuning["summary"]


@pytest.mark.vendor
def test_every_trial_keeps_the_passes_that_the_quantiser_needs(installed, monkeypatch):
    plans, real = [], tuning_step.fit

    def first_trial(job, plan, *rest, **more):
        plans.append([each.name for each in plan.passes])
        real(job, plan, *rest, **more)
        raise OutOfTime

    monkeypatch.setattr(tuning_step, "fit", first_trial)
    int8 = {"data": pictures(4), "quantize": npuopt.QuantizeOptions()}
    npuopt.optimize(small_net()[0], installed("bm1684"), tune=True, **int8)

    assert "merge-pointwise" in plans[0]
