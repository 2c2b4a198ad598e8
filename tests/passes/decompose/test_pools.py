import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from legalizing import attributes, count, leaves, mends, one

from npuopt import get_target
from npuopt.passes.decompose.pool_chains import chain_pools
from npuopt.passes.decompose.pools import (
    average_as_conv,
    expand_lp_pool,
    maximum_of_taps,
    pool_by_planes,
    round_pool_down,
)
from npuopt.testing import builders, shapes


@st.composite
def pools(draw, op_type, axes=(1, 2, 3), taps=(1, 4), dilated=False, ceil=(0, 1), spare=6):
    net = draw(builders([19, 22] if dilated else [11, 13, 19, 22]))
    count = draw(st.sampled_from(axes))
    kernel = [draw(st.integers(*taps)) for _ in range(count)]
    gaps = [draw(st.integers(2, 3)) if dilated else 1 for _ in kernel]
    y = net.op(
        op_type,
        net.input(
            [1, 2, *((k - 1) * g + draw(st.integers(1, spare)) for k, g in zip(kernel, gaps))]
        ),
        kernel_shape=kernel,
        strides=[draw(st.integers(1, k)) for k in kernel],
        pads=[draw(st.integers(0, k // 2)) for k in kernel * 2],
        dilations=gaps if dilated else None,
        ceil_mode=draw(st.sampled_from(ceil)) or None,
        count_include_pad=draw(st.integers(0, 1)) if op_type == "AveragePool" else None,
        p=draw(st.integers(1, 3)) if op_type == "LpPool" else None,
    )
    return net.finish(y)


@given(pools("MaxPool", dilated=True, taps=(2, 3)), st.sampled_from(["rk1808", "rk3588"]))
def test_a_dilated_maximum(model, chip):
    assert count(mends(maximum_of_taps, model, chip), "MaxPool") == 0


@given(pools("AveragePool", dilated=True, taps=(2, 3)))
def test_a_dilated_average(model):
    assert count(mends(average_as_conv, model), "AveragePool") == 0


@given(builders([11, 19]), st.integers(2, 4), st.integers(0, 1), st.integers(0, 1))
def test_an_overhanging_average(net, taps, pad, counts):
    x = net.input([1, 2, 2 * taps - pad, 2 * taps + 1])
    settings = {"kernel_shape": [taps] * 2, "strides": [taps] * 2, "pads": [pad, 0, pad, 0]}
    y = net.op("AveragePool", x, ceil_mode=1, count_include_pad=counts, **settings)

    mends(average_as_conv, net.finish(y))


def test_an_average_that_fits_stays_a_pool():
    model = one("AveragePool", (1, 2, 4, 4), kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)

    leaves(average_as_conv, model)
    assert count(mends(round_pool_down, model), "AveragePool") == 1


@given(pools("MaxPool", ceil=[1]))
def test_a_maximum_rounds_down(model):
    mends(round_pool_down, model)


@given(
    st.sampled_from(["MaxPool", "AveragePool"]).flatmap(
        lambda op: pools(op, [1, 3], (2, 3), ceil=[0])
    )
)
def test_pools_become_planar(model):
    mends(pool_by_planes, model)


@given(st.sampled_from(["GlobalMaxPool", "GlobalAveragePool"]), shapes(3) | shapes(5))
def test_global_pools_become_planar(op_type, sizes):
    assert count(mends(pool_by_planes, one(op_type, sizes)), op_type) == 1


@given(pools("LpPool", ceil=[0]) | pools("LpPool", dilated=True, taps=(2, 3), ceil=[0]))
def test_lp_pools(model):
    mends(expand_lp_pool, model)


@given(shapes(3, 4), st.integers(1, 3))
def test_global_lp_pools(sizes, p):
    mends(expand_lp_pool, one("GlobalLpPool", sizes, p=p))


@given(
    st.sampled_from(["MaxPool", "AveragePool"]).flatmap(
        lambda op: pools(op, [2], (3, 16), spare=20)
    )
)
def test_wide_windows_are_chained(model):
    (kernel,), (strides,) = (
        attributes(model, model.graph.node[0].op_type, name) for name in ("kernel_shape", "strides")
    )
    assume(any(taps >= 3 * stride for taps, stride in zip(kernel, strides)))

    mends(chain_pools, model, get_target("rk1808").with_limits({"max_pool_per_stride": 2}))


def test_spp_keeps_its_symmetric_padding():
    model = one("MaxPool", (1, 2, 20, 20), kernel_shape=[13, 13], pads=[6] * 4)

    assert attributes(mends(chain_pools, model), "MaxPool", "pads") == [[3] * 4] * 2


def test_whole_blocks_are_pooled_first():
    model = one("MaxPool", (1, 2, 90, 90), kernel_shape=[60, 60], strides=[6, 6])
    target = get_target("rk1808").with_limits({"max_pool_per_stride": 6})

    assert attributes(mends(chain_pools, model, target), "MaxPool", "strides") == [
        [6, 6],
        [1, 1],
        [1, 1],
    ]


@pytest.mark.parametrize(
    ("rule", "settings", "reason"),
    [
        (maximum_of_taps, {"dilations": [2, 2], "outputs": 2}, "indices are read"),
        (chain_pools, {"kernel_shape": [11, 11], "outputs": 2}, "indices are read"),
        (chain_pools, {"kernel_shape": [11, 1], "dilations": [1, 2]}, "dilated"),
        (chain_pools, {"kernel_shape": [10, 10]}, None),
        (round_pool_down, {"ceil_mode": 1, "dilations": [2, 2]}, "dilated"),
        (maximum_of_taps, {"dilations": [13, 1], "pads": [1, 0, 1, 0]}, "padding only"),
    ],
)
def test_near_misses_of_a_maximum(rule, settings, reason):
    leaves(rule, one("MaxPool", (1, 2, 12, 12), **{"kernel_shape": [2, 2]} | settings), reason)


def test_near_misses_of_an_average():
    overhanging = one("AveragePool", (1, 2, 5), kernel_shape=[2], strides=[2], ceil_mode=1)
    gaps = one("AveragePool", (1, 2, 2), opset=19, kernel_shape=[2], dilations=[3], pads=[1, 1])

    leaves(round_pool_down, overhanging, "overhangs")
    leaves(pool_by_planes, overhanging, "rounds up")
    leaves(average_as_conv, gaps, "padding only")
