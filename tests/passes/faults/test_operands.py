import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from legalizing import count, leaves, mends, one

import npuopt
from npuopt.passes.faults import attention, layers, operands, pieces
from npuopt.testing import ModelBuilder, builders, op_types, shapes

CHIPS = st.sampled_from(["rk1808", "rk3588", "bm1684"])
SMALL = npuopt.get_target("rk3588").with_limits({"max_one_channel_batch": 4})


def factors(net, computed, total, size):
    """Positive factors, of which those at these positions are computed."""
    return [
        net.op("Sigmoid", net.input((size,))) if index in computed else net.positive(size)
        for index in range(total)
    ]


@given(builders(), shapes(2, 4), st.sets(st.integers(0, 3), min_size=1), CHIPS)
def test_a_batchnorm_with_computed_factors_is_written_out(net, sizes, computed, chip):
    x = net.input(sizes)
    y = net.op("BatchNormalization", x, *factors(net, computed, 4, sizes[1]), epsilon=0.1)

    assert (
        count(mends(operands.write_out_batchnorm, net.finish(y), chip), "BatchNormalization") == 0
    )


def test_the_written_out_batchnorm_subtracts_its_mean_first():
    net = ModelBuilder()
    y = net.op("BatchNormalization", net.input((1, 3, 4)), *factors(net, {2, 3}, 4, 3))

    result = mends(operands.write_out_batchnorm, net.finish(y), "rk3588")

    assert [node.op_type for node in result.graph.node if "x0" in node.input] == ["Sub"]


@given(
    builders((17, 20)),
    shapes(3, 4, min_size=3),
    st.sets(st.integers(0, 1), min_size=1),
    st.booleans(),
)
def test_computed_gains_are_applied_after_a_plain_norm(net, sizes, computed, is_layer):
    op_type = "LayerNormalization" if is_layer else "InstanceNormalization"
    x, size = net.input(sizes), sizes[-1 if is_layer else 1]
    y = net.op(op_type, x, *factors(net, computed, 2, size), epsilon=0.1)

    assert count(mends(operands.apply_factors_after, net.finish(y), "bm1684"), op_type) == 1


def test_a_computed_slope_is_applied_to_the_negative_part():
    mends(layers.prelu_by_halves, one("PRelu", (1, 3, 4, 4), (3, 1, 1)), "rk3588")


def test_norms_whose_statistics_matter_stay():
    ones = np.ones(1, np.float32)
    training = {"opset": 15, "outputs": 3, "training_mode": 1}
    model = one("BatchNormalization", (5, 1, 4), (1,), ones, ones, ones, **training)
    leaves(operands.write_out_batchnorm, model, "statistics are read", "rk3588")
    model = one("BatchNormalization", (5, 1, 4), *[ones] * 4, **training)
    leaves(pieces.scale_by_conv, model, "statistics are read", SMALL)
    model = one("LayerNormalization", (2, 3, 4), (4,), opset=17, outputs=2)
    leaves(operands.apply_factors_after, model, "statistics are read", "bm1684")


@given(builders(), shapes(0, 4), st.sampled_from([np.bool_, np.float32]))
def test_int32_is_reached_by_way_of_int64(net, sizes, kind):
    model = net.finish(net.op("Cast", net.input(sizes, kind), to=onnx.TensorProto.INT32))

    assert op_types(mends(operands.cast_by_int64, model, "rk3588")) == ["Cast", "Cast"]


def test_a_uint8_input_is_refused_with_its_cure():
    model = one("Cast", ((1, 3, 4, 4), np.uint8), to=onnx.TensorProto.FLOAT)

    (problem,) = npuopt.optimize(model, "rk3588").report.problems

    assert problem.blocks and "x0 is uint8" in problem.reason
    assert "float inputs" in problem.advice


@given(builders(), st.sampled_from(["Mul", "Div"]), st.sampled_from(["Add", "Sub"]), shapes(2))
def test_a_tall_batch_is_scaled_by_a_conv(net, scale, shift, sizes):
    y = net.op(shift, net.op(scale, net.input((5, 1, *sizes)), 0.3), 1.5)

    assert op_types(mends(pieces.scale_by_conv, net.finish(y), SMALL)) == ["Conv"]


@given(builders(), shapes(0, 3))
def test_a_tall_batch_is_normalised_by_a_conv(net, sizes):
    y = net.op("BatchNormalization", net.input((5, 1, *sizes)), *factors(net, (), 4, 1))

    assert count(mends(pieces.scale_by_conv, net.finish(y), SMALL), "Conv") == 1


@pytest.mark.parametrize("sizes", [(4, 1, 3, 3), (5, 2, 3, 3), (5, 1, 3)])
def test_other_batches_keep_their_arithmetic(sizes):
    net = ModelBuilder()
    model = net.finish(net.op("Add", net.op("Mul", net.input(sizes), 0.3), 1.5))

    leaves(pieces.scale_by_conv, model, target=SMALL)


@given(builders(), shapes(1, 4), st.integers(0, 1))
def test_a_peak_over_everything_names_its_axes(net, sizes, keep):
    model = net.finish(net.op("ReduceMax", net.input(sizes), keepdims=keep))

    (node,) = npuopt.optimize(model, "rk3588", skip=["mean-to-pool"]).model.graph.node

    assert [list(a.ints) for a in node.attribute if a.name == "axes"] == [list(range(len(sizes)))]


@given(builders((13, 17)), st.integers(0, 2), st.integers(1, 2), st.booleans(), st.booleans())
def test_attention_with_a_stored_factor_has_three_axes(net, stored, batch, is_shared, is_masked):
    query, keys, values = (
        net.weight(1 if is_shared else batch, 3, *sizes)
        if index == stored
        else net.op("Tanh", net.input((batch, 3, *sizes)))
        for index, sizes in enumerate([(2, 4), (4, 5), (5, 6)])
    )
    scores = net.op("MatMul", query, keys)
    scores = net.op("Add", scores, net.weight(batch, 1, 1, 5)) if is_masked else scores
    model = net.finish(net.op("MatMul", net.op("Softmax", scores), values))

    mends(attention.straighten_attention, model, "rk3588")
