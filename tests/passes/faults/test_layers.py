import numpy as np
import pytest
from fault_models import (
    GRU,
    SEQUENCE,
    beside,
    chain,
    model_of,
    one,
    pool,
    recurrent,
    resample,
    scores_of_heads,
    shared_gate,
)
from hypothesis import assume, given
from hypothesis import strategies as st

from npuopt.passes.decompose.recurrent import unroll_recurrence
from npuopt.passes.faults import arithmetic, gemms, indices, layers, products
from npuopt.passes.faults import recurrent as recurrences
from npuopt.passes.faults.indices import count_from_the_front, flatten_indices
from npuopt.testing import (
    ModelBuilder,
    assert_declines,
    assert_rewrites,
    builders,
    op_types,
    shapes,
)

OMISSIONS = [
    ("alpha", one("HardSigmoid")),
    ("alpha", one("LeakyRelu")),
    ("perm", one("Transpose")),
    ("strides", one("MaxPool", kernel_shape=[2, 1])),
    ("strides", one("AveragePool", kernel_shape=[2, 2], count_include_pad=1)),
    ("kernel_shape", lambda net, x: net.op("ConvTranspose", x, net.weight(x.shape[1], 2, 3, 2))),
]


@given(builders(), shapes(min_size=2), st.sampled_from(OMISSIONS))
def test_defaults_are_stated(net, sizes, omission):
    name, layer = omission
    model = net.finish(layer(net, net.input(sizes)))

    result = assert_rewrites(layers.state_defaults, model, target="bm1684")

    assert name in {attribute.name for attribute in result.model.graph.node[0].attribute}


@given(builders(), shapes(1, 5), st.sampled_from(["Sigmoid", "Tanh"]), st.booleans())
def test_a_shared_input_is_copied(net, sizes, op_type, is_reshaped):
    x = net.input(sizes)
    curve = net.op(op_type, net.reshape(x, (1, *sizes)) if is_reshaped else x)
    model = net.finish(net.op("Add", x, curve))

    result = assert_rewrites(layers.copy_curve_input, model, target="bm1684")

    assert op_types(result.model)[-3:] == ["LeakyRelu", op_type, "Add"]


def test_a_shared_gate_gets_a_copy():
    assert_rewrites(layers.copy_curve_input, model_of(shared_gate), target="rk3588")


@given(st.data(), builders(), shapes(1, 4))
def test_indices_count_from_the_front(data, net, sizes):
    axis = data.draw(st.integers(-len(sizes), len(sizes) - 1))
    indices = data.draw(st.lists(st.integers(-sizes[axis], sizes[axis] - 1), max_size=4))
    model = net.finish(net.op("Gather", net.input(sizes), [-1, *indices], axis=axis))

    assert_rewrites(count_from_the_front, model, target="bm1684")


@given(st.data(), builders(), shapes(1, 3), shapes(2, 3, max_size=3))
def test_indices_are_flattened(data, net, sizes, picked):
    axis = data.draw(st.integers(0, len(sizes) - 1))
    indices = net.random.integers(0, sizes[axis], picked)
    model = net.finish(net.op("Gather", net.input(sizes), indices, axis=axis))

    assert_rewrites(flatten_indices, model, target="bm1684")


@given(st.data(), builders(), st.booleans(), st.booleans(), st.sampled_from([0.0, 0.5, 1.0]))
def test_a_gemm_becomes_a_matmul(data, net, flips_left, flips_right, beta):
    left = net.input((4, 3) if flips_left else (3, 4))
    right = data.draw(st.sampled_from([net.input, lambda sizes: net.weight(*sizes)]))
    bias = net.weight(*data.draw(st.sampled_from([(), (1,), (3, 1), (3, 5)])))
    settings = {"transA": flips_left, "transB": flips_right, "alpha": 1 + beta, "beta": beta}
    y = net.op("Gemm", left, right((5, 4) if flips_right else (4, 5)), bias, **settings)

    result = assert_rewrites(gemms.gemm_as_matmul, net.finish(y), target="bm1684")

    assert "Gemm" not in op_types(result.model)


@given(builders(), shapes(3, 5, min_size=2, max_size=4), st.booleans())
def test_a_left_factor_gains_axes(net, sizes, is_stored):
    left = net.weight(3, sizes[-2]) if is_stored else net.input((3, sizes[-2]))
    model = net.finish(net.op("MatMul", left, net.input(sizes)))

    assert_rewrites(gemms.rank_left_factor, model, target="bm1684")


@given(builders(), shapes(3, 4, min_size=2))
def test_prelu_is_written_out(net, sizes):
    model = net.finish(net.op("PRelu", net.input(sizes), net.weight(sizes[-1])))
    assert_rewrites(layers.prelu_by_halves, model, target="bm1684")


