"""Gathering pixels into channels."""

import itertools
from dataclasses import replace

import pytest
from engines import EAGER, NARROW, WIDE, with_engine
from hypothesis import given
from hypothesis import strategies as st
from text_models import attribute, model

from npuopt.passes.speed import stems
from npuopt.targets.rockchip.cost.load import Load, Rates
from npuopt.testing import assert_declines, assert_rewrites, builders, op_types
from npuopt.verify.runtime import newest_opset

# Only arithmetic counts, so that gathering also pays on the tiny maps of a test.
TAPS_COUNT = with_engine(EAGER, rates=Rates(0, Load(kcycles=1)))


@given(builders(), st.integers(1, 2), st.integers(2, 4), st.data())
def test_any_stem_is_gathered(net, axes, channels, data):
    def per_axis(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(axes)]

    kernel, strides, pads = per_axis(4, 9), per_axis(1, 4), per_axis(0, 4) + per_axis(0, 4)
    x = net.input((2, channels, *per_axis(12, 17)))
    weight = net.weight(256, channels, *kernel)
    y = net.op("Conv", x, weight, net.weight(256), strides=strides, pads=pads)

    after = assert_rewrites(stems.gather_pixels, net.finish(y), target=TAPS_COUNT).model

    assert set(op_types(after)) == {"Conv"}
    first = after.graph.node[0]
    assert all(
        p < k for p, k in zip(attribute(first, "pads"), attribute(first, "kernel_shape") * 2)
    )


@pytest.mark.parametrize(("kernel", "stride"), [(16, 16), (14, 14), (32, 32), (7, 2)])
def test_a_real_engine_gathers_patches_and_stems(kernel, stride):
    body = f"y = Conv<strides=[{stride},{stride}]>(x, w)"
    before = model("float[1,3,224,224] x", body, w=(64, 3, kernel, kernel))
    after = assert_rewrites(stems.gather_pixels, before, target=NARROW).model
    assert max(attribute(after.graph.node[0], "strides")) <= NARROW.engine.max_stride


@given(builders(), st.integers(1, 3), st.integers(2, 3), st.integers(1, 3), st.data())
def test_focus_in_any_order(net, rows, columns, channels, data):
    x = net.input((1, channels, 2 * rows, 2 * columns))
    phases = data.draw(st.permutations(list(itertools.product(range(rows), range(columns)))))
    parts = [
        net.slice(x, {2: range(top, 2 * rows, rows), 3: range(left, 2 * columns, columns)})
        for top, left in phases[:4]
    ]
    after = assert_rewrites(stems.focus_to_conv, net.finish(net.concat(parts, 1))).model
    assert op_types(after) == ["Conv"]


@given(builders(), st.integers(2, 4), st.integers(1, 4))
def test_space_to_depth(net, block, channels):
    y = net.op("SpaceToDepth", net.input((2, channels, 2 * block, block)), blocksize=block)
    assert op_types(assert_rewrites(stems.space_to_depth_to_conv, net.finish(y)).model) == ["Conv"]


@pytest.mark.parametrize(
    ("body", "weight", "reason"),
    [
        ("y = Conv<dilations=[2,2]>(x, w)", (64, 3, 7, 7), "dilated"),
        ("y = Conv<strides=[2,2]>(x, w)", (16, 3, 3, 3), "no faster"),
        ("y = Conv<group=3>(x, w)", (96, 1, 7, 7), None),
        ("v = Neg(w) y = Conv(x, v)", (64, 3, 7, 7), "computed"),
    ],
)
def test_a_conv_that_stays(body, weight, reason):
    before = model("float[1,3,64,64] x", body, w=weight)
    assert_declines(stems.gather_pixels, before, reason, target=NARROW)


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        ("b = Slice(z, one, end, rows, two)", "not all phases"),
        ("b = Slice(x, one, end, rows, two) y1 = Neg(b)", "not all phases"),
        ("b = Slice(x, two, end, rows)", "crops"),
        ("b = Slice(x, ones, ends, both, steps)", "cuts the channels"),
    ],
)
def test_slices_that_are_no_focus(second, reason):
    body = f"a = Slice(x, zero, end, rows, two) {second} y = Concat<axis=1>(a, b)"
    numbers = {"zero": [0], "one": [1], "two": [2], "end": [9], "rows": [2]}
    pairs = {"ones": [1, 1], "ends": [9, 9], "both": [1, 2], "steps": [1, 2]}
    before = model("float[1,2,4,4] x, float[1,2,4,4] z", body, **numbers, **pairs)
    assert_declines(stems.focus_to_conv, before, reason)


@pytest.mark.parametrize(
    ("source", "first", "block", "reason"),
    [
        ("int32[1,2,4,4]", "Identity(x)", 2, "not a float"),
        ("int8[1,2,4,4]", "DequantizeLinear(x, scale)", 2, "quantised"),
        ("float[1,33,4,4]", "Identity(x)", 2, "too many channels"),
        ("float[1,1,8,8]", "Identity(x)", 8, "too long"),
    ],
)
def test_a_space_to_depth_that_stays(source, first, block, reason):
    before = model(f"{source} x", f"t = {first} y = SpaceToDepth<blocksize={block}>(t)", scale=0.5)
    assert_declines(stems.space_to_depth_to_conv, before, reason)


@given(builders(), st.sampled_from([1, 3]), st.integers(3, 7), st.integers(1, 2), st.integers(1, 2))
def test_a_picture_is_gathered_in_bands_where_a_reshape_is_free(net, depth, taps, stride, batch):
    weights = net.weight(64, depth, taps, taps), net.weight(64)
    x, pads = net.input((batch, depth, 64, 96)), [taps // 2] * 4
    before = net.finish(net.op("Conv", x, *weights, strides=[stride] * 2, pads=pads))
    target = replace(WIDE, precisions=("int8",))
    after = assert_rewrites(stems.gather_pixels, before, target=target).model
    assert op_types(after)[0] == "Reshape"


@pytest.mark.skipif(newest_opset() < 28, reason="the mode came at opset 28")
def test_a_space_to_depth_by_channel_stays():
    before = model("float[1,2,4,4] x", 'y = SpaceToDepth<blocksize=2, mode="CRD">(x)', opset=28)
    assert_declines(stems.space_to_depth_to_conv, before, "pixels together")
