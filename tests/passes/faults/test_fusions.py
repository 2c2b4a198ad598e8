import math

import numpy as np
import pytest
from fault_models import (
    after_concat,
    beside,
    chain,
    conv,
    gated_by,
    model_of,
    one,
    one_head,
    shuffle,
    window_partition,
    written_norm,
)
from hypothesis import assume, given
from hypothesis import strategies as st

from npuopt.irgraph.query import shape
from npuopt.passes.faults import attention, cuts, layer_norm, layers, layouts, norms, products, rows
from npuopt.testing import (
    ModelBuilder,
    assert_declines,
    assert_rewrites,
    builders,
    op_types,
    shapes,
)
from npuopt.verify.runtime import newest_opset

BATCHES = st.sampled_from([(), (2,), (1, 2), (2, 1), (1, 1), (2, 3)])
MASKS = st.sampled_from([None, (5,), (4, 1), (4, 5)])


def add_attention(net, batch, *, on_right=False, transposed=False, axis=-1, mask=None):
    swap = [*range(len(batch)), len(batch) + 1, len(batch)]
    q, k = (net.op("Tanh", net.input((*batch, *sizes))) for sizes in ((4, 3), (3, 5)))
    scores = net.op("Div", net.op("MatMul", q, k), 2.0)
    if mask:
        scores = net.op("Sub", net.weight(*mask), scores)
    weights = net.softmax(scores, [axis % len(swap)])
    weights = net.op("Transpose", weights, perm=swap) if transposed else weights
    rows, columns = shape(weights)[-2:]
    if on_right:
        return net.op("MatMul", net.input((*batch, 6, rows)), weights)
    return net.op("MatMul", weights, net.input((*batch, columns, 6)))


@given(builders((13, 17, 20)), BATCHES, st.booleans(), st.booleans(), st.integers(-2, -1), MASKS)
def test_attention_is_straightened(net, batch, on_right, transposed, axis, mask):
    assume(on_right or transposed)
    y = add_attention(net, batch, on_right=on_right, transposed=transposed, axis=axis, mask=mask)

    result = assert_rewrites(attention.straighten_attention, net.finish(y), target="rk3588")

    nodes = result.model.graph.node
    (softmax,) = (node for node in nodes if node.op_type == "Softmax")
    assert [node for node in nodes if node.op_type == "MatMul"][1].input[0] == softmax.output[0]


@pytest.mark.parametrize(("chip", "on_right"), [("rk3588", False), ("rk3566", True)])
def test_attention_stays_if_it_is_plain_or_never_fused(chip, on_right):
    net = ModelBuilder()
    model = net.finish(add_attention(net, (1, 2), on_right=on_right))
    assert_declines(attention.straighten_attention, model, target=chip)


@given(builders((11, 13, 17)), st.sampled_from([(2, 4, 6), (8, 6), (48,)]), st.booleans())
def test_a_split_has_four_axes(net, sizes, by_slices):
    x = net.reshape(conv(net, net.input((2, 3, 2, 3)), 4), sizes)
    if by_slices:
        parts = [net.slice(x, {-1: part}) for part in (range(2), range(5, 2, -1))]
    else:
        parts = net.multi("Split", 2, x, axis=-1, split=[2, sizes[-1] - 2])

    result = assert_rewrites(layouts.split_with_four_axes, net.finish(*parts), target="rk3588")

    assert op_types(result.model).count("Reshape") == 4


@pytest.mark.parametrize(("size", "cuts"), [(3, 2), (1, 1)])
def test_other_splits_stay(size, cuts):
    net = ModelBuilder()
    y = conv(net, net.input((2, 3, size, size)), 4, size)
    parts = [net.slice(net.reshape(y, (2, 4)), {1: range(i, i + 1)}) for i in range(cuts)]
    assert_declines(layouts.split_with_four_axes, net.finish(*parts), target="rk3588")