@given(builders(), shapes(1, 4), st.sampled_from([6, 7]))
def test_a_cast_is_given_whole_numbers(net, sizes, to):
    model = net.finish(net.op("Cast", net.input(sizes), to=to))

    result = assert_rewrites(layers.truncate_before_cast, model, target="bm1684")

    assert op_types(result.model).count("Floor") == 1


@given(
    st.data(), builders(), shapes(3, 5, max_size=3), st.sampled_from(["ReduceMean", "ReduceSum"])
)
def test_the_batch_is_reduced_last(data, net, sizes, op_type):
    others = data.draw(st.sets(st.integers(1, len(sizes) - 1)))
    axes = [0, *others] if others else None
    y = net.op(op_type, net.input(sizes), axes=axes, keepdims=data.draw(st.booleans()))

    assert_rewrites(layers.reduce_batch_last, net.finish(y), target="rk3588")


@given(builders(), shapes(min_size=2), st.booleans())
def test_a_channel_sum_is_added(net, sizes, is_first):
    x = net.input(sizes)
    pair = [x, net.op("ReduceSum", x, axes=[1])]
    model = net.finish(net.op("Sub", *(pair[::-1] if is_first else pair)))

    assert_rewrites(arithmetic.add_the_negative, model, target="rk3588")


@given(builders(), st.integers(1, 4), st.booleans(), st.booleans(), st.integers(0, 2))
def test_skipped_inputs_become_zeros(net, steps, bias, state, output):
    assume(not (bias and state))
    layer = recurrent("LSTM", bias, (state, True), output)
    model = net.finish(layer(net, net.input((steps, 1, 16))))

    assert_rewrites(recurrences.give_skipped_inputs, model, target="bm1684")


@given(builders(), st.integers(1, 4), st.sampled_from(["GRU", "LSTM"]), st.integers(0, 1))
def test_a_reverse_layer_runs_forward(net, steps, op_type, output):
    layer = recurrent(op_type, states=(True,), output=output, direction="reverse")
    model = net.finish(layer(net, net.input((steps, 1, 16))))

    assert_rewrites(recurrences.run_forward_on_reversed, model, target="bm1684")


@given(builders(), shapes(3), st.sampled_from(["forward", "reverse", "bidirectional"]))
def test_the_last_state_comes_from_the_history(net, sizes, direction):
    sides = 1 + (direction == "bidirectional")
    weights = net.weight(sides, 6, sizes[2]) / 50, net.weight(sides, 6, 2)
    _, last = net.multi("GRU", 2, net.input(sizes), *weights, hidden_size=2, direction=direction)

    assert_rewrites(recurrences.take_state_from_history, net.finish(last), target="rk3588")


@pytest.mark.parametrize(
    ("rule", "chip"),
    [
        (recurrences.run_forward_on_reversed, "bm1684"),
        (recurrences.take_state_from_history, "rk3588"),
    ],
)
@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"sequence_lens": np.int32([2, 3, 3])}, "own lengths"), ({"layout": 1}, "batch axis")],
)
def test_unusual_sequences_stay(rule, chip, settings, reason):
    net = ModelBuilder(17)
    inputs = net.input((3, 3, 4)), net.weight(1, 6, 4), net.weight(1, 6, 2)
    _, last = net.multi("GRU", 2, *inputs, hidden_size=2, direction="reverse", **settings)
    assert_declines(rule, net.finish(last), reason, target=chip)


@given(builders(), shapes(2, min_size=2), st.booleans())
def test_a_transposed_product_gains_a_batch(net, sizes, on_left):
    pair = [net.op("Transpose", net.input(sizes), perm=[1, 0]), net.input(sizes)]
    model = net.finish(net.op("MatMul", *(pair if on_left else pair[::-1])))

    assert_rewrites(products.give_product_a_batch, model, target="bm1684")


@given(builders(), shapes(3, min_size=2))
def test_one_head_is_multiplied_without_its_axis(net, sizes):
    model = net.finish(scores_of_heads(1)(net, net.input(sizes)))

    assert_rewrites(products.drop_lone_head, model, target="bm1684x")


@given(builders(), st.integers(2, 5), st.booleans(), st.booleans())
def test_a_false_bias_is_subtracted(net, size, is_column, is_first):
    product = net.op("MatMul", net.input((size, 3)), net.weight(3, size))
    pair = [product, net.weight(size, 1 if is_column else size)]
    model = net.finish(net.op("Add", *(pair[::-1] if is_first else pair)))

    assert_rewrites(products.subtract_the_negative, model, target="bm1684")


@given(builders(), shapes(1, 4))
def test_softsign_multiplies(net, sizes):
    x = net.input(sizes)
    model = net.finish(net.op("Div", x, net.op("Add", 1.0, net.op("Abs", x))))

    assert_rewrites(arithmetic.softsign_by_reciprocal, model, target="bm1684")


