"""A detector's head in few layers."""

import numpy as np
import pytest
from engines import EAGER, NARROW, RELUCTANT
from hypothesis import given
from hypothesis import strategies as st
from speed_blocks import conv, detector_head
from text_models import model

from npuopt.passes.speed import heads
from npuopt.testing import ModelBuilder, assert_declines, assert_rewrites, builders, op_types

RULES = [heads.decode_each_map, heads.collapse_linear_layers, heads.join_maps_before_channels]


@given(builders((13, 17)), st.integers(1, 2), st.integers(2, 3), st.integers(2, 5))
def test_a_head_keeps_one_conv_and_one_sum_after_each_softmax(net, batch, half, bins):
    x = net.input((batch, 3, 2 * half, 4 * half))
    before = net.finish(detector_head(net, x, bins))

    after = op_types(assert_rewrites(RULES, before, target=NARROW).model)

    assert after.count("Softmax") == after.count("Add") == 2
    assert not {"Sub", "Mul", "Div", "Transpose"} & set(after)


@given(builders(), st.integers(1, 2), st.booleans())
def test_cuts_and_sums_after_a_conv_collapse(net, batch, by_pixel):
    y = conv(net, net.input((batch, 3, 4, 5)), 4)
    near, far = net.slice(y, {1: range(2)}), net.slice(y, {1: range(3, 1, -1)})
    anchors = net.weight(2, 4, 5) if by_pixel else net.weight(2, 1, 1)
    near, far = net.op("Sub", anchors, near), net.op("Add", anchors, far)
    y = net.concat([net.op("Div", net.op("Add", near, far), 2.0), net.op("Sub", far, near)], 1)
    before = net.finish(net.op("Mul", y, net.weight(4, 1, 1)))

    after = op_types(assert_rewrites(heads.collapse_linear_layers, before, target=EAGER).model)

    assert [op for op in after if op != "Reshape"] == ["Conv", *["Add"] * by_pixel]


@given(builders(), st.lists(st.integers(1, 4), min_size=2, max_size=3), st.integers(1, 2))
def test_maps_are_joined_before_their_channels(net, sides, batch):
    maps = [net.concat([net.input((batch, c, n, 2 * n)) for c in (2, 3)], 1) for n in sides]
    flat = [net.reshape(x, (batch, 5, 2 * n * n)) for x, n in zip(maps, sides)]
    before = net.finish(net.concat(flat, 2))
    after = assert_rewrites(heads.join_maps_before_channels, before, target=EAGER).model
    assert op_types(after)[-2:] == ["Concat", "Reshape"]


def ssd_head(net, batch, sides):
    maps = [net.input((batch, 12, side, side)) for side in sides]
    turned = [net.op("Transpose", x, perm=[0, 2, 3, 1]) for x in maps]
    tables = [net.reshape(x, (batch, 3 * side * side, 4)) for x, side in zip(turned, sides)]
    return net.finish(net.concat(tables, 1))


@given(
    builders(), st.integers(1, 2), st.lists(st.sampled_from([15, 19, 25]), min_size=2, max_size=3)
)
def test_long_tables_are_joined_as_maps(net, batch, sides):
    before = ssd_head(net, batch, sides)
    after = assert_rewrites(heads.join_tables_as_maps, before, target="rk3588").model
    assert op_types(after)[-2:] == ["Concat", "Reshape"]


def test_tables_of_whole_groups_of_channels_are_joined_as_they_are():
    before = ssd_head(ModelBuilder(13), 1, [16, 8])
    assert_declines(heads.join_tables_as_maps, before, "whole groups", target="rk3588")


@pytest.mark.parametrize(("last", "axis"), [("Relu(f)", 1), ("Reshape(x, flat)", 2)])
def test_other_concats_are_no_ssd_head(last, axis):
    body = f"f = Reshape(x, flat) g = {last} y = Concat<axis={axis}>(f, g)"
    before = model("float[1,25,25,12] x", body, flat=np.int64([1, 1875, 4]))
    assert_declines(heads.join_tables_as_maps, before, target="rk3588")


decode, collapse, join = RULES
CUT = "c = Conv(x, w) a, b = Split<axis=1>(c)"
FLAT = "f = Reshape(x, flat) g = Reshape(z, flat)"
PAIRS = """j = Concat<axis=1>(x, z) f = Reshape(j, pair) g = Reshape(k, pair)
    y = Concat<axis=2>(f, g)"""


@pytest.mark.parametrize(
    ("rule", "body", "reason"),
    [
        (decode, f"{FLAT} j = Concat<axis=2>(f, g) y = Sigmoid(j)", "no faster"),
        (decode, f"{FLAT} j = Concat<axis=2>(f, g) y = Softmax<axis=2>(j)", None),
        (collapse, f"{CUT} y = Sub(a, b)", "no faster"),
        (collapse, f"{CUT} y = Mul(a, b)", None),
        (collapse, f"{CUT} t = Mul(a, across) y = Sub(t, b)", None),
        (collapse, f"{CUT} y = Add(a, mask) y1 = Neg(b)", None),
        (collapse, "c = Conv(x, w) a, b = Split<axis=2>(c) y = Sub(a, b)", None),
        (join, f"k = Concat<axis=1>(z, x) {PAIRS}", "no faster"),
        (join, f"a, b = Split<axis=1>(x) k = Concat<axis=1>(z, a, b) {PAIRS}", "different parts"),
    ],
)
def test_near_miss(rule, body, reason):
    constants = {"w": (4, 4, 1, 1), "across": (2,), "mask": -1e9}
    inputs = "float[1,4,2,2] x, float[1,4,2,2] z"
    before = model(inputs, body, flat=[1, 4, 4], pair=[1, 8, 4], **constants)
    assert_declines(rule, before, reason, target=RELUCTANT if reason else EAGER)