@given(builders(), shapes(6, min_size=2, max_size=3), st.permutations(range(6)), st.booleans())
def test_a_window_partition_has_four_axes(net, sizes, order, is_activated):
    assume(order != sorted(order))
    batch, channels = sizes[0], sizes[5]
    x = net.input((batch, channels, math.prod(sizes[1:3]), math.prod(sizes[3:5])))
    x = net.transpose(x, [0, 2, 3, 1])
    y = net.transpose(net.reshape(net.op("Relu", x) if is_activated else x, sizes), order)

    result = assert_rewrites(layouts.transpose_with_four_axes, net.finish(y), target="rk3588")

    transposes = [node for node in result.model.graph.node if node.op_type == "Transpose"]
    assert {len(node.attribute[0].ints) for node in transposes} == {4}


def test_a_window_partition_after_a_norm_stays():
    norm = chain(one("Transpose", perm=[0, 2, 3, 1]), one("LayerNormalization", (16,)))
    cut = chain(one("Reshape", [1, 2, 5, 2, 5, 16]), one("Transpose", perm=[0, 1, 3, 2, 4, 5]))

    assert_rewrites(layouts.transpose_with_four_axes, model_of(window_partition), target="rk3588")
    assert_declines(layouts.transpose_with_four_axes, model_of(chain(norm, cut)), target="rk3588")


@given(st.data(), builders((17, 20)), shapes(2, 5, min_size=2, max_size=4), st.booleans())
def test_a_layer_norm_spans_rows(data, net, sizes, has_bias):
    axis = data.draw(st.integers(0, len(sizes) - 2))
    gain = data.draw(st.sampled_from([sizes[axis:], sizes[-1:]]))
    assume(gain == sizes[axis:] or newest_opset() > 23)  # onnxruntime 1.23 does not broadcast it.
    layer = one("LayerNormalization", *[gain] * (1 + has_bias), axis=axis, epsilon=0.01)

    assert_rewrites(
        layer_norm.normalise_rows, net.finish(layer(net, net.input(sizes))), target="bm1684"
    )


def test_a_layer_norm_whose_mean_is_read_stays():
    net = ModelBuilder(17)
    outputs = net.multi("LayerNormalization", 2, net.input((2, 3)), net.weight(2, 3), axis=0)
    assert_declines(layer_norm.normalise_rows, net.finish(*outputs), "statistics", target="bm1684")


@given(builders(), shapes(3, 4, min_size=3), st.booleans())
def test_a_norm_is_parted_from_an_odd_gain(net, sizes, spans_all):
    axes = list(range(1, len(sizes))) if spans_all else [-1]
    layer = written_norm(axes, (sizes[1], *[1] * (len(sizes) - 2)))
    model = net.finish(layer(net, net.input(sizes)))

    result = assert_rewrites(norms.part_norm_from_gain, model, target="rk3588")

    assert op_types(result.model)[-4:] == ["Div", "Reshape", "Mul", "Add"]


@given(builders(), shapes(2, 4, min_size=3))
def test_a_channel_norm_squares_by_mul(net, sizes):
    model = net.finish(written_norm([1])(net, net.input(sizes)))

    result = assert_rewrites(norms.square_by_multiplying, model, target="bm1684")

    assert "Pow" not in op_types(result.model)


@given(builders(), shapes(2, 4), st.booleans(), st.booleans())
def test_an_rms_norm_divides(net, sizes, by_div, is_swapped):
    x = net.input(sizes)
    root = net.op("Sqrt", net.op("Add", net.op("ReduceMean", net.op("Mul", x, x), axes=[-1]), 0.1))
    pair = [x, net.op("Div", 1.0, root) if by_div else net.op("Reciprocal", root)]
    model = net.finish(net.op("Mul", *(pair[::-1] if is_swapped else pair)))

    result = assert_rewrites(norms.divide_by_root, model, target="bm1684")

    assert op_types(result.model)[-2:] == ["Sqrt", "Div"]


@pytest.mark.parametrize(
    ("rule", "chip", "layer"),
    [
        (layer_norm.normalise_rows, "bm1684", one("LayerNormalization", (10,), (10,))),
        (norms.part_norm_from_gain, "rk3588", written_norm([-1], (1, 10))),
        (norms.part_norm_from_gain, "rk3588", written_norm([2, 3], (16, 1, 1))),
        (norms.part_norm_from_gain, "rk3588", written_norm([1], (16, 1, 1))),
        (norms.square_by_multiplying, "bm1684", written_norm([-1], (10,))),
        (norms.divide_by_root, "bm1684", lambda net, x: net.op("Mul", x, net.op("Reciprocal", x))),
    ],
)
def test_a_norm_that_fuses_well_stays(rule, chip, layer):
    assert_declines(rule, model_of(layer), target=chip)


