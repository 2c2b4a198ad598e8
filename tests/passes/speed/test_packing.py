"""Narrow layers on blocks of pixels."""

from dataclasses import replace

import pytest
from engines import EAGER, NARROW, WIDE
from hypothesis import given
from hypothesis import strategies as st
from text_models import model

from npuopt.passes.faults.rows import max_cpu_gate
from npuopt.passes.speed.packing import pack_pixels
from npuopt.testing import assert_declines, assert_rewrites, builders, op_types


def conv(net, x, filters, kernel=3, stride=1):
    weights = net.weight(filters, x.shape[1], kernel, kernel) / 8, net.weight(filters)
    pads = [(kernel - 1) // 2] * 2 + [kernel // 2] * 2
    return net.op("Conv", x, *weights, pads=pads, strides=[stride] * 2)


def silu(net, x):
    return net.op("Mul", x, net.op("Sigmoid", x))


@given(builders(), st.sampled_from([4, 14]), st.integers(1, 4), st.integers(1, 2), st.data())
def test_a_narrow_stage_is_packed_up_to_the_next_stride(net, width, kernel, stride, data):
    x = net.input((1, 2, 32 * stride, 32 * stride))
    y = silu(net, conv(net, x, width, kernel, stride))
    if data.draw(st.booleans()):
        kept, rest = net.multi("Split", 2, y, split=[2, width - 2], axis=1)
        shortcut = net.slice(rest, {1: range(2)})
        y = net.concat([rest, net.op("Add", shortcut, silu(net, conv(net, kept, 2)))], 1)
    y = net.op("PRelu", y, net.weight(width, 1, 1))
    before = net.finish(conv(net, y, 40, data.draw(st.integers(2, 5)), 2))

    after = assert_rewrites(pack_pixels, before, target=EAGER).model

    assert op_types(after) == op_types(before)


@given(builders(), st.lists(st.integers(2, 3), min_size=1, max_size=2), st.integers(1, 3))
def test_transposed_convs_leave_one_move_of_the_pixels(net, factors, width):
    y = net.input((1, 3, 16, 16))
    for factor in factors:
        weights = net.weight(y.shape[1], width, factor, factor), net.weight(width)
        y = net.op("Sigmoid", net.op("ConvTranspose", y, *weights, strides=[factor] * 2))
    after = assert_rewrites(pack_pixels, net.finish(y), target=EAGER).model
    assert op_types(after) == ["Conv", "Sigmoid"] * len(factors) + [
        "Reshape",
        "Transpose",
        "Reshape",
    ]


@given(builders(), st.sampled_from([8, 16]))
def test_twin_convs_are_packed_together(net, width):
    x = net.input((1, 32, 64, 64))
    kept, changed = (silu(net, conv(net, x, width, 1)) for _ in range(2))
    y = net.concat([silu(net, conv(net, changed, width)), kept], 1)
    before = net.finish(conv(net, y, 64, 3, 2))
    result = assert_rewrites(pack_pixels, before, target=replace(NARROW, precisions=("int8",)))
    assert len(result.rewrites) == 1 and sorted(op_types(result.model)) == sorted(op_types(before))


@given(builders(), st.sampled_from([8, 16]), st.sampled_from([3, 5]))
def test_a_depthwise_conv_is_packed_and_a_wide_conv_unpacks(net, width, kernel):
    y = silu(net, conv(net, net.input((1, 16, 64, 64)), width))
    weights = net.weight(width, 1, kernel, kernel), net.weight(width)
    y = silu(net, net.op("Conv", y, *weights, group=width, pads=[kernel // 2] * 4))
    before = net.finish(silu(net, conv(net, y, 32, 1)))
    after = assert_rewrites(pack_pixels, before, target=NARROW).model
    assert op_types(after)[-3:] == ["ConvTranspose", "Sigmoid", "Mul"]


@pytest.mark.parametrize(
    ("body", "weight", "reason"),
    [
        ("t = Conv(x, w) y = Sigmoid(t)", (64, 4, 1, 1), None),
        ("t = Conv<strides=[2,2]>(x, w) y = Sigmoid(t)", (4, 4, 1, 1), None),
        ("t = Conv<dilations=[2,2]>(x, w) y = Sigmoid(t)", (4, 4, 3, 3), None),
        ("t = Conv(x, w) y = Sigmoid(t)", (4, 4, 2, 2), "does not divide"),
        ("t = Conv(x, w) y = Sigmoid(t)", (32, 4, 1, 1), "no faster"),
        ("t = Conv(x, w) y = Relu(t)", (16, 4, 1, 1), "no faster"),
        ("t = ConvTranspose<strides=[2,2]>(x, w) y = Sigmoid(t)", (4, 4, 4, 4), "does not divide"),
    ],
)
def test_near_miss(body, weight, reason):
    assert_declines(pack_pixels, model("float[1,4,40,40] x", body, w=weight), reason, target=WIDE)


@given(builders(), st.integers(1, 3))
def test_a_batchnorm_is_packed_with_its_map(net, width):
    y = net.op(
        "ConvTranspose", net.input((1, 3, 16, 16)), net.weight(3, width, 2, 2), strides=[2, 2]
    )
    y = net.op("BatchNormalization", y, *(net.positive(width) for _ in range(4)))
    after = assert_rewrites(pack_pixels, net.finish(y), target=EAGER).model
    assert op_types(after)[:2] == ["Conv", "BatchNormalization"]


def test_a_large_spatial_gate_is_left_unpacked():
    body = "t = Conv<pads=[1,1,1,1]>(x, w) s = Sigmoid(t) y = Mul(x, s)"
    before = model("float[1,4,128,128] x", body, w=(1, 4, 3, 3))
    chip = WIDE.derive("gated", add=[max_cpu_gate.at(8192, source="a test")])
    assert_declines(pack_pixels, before, "too large a gate", target=chip)
