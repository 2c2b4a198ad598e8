"""With the limits lowered, so that small tensors show what happens to waveforms."""

import numpy as np
import pytest
from fault_models import chain, model_of
from fault_models import one as layer_of
from hypothesis import assume, given
from hypothesis import strategies as st
from legalizing import count, leaves, mends, one

import npuopt
from npuopt import get_target
from npuopt.irgraph.query import shape
from npuopt.passes.decompose.movement import pad_by_concat, tile_as_concat
from npuopt.passes.faults import cuts, pieces, rows, windows
from npuopt.testing import (
    ModelBuilder,
    assert_declines,
    assert_rewrites,
    assert_same_outputs,
    builders,
    op_types,
)

LIMIT = 40
NAMES = "cut_width padded_axis untiled_axis norm_line mean_line broadcast_channels rectifier_width"
SMALL = get_target("rk3588").with_limits({f"max_{name}": LIMIT for name in NAMES.split()})
LENGTHS = st.integers(50, 200)
LINES = st.sampled_from([(), (1,), (3,), (1, 1), (2, 3), (1, 2, 2)])


@given(builders(), LINES, LENGTHS, st.integers(0, 49), st.integers(0, 49), st.integers(1, 5))
def test_a_long_line_is_sliced_between_rows(net, others, length, front, back, step):
    assume(0 < front + back < length)
    x = net.input((*others, length))
    kept = {-1: range(front, length - back, step)} | ({0: range(1)} if others else {})

    mends(cuts.cut_between_rows, net.finish(net.slice(x, kept)), SMALL)


@given(builders(), LINES, st.lists(st.integers(1, 70), min_size=1, max_size=3))
def test_a_long_line_is_split_between_rows(net, others, lengths):
    lengths = [50, *lengths]
    x = net.input((*others, sum(lengths)))
    parts = net.multi("Split", len(lengths), x, axis=-1, split=lengths)

    mends(cuts.cut_between_rows, net.finish(*parts), SMALL)


@given(builders(), LINES, st.integers(30, 120), st.data())
def test_a_long_line_is_gathered_from_short_runs(net, others, length, data):
    sizes = [(), (3,), (2, 2), (45,)] if length > LIMIT else [(45,)]
    places = net.random.integers(-length, length, data.draw(st.sampled_from(sizes)))
    model = net.finish(net.op("Gather", net.input((*others, length)), np.asarray(places), axis=-1))

    mends(cuts.cut_between_rows, model, SMALL)


@given(builders(), st.integers(0, 1), st.booleans(), st.sampled_from([1, [1, 0], [0, 1]]))
def test_another_axis_is_cut_beside_a_very_long_one(net, axis, is_finite, places):
    x = net.input((3, 2, 53))
    x = net.op("Tanh", x) if is_finite else x
    model = net.finish(net.op("Gather", x, np.array(places), axis=axis))

    result = mends(cuts.cut_between_rows, model, SMALL)

    masked = np.where(net.weight(3, 2, 53) > 0, net.weight(3, 2, 53), -np.inf)
    assert_same_outputs(model, result, [{"x0": masked.astype(np.float32)}])


@pytest.mark.parametrize(
    "model",
    [
        one("Slice", (2, 40), [3], [9], [1]),
        one("Slice", (2, 48), [3], [45], [1]),  # A trim that still fits.
        one("Slice", (2, 48), [1], [2], [0]),
        one("Slice", (2, 99), [50], [3], [1], [-1]),
        one("Slice", ((2, 99), np.int64), [3], [9], [1]),
        one("Gather", (2, 99), ((3,), np.int64), axis=1),
    ],
)
def test_cuts_that_the_compiler_manages_stay(model):
    leaves(cuts.cut_between_rows, model, target=SMALL)


def test_cuts_that_cannot_be_folded_say_why():
    scattered = one("Gather", (2, 99), np.array([0, 98] * 40), axis=1)
    leaves(cuts.cut_between_rows, scattered, "scattered", SMALL)
    leaves(cuts.cut_between_rows, one("Slice", (2, 99), [3], [3], [1]), "empty", SMALL)


@given(builders(), LENGTHS, st.sampled_from(["constant", "reflect", "edge"]), st.integers(0, 5))
def test_a_long_line_is_padded_by_concat(net, length, mode, before):
    x = net.op("Pad", net.input((1, 2, length)), [0, 0, before, 0, 0, 3], mode=mode)

    assert count(mends(pad_by_concat, net.finish(x), SMALL), "Pad") == 0