@given(builders(), st.sampled_from([((1, 1, 6), (6,)), ((2, 1, 6), (1, 6)), ((1, 6, 1), (6, 1))]))
def test_a_bias_is_added_before_the_reshape(net, forms):
    sizes, bias = forms
    product = net.op("MatMul", net.input((sizes[0], 4)), net.weight(4, 6))
    model = net.finish(net.op("Add", net.op("Reshape", product, sizes), net.weight(*bias)))

    result = assert_rewrites(products.add_bias_before_reshape, model, target="bm1684")

    assert op_types(result.model) == ["MatMul", "Add", "Reshape"]


@pytest.mark.parametrize(("sizes", "bias"), [((6, 2), (6, 1)), ((2, 6), (2, 6)), ((4, 3), (3,))])
def test_a_constant_that_is_no_bias_stays_after_the_reshape(sizes, bias):
    steps = chain(one("MatMul", (4, 6)), one("Reshape", list(sizes)), one("Add", bias))

    assert_declines(products.add_bias_before_reshape, model_of(steps, (2, 4)), target="bm1684")


@given(builders([17, 21]), st.sampled_from([None, 0.0, 1.0]), st.integers(1, 2))
def test_only_a_bare_norm_of_a_map_loses_an_axis(net, bias, batch):
    factors = [np.ones(5), *([] if bias is None else [np.full(5, bias)])]
    model = net.finish(net.op("LayerNormalization", net.input((batch, 3, 4, 5)), *factors))

    if bias:
        assert_declines(layer_norm.normalise_rows, model, target="bm1684")
    else:
        assert_rewrites(layer_norm.normalise_rows, model, target="bm1684")


@given(builders(), st.lists(st.integers(0, 2), min_size=3, max_size=3), st.booleans())
def test_a_lone_where_chooses_a_pair(net, ranks, is_stored):
    mask, x, y = ((1,) * (rank + 1) for rank in ranks)
    other = net.weight(*y) if is_stored else net.input(y)
    model = net.finish(net.op("Where", net.op("Less", net.input(mask), 0.0), net.input(x), other))

    assert_rewrites(layers.choose_twice, model, target="rk3588")


@given(builders(), shapes(0, 2), st.integers(1, 4), st.booleans())
def test_an_outer_product_is_a_mul(net, batch, size, is_batched):
    row = net.input((*(batch if is_batched else ()), 1, 3))
    model = net.finish(net.op("MatMul", net.input((*batch, size, 1)), row))

    result = assert_rewrites(products.outer_product_as_mul, model, target="rk3588")

    assert op_types(result.model) == ["Mul"]


@given(st.integers(1, 3), st.integers(1, 2))
def test_a_conv_gets_a_copy_of_a_reshaped_column(ones, batch):
    steps = chain(one("Sin"), one("Reshape", [batch, 6, 1, 1]), conv)
    model = model_of(steps, (batch, *[1] * (ones - 1), 6, 1))

    assert_rewrites(products.copy_column, model, target="rk3588")


@given(st.integers(1, 4), st.sampled_from(["repeats", "mixes", "strides"]))
def test_a_conv_that_only_seems_to_pick_channels_reads_a_copy(channels, flaw):
    picks = np.eye(2 * channels)[::-1]
    matrix = {"repeats": picks[[0, 1, 0]], "mixes": 2 * picks[:1] - picks[1:2], "strides": picks}
    layers = after_concat(matrix[flaw], stride=2 if flaw == "strides" else 1)
    assert_rewrites(products.copy_column, model_of(layers, (1, channels, 4, 4)), target="rk3588")


