"""Gemm and MatMul as Conv."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_models import attribute, model

import npuopt
from npuopt.passes.fuse.dense import activate_before_reshape, add_computed_bias, gemm_to_conv
from npuopt.testing import add_dense, assert_declines, assert_rewrites, builders, op_types, shapes


def kernels(proto):
    return [attribute(node, "kernel_shape") for node in proto.graph.node if node.op_type == "Conv"]


@given(builders(), shapes(1, 2) | shapes(2).map(lambda s: (s[0], 1, s[1])), st.data())
def test_a_dense_layer_becomes_a_pointwise_conv(net, sizes, data):
    before = net.finish(add_dense(data.draw, net, net.input(sizes)))
    after = assert_rewrites(gemm_to_conv, before).model
    assert kernels(after) == [[1] if sizes[1:] == (1, 1) else [1, 1]]  # A signal keeps its axes.
    assert not {"Gemm", "MatMul"} & set(op_types(after))


@given(builders(), shapes(3), st.integers(0, 1), st.sampled_from([None, 0.0, -2.0]), st.data())
def test_gemm_with_every_setting(net, sizes, trans_a, beta, data):
    rows, inner, outer = sizes
    x = net.input((inner, rows) if trans_a else (rows, inner))
    bias = net.weight(*data.draw(st.sampled_from([(), (outer,), (rows, 1), (rows, outer)])))
    y = net.op("Gemm", x, net.weight(inner, outer), bias, transA=trans_a, alpha=0.3, beta=beta)
    assert "Gemm" not in op_types(assert_rewrites(gemm_to_conv, net.finish(y)).model)


@given(builders(), shapes(2), st.tuples(*[st.sampled_from([1, 7, 10, 11])] * 2))
def test_after_a_flatten_the_kernel_is_the_map_if_the_target_takes_it(net, head, sizes):
    flat = net.op("Flatten", net.input(head + sizes))
    y = net.op("Gemm", flat, net.weight(3, head[1] * sizes[0] * sizes[1]), net.weight(3), transB=1)
    after = assert_rewrites(gemm_to_conv, net.finish(y), target="rk1808").model
    assert kernels(after) == [list(sizes) if max(sizes) <= 10 else [1, 1]]


@given(builders(), shapes(3), st.sampled_from([None, 0.5]), st.data())
def test_a_computed_bias_is_added_after_the_conv(net, sizes, beta, data):
    rows, inner, outer = sizes
    x, bias = net.input((rows, inner)), net.input(data.draw(st.sampled_from([(outer,), (rows, 1)])))
    before = net.finish(net.op("Gemm", x, net.weight(inner, outer), bias, beta=beta))
    after = assert_rewrites([add_computed_bias, gemm_to_conv], before).model
    assert kernels(after) == [[1, 1]]


@given(builders(), shapes(2), st.sampled_from(["Relu", "Sigmoid", "Tanh", "LeakyRelu", "Clip"]))
def test_an_activation_moves_up_to_the_conv(net, sizes, op_type):
    x = net.op("Conv", net.input((*sizes, 2, 2)), net.weight(3, sizes[1], 2, 2))
    y = net.op(op_type, net.op("Flatten", x), *([0.0, 6.0] if op_type == "Clip" else []))
    after = assert_rewrites(activate_before_reshape, net.finish(y)).model
    assert op_types(after) == ["Conv", op_type, "Reshape"]


@pytest.mark.parametrize(
    ("rule", "inputs", "body", "reason"),
    [
        (gemm_to_conv, "float[3,3] x", "y = MatMul(x, x)", None),
        (gemm_to_conv, "float[3,3] x", "y = Gemm(m, x)", "computed"),
        (gemm_to_conv, "float[3,3] x", "y = MatMul(x, stack)", "not a float matrix"),
        (gemm_to_conv, "int64[3,3] x", "y = MatMul(x, whole)", "not a float matrix"),
        (gemm_to_conv, "double[3,3] x", "y = MatMul(x, wide)", "float64"),
        (gemm_to_conv, "float[0,3] x", "y = MatMul(x, m)", "empty"),
        (gemm_to_conv, "float[1,5,3] x", "y = MatMul(x, m)", "many tokens"),
        (add_computed_bias, "float[3,3] x", "y = Gemm(x, m, m)", None),
        (add_computed_bias, "float[3,3] x", "y = Gemm(x, x, x)", None),
        *(
            (activate_before_reshape, f"float[1,3,{size},1] x, float v", body, None)
            for size, body in [
                (2, "c = Conv(x, w) f = Flatten(c) y = Relu(f)"),
                (1, "y1 = Conv(x, w) f = Flatten(y1) y = Relu(f)"),
                (1, "c = Conv(x, w) y1 = Flatten(c) y = Relu(y1)"),
                (1, "c = Conv(x, w) f = Flatten(c) y = Clip(f, v)"),
                (1, "f = Flatten(x) y = Relu(f)"),
            ]
        ),
    ],
)
def test_near_miss(rule, inputs, body, reason):
    weights = {"m": (3, 3), "stack": (2, 3, 3), "w": (3, 3, 1, 1)}
    before = model(inputs, body, **weights, whole=np.eye(3, dtype=np.int64), wide=np.eye(3))
    assert_declines(rule, before, reason)


@pytest.mark.parametrize(
    ("target", "layer"), [("rk1808", "Conv"), ("rk3588", "Conv"), ("bm1684", "Gemm")]
)
def test_it_runs_only_where_the_target_prefers_it(target, layer):
    head = model("float[1,4,1,1] x", "f = Flatten(x) y = Gemm(f, w, b)", w=(4, 3), b=(3,))
    assert {"Conv", "Gemm"} & set(op_types(npuopt.optimize(head, target).model)) == {layer}
