"""Folding BatchNorm, and per-channel Mul and Add."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_models import model

from npuopt import shape
from npuopt.passes.fuse.affine import fold_into_next_layer, fold_into_previous_layer, merge_affine
from npuopt.testing import (
    add_batchnorm,
    add_conv,
    add_dense,
    apply,
    assert_declines,
    assert_rewrites,
    builders,
    conv_then_batchnorm,
    op_types,
    shapes,
)

ARITHMETIC = ("Mul", "Add", "Sub", "Div")
SCALING = ("Mul", "Div")
WEIGHTS = {"w": (3, 3, 1, 1), "k": (3, 3, 3, 3), "m": (3, 3), "c": (3,), "s": (3, 1, 1)}
NORM = "BatchNormalization(t, c, c, c, c)"


def add_affine(draw, net, x, kinds=(*ARITHMETIC, "BatchNormalization"), axis=1):
    kind = draw(st.sampled_from(kinds))
    if kind == "BatchNormalization":
        return add_batchnorm(draw, net, x)
    column = [shape(x)[axis], *[1] * (len(shape(x)[axis:]) - 1)]
    pair = x, net.positive(*draw(st.sampled_from([column, []])))
    return net.op(kind, *(pair[::-1] if kind != "Div" and draw(st.booleans()) else pair))


@given(conv_then_batchnorm())
def test_batchnorm_folds_into_its_conv(before):
    after = assert_rewrites(fold_into_previous_layer, before).model
    assert op_types(after) == op_types(before)[:1]
    assert not apply([fold_into_previous_layer], after).rewrites


@given(builders(), shapes(3, 5), st.booleans(), st.data())
def test_a_chain_of_per_channel_arithmetic_folds_into_a_conv(net, sizes, transposed, data):
    y = add_conv(data.draw, net, net.input(sizes), transposed=transposed)
    for _ in range(data.draw(st.integers(1, 3))):
        y = add_affine(data.draw, net, y)
    assert len(assert_rewrites(fold_into_previous_layer, net.finish(y)).model.graph.node) == 1


@given(builders(), shapes(2, 3), st.data())
def test_it_folds_into_a_gemm_or_matmul(net, sizes, data):
    kinds = (*SCALING, "Sub", "BatchNormalization") if len(sizes) == 2 else SCALING
    y = add_affine(data.draw, net, add_dense(data.draw, net, net.input(sizes)), kinds, axis=-1)
    after = assert_rewrites(fold_into_previous_layer, net.finish(y)).model
    assert op_types(after) in (["Gemm"], ["MatMul"], ["MatMul", "Add"])


@given(builders(), shapes(4), st.data())
def test_it_folds_back_through_a_flatten(net, sizes, data):
    x = net.input(sizes)
    pixel = net.op("Conv", x, net.weight(3, *sizes[1:]))
    y = add_affine(data.draw, net, net.op("Flatten", pixel))
    after = assert_rewrites(fold_into_previous_layer, net.finish(y)).model
    assert op_types(after) == ["Conv", "Reshape"]


@given(builders(), shapes(3, 4), st.booleans(), st.data())
def test_it_folds_into_the_next_conv(net, sizes, padded, data):
    kinds = SCALING if padded else (*ARITHMETIC, "BatchNormalization")
    x = add_affine(data.draw, net, net.input(sizes), kinds)
    before = net.finish(add_conv(data.draw, net, x, padded=padded))
    assert op_types(assert_rewrites(fold_into_next_layer, before).model) == ["Conv"]


@given(builders(), shapes(2, 4), st.data())
def test_it_folds_forward_through_a_flatten(net, sizes, data):
    x = add_affine(data.draw, net, net.input(sizes), (*SCALING, "BatchNormalization"))
    flat = net.reshape(x, [sizes[0], math.prod(sizes[1:])])
    after = assert_rewrites(fold_into_next_layer, net.finish(add_dense(data.draw, net, flat))).model
    assert set(op_types(after)) <= {"Reshape", "Gemm", "MatMul", "Add"}


@given(builders(), shapes(2, 4), st.data())
def test_neighbours_merge(net, sizes, data):
    norm = ["BatchNormalization"]
    pairs = [(SCALING, SCALING), (["Add"], ["Add"]), (norm, ARITHMETIC), (ARITHMETIC, norm)]
    y = net.input(sizes)
    for kinds in data.draw(st.sampled_from([*pairs, (norm, norm)])):
        y = add_affine(data.draw, net, y, kinds)
    assert len(assert_rewrites(merge_affine, net.finish(y)).model.graph.node) == 1


def test_a_shared_weight_stays_right_for_its_other_reader():
    body = f"t = Conv(x, w) y = {NORM} y1 = Conv(x, w)"
    after = assert_rewrites(fold_into_previous_layer, model("float[1,3,3,3] x", body, **WEIGHTS))
    assert op_types(after.model) == ["Conv", "Conv"]


def test_it_folds_where_the_size_of_the_map_is_unknown():
    body = f"r = Resize(x, , , n) t = Conv(r, w) y = {NORM}"
    before = model("float[1,3,3,3] x, int64[4] n", body, 13, "float[1,3,?,?] y", **WEIGHTS)
    sample = {"x": np.ones((1, 3, 3, 3), np.float32), "n": np.array([1, 3, 4, 5])}
    after = assert_rewrites(fold_into_previous_layer, before, [sample]).model
    assert op_types(after) == ["Resize", "Conv"]


def test_before_opset_14_more_outputs_mean_training():
    body = "t = Conv(x, w) y, a, b, d, e = BatchNormalization(t, c, c, c, c)"
    before = model("float[1,3,3,3] x", body, 11, "float[1,3,3,3] y", **WEIGHTS)
    assert_declines(fold_into_previous_layer, before, "training")


@pytest.mark.parametrize("size", ['auto_pad="SAME_UPPER"', "output_shape=[8,8]"])
def test_it_folds_into_a_transposed_conv_whose_stride_passes_its_kernel(size):
    body = f"t = ConvTranspose<strides=[3,3], {size}>(x, w) y = {NORM}"
    assert_rewrites(fold_into_previous_layer, model("float[1,3,3,3] x", body, **WEIGHTS))


GELU = "d = Div(t, root) e = Erf(d) a = Add(e, one) p = Mul(t, a) h = Mul(p, half)"
NEAR_MISSES = {
    fold_into_previous_layer: [
        (f"t = Conv(x, w) y = {NORM} y1 = Relu(t)", "also read elsewhere"),
        ("y1 = Conv(x, w) y = Mul(y1, s)", "also read elsewhere"),
        ("t = Conv(x, w) y1 = Flatten(t) y = Mul(y1, half)", "also read elsewhere"),
        ("t = Conv(x, w) y = Add(t, c)", "another axis"),
        (f"t = MatMul(x, m) y = {NORM}", "another axis"),
        ("t = Conv(x, w) y = Mul(t, batch)", "broadcasts its input"),
        ("t = Conv(x, w) y = Div(t, zero)", "not finite"),
        ("t = Conv(x, w) y = Mul(t, huge)", "would not be finite"),
        ("t = Conv(x, w) y = BatchNormalization(t, v, c, c, c)", "computed"),
        (f"t = Conv(x, w, v) y = {NORM}", "computed"),
        ("t = Conv(x, w) y, m1, v1 = BatchNormalization<training_mode=1>(t,c,c,c,c)", "training"),
        (f"u = Relu(w) t = Conv(x, u) y = {NORM}", None),
        ("t = Conv(x, w) y = Div(s, t)", None),
        ("t = Conv(x, w) y = Mul(t, x)", None),
        ("t = MatMul(x, m) y = Add(t, c)", None),
        ("t = MatMul(x, k) y = Mul(t, c)", "not a float matrix"),
    ],
    fold_into_next_layer: [
        ("t = Add(x, s) y = Conv<pads=[1,1,1,1]>(t, k)", "padding would be shifted"),
        ('t = Add(x, s) y = Conv<auto_pad="SAME_UPPER">(t, k)', "padding would be shifted"),
        ("y1 = Mul(x, s) y = Conv(y1, w)", "also read elsewhere"),
        ("t = Mul(x, c) y = Conv(t, w)", "another axis"),
        ("t = Mul(x, batch) y = Conv(t, w)", "broadcasts its input"),
        ("t = Add(x, mask) y = MatMul(t, m)", "mask"),
        ("t = Add(x, c) y = MatMul(t, m)", "no bias"),
        ("t = Mul(x, c) y = MatMul(t, x)", None),
        (f"t = Relu(x) {GELU} y = Conv(h, w)", None),
    ],
    merge_affine: [
        ("t = Mul(x, s) y = Add(t, s)", None),
        ("y1 = Mul(x, s) y = Mul(y1, s)", None),
        ("t = Mul(x, s) y = Mul(t, c)", None),
        ("t = Add(x, c) y = Add(t, mask)", "mask"),
        (f"t = Mul(x, c) y = {NORM}", "another axis"),
        (f"t = Mul(x, batch) y = {NORM}", "broadcasts its input"),
        (f"t = Relu(x) {GELU} y = Mul(h, s)", None),
    ],
}
NUMBERS = {"root": 2**0.5, "one": 1.0, "half": 0.5, "zero": 0.0, "huge": 3e38}


@pytest.mark.parametrize(
    ("rule", "body", "reason"), [(r, *case) for r, cases in NEAR_MISSES.items() for case in cases]
)
def test_near_miss(rule, body, reason):
    more = {"batch": (2, 3, 1, 1), "mask": [0, 0, -1e9]}
    before = model("float[1,3,3,3] x, float[3] v", body, 15, **WEIGHTS, **NUMBERS, **more)
    assert_declines(rule, before, reason)