@pytest.mark.parametrize(
    "layers",
    [
        after_concat(np.eye(4)[[3, 0]]),
        after_concat(np.eye(4)[[0, 0]], bias=1),
        after_concat(2 * np.eye(4)[[0, 0]]),
    ],
)
def test_a_true_pick_or_a_plain_conv_after_a_concat_stays(layers):
    assert_declines(products.copy_column, model_of(layers, (1, 2, 4, 4)), target="rk3588")


DENSE_LAYERS = [
    one("Conv", (4, 6, 1)),
    chain(one("Flatten"), one("Gemm", (4, 6), (4,), transB=1)),
    lambda net, x: net.op("MatMul", net.weight(4, 6), x),
]


@given(st.sampled_from(DENSE_LAYERS), st.integers(1, 3), st.booleans())
def test_a_column_that_nothing_computed_is_copied(layer, batch, is_joined):
    steps = chain(lambda net, x: net.concat([x, x], 1), layer) if is_joined else layer
    model = model_of(steps, (batch, 3 if is_joined else 6, 1))

    assert_rewrites(products.copy_column, model, target="rk3588")
    computed = model_of(chain(one("Relu"), layer), (batch, 6, 1))
    assert_declines(products.copy_column, computed, target="rk3588")


@given(st.sampled_from([[0, 1, 4, 2, 5, 3], [0, 3, 5, 1, 2, 4], [0, 1, 3, 4, 2, 5]]), st.booleans())
def test_only_a_shuffle_between_maps_keeps_its_six_axes(perm, is_map):
    steps = shuffle((1, 3, 2, 2, 4, 2), perm, (1, 4, 6, 4))
    model = model_of(steps, (1, 12, 4, 2) if is_map else (1, 12, 8))

    if is_map:
        assert_declines(layouts.transpose_with_four_axes, model, target="bm1684")
    else:
        assert_rewrites(layouts.transpose_with_four_axes, model, target="bm1684")


@given(st.sampled_from([204, 205, 300]), st.sampled_from([0, 1]))
def test_many_rows_of_tokens_are_gathered_from_a_copy(count, is_transposed):
    steps = [one("Reshape", [1, 30, 40, 2]), *[one("Transpose", perm=[0, 3, 1, 2])] * is_transposed]
    pick = one("Gather", np.arange(count) % 30, axis=1 + is_transposed)
    model = model_of(chain(*steps, pick), (1, 1200, 2))

    check = assert_rewrites if count * 40 > 8192 else assert_declines
    check(cuts.gather_after_conv, model, target="rk3588")


@given(
    builders(), st.sampled_from([(96, 96), (8200,)]), st.sampled_from(["Exp", "Sin"]), st.booleans()
)
def test_a_long_gate_from_the_cpu_is_copied(net, sizes, op_type, is_first):
    x, gate = net.input((1, 2, *sizes)), net.op(op_type, net.input((1, math.prod(sizes))))
    factors = [x, net.reshape(gate, (1, 1, *sizes))]
    model = net.finish(net.op("Mul", *(factors[::-1] if is_first else factors)))

    result = assert_rewrites(rows.copy_gate, model, target="rk3588")

    assert op_types(result.model)[-2:] == ["LeakyRelu", "Mul"]


@pytest.mark.parametrize(
    ("layers", "side"),
    [(gated_by(one("Exp")), 90), (gated_by(one("Sigmoid")), 96), (beside("Mul", one("Exp")), 96)],
)
def test_other_gates_are_not_copied(layers, side):
    assert_declines(rows.copy_gate, model_of(layers, (1, 2, side, side)), target="rk3588")


@given(builders([13, 17]), st.booleans(), st.sampled_from([(1, 5), (2, 3), (2, 2, 3)]))
def test_only_bare_queries_of_one_head_are_copied(net, bias, tokens):
    if len(tokens) == 2:
        model = net.finish(one_head(bias)(net, net.input((*tokens, 16))))
    else:
        q = net.op("MatMul", net.input((*tokens, 16)), net.weight(16, 16))
        model = net.finish(net.op("MatMul", q, net.input((2, 2, 16, 3))))

    check = assert_declines if bias or len(tokens) > 2 else assert_rewrites
    check(products.copy_column, model, target="rk3588")
