"""Each piece of advice that names a flag, tested by following it."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from compiler_graphs import conv, model_of, node, normal
from misfit_models import PICTURE, nms_detector, unsized, with_front_end, with_tail

from npuopt.codegen.failures import describe
from npuopt.targets import get_backend


def parsed(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    return model


def mostly_after_a_selection():
    tail = [
        node("Greater", ["pick", "low"], ["mask"]),
        node("Compress", ["features", "mask"], ["some"], axis=2),
        conv("some", "w3", "y"),
    ]
    weights = {"low": np.float32(-9), "w3": normal(64, 16, 1, 1)}
    return unsized(with_tail(tail, ["y"], weights, feeds=PICTURE | {"pick": normal(10)}), "y")


def quantised(step):
    text = """(float[1,4,8,8] x) => (float[1,4,8,8] y) {
        q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) y = Relu(d) }"""
    return parsed(text, step=np.array(step, np.float32), zero=np.array(0, np.int8))


MODE = """(float[1,4,8,8] x, bool mode) => (float[1,4,?,8] y) { y = If(mode) <
    then_branch = a() => (float[1,4,8,8] p) { p = Relu(x) },
    else_branch = b() => (float[1,4,16,8] q) { q = Concat<axis=2>(x, x) }> }"""
DOUBLES = "(double[1,4,8,8] x) => (double[1,4,8,8] y) { y = Mul(x, x) }"
OPEN = "(float[1,4,H,W] x) => (float[1,4,H,W] y) { y = Relu(x) }"


@pytest.mark.parametrize(
    ("model", "advice", "filled_in"),
    [
        (nms_detector, "--split-host", None),
        (with_front_end, "--split-host", None),
        (mostly_after_a_selection, r"--outputs \S+", None),
        (lambda: quantised(0.03), "--dequantize", None),
        (lambda: parsed(DOUBLES), "--float32", None),
        (lambda: parsed(MODE), "--input-value NAME:VALUE", "--input-value mode:true"),
        (lambda: parsed(OPEN), "--input-shape", "--input-shape 1,4,8,8"),
    ],
)
def test_a_refusal_names_a_flag_that_works(cli, model, advice, filled_in):
    onnx.save(model(), "m.onnx")
    code, said = cli("m.onnx -t rk1808")
    assert code in (1, 2)
    assert cli(f"m.onnx -t rk1808 {filled_in or re.search(advice, said)[0]}")[0] == 0
    assert re.search(advice, said)


def test_no_cut_is_advised_that_would_leave_nothing(cli):
    alone = model_of([node("Atan", ["x"], ["y"])], PICTURE, ["y"])
    for model in (alone, with_front_end()):
        onnx.save(model, "m.onnx")
        assert "--outputs" not in cli("m.onnx -t rk1808")[1]


def test_dequantising_that_changes_the_results_is_stopped_and_each_way_on_works(cli):
    """Steps of 4 round nearly all of a normal distribution to zero."""
    onnx.save(quantised(4), "m.onnx")
    np.save("small.npy", normal(1, 4, 8, 8))
    np.save("large.npy", 100 * normal(1, 4, 8, 8))
    call = "m.onnx -t rk1808 -o o.onnx --dequantize"

    code, said = cli(f"{call} --data small.npy")
    assert code == 3 and not Path("o.onnx").exists()
    assert cli(f"{call} --data small.npy {re.search(r'--limit [a-z_=]+', said)[0]}")[0] == 0
    code, said = cli(call)
    assert code == 1 and "--data" in said
    assert cli(f"{call} --data large.npy")[0] == 0


@pytest.mark.vendor
def test_a_model_that_fails_only_on_made_up_inputs_is_told_to_get_real_ones(cli, installed):
    """Its inputs are far below 1, and normal noise times its gain overflows FP16."""
    installed("rk3588")
    text = """(float[1,8,8,8] x) => (float[1,8,8,8] y)
        { a = Conv(x, up) s = Mul(a, a) y = Conv(s, down) }"""
    onnx.save(parsed(text, up=normal(8, 8, 1, 1) * 500, down=normal(8, 8, 1, 1) / 8), "m.onnx")
    np.save("real.npy", normal(1, 8, 8, 8) / 500)

    _, said = cli("m.onnx -t rk3588 --compile")

    assert "simulator agrees" not in said and "--data" in said
    assert "simulator agrees" in cli("m.onnx -t rk3588 --compile --data real.npy")[1]


def test_overflows_of_two_registers_are_two_faults():
    def signature(offset, value):
        log = (
            "E RKNN: [10:00:00.000] REGTASK: The bit width of field value exceeds the limit,"
            f" target: v2, offset: {offset}, shift = 0, limit: 0x1fff, value: {value}\n"
        )
        return describe(get_backend("rknn2").logged_error(log), "compile", []).signature

    assert signature("0x4030", "0x20cf") == signature("0x4030", "0x3000")
    assert signature("0x4030", "0x20cf") != signature("0x403c", "0x20cf")
