import pytest
from fault_models import BORDER, chain, model_of, one, pool
from hypothesis import assume, given
from hypothesis import strategies as st

import npuopt
from npuopt.passes.faults import transposed, windows
from npuopt.testing import (
    ModelBuilder,
    add_conv,
    assert_declines,
    assert_rewrites,
    builders,
    op_types,
    shapes,
)

POOLS = st.sampled_from(["MaxPool", "AveragePool"])


@given(st.data(), builders(), shapes(min_size=2), st.sampled_from(["Conv", "MaxPool"]))
def test_a_pad_becomes_concats(data, net, sizes, reader):
    pads = data.draw(st.lists(st.integers(0, 2), min_size=8, max_size=8).filter(any))
    x = net.op("Pad", net.input(sizes), pads)
    y = add_conv(data.draw, net, x) if reader == "Conv" else pool(reader, 2)(net, x)

    result = assert_rewrites(windows.pad_with_stored_zeros, net.finish(y), target="rk3588")

    assert set(op_types(result.model)) == {"Concat", reader}


@pytest.mark.parametrize("settings", [{"mode": "reflect"}, {"constant_value": 1.0}])
def test_other_pads_stay(settings):
    model = model_of(chain(one("Pad", [0, 0, 1, 1] * 2, **settings), pool("MaxPool", 3)))
    assert_declines(windows.pad_with_stored_zeros, model, target="rk3588")


def test_a_pad_before_another_layer_stays():
    model = model_of(chain(BORDER, one("Relu")))
    assert_declines(windows.pad_with_stored_zeros, model, target="rk3588")


@given(builders(), st.integers(1, 9), st.booleans())
def test_the_second_of_two_small_pools_is_separated(net, other, is_wide):
    x = net.input((1, 2, 4, other) if is_wide else (1, 2, other, 4))
    model = net.finish(chain(*[pool("MaxPool", 3, 1, 1)] * 2)(net, x))

    result = assert_rewrites(windows.pool_axes_apart, model, target="rk3588")

    assert op_types(result.model) == ["MaxPool"] * 3


def test_two_pools_within_their_map_stay():
    model = model_of(chain(*[pool("MaxPool", 3, 1, 1)] * 2), (1, 2, 5, 5))
    assert_declines(windows.pool_axes_apart, model, target="rk3588")


@given(builders(), POOLS, st.sampled_from([18, 21, 25, 30]), st.integers(1, 2), st.integers(1, 40))
def test_a_long_stride_pools_blocks_first(net, op_type, stride, steps, spare):
    x = net.input((1, 2, stride * steps + spare, stride * 3))
    model = net.finish(pool(op_type, stride * steps, stride)(net, x))

    result = assert_rewrites(windows.pool_blocks_first, model, target="rk3588")

    assert op_types(result.model) == [op_type] * 2


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        (pool("MaxPool", 18, 18, 1), "padded"),
        (pool("MaxPool", 17, 17), "no small common factor"),
        (pool("MaxPool", 16, 16), None),
    ],
)
def test_blocks_need_whole_windows(layers, reason):
    model = model_of(layers, (1, 2, 36, 36))
    assert_declines(windows.pool_blocks_first, model, reason, target="rk3588")


@given(st.data(), builders(), st.sampled_from(["Conv", "MaxPool", "AveragePool"]))
def test_a_long_stride_is_taken_in_short_steps(data, net, op_type):
    x = net.input((1, 2, *data.draw(shapes(2, min_size=9, max_size=40))))
    size, stride = data.draw(st.integers(2, 8)), data.draw(st.integers(9, 22))
    pads = data.draw(st.lists(st.integers(0, 1), min_size=4, max_size=4))
    if op_type == "Conv":
        y = net.op("Conv", x, net.weight(3, 2, size, size), strides=[stride, 2], pads=pads)
    else:
        rounds_up = op_type == "MaxPool" and not any(pads) and data.draw(st.booleans())
        assume(not rounds_up or all((n - 1) % stride < size for n in x.shape[2:]))
        y = pool(op_type, size, stride, pads, ceil_mode=int(rounds_up))(net, x)

    result = assert_rewrites(windows.step_short_and_pick, net.finish(y), target="rk3588")

    (strides,) = (a.ints for a in result.model.graph.node[0].attribute if a.name == "strides")
    assert max(strides) <= 8


@given(st.integers(16, 24), st.integers(1, 8), st.integers(2, 16))
def test_a_long_stride_beside_a_short_one_is_taken_in_short_steps(long, short, taps):
    def strided(kernel, strides):
        return model_of(one("Conv", (3, 2, *kernel), strides=strides), (1, 2, 50, 50))

    rule = windows.step_short_and_pick
    assert_rewrites(rule, strided((taps, 2), [long, short]), target="bm1684")
    assert_declines(rule, strided((taps, 2), [long, long]), target="bm1684")
    assert_declines(rule, strided((taps, 1), [long, 1]), target="bm1684")


def test_an_overhanging_average_keeps_its_stride():
    model = model_of(pool("AveragePool", 11, 11, ceil_mode=1), (1, 2, 25, 25))
    assert_declines(windows.step_short_and_pick, model, "overhangs", target="rk3588")


