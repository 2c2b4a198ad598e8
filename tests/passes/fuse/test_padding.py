"""Folding a Pad into the layer after it."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_models import model

from npuopt.passes.fuse.padding import fold_pad_into_conv, fold_pad_into_pool
from npuopt.testing import add_conv, assert_declines, assert_rewrites, builders, op_types, shapes


def add_pad(draw, net, x, fill=None):
    begin, end = ([0, 0, *(draw(st.integers(0, 1)) for _ in x.shape[2:])] for _ in range(2))
    return net.op("Pad", x, begin + end, fill)


@given(builders(), shapes(3, 5), st.data())
def test_a_conv_takes_the_padding(net, sizes, data):
    before = net.finish(add_conv(data.draw, net, add_pad(data.draw, net, net.input(sizes))))
    assert op_types(assert_rewrites(fold_pad_into_conv, before).model) == ["Conv"]


@pytest.mark.parametrize(
    ("op_type", "activation", "fill"),
    [("AveragePool", "Neg", 0.0), ("MaxPool", "Relu", 0.0), ("MaxPool", "Neg", -math.inf)],
)
@given(builders(), shapes(3, 4, min_size=3), st.integers(0, 1), st.integers(1, 3), st.data())
def test_a_pool_takes_the_padding(op_type, activation, fill, net, sizes, own, stride, data):
    axes = len(sizes) - 2
    x = add_pad(data.draw, net, net.op(activation, net.input(sizes)), fill)
    window = {"kernel_shape": [3] * axes, "pads": [own] * 2 * axes, "strides": [stride] * axes}
    y = net.op(op_type, x, **window, count_include_pad=own if op_type == "AveragePool" else None)
    after = assert_rewrites(fold_pad_into_pool, net.finish(y)).model
    assert op_types(after) == [activation, op_type]


def test_other_readers_keep_the_pad():
    body = "y1 = Pad(x, p) y = Conv(y1, w)"
    before = model("float[1,2,4] x", body, p=[0, 0, 1, 0, 0, 2], w=(2, 2, 3))
    conv = assert_rewrites(fold_pad_into_conv, before).model.graph.node[-1]
    assert conv.input[0] == "x"


CONV, AVERAGE, MAX = "y = Conv(t, w)", "y = AveragePool", "y = MaxPool<kernel_shape=[3]>(t)"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f't = Pad<mode="reflect">(x, p) {CONV}', "mode is reflect"),
        (f"t = Pad(x, p, one) {CONV}", "does not add zeros"),
        (f"t = Pad(x, p, v) {CONV}", "computed"),
        (f"t = Pad(x, crop) {CONV}", "crops"),
        (f"t = Pad(x, batch) {CONV}", "the batch or the channels"),
        (f"t = Pad(x, p) {MAX}", "can win"),
        (f"r = Relu(x) t = Pad(r, p, one) {MAX}", "can win"),
        (f"r = Clip(x, minus, one) t = Pad(r, p) {MAX}", "can win"),
        (f"r = Clip(x, one, minus) t = Pad(r, p) {MAX}", "can win"),
        ("r = Relu(x) t = Pad(r, p) y, y1 = MaxPool<kernel_shape=[3]>(t)", "indices"),
        (f"t = Pad(x, p, one) {AVERAGE}<kernel_shape=[3]>(t)", "does not add zeros"),
        (f"t = Pad(x, p) {AVERAGE}<kernel_shape=[1]>(t)", "padding only"),
        (f"t = Pad(x, p) {AVERAGE}<kernel_shape=[3], pads=[1,1]>(t)", "does not count"),
        (f"t = Pad(x, p) {AVERAGE}<kernel_shape=[3], strides=[2], ceil_mode=1>(t)", "overhangs"),
    ],
)
def test_near_miss(body, reason):
    pads = {"p": [0, 0, 1, 0, 0, 1], "crop": [0, 0, -1, 0, 0, 1], "batch": [1, 0, 0, 0, 0, 0]}
    before = model("float[1,2,4] x, float v", body, w=(2, 2, 3), one=1.0, minus=-1.0, **pads)
    assert_declines(fold_pad_into_conv if "Conv" in body else fold_pad_into_pool, before, reason)
