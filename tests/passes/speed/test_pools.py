"""Pools, reductions and strided Slices."""

import pytest
from engines import EAGER, RELUCTANT
from hypothesis import given
from hypothesis import strategies as st
from text_models import attribute, model

from npuopt.passes.speed import pools
from npuopt.testing import assert_declines, assert_rewrites, builders, op_types, shapes


@given(builders(), shapes(max_size=12), st.integers(1, 2), st.permutations([1, 2, 3]))
def test_spp_becomes_a_chain(net, sizes, reach, order):
    x = net.input(sizes)
    parts = [
        net.op("MaxPool", x, kernel_shape=[2 * reach * n + 1] * 2, pads=[reach * n] * 4)
        for n in order
    ]
    after = assert_rewrites(pools.pool_the_smaller_pool, net.finish(net.concat(parts, 1))).model
    assert [attribute(node, "pads") for node in after.graph.node[:-1]] == [[reach] * 4] * 3


@given(builders(), shapes(), st.sampled_from([[2, 3], [-1, -2]]), st.booleans())
def test_a_spatial_mean(net, sizes, axes, keep):
    before = net.finish(net.reduce("ReduceMean", net.input(sizes), axes, keep))
    after = assert_rewrites(pools.mean_to_global_pool, before).model
    assert op_types(after) == ["GlobalAveragePool", *["Reshape"] * (not keep)]


@given(
    builders(),
    shapes(2, min_size=2, max_size=60),
    st.sampled_from([[2], [3], [2, 3]]),
    st.booleans(),
)
def test_a_spatial_maximum(net, sizes, axes, keep):
    before = net.finish(net.reduce("ReduceMax", net.input((1, 2, *sizes)), axes, keep))
    after = assert_rewrites(pools.maximum_to_pool, before).model
    assert set(op_types(after)) <= {"MaxPool", "Reshape"}
    assert max(max(attribute(node, "kernel_shape", [1])) for node in after.graph.node) <= 7


@given(builders(), shapes(min_size=3), st.integers(1, 2), st.integers(0, 1))
def test_an_average_that_does_not_count_its_padding(net, sizes, stride, end):
    window = {"kernel_shape": [3, 3], "pads": [1, 1, end, end], "strides": [stride] * 2}
    before = net.finish(net.op("AveragePool", net.input(sizes), **window))
    assert op_types(assert_rewrites(pools.uneven_average_to_conv, before).model)[0] == "Conv"


@given(builders(), shapes(min_size=6, max_size=9), st.integers(0, 2), st.integers(2, 3), st.data())
def test_a_strided_slice(net, sizes, start, step, data):
    kept = {1: range(1, 3), 2: range(start, sizes[2], step)}
    kept[3] = range(0, data.draw(st.integers(1, sizes[3])), data.draw(st.integers(1, 3)))
    before = net.finish(net.slice(net.input(sizes), kept))
    assert op_types(assert_rewrites(pools.strided_slice_to_conv, before).model)[-1] == "Conv"


SMALL = "y1 = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>"
LARGE = "MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]"
spp = pools.pool_the_smaller_pool


@pytest.mark.parametrize(
    ("rule", "body", "reason"),
    [
        (spp, f"{SMALL}(x) y = {LARGE}, strides=[2,2]>(x)", "strided"),
        (spp, f"{SMALL}(x) y, y2 = {LARGE}>(x)", "indices"),
        (spp, f"{SMALL}(x) y = MaxPool<kernel_shape=[5,5], pads=[1,1,3,3]>(x)", "off centre"),
        (spp, f"{SMALL}(x) y = MaxPool<kernel_shape=[1,5], pads=[0,2,0,2]>(x)", None),
        (spp, f"t = DequantizeLinear(n, scale) {SMALL}(t) y = {LARGE}>(t)", "quantised"),
        (pools.mean_to_global_pool, "y = ReduceMean<axes=[1,2,3]>(x)", None),
        (pools.mean_to_global_pool, "y = ReduceMean<axes=[2,3]>(n)", "not a float"),
        (pools.maximum_to_pool, "y = ReduceMax<axes=[1,2]>(x)", None),
        (pools.maximum_to_pool, "y = ReduceMax<axes=[2,3]>(n)", "not a float"),
        (pools.uneven_average_to_conv, "y = AveragePool<kernel_shape=[3,3]>(x)", None),
        (pools.strided_slice_to_conv, "y = Slice(n, zero, end, two, two)", "not a float"),
        (pools.strided_slice_to_conv, "y = Slice(x, zero, end, two, eight)", "too long"),
        (pools.strided_slice_to_conv, "y = Slice(x, zero, end, one, two)", None),
        (pools.strided_slice_to_conv, "y = Slice(x, end, zero, two, back)", None),
    ],
)
def test_near_miss(rule, body, reason):
    numbers = {"zero": [0], "one": [1], "two": [2], "eight": [8], "end": [99], "back": [-2]}
    before = model("float[1,4,9,9] x, int32[1,4,9,9] n", body, scale=0.5, **numbers)
    assert_declines(rule, before, reason)


ALIGNED = 'y = Resize<mode="linear", coordinate_transformation_mode="{}">(x, , , sizes)'


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3))
def test_aligned_corners_are_doubled(rows, columns, doublings):
    sizes = [1, 2, (rows << doublings) + 1, (columns << doublings) + 1]
    source = f"float[1,2,{rows + 1},{columns + 1}] x"
    before = model(source, ALIGNED.format("align_corners"), sizes=sizes)
    after = assert_rewrites(pools.align_corners_by_doubling, before, target=EAGER).model
    assert op_types(after) == ["ConvTranspose"] * doublings


@pytest.mark.parametrize(
    ("coordinates", "sizes", "reason"),
    [
        ("align_corners", [7, 7], "do not halve"),
        ("align_corners", [5, 9], "do not halve"),
        ("align_corners", [5, 5], "no faster"),
        ("half_pixel", [5, 5], None),
    ],
)
def test_a_resize_that_is_not_doubled(coordinates, sizes, reason):
    before = model("float[1,2,3,3] x", ALIGNED.format(coordinates), sizes=[1, 2, *sizes])
    assert_declines(pools.align_corners_by_doubling, before, reason, target=RELUCTANT)
