"""Element-wise layers that can be fused or saved."""

import pytest
from engines import EAGER, NARROW, RELUCTANT
from hypothesis import given
from hypothesis import strategies as st
from text_models import model

from npuopt.passes.speed import activations
from npuopt.testing import add_conv, assert_declines, assert_rewrites, builders, op_types, shapes

ORDERS = st.sampled_from([1, -1])


@given(builders(), shapes(1, 4), ORDERS, ORDERS)
def test_a_spelled_out_hard_swish(net, sizes, first, second):
    x = net.input(sizes)
    gate = net.op("Clip", net.op("Add", *[x, 3.0][::first]), 0.0, 6.0)
    before = net.finish(net.op("Mul", *[x, gate][::second]))
    after = assert_rewrites(activations.restore_hard_swish, before).model
    assert op_types(after)[0] == ("HardSwish" if net.opset >= 14 else "HardSigmoid")


@given(builders(), shapes(min_size=2), ORDERS, ORDERS)
def test_a_gate_with_a_shortcut(net, sizes, first, second):
    x, gate = net.input(sizes), net.op("Sigmoid", net.input((*sizes[:2], 1, 1)))
    before = net.finish(net.op("Add", *[x, net.op("Mul", *[x, gate][::first])][::second]))
    after = assert_rewrites(activations.add_one_to_the_gate, before).model
    assert op_types(after) == ["Sigmoid", "Add", "Mul"]


@given(builders(), shapes(3, 4), st.sampled_from([-2.0, 0.03, 7.0]), st.data())
def test_a_scale_passes_a_shift(net, sizes, factor, data):
    x = net.op("Add", net.op("Mul", net.input(sizes), factor), net.weight(1))
    before = net.finish(add_conv(data.draw, net, x))
    after = assert_rewrites(activations.scale_after_shifting, before).model
    assert op_types(after) == ["Add", "Conv"]


swish, gate = activations.restore_hard_swish, activations.add_one_to_the_gate
scale = activations.scale_after_shifting
SHIFTED = "t = Add(s, three) y = Conv<pads=[1,1]>(t, w)"


@pytest.mark.parametrize(
    ("rule", "body", "reason"),
    [
        (swish, "s = Add(x, six) t = Clip(s, zero, six) y = Mul(x, t)", None),
        (swish, "s = Add(z, three) t = Clip(s, zero, six) y = Mul(x, t)", None),
        (swish, "s = Add(x, three) t = Clip(s, zero, three) y = Mul(x, t)", "other bounds"),
        (swish, "s = Add(x, three) y1 = Clip(s, zero, six) y = Mul(x, y1)", "also read"),
        (swish, "s = Add(x, deep) t = Clip(s, zero, six) y = Mul(x, t)", "broadcasts"),
        (gate, "y1 = Mul(x, six) y = Add(x, y1)", "also read"),
        (gate, "t = Mul(x, z) y = Add(x, t)", "as large"),
        (gate, "t = Mul(z, six) y = Add(x, t)", None),
        (scale, f"s = Mul(x, six) y1 = Neg(s) {SHIFTED}", "also read"),
        (scale, f"s = Mul(x, across) {SHIFTED}", "not one number"),
        (scale, f"s = Mul(x, tiny) {SHIFTED}", "too large"),
        (scale, f"s = Mul(x, zero) {SHIFTED}", "too large"),
        (scale, "s = Mul(x, six) t = Add(s, batch) y = Conv(t, w)", "broadcasts"),
    ],
)
def test_near_miss(rule, body, reason):
    numbers = {"zero": 0.0, "three": 3.0, "six": 6.0, "tiny": 1e-4, "deep": [[[[3.0]]]]}
    arrays = {"w": (2, 2, 3), "across": (4,), "batch": (2, 1, 1)}
    assert_declines(
        rule, model("float[1,2,4] x, float[1,2,4] z", body, **numbers, **arrays), reason
    )


@given(builders(), st.sampled_from([(), (3, 1, 1)]), st.sampled_from([(), (3, 1, 1)]))
def test_a_scale_and_a_shift_are_one_layer(net, scales, shifts):
    y = net.op("Mul", net.weight(*scales), net.input((2, 3, 4, 5)))
    before = net.finish(net.op("Add", y, net.weight(*shifts)))
    after = assert_rewrites(activations.scale_and_shift_at_once, before, target=NARROW).model
    assert op_types(after) == ["BatchNormalization"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("t = Mul(x, two) y = Add(t, two)", "no faster"),
        ("t = Mul(x, across) y = Add(t, two)", ""),
        ("t = Mul(x, two) y = Add(t, two) y1 = Neg(t)", None),
        ("t = Mul(x, two) s = Add(t, two) y = Conv(s, w)", None),
    ],
)
def test_a_scale_and_a_shift_that_stay_apart(body, reason):
    before = model("float[1,2,4,4] x", body, two=2.0, across=(4,), w=(2, 2, 1, 1))
    target = RELUCTANT if reason else NARROW
    assert_declines(activations.scale_and_shift_at_once, before, reason or None, target=target)


@given(builders(), st.sampled_from(["Sigmoid", "Relu", "Tanh"]), st.booleans())
def test_an_activation_moves_before_the_reshapes(net, op_type, turns):
    y = net.op("Conv", net.input((1, 2, 4, 3)), net.weight(2, 2, 1, 1))
    y = net.reshape(net.transpose(y, [0, 2, 3, 1]) if turns else y, (1, 12, 2))
    before = net.finish(net.op(op_type, y))
    after = assert_rewrites(activations.activate_before_moving, before, target=EAGER).model
    assert op_types(after)[:2] == ["Conv", op_type]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("t = Conv(x, w) f = Flatten(t) y = Sigmoid(f)", "no faster"),
        ("t = Conv(x, w) y1 = Flatten(t) y = Sigmoid(y1)", "also read"),
        ("y1 = Conv(x, w) f = Flatten(y1) y = Sigmoid(f)", "also read"),
        ("f = Flatten(x) y = Sigmoid(f)", None),
    ],
)
def test_an_activation_that_stays_after_the_reshapes(body, reason):
    before = model("float[1,2,4,4] x", body, w=(2, 2, 1, 1))
    assert_declines(activations.activate_before_moving, before, reason, target=RELUCTANT)