@given(builders(), shapes(2, 4, min_size=3), st.integers(-3, -1), st.sampled_from([-2, -1, 1, 2]))
def test_a_backward_slice_becomes_gathers(net, sizes, step, other):
    kept = {0: range(sizes[0])[-2::step], -1: range(sizes[-1])[::other]}
    assume(len(kept[0]) > 1)
    model = net.finish(net.slice(net.input(sizes), kept))

    assert_rewrites(indices.reverse_by_gather, model, target="bm1684")


@given(builders(), shapes(min_size=2))
def test_weighted_gathers_become_matmuls(net, sizes):
    model = net.finish(resample(net, net.input(sizes)))

    result = assert_rewrites(indices.gather_by_matmul, model, target="bm1684")

    assert "Gather" not in op_types(result.model)


@given(builders(), shapes(1, 3))
def test_a_lone_softmax_is_one(net, sizes):
    x = net.input((*sizes, 1))
    model = net.finish(net.op("Add", x, net.op("Softmax", x, axis=-1)))

    assert_rewrites(layers.lone_softmax_is_one, model, target="rk3588")


@given(builders(), shapes(2, 4))
def test_twin_products_are_merged(net, sizes):
    x = net.input(sizes)
    terms = [net.op("MatMul", x, net.weight(sizes[-1], 3)) for _ in range(2)]

    result = assert_rewrites(
        products.add_weights_first, net.finish(net.op("Add", *terms)), target="rk3588"
    )

    assert op_types(result.model) == ["MatMul"]


IMAGE, ROWS = (1, 16, 10, 10), (4, 16)
LINEAR = chain(one("MatMul", (16, 4)), one("Add", (4,)))


@pytest.mark.parametrize(
    ("rule", "chip", "layer", "sizes"),
    [
        (layers.state_defaults, "bm1684", pool("MaxPool", 2), IMAGE),
        (layers.state_defaults, "rk3588", one("Selu"), IMAGE),
        (layers.copy_curve_input, "bm1684", one("Tanh"), IMAGE),
        (layers.copy_curve_input, "bm1684", beside("Mul", one("Sigmoid")), IMAGE),
        (layers.copy_curve_input, "rk3588", beside("Mul", one("Sigmoid")), IMAGE),
        (count_from_the_front, "bm1684", one("Gather", [3, 0]), ROWS),
        (flatten_indices, "bm1684", one("Gather", [3, 0]), ROWS),
        (gemms.gemm_as_matmul, "bm1684", one("Gemm", (8, 16), (8,), transB=1, alpha=2.0), ROWS),
        (gemms.rank_left_factor, "bm1684", one("MatMul", (1, 16, 8)), ROWS),
        (products.give_product_a_batch, "bm1684", one("MatMul", (16, 8)), ROWS),
        (products.drop_lone_head, "bm1684x", scores_of_heads(2), (1, 6, 16)),
        (products.subtract_the_negative, "bm1684", LINEAR, ROWS),
        (arithmetic.softsign_by_reciprocal, "bm1684", beside("Div", one("Add", 1.0)), ROWS),
        (indices.reverse_by_gather, "bm1684", one("Slice", [-1], [-99], [1], [-1]), ROWS),
        (indices.gather_by_matmul, "bm1684", beside("Add", one("Gather", [0], axis=2)), IMAGE),
        (layers.lone_softmax_is_one, "rk3588", one("Softmax"), ROWS),
        (products.add_weights_first, "rk3588", beside("Add", one("MatMul", (16, 16))), ROWS),
        (layers.prelu_by_halves, "bm1684", one("PRelu", (16, 1, 1)), IMAGE),
        (layers.truncate_before_cast, "bm1684", chain(one("Floor"), one("Cast", to=7)), ROWS),
        (layers.reduce_batch_last, "rk3588", one("ReduceMean", axes=[1, 2, 3]), IMAGE),
        (arithmetic.add_the_negative, "rk3588", beside("Sub", one("ReduceSum", axes=[3])), IMAGE),
        (recurrences.give_skipped_inputs, "bm1684", recurrent("LSTM", bias=False), SEQUENCE),
        (recurrences.run_forward_on_reversed, "bm1684", recurrent(**GRU), SEQUENCE),
        (recurrences.take_state_from_history, "rk3588", recurrent(**GRU), SEQUENCE),
    ],
)
def test_what_the_compiler_gets_right_stays(rule, chip, layer, sizes):
    assert_declines(rule, model_of(layer, sizes), target=chip)


@given(builders(), st.integers(1, 2))
def test_only_a_gru_of_one_step_is_written_out(net, steps):
    model = net.finish(recurrent(**GRU)(net, net.input((steps, 1, 16))))

    check = assert_rewrites if steps == 1 else assert_declines
    check(unroll_recurrence, model, target="bm1684")
