import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuopt.irgraph.query import shape
from npuopt.passes.restore.bias import restore_quantised_bias
from npuopt.passes.restore.layouts import cancel_transposes, turn_picture_first
from npuopt.passes.restore.statistics import restore_norm, restore_softmax
from npuopt.testing import ModelBuilder, assert_declines, assert_rewrites, op_types

FIRST, LAST = [0, 3, 1, 2], [0, 2, 3, 1]
PYTORCH_NORM = "ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul Add".split()
few = settings(max_examples=8)


def norm(style, sizes, axis, opset=13, mean_factor=1.0):
    net = ModelBuilder(opset)
    op, x = net.op, net.input(sizes)
    gain, bias = (make(sizes[axis], *[1] * (-axis - 1)) for make in (net.positive, net.weight))
    mean = net.reduce("ReduceMean", x, [axis])
    centred = op("Sub", x, mean)
    variance = net.reduce("ReduceMean", op("Mul", centred, centred), [axis])
    if style == "flax":
        squares = op("Div", net.reduce("ReduceSum", op("Mul", x, x), [axis]), sizes[axis])
        variance = op("Max", 0.0, op("Sub", squares, op("Mul", mean, mean)))
    scale = op("Mul", op("Reciprocal", op("Sqrt", op("Add", variance, 1e-3))), gain)
    if style == "flax":
        return net.finish(op("Add", op("Mul", centred, scale), bias))
    shift = op("Sub", bias, op("Mul", op("Mul", mean, mean_factor), scale))
    return net.finish(op("Add", op("Mul", x, scale), shift))


@few
@given(
    st.sampled_from(["keras", "flax"]),
    st.sampled_from([((3, 16), -1), ((1, 5, 16), -1), ((2, 16, 3, 4), -3)]),
    st.integers(11, 20),
)
def test_a_norm_gets_pytorchs_spelling(style, form, opset):
    result = assert_rewrites(restore_norm, norm(style, *form, opset))

    assert op_types(result.model) == PYTORCH_NORM


def test_what_only_looks_like_a_norm_is_left():
    assert_declines(restore_norm, norm("keras", (3, 16), -1, mean_factor=0.5))
    assert_declines(restore_norm, norm("keras", (2, 3, 16, 4), -2))


def softmax(axes, summed, opset=13):
    net = ModelBuilder(opset)
    x = net.input((2, 5, 3, 4))
    powers = net.op("Exp", net.op("Sub", x, net.reduce("ReduceMax", x, axes)))
    total = net.reduce("ReduceSum", powers, summed, keep=False)
    kept = [1 if axis in summed else size for axis, size in enumerate(shape(x))]
    return net.finish(net.op("Div", powers, net.reshape(total, kept)))


@few
@given(st.sampled_from([[1], [3], [2, 3]]), st.integers(11, 20))
def test_a_softmax_is_restored(axes, opset):
    result = assert_rewrites(restore_softmax, softmax(axes, axes, opset))

    assert set(op_types(result.model)) <= {"Softmax", "Reshape", "Transpose"}


def test_a_softmax_over_scattered_axes_is_left():
    assert_declines(restore_softmax, softmax([1, 3], [1, 3]))


def pair(net, x):
    grid = np.float32(0.05), np.int8(3)
    return net.op("DequantizeLinear", net.op("QuantizeLinear", x, *grid), *grid)


@pytest.mark.parametrize("is_quantised", [False, True])
@few
@given(st.permutations(range(4)).filter(lambda order: order != sorted(order)))
def test_opposite_transposes_cancel(is_quantised, order):
    net = ModelBuilder(14)
    x = net.transpose(net.input((2, 3, 4, 5)), order)
    y = pair(net, x) if is_quantised else net.op("Add", net.op("HardSwish", x), net.weight(1))
    model = net.finish(net.transpose(y, np.argsort(order).tolist()))

    assert "Transpose" not in op_types(assert_rewrites(cancel_transposes, model).model)


def test_transposes_stay_if_another_would_be_needed():
    net = ModelBuilder()
    y = net.op("Add", net.transpose(net.input((1, 3, 4, 5)), LAST), net.input((1, 4, 5, 3)))

    assert_declines(cancel_transposes, net.finish(net.transpose(y, FIRST)))


def prepared_picture(channels, shares=False):
    net = ModelBuilder()
    scaled = net.op("Mul", net.input((1, 8, 6, channels)), net.positive(channels))
    padded = net.op("Pad", net.op("Sub", 1.0, scaled), [0, 1, 0, 0, 0, 2, 1, 0])
    return net.finish(net.transpose(padded, FIRST), *([scaled] if shares else []))


@given(st.sampled_from([3, 4]))
def test_a_picture_is_turned_before_it_is_prepared(channels):
    result = assert_rewrites(turn_picture_first, prepared_picture(channels))

    assert op_types(result.model) == ["Transpose", "Mul", "Sub", "Pad"]


def test_other_inputs_and_shared_pictures_are_not_turned():
    assert_declines(turn_picture_first, prepared_picture(5))
    assert_declines(turn_picture_first, prepared_picture(3, shares=True), "also read as it is")


def biased(bias_shape, axis):
    net = ModelBuilder()
    y = net.op("ConvTranspose", net.input((1, 2, 4, 4)), net.weight(2, 4, 1, 1))
    integers = np.arange(4, dtype=np.int32).reshape(bias_shape)
    bias = net.op("DequantizeLinear", integers, net.positive(4), np.zeros(4, np.int32), axis=axis)
    return net.finish(net.op("Add", y, bias))


@given(st.sampled_from([((1, 4, 1, 1), 1), ((4, 1, 1), 0)]))
def test_a_quantised_bias_joins_its_layer(form):
    assert "Add" not in op_types(assert_rewrites(restore_quantised_bias, biased(*form)).model)


def test_integers_along_the_width_are_no_bias():
    assert_declines(restore_quantised_bias, biased((4,), 0))