@given(builders(), st.sampled_from(["MaxPool", "AveragePool"]), LENGTHS, st.data())
def test_a_long_axis_is_pooled_in_pieces(net, op_type, length, data):
    sizes = data.draw(st.sampled_from([(length,), (length, 5), (5, length)]))
    kernel = [data.draw(st.integers(2, 4)) for _ in sizes]
    x = net.op(
        op_type,
        net.input((1, 2, *sizes)),
        kernel_shape=kernel,
        strides=[data.draw(st.integers(1, taps)) for taps in kernel],
        pads=[data.draw(st.integers(0, taps // 2)) for taps in kernel] * 2,
        ceil_mode=data.draw(st.integers(0, 1)),
    )

    mends(pieces.pool_in_pieces, net.finish(x), SMALL)


def test_pools_that_have_no_pieces_say_why():
    leaves(pieces.pool_in_pieces, one("MaxPool", (1, 2, 99), kernel_shape=[41]), "as long", SMALL)
    window = {"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    leaves(pieces.pool_in_pieces, one("AveragePool", (1, 2, 98), **window), "overhangs", SMALL)


def resize(net, before, after, mode, coordinates):
    how = {"mode": mode, "coordinate_transformation_mode": coordinates}
    return net.finish(net.op("Resize", net.input(before), sizes=after, **how))


MODES = st.sampled_from(["nearest", "linear"])


@given(builders(), st.integers(21, 90), st.integers(2, 4), MODES, st.data())
def test_a_long_axis_is_enlarged_in_pieces(net, length, factor, mode, data):
    coordinates = data.draw(st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric"]))
    model = resize(net, (1, 2, length, 3), (1, 2, factor * length, 6), mode, coordinates)

    assert count(mends(pieces.enlarge_in_pieces, model, SMALL), "Gather") == 0


@given(builders(), st.integers(41, 90), st.integers(20, 120), st.integers(3, 4), MODES)
def test_any_other_long_resize_gathers(net, before, after, width, mode):
    assume(before != after)
    model = resize(net, (1, 2, before, 3), (1, 2, after, width), mode, "align_corners")

    leaves(pieces.enlarge_in_pieces, model, target=SMALL)
    mends(pieces.resample_by_gather, model, SMALL)


def test_a_resize_to_no_whole_size_says_so():
    model = one("Resize", (1, 2, 91, 3), scales=[1.0, 1.0, 1.5, 1.0])
    leaves(pieces.resample_by_gather, model, "no whole size", SMALL)
    leaves(pieces.compute_in_pieces, model, "scales the long axis", SMALL)


@given(builders(), LENGTHS, st.integers(0, 5))
def test_many_channels_are_taken_in_pieces(net, channels, kind):
    x = net.input((2, channels, 3, 4))
    layers = [
        lambda: net.op("MaxPool", x, kernel_shape=[2, 2]),
        lambda: net.op("GlobalAveragePool", x),
        lambda: net.op("GlobalMaxPool", net.reshape(x, (2, 12, channels))),
        lambda: net.op("Conv", x, net.weight(channels, 1, 2, 2), group=channels),
        lambda: net.op(
            "Conv", x, net.weight(2 * channels, 1, 1, 3), net.weight(2 * channels), group=channels
        ),
        lambda: net.op("Resize", x, scales=[1.0, 1.0, 2.0, 2.0], mode="linear"),
    ]

    mends(pieces.compute_in_pieces, net.finish(layers[kind]()), SMALL)


@given(builders(), st.sampled_from(["Add", "Sub", "Mul"]), st.sampled_from([(), (2,)]), LENGTHS)
def test_a_broadcast_over_many_tokens_is_expanded(net, op_type, batch, tokens):
    model = net.finish(net.op(op_type, net.input((3,)), net.input((*batch, tokens, 3))))

    assert count(mends(pieces.expand_first, model, SMALL), "Expand") == 1
    leaves(pieces.expand_first, one(op_type, (1, tokens, 3), (1, tokens, 1)), target=SMALL)


@given(builders(), st.sampled_from([(2, 3), (1, 3, 1)]), LENGTHS)
def test_a_long_line_is_normalised_as_a_map(net, others, length):
    x = net.op("InstanceNormalization", net.input((*others, length)), net.weight(3), net.weight(3))

    if length > 2 * LIMIT:
        assert_declines(rows.normalise_in_rows, net.finish(x), "would not compile", target=SMALL)
    else:
        assert count(mends(rows.normalise_in_rows, net.finish(x), SMALL), "Reshape") == 2


@given(builders(), LINES, LENGTHS, st.booleans())
def test_a_long_line_is_averaged_by_a_pool(net, others, length, keeps):
    mean = net.op("ReduceMean", net.input((*others, length)), axes=[-1], keepdims=int(keeps))

    result = assert_rewrites(rows.average_line_by_pool, net.finish(mean), target=SMALL)

    assert "GlobalAveragePool" in op_types(result.model)


@pytest.mark.parametrize(
    ("sizes", "axes"), [((1, 2, LIMIT), [2]), ((1, 2, 50), [1]), ((1, 2, 50), [1, 2])]
)
def test_other_means_stay(sizes, axes):
    model = model_of(layer_of("ReduceMean", axes=axes), sizes)

    assert_declines(rows.average_line_by_pool, model, target=SMALL)


@given(builders(), st.sampled_from(["Relu", "LeakyRelu"]), st.sampled_from([53, 2 * 43, 101]))
def test_a_rectifier_of_an_awkward_width_follows_a_conv(net, op_type, width):
    model = net.finish(net.op(op_type, net.input((1, 3, width))))

    assert count(mends(rows.rectify_after_conv, model, SMALL), "Conv") == 1
    leaves(rows.rectify_after_conv, one(op_type, (1, 3, 100)), target=SMALL)


@given(builders(), st.integers(2, 5), st.booleans())
def test_a_flattened_map_is_thinned_before_its_conv(net, stride, is_planar):
    line = (1,) * is_planar
    x = net.op("Reshape", net.input((1, 3, 4, 6)), [1, 3, *line, 24])
    y = net.op("Conv", x, net.weight(2, 3, *line, 1), net.weight(2), strides=[*line, stride])

    mends(windows.pick_before_conv, net.finish(y), "rk3588")


def test_a_wider_kernel_may_stride_over_a_flattened_map():
    net = ModelBuilder()
    x = net.op("Reshape", net.input((1, 3, 4, 6)), [1, 3, 24])
    model = net.finish(net.op("Conv", x, net.weight(2, 3, 3), strides=[2]))

    leaves(windows.pick_before_conv, model, target="rk3588")


@given(builders(), st.integers(65, 300))
def test_many_copies_of_one_element_are_expanded(net, times):
    model = net.finish(net.op("Tile", net.input((1, 2, 1)), [1, 2, times]))

    assert op_types(mends(tile_as_concat, model, "rk3588")) == ["Concat", "Expand"]


@given(
    builders(), st.sampled_from([(9,), (4, 5, 6)]), st.integers(2, 3), st.integers(1, 2), st.data()
)
def test_auto_pad_is_worked_out_except_on_a_plane(net, sizes, taps, stride, data):
    op_type = data.draw(st.sampled_from(["Conv", "MaxPool", "AveragePool"]))
    weights = [net.weight(3, 2, *[taps] * len(sizes))] if op_type == "Conv" else []
    window = {"kernel_shape": [taps] * len(sizes), "strides": [stride] * len(sizes)}
    mode = data.draw(st.sampled_from(["SAME_UPPER", "SAME_LOWER"]))
    model = net.finish(
        net.op(op_type, net.input((1, 2, *sizes)), *weights, auto_pad=mode, **window)
    )

    assert_rewrites(windows.state_padding, model, target="rk3588")
    plane = one("MaxPool", (1, 2, 5, 5), kernel_shape=[3, 3], auto_pad=mode)
    leaves(windows.state_padding, plane, target="rk3588")


@given(builders(), st.integers(1, 3), LENGTHS, st.sampled_from([(), (1,), (-1,), (1, -1)]))
def test_a_wide_matrix_is_computed_on_as_one_channel(net, batch, width, sizes):
    target = get_target("bm1684").with_limits({"max_elementwise_channels": LIMIT})
    factor = net.weight(*(width if size < 0 else size for size in sizes))
    y = net.op("Clip", net.op("Mul", net.input((batch, width)), factor), min=-1.0, max=1.0)

    result = mends(rows.compute_as_one_channel, net.finish(y), target)

    assert op_types(result) == ["Reshape", "Mul", "Clip", "Reshape"]
    leaves(rows.compute_as_one_channel, one("Abs", (1, 1, width)), target=target)


MATRIX_LAYERS = [
    lambda net, x: [net.slice(x, {1: range(1, shape(x)[1], 2)})],
    lambda net, x: net.multi("Split", 2, x, axis=1, split=[3, shape(x)[1] - 3]),
    lambda net, x: [net.concat([x, x], 0)],
    lambda net, x: [net.concat([x, net.constant(net.weight(shape(x)[0], 2))], -1)],
    lambda net, x: [net.reduce("ReduceL2", x, [1], keep=False)],
    lambda net, x: [net.reduce("ReduceMean", x, [0, 1])],
    lambda net, x: [net.op("Pow", x, 2.0)],
    lambda net, x: [net.op("Sub", x, net.weight(shape(x)[1]))],
]
FEW_CHANNELS = get_target("bm1684").with_limits(
    {"max_elementwise_channels": LIMIT, "max_norm_columns": LIMIT, "max_odd_axis": LIMIT}
)


@given(builders(), st.integers(1, 3), LENGTHS, st.sampled_from(MATRIX_LAYERS))
def test_a_wide_matrix_is_cut_joined_and_reduced_as_one_channel(net, batch, width, layer):
    model = net.finish(*layer(net, net.input((batch, width))))
    mends(rows.compute_as_one_channel, model, FEW_CHANNELS)


@given(builders(), st.integers(21, 200), st.sampled_from([(), (1,)]), st.sampled_from([0, 1, 2]))
def test_arithmetic_with_a_long_odd_axis_is_cut_in_two(net, half, ones, factor):
    length = 2 * half + 1
    x = net.input((2, *ones, length, 3))
    op_type, other = [("Mul", x), ("Add", net.weight(length, 1)), ("Sub", net.weight(3))][factor]
    model = net.finish(net.op(op_type, x, other))

    assert count(mends(pieces.compute_the_rest_apart, model, FEW_CHANNELS), op_type) == 2


@pytest.mark.parametrize(("length", "factor"), [(8 * LIMIT, (2,)), (2 * LIMIT + 1, 2.0)])
def test_a_product_that_halves_or_is_by_a_number_stays(length, factor):
    model = model_of(layer_of("Mul", factor), (1, length, 2))
    assert_declines(pieces.compute_the_rest_apart, model, target=FEW_CHANNELS)


@given(st.integers(1, 3), LENGTHS, st.sampled_from(["Gemm", "MatMul"]))
def test_a_wide_input_of_a_dense_layer_is_copied(batch, width, op_type):
    target = get_target("bm1684").with_limits({"max_cast_columns": LIMIT})
    dense = layer_of(op_type, (width, 4))

    mends(rows.copy_as_one_channel, model_of(dense, (batch, width)), target)
    already_int8 = model_of(chain(layer_of("Relu"), dense), (batch, width))
    assert_declines(rows.copy_as_one_channel, already_int8, target=target)


def test_the_bias_of_a_wide_dense_layer_stays_beside_it():
    model = model_of(chain(layer_of("MatMul", (4, 10450)), layer_of("Add", (10450,))), (1, 4))
    assert op_types(npuopt.optimize(model, "bm1684").model) in (["MatMul", "Add"], ["Gemm"])


@given(builders(), LENGTHS, st.integers(1, 5), st.integers(1, 2), st.integers(0, 2), st.booleans())
def test_a_long_depthwise_conv_runs_in_pieces(net, length, taps, stride, pad, is_line):
    target = get_target("bm1684").with_limits({"max_depthwise_map": LIMIT})
    across = () if is_line else (2,)
    x, weight = net.input((1, 3, length, *across)), net.weight(3, 1, taps, *across)
    pads = [min(pad, taps - 1), *[0] * len(across)] * 2
    y = net.op("Conv", x, weight, group=3, pads=pads, strides=[stride, *across])

    mends(pieces.convolve_in_pieces, net.finish(y), target)
    dense = model_of(layer_of("Conv", (3, 3, 3)), (1, 3, length))
    assert_declines(pieces.convolve_in_pieces, dense, target=target)


@pytest.mark.parametrize(("classes", "fits"), [(8192, True), (8193, False)])
def test_a_small_chip_refuses_a_softmax_of_very_many_classes(classes, fits):
    problems = npuopt.check(one("Softmax", (1, classes)), "rv1106")

    assert any(each.blocks for each in problems) != fits