@given(builders(), shapes(), st.integers(2, 4), st.sampled_from(["SAME_UPPER", "SAME_LOWER", 0]))
def test_transposed_padding_is_stated(net, sizes, size, mode):
    how = {"auto_pad": mode} if mode else {"output_shape": [2 * n for n in sizes[2:]]}
    layer = one("ConvTranspose", (sizes[1], 2, size, size), strides=[2, 2], **how)
    model = net.finish(layer(net, net.input(sizes)))

    result = assert_rewrites(transposed.state_transposed_padding, model, target="bm1684")

    assert not {a.name for a in result.model.graph.node[0].attribute} & set(how)


@given(builders(), st.integers(2, 3), st.integers(1, 3), st.integers(1, 3), st.integers(1, 2))
def test_transposed_groups_are_merged(net, groups, inner, outer, axes):
    assume((inner, outer) != (1, 1))
    weight, bias = (groups * inner, outer, *[3] * axes), (groups * outer,)
    layer = one("ConvTranspose", weight, bias, group=groups, strides=[2] * axes, pads=[1, 0] * axes)
    model = net.finish(layer(net, net.input((1, groups * inner, *[4] * axes))))

    assert_rewrites(transposed.merge_transposed_groups, model, target="bm1684")


@given(builders(), shapes(), st.integers(2, 3), st.integers(1, 3))
def test_transposed_taps_are_spread(net, sizes, down, across):
    layer = one("ConvTranspose", (sizes[1], 2, 3, 2), dilations=[down, across], strides=[2, 1])
    model = net.finish(layer(net, net.input(sizes)))

    assert_rewrites(transposed.spread_transposed_taps, model, target="bm1684")


@given(builders(), st.integers(1, 3), st.integers(1, 2), st.integers(0, 1))
def test_tied_weights_are_untied(net, size, stride, pad):
    weight, how = net.constant(net.weight(3, 2, size, size)), {"strides": [stride] * 2}
    code = net.op("Conv", net.input((1, 2, 7, 7)), weight, **how)
    model = net.finish(net.op("ConvTranspose", code, weight, pads=[pad] * 4, **how))

    result = assert_rewrites(transposed.untie_transposed_weights, model, target="bm1684")

    assert len({tuple(tensor.dims) for tensor in result.model.graph.initializer}) == 2


def test_equal_weights_count_as_tied():
    net = ModelBuilder(17)
    weight, how = net.weight(8, 8, 2, 2), {"strides": [2, 2]}
    code = net.op("Relu", net.op("Conv", net.input((1, 8, 8, 8)), weight, **how))
    model = net.finish(net.op("ConvTranspose", code, weight.copy(), **how))

    result = npuopt.optimize(model, "bm1684")

    assert result.report.legal and len(result.model.graph.initializer) == 2


@given(builders(), st.integers(1, 2), st.integers(1, 3), st.integers(0, 1))
def test_a_transposed_conv_leaves_its_bias_to_an_add(net, axes, stride, pad):
    how = {"strides": [stride] * axes, "pads": [pad] * 2 * axes}
    layer = one("ConvTranspose", (3, 2, *[3] * axes), (2,), **how)
    model = net.finish(layer(net, net.input((1, 3, *[4] * axes))))

    result = assert_rewrites(transposed.add_transposed_bias_after, model, target="bm1684")

    assert len(result.model.graph.node[0].input) == 2


@pytest.mark.parametrize(
    "rule",
    [
        transposed.add_transposed_bias_after,
        transposed.state_transposed_padding,
        transposed.merge_transposed_groups,
        transposed.spread_transposed_taps,
        transposed.untie_transposed_weights,
    ],
)
def test_a_plain_depthwise_transposed_conv_stays(rule):
    model = model_of(one("ConvTranspose", (16, 1, 2, 2), group=16, strides=[2, 2]))
    assert_declines(rule, model, target="bm1684")


@pytest.mark.parametrize(
    "rule", [transposed.merge_transposed_groups, transposed.spread_transposed_taps]
)
def test_computed_transposed_weights_stay(rule):
    net = ModelBuilder()
    x, weight = net.input((1, 4, 3, 3)), net.input((4, 2, 2, 2))
    model = net.finish(net.op("ConvTranspose", x, weight, group=2, dilations=[2, 2]))
    assert_declines(rule, model, "computed", target="bm1684")


@given(builders(), st.integers(1, 3), st.integers(1, 3), st.booleans(), st.data())
def test_rows_that_read_only_padding_are_added_afterwards(net, taps, stride, has_bias, data):
    pads = [data.draw(st.integers(9, 12)), *(data.draw(st.integers(2, 5)) for _ in range(3))]
    x, bias = (
        net.input([1, 2, data.draw(st.integers(1, 3)), 4]),
        net.weight(3) if has_bias else None,
    )
    y = net.op("Conv", x, net.weight(3, 2, taps, taps), bias, strides=[stride] * 2, pads=pads)

    assert_rewrites(windows.pad_the_result, net.finish(y), target="rk3588")


def test_a_conv_with_few_such_rows_stays():
    net = ModelBuilder()
    y = net.op("Conv", net.input([1, 2, 12, 4]), net.weight(3, 2, 1, 1), pads=[1] * 4)

    assert_declines(windows.pad_the_result, net.finish(y), target="rk3588")
