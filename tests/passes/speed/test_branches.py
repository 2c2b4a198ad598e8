"""Summed branches, chains and groups as one Conv."""

import pytest
from engines import EAGER, RELUCTANT
from hypothesis import given
from hypothesis import strategies as st
from text_models import attribute, model

from npuopt.passes.speed import branches
from npuopt.testing import (
    add_batchnorm,
    add_conv,
    assert_declines,
    assert_rewrites,
    builders,
    op_types,
    shapes,
)


@given(builders(), st.sampled_from([1, 2, 4]), st.integers(1, 2), st.integers(1, 2), st.data())
def test_a_repvgg_block_becomes_one_conv(net, group, stride, gap, data):
    x = net.input((1, 4, 7, 6))

    def branch(kind):
        if kind in ("shortcut", "norm"):
            return x if kind == "shortcut" else add_batchnorm(data.draw, net, x)
        window = {"pads": [k // 2 * gap for k in kind] * 2, "dilations": [gap] * 2}
        weights = net.weight(4, 4 // group, *kind), net.weight(4)
        return net.op("Conv", x, *weights, group=group, strides=[stride] * 2, **window)

    sides = [(1, 1), (1, 3), (3, 1), (3, 3), *["shortcut", "norm"] * (stride == 1)]
    kinds = [(3, 3), *data.draw(st.lists(st.sampled_from(sides), min_size=1, max_size=3))]
    before = net.finish(net.total([branch(kind) for kind in data.draw(st.permutations(kinds))]))

    assert op_types(assert_rewrites(branches.merge_parallel_convs, before).model) == ["Conv"]


def test_other_terms_of_the_sum_stay():
    body = "a = Conv(x, w) s = Add(z, a) y = Add(s, x)"
    before = model("float[1,2,4] x, float[1,2,4] z", body, w=(2, 2, 1))
    assert op_types(assert_rewrites(branches.merge_parallel_convs, before).model) == ["Conv", "Add"]


@given(builders(), shapes(3, 4, max_size=3), st.integers(1, 2), st.data())
def test_a_1x1_conv_joins_the_conv_before_it(net, sizes, filters, data):
    y = add_conv(data.draw, net, net.input((sizes[0], 1, *sizes[2:])))
    y = net.op(
        "Conv", y, net.weight(filters, y.shape[1], *[1] * len(sizes[2:])), net.weight(filters)
    )

    target = EAGER
    after = assert_rewrites(branches.merge_conv_chain, net.finish(y), target=target).model
    assert op_types(after) == ["Conv"]


@given(builders(), st.sampled_from([2, 4, 6, 16]), st.integers(8, 10), st.integers(1, 4))
def test_narrow_groups_are_joined(net, group, depth, filters):
    weight, bias = net.weight(group * filters, depth, 3, 2), net.weight(group * filters)
    y = net.op("Conv", net.input((1, group * depth, 4, 4)), weight, bias, group=group)
    [conv] = assert_rewrites(branches.widen_groups, net.finish(y), target=EAGER).model.graph.node
    assert attribute(conv, "group") < group


@given(builders(), st.integers(2, 4), st.sampled_from([None, 0, 2]), st.integers(0, 2))
def test_a_separable_block_becomes_one_conv(net, channels, more, before):
    x, filters = net.input((1, channels, 6, 5)), channels + (more or 0)
    pads = [before, 1, 2 - before, 1]
    y = net.op(
        "Conv", x, net.weight(channels, 1, 3, 3), net.weight(channels), group=channels, pads=pads
    )
    y = net.op("Conv", y, net.weight(filters, channels, 1, 1), net.weight(filters))
    if more is not None:
        y = net.op("Add", net.op("Pad", x, [0] * 5 + [more, 0, 0]) if more else x, y)

    after = assert_rewrites(branches.merge_separable, net.finish(y), target=EAGER).model
    assert op_types(after) == ["Conv"]


def test_a_shortcut_that_is_padded_in_front_stays():
    body = "d = Conv<group=2, pads=[1,1,1,1]>(x, w) c = Conv(d, v) p = Pad(x, front) y = Add(c, p)"
    before = model("float[1,2,4,4] x", body, w=(2, 1, 3, 3), v=(3, 2, 1, 1), front=[0, 1] + [0] * 6)
    assert "Add" in op_types(assert_rewrites(branches.merge_separable, before, target=EAGER).model)


ROW, COLUMN = "Conv<pads=[0,1,0,1]>(x, row)", "Conv<pads=[1,0,1,0]>(x, column)"
DEPTHWISE = "Conv<group=64, pads=[1,1,1,1]>(x, box)"
parallel, chain, widen = (
    branches.merge_parallel_convs,
    branches.merge_conv_chain,
    branches.widen_groups,
)


@pytest.mark.parametrize(
    ("rule", "body", "reason"),
    [
        (parallel, f"a = {ROW} b = {COLUMN} y = Add(a, b)", "all the taps"),
        (parallel, f"a = {DEPTHWISE} b = Conv(x, w) y = Add(a, b)", "more channels"),
        (parallel, f"y1 = {ROW} y = Add(y1, x)", None),
        (parallel, f"a = {ROW} y1 = Mul(x, gain) y = Add(a, y1)", None),
        (parallel, f"a = {ROW} b = Mul(x, across) y = Add(a, b)", None),
        (parallel, f"a = {ROW} b = Relu(x) y = Add(a, b)", None),
        (parallel, "a = Conv<strides=[2,2], pads=[4,4,3,3]>(x, w) y = Add(a, x)", "strides differ"),
        (chain, "y1 = Conv(x, w) y = Conv(y1, w)", None),
        (chain, "a = Conv(x, w) y = Conv(a, row)", None),
        (chain, f"a = {DEPTHWISE} y = Conv(a, w)", None),
        (chain, "a = Conv(x, down) y = Conv(a, up)", "more than double"),
        (chain, "a = Conv(x, wide) y = Conv(a, back)", "no faster"),
        (branches.merge_separable, f"a = {DEPTHWISE} y = Conv(a, w)", "no faster"),
        (branches.merge_separable, f"a = {DEPTHWISE} y = Conv(a, many)", "too many weights"),
        (branches.merge_separable, f"y1 = {DEPTHWISE} y = Conv(y1, w)", None),
        (branches.merge_separable, f"a = {DEPTHWISE} y = Conv(a, row)", None),
        (widen, f"y = {DEPTHWISE}", None),
        (widen, "y = Conv<group=2>(x, halves)", "no faster"),
    ],
)
def test_near_miss(rule, body, reason):
    square = {"w": (64, 64, 1, 1), "row": (64, 64, 1, 3), "column": (64, 64, 3, 1)}
    narrow = {"down": (4, 64, 1, 1), "up": (64, 4, 1, 1), "wide": (32, 64, 3, 3)}
    others = {"back": (64, 32, 1, 1), "box": (64, 1, 3, 3), "halves": (64, 32, 3, 3)}
    others["many"] = (128, 64, 1, 1)
    before = model("float[1,64,8,8] x", body, gain=2.0, across=(8,), **square, **narrow, **others)
    assert_declines(rule, before, reason, target=RELUCTANT)
