import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from legalizing import count, leaves, mends, one, refusing, weight_count

from npuopt import constraint, get_target
from npuopt.passes.decompose import activations, arithmetic
from npuopt.passes.decompose.definitions import expand_definition
from npuopt.testing import ModelBuilder, builders, op_types, shapes
from npuopt.verify.runtime import newest_opset

PYTORCH_GELU = ["Div", "Erf", "Add", "Mul", "Mul"]
INTEGERS = ((2, 3), np.int64)
alphas = st.sampled_from([None, 0.3, 2.5])


@st.composite
def broadcastable(draw, count):
    whole = draw(shapes(1, 4))
    return [
        tuple(n if draw(st.booleans()) else 1 for n in whole[draw(st.integers(0, len(whole))) :])
        for _ in range(count - 1)
    ] + [whole]


@given(shapes(0, 4), st.sampled_from(["none", "tanh"]), st.sampled_from(["rk1808", "bm1684"]))
def test_gelu(sizes, form, chip):
    result = mends(activations.expand_gelu, one("Gelu", sizes, opset=20, approximate=form), chip)

    assert op_types(result) == PYTORCH_GELU if form == "none" else "Tanh" in op_types(result)


@given(builders(), st.booleans(), st.sampled_from(["Add", "Sum"]), st.integers(0, 1))
def test_gelu_in_another_order(net, divides, plus, order):
    x = net.input([2, 5])
    inner = net.op("Div", x, math.sqrt(2)) if divides else net.op("Mul", x, math.sqrt(0.5))
    gate = net.op(plus, net.op("Erf", inner), 1.0)
    first, second = (net.op("Mul", x, 0.5), gate) if order else (net.op("Mul", gate, 0.5), x)

    result = mends(activations.restate_gelu, net.finish(net.op("Mul", first, second)))
    assert op_types(result) == PYTORCH_GELU


@given(shapes(1, 4), st.sampled_from([0.3, 2.5, -1.0]))
def test_elu(sizes, alpha):
    mends(activations.scale_elu, one("Elu", sizes, alpha=alpha))


@given(shapes(1, 4), alphas, alphas)
def test_selu(sizes, alpha, gamma):
    mends(activations.expand_selu, one("Selu", sizes, alpha=alpha, gamma=gamma))


@given(shapes(1, 4))
def test_softplus(sizes):
    mends(activations.expand_softplus, one("Softplus", sizes))


@given(shapes(1, 4), st.sampled_from(["Neg", "Abs", "Reciprocal", "Ceil", "Sign", "Cos"]))
def test_near_relations(sizes, op_type):
    target = get_target("rk1808").derive("bare", without=[op_type, "unbroadcast_div"])

    mends(activations.respell_unary, one(op_type, sizes), target)


def test_sign_is_right_for_the_smallest_numbers():
    x = np.float32([0, 1e-45, -1e-45, np.inf, -np.inf, 0.5])

    mends(activations.respell_unary, one("Sign", (6,)), samples=[{"x0": x}])


@given(shapes(1), st.sampled_from(["Softmax", "LogSoftmax"]))
def test_softmax_of_a_vector(sizes, op_type):
    mends(activations.give_softmax_a_batch, one(op_type, sizes))


@given(
    shapes(2, 4),
    st.sampled_from("HardSwish Mish Softsign Celu Swish ReduceL1 ReduceL2 ReduceSumSquare".split()),
)
def test_the_standards_definitions(sizes, op_type):
    opset = 24 if op_type == "Swish" else 18
    assume(opset <= newest_opset())

    mends(expand_definition, one(op_type, sizes, opset=opset))


def test_an_integer_division():
    model, numbers = one("Div", INTEGERS, 3), np.arange(-3, 3).reshape(2, 3) * 2

    mends(arithmetic.multiply_by_reciprocal, model, samples=[{"x0": numbers}])


def test_a_maximum_with_a_number_for_each_channel_stays_small():
    model = one("Max", (1, 32, 64, 64), ModelBuilder().weight(32, 1, 1))

    assert weight_count(mends(arithmetic.extreme_as_reduction, model)) <= 32 * 64


def test_a_definition_from_a_later_opset():
    mends(expand_definition, one("ReduceL2", (2, 3), opset=11, axes=[1]))


@given(st.sampled_from(["Sum", "Mean"]), st.integers(2, 4).flatmap(broadcastable))
def test_sums(op_type, inputs):
    mends(arithmetic.sum_as_adds, one(op_type, *inputs), "rk3588")


@given(st.sampled_from(["Max", "Min"]), st.integers(2, 4).flatmap(broadcastable))
def test_extremes_by_reduction(op_type, inputs):
    mends(arithmetic.extreme_as_reduction, one(op_type, *inputs))


def test_a_maximum_does_not_cancel():
    a, b = np.float32([[1e30, -np.inf, 1e-3, -np.inf], [1e-3, 2, -1e30, -np.inf]])

    mends(arithmetic.extreme_as_reduction, one("Max", (4,), (4,)), samples=[{"x0": a, "x1": b}])


