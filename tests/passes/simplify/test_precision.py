"""Moving float16 and float64 arithmetic to float32."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_models import model

import npuopt
from npuopt.passes.simplify.precision import drop_round_trip, narrow_float64, widen_float16
from npuopt.testing import assert_declines, assert_rewrites, builders, op_types, shapes

STEPS = st.lists(st.sampled_from(["Mul", "Add", "Relu", "Softmax"]), min_size=1, max_size=3)


def add_chain(net, x, steps):
    for op_type in steps:
        x = net.op(op_type, x, *([net.positive(x.shape[-1])] if op_type in ("Mul", "Add") else []))
    return x


@pytest.mark.parametrize(("rule", "kind"), [(widen_float16, "f2"), (narrow_float64, "f8")])
@given(builders(), shapes(2), STEPS)
def test_the_arithmetic_moves_and_the_interface_stays(rule, kind, net, sizes, steps):
    before = net.finish(add_chain(net, net.input(sizes, kind), steps))
    after = assert_rewrites(rule, before, target="rk1808").model
    assert op_types(after) == ["Cast", *steps, "Cast"]
    assert {tensor.data_type for tensor in after.graph.initializer} <= {onnx.TensorProto.FLOAT}


@given(builders(), shapes(2), STEPS)
def test_a_half_model_with_a_float_interface_needs_no_cast(net, sizes, steps):
    y = net.op("Cast", add_chain(net, net.op("Cast", net.input(sizes), to=10), steps), to=1)
    after = assert_rewrites([drop_round_trip, widen_float16], net.finish(y), target="rk1808")
    assert op_types(after.model) == steps


@pytest.mark.parametrize(
    ("rule", "body", "reason"),
    [
        (widen_float16, "y = Relu(x)", None),
        (widen_float16, "y = Dropout(h, , flag)", "its type decides"),
        (widen_float16, "y = ConstantOfShape<value=float16[1] {0}>(n)", None),
        (drop_round_trip, "t = Cast<to=10>(x) y = Cast<to=1>(t)", None),
    ],
)
def test_near_miss(rule, body, reason):
    before = model("float[2] x, float16[2] h, int64[1] n, bool flag", body)
    assert_declines(rule, before, reason, target="rk1808")


@pytest.mark.parametrize(("float32", "exit_code"), [(False, 1), (True, 0)])
def test_float64_is_narrowed_only_on_request(float32, exit_code):
    before = model(
        "double[2,3] x", "t = Gemm(x, w, w2) y = Relu(t)", w=np.eye(3) / 3, w2=np.ones(3)
    )
    report = npuopt.optimize(before, "rk1808", float32=float32).report
    assert report.exit_code == exit_code
    assert ("--float32" in report.notes[0]) if float32 else "--float32" in report.blockers[0].advice


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceL2(x)",
        "y = LayerNormalization(x, scale)",
        "d = Div(x, root) e = Erf(d) a = Add(e, one) p = Mul(x, a) y = Mul(p, half)",
    ],
)
def test_a_half_layer_that_the_target_lacks_is_rebuilt_in_float32(body):
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "scale": np.ones(40)}
    before = model("float16[2,40] x", body, 17, **{k: np.float16(v) for k, v in numbers.items()})
    report = npuopt.optimize(before, "rk1808").report
    assert report.exit_code == 0
    assert all(rewrite.kept for rewrite in report.rewrites)
