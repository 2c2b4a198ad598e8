import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from legalizing import attributes, count, leaves, mends, one

from npuopt.passes.decompose.convolutions import (
    convolve_by_planes,
    drop_one_dilation,
    separate_groups,
)
from npuopt.passes.decompose.kernels import split_kernel
from npuopt.passes.decompose.quiet_tiles import quietest_tiles
from npuopt.testing import ModelBuilder, add_conv, builders, shapes


def ones(*sizes):
    return np.ones(sizes, np.float32)


@st.composite
def wide_depthwise(draw):
    net, axes = draw(builders()), draw(st.integers(1, 2))

    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(axes)]

    kernel, strides, dilations = each(1, 19), each(1, 3), [draw(st.integers(1, 2))] * axes
    kernel[draw(st.integers(0, axes - 1))] = draw(st.integers(9, 26))
    begin, end = each(0, 12), each(0, 12)
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilations)]
    sizes = [max(3, n - b - e + more) for n, b, e, more in zip(spans, begin, end, each(0, 7))]
    assume(all(b < span and e < span for b, e, span in zip(begin, end, spans)))
    channels, multiplier = draw(st.integers(2, 3)), draw(st.integers(1, 2))
    y = net.op(
        "Conv",
        net.input([draw(st.integers(1, 2)), channels, *sizes]),
        net.weight(channels * multiplier, 1, *kernel),
        net.weight(channels * multiplier) if draw(st.booleans()) else None,
        group=channels,
        strides=strides,
        dilations=dilations,
        pads=begin + end,
    )
    return net.finish(y), kernel


@given(wide_depthwise(), st.sampled_from(["rk1808", "rk3588"]))
def test_a_wide_depthwise_kernel_becomes_few_tiles(drawn, chip):
    model, kernel = drawn
    result = mends(split_kernel, model, chip)

    assert count(result, "Conv") <= math.prod(math.ceil(taps / 8) for taps in kernel)
    assert sum(len(node.input) == 3 for node in result.graph.node if node.op_type == "Conv") <= 1


def test_the_split_for_a_chip_with_one_scale_loses_less_in_uint8_than_an_even_one():
    def rounded(data):
        step = (max(data.max(), 0) - min(data.min(), 0)) / 255
        return np.rint(data / step) * step

    def loss(tiles):
        total = None
        for rows, columns in tiles:
            taps = ..., slice(rows.start, rows.stop), slice(columns.start, columns.stop)
            part = rounded(np.einsum("chwij,cij->chw", windows_of_x[taps], rounded(weight[taps])))
            total = part if total is None else rounded(total + part)
        return np.linalg.norm(total - np.einsum("chwij,cij->chw", windows_of_x, weight))

    random, sliding = np.random.default_rng(0), np.lib.stride_tricks.sliding_window_view
    x = sliding(random.standard_normal((16, 30, 30)), (3, 3), (1, 2)).mean((3, 4)).clip(0)
    windows_of_x, weight = sliding(x, (9, 9), (1, 2)), random.standard_normal((16, 9, 9))
    chosen = quietest_tiles(weight[:, None], [range(9)] * 2, [8, 8])
    halves = [range(4), range(4, 9)]

    assert loss(chosen) < 0.95 * loss([(a, b) for a in halves for b in halves])
    model = one("Conv", (1, 16, 12, 12), np.float32(weight[:, None]), group=16)
    kernels = attributes(mends(split_kernel, model), "Conv", "kernel_shape")
    assert sorted(kernels) == sorted(list(map(len, taps)) for taps in chosen)


@pytest.mark.parametrize(("chip", "stride", "tiles"), [("rk1808", 1, 4), ("rk1808", 2, 2)])
def test_a_dense_kernel_is_split_at_its_own_limit(chip, stride, tiles):
    model = one("Conv", (1, 2, 40, 4), ModelBuilder().weight(3, 2, 33, 1), strides=[stride, 1])

    assert count(mends(split_kernel, model, chip), "Conv") == tiles


def test_taps_that_only_read_padding_need_no_tile():
    model = one("Conv", (1, 2, 4, 4), ones(2, 1, 13, 13), group=2, pads=[6] * 4)

    assert attributes(mends(split_kernel, model), "Conv", "kernel_shape") == [[7, 7]]


def test_a_computed_kernel_is_sliced():
    model = one("Conv", (1, 2, 12, 12), (2, 1, 9, 9), group=2)

    assert count(mends(split_kernel, model), "Conv") == 4


def quantised_conv(scales, axis):
    net = ModelBuilder()
    whole = net.random.integers(-127, 127, (2, 1, 9, 9)).astype(np.int8)
    weight = net.op("DequantizeLinear", whole, scales, np.zeros(len(scales), np.int8), axis=axis)
    return net.finish(net.op("Conv", net.input([1, 2, 12, 12]), weight, group=2))


def test_tiles_of_a_quantised_kernel_keep_its_scales():
    result = mends(split_kernel, quantised_conv(np.float32([0.5, 0.25]), 0), "rk3588")

    scales = {node.input[1] for node in result.graph.node if node.op_type == "DequantizeLinear"}
    assert count(result, "DequantizeLinear") == 4
    assert len(scales) == 1


def test_scales_that_vary_within_the_kernel_are_left():
    leaves(split_kernel, quantised_conv(ones(9), 2), "vary within", "rk3588")


@pytest.mark.parametrize(("taps", "chip"), [(8, "rk1808"), (8, "rk3588"), (31, "bm1684")])
def test_a_kernel_within_the_limit_is_kept(taps, chip):
    leaves(split_kernel, one("Conv", (1, 2, 32, 32), ones(2, 1, taps, taps), group=2), target=chip)


def test_a_kernel_that_reads_only_padding_is_left():
    model = one("Conv", (1, 2, 1), ones(2, 1, 9), group=2, pads=[20, 0], strides=[30])

    leaves(split_kernel, model, "only padding")


@given(builders(), st.sampled_from(["Conv", "ConvTranspose"]), st.data())
def test_unequal_dilations(net, op_type, data):
    def pair(low, high, count=2):
        return [data.draw(st.integers(low, high)) for _ in range(count)]

    y = net.op(
        op_type,
        net.input([1, 2, 10, 10]),
        net.weight(2, 2, *pair(1, 3)),
        net.weight(2),
        dilations=data.draw(st.permutations([2, 3, 4]))[:2],
        strides=pair(1, 2),
        pads=pair(0, 2, 4),
    )
    mends(drop_one_dilation, net.finish(y))


@pytest.mark.parametrize("dilations", [[2, 2], [1, 3]])
def test_dilations_that_the_chip_takes_are_kept(dilations):
    leaves(drop_one_dilation, one("Conv", (1, 1, 9, 9), ones(1, 1, 2, 2), dilations=dilations))


@given(builders(), shapes(5, max_size=4), st.booleans(), st.data())
def test_three_dimensional_convolutions(net, sizes, transposed, data):
    y = add_conv(data.draw, net, net.input(sizes), transposed=transposed)

    mends(convolve_by_planes, net.finish(y))


@given(builders(), st.integers(2, 3), st.booleans())
def test_groups_with_computed_weights(net, groups, has_bias):
    x, weight = net.input([1, 2 * groups, 4, 4]), net.input([3 * groups, 2, 2, 2])
    y = net.op("Conv", x, weight, net.weight(3 * groups) if has_bias else None, group=groups)

    assert count(mends(separate_groups, net.finish(y)), "Conv") == groups


def test_groups_with_stored_weights_are_kept():
    leaves(separate_groups, one("Conv", (1, 4, 4, 4), ones(4, 2, 1, 1), group=2))