def test_a_maximum_with_one_number_is_a_clip():
    assert op_types(mends(arithmetic.extreme_as_reduction, one("Max", (4,), 0.5))) == ["Clip"]


@given(st.sampled_from(["Max", "Min"]), st.integers(3, 4).flatmap(broadcastable))
def test_extremes_in_pairs(op_type, inputs):
    @constraint(op_type)
    def two_operands(node):
        return "it has more" if len(node.inputs) > 2 else None

    target = get_target("bm1684").derive("strict", add=[two_operands.at(source="a test")])
    result = mends(arithmetic.extreme_in_pairs, one(op_type, *inputs), target)

    assert count(result, op_type) == len(inputs) - 1


@given(shapes(1, 3), st.sampled_from([((), ()), ((), None), (None, ()), (-0.5, ())]))
def test_computed_clip_bounds(sizes, bounds):
    mends(arithmetic.clip_as_extremes, one("Clip", sizes, *bounds))


@given(shapes(2, 4, min_size=2), st.booleans(), st.booleans())
def test_a_broadcasting_division(sizes, is_stored, is_swapped):
    small = ModelBuilder().positive(*sizes[1:]) if is_stored else sizes[1:]

    mends(
        arithmetic.multiply_by_reciprocal, one("Div", *(small, sizes)[:: 1 if is_swapped else -1])
    )


@given(shapes(1, 3), st.sampled_from([np.int32, np.int64]))
def test_an_integer_exponent(sizes, kind):
    mends(arithmetic.cast_exponent, one("Pow", sizes, np.asarray(3, kind)))


@given(shapes(1, 3), st.sampled_from([2, 3, 4, 5, 7, -1, -3]))
def test_whole_powers(sizes, power):
    target = refusing("small_integer_pow", "Pow")

    mends(arithmetic.power_by_multiplying, one("Pow", sizes, float(power)), target)


@given(st.lists(st.sampled_from([2, -2, 3, 0.5]), min_size=4, max_size=4), st.booleans())
def test_powers_by_tensors(numbers, is_base):
    inputs = [np.abs(np.float32(numbers)), (2, 4)] if is_base else [(2, 4), np.float32(numbers)]

    mends(arithmetic.power_by_scalars, one("Pow", *inputs))


@pytest.mark.parametrize(
    ("rule", "model", "reason"),
    [
        (activations.restate_gelu, one("Erf", (3,)), "no exact form"),
        (activations.scale_elu, one("Elu", (3,)), None),
        (activations.respell_unary, one("Sign", INTEGERS), "integers"),
        (activations.give_softmax_a_batch, one("Softmax", (1, 3)), None),
        (arithmetic.sum_as_adds, one("Sum", (3,), (3,)), None),
        (arithmetic.clip_as_extremes, one("Clip", (3,), 0.0, 6.0), None),
        (arithmetic.multiply_by_reciprocal, one("Div", (3,), (3,)), None),
        (arithmetic.multiply_by_reciprocal, one("Div", 2, INTEGERS), "computed integers"),
        (arithmetic.multiply_by_reciprocal, one("Div", (3,), 1e-40), "overflow"),
        (arithmetic.cast_exponent, one("Pow", INTEGERS, np.float32(2)), "base is an integer"),
        (arithmetic.power_by_scalars, one("Pow", (3,), (3,)), "may be negative"),
        (arithmetic.power_by_scalars, one("Pow", np.float32([-1, 2]), (2,)), "may be negative"),
        (arithmetic.power_by_scalars, one("Pow", (5,), np.float32(range(5))), "many different"),
        (arithmetic.power_by_scalars, one("Pow", (2,), np.int64([1, 2])), "one float type"),
        (expand_definition, one("LeakyRelu", (3,), opset=18), None),
        (expand_definition, one("GreaterOrEqual", (3,), (3,), opset=16), None),
        (expand_definition, one("DynamicQuantizeLinear", (3,), outputs=3), None),
    ],
)
def test_near_misses(rule, model, reason):
    leaves(rule, model, reason)


@pytest.mark.parametrize(("power", "reason"), [(1.5, "whole number"), (100.0, "too large")])
def test_powers_that_are_no_short_chain(power, reason):
    target = refusing("small_integer_pow", "Pow")

    leaves(arithmetic.power_by_multiplying, one("Pow", (3,), power), reason, target)


def test_a_replacement_needs_its_own_operators():
    target = get_target("rk1808").derive("bare", without=["Sin", "Reciprocal"])

    leaves(arithmetic.multiply_by_reciprocal, one("Div", (2, 3), (3,)), "no Reciprocal", target)
    leaves(activations.respell_unary, one("Cos", (3,)), "no Sin", target)


def test_the_softplus_inside_mish_is_kept():
    net = ModelBuilder()
    x = net.input([3])
    mish = net.op("Mul", x, net.op("Tanh", net.op("Softplus", x)))

    leaves(activations.expand_softplus, net.finish(mish))
