"""What stereo networks, decoders, deformable layers and 4-bit hub models bring."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from legalizing import IS_OLD_RUNTIME, count, leaves, mends, one

import npuopt
from npuopt.irgraph.query import shape
from npuopt.passes.board.npu_forms import pad_channels_by_conv
from npuopt.passes.contrib.packed import unpack_matmul, unpack_table
from npuopt.passes.decompose.deformable import deform_by_sampling
from npuopt.passes.decompose.filling import fill_by_concat
from npuopt.passes.decompose.guards import unmask_empty_rows
from npuopt.passes.decompose.integers import remainder_by_division
from npuopt.passes.faults.gathers import gather_once
from npuopt.passes.faults.ranks import compute_with_four_axes
from npuopt.passes.faults.transposed import crop_less_at_the_end
from npuopt.passes.simplify.computed_slices import slice_by_gather
from npuopt.passes.simplify.noops import drop_empty_splits
from npuopt.testing import ModelBuilder, assert_declines, assert_rewrites, op_types

few = settings(max_examples=6)
small = st.integers(1, 2)


@few
@given(small, small, small, small, small, st.booleans(), st.sampled_from(["rk3588", "bm1684"]))
def test_deform_conv(batch, groups, offset_groups, stride, gap, has_mask, chip):
    net, taps = ModelBuilder(19), offset_groups * 3 * 2
    result = ((7 + 1 - 2 * gap - 1) // stride + 1, (6 + 2 - gap - 1) // stride + 1)
    x, offsets = net.input((batch, 4, 7, 6)), net.op("Tanh", net.input((batch, 2 * taps, *result)))
    mask = net.input((batch, taps, *result)) if has_mask else None
    window = {"pads": [1, 0, 0, 2], "strides": [stride] * 2, "dilations": [gap] * 2}
    layer = net.weight(6, 4 // groups, 3, 2), offsets, net.weight(6), mask
    y = net.op("DeformConv", x, *layer, group=groups, offset_group=offset_groups, **window)

    assert count(mends(deform_by_sampling, net.finish(y), chip), "GridSample") == 1


def test_deform_conv_of_a_volume_is_left():
    model = one("DeformConv", (1, 1, 2, 2, 2), (1, 1, 1, 1, 1), (1, 3, 2, 2, 2), opset=19)

    leaves(deform_by_sampling, model, "not 2-D")


def filled(depth, ground="zeros", overlap=0, turned=False):
    """volume[:, :, d, d:] = x[..., d:], for each d."""
    net, sizes = ModelBuilder(17), (1, 2, depth, 6)
    x, order = net.input((1, 2, 6)), [2, 1, 0, 3] if turned else [0, 1, 2, 3]
    volume = net.input(sizes) if ground == "input" else net.op("Expand", np.float32(0), sizes)
    for d in range(depth):
        part = net.reshape(net.op("Neg", net.slice(x, {2: range(d, 6)})), (1, 2, 1, 6 - d))
        places = np.moveaxis(np.indices(shape(part)), 0, -1) + np.array([0, 0, d, d])
        places[..., 2] *= 1 - overlap
        indices = places.transpose(*order, 4)[..., order]
        volume = net.op(
            "ScatterND", net.transpose(volume, order), indices, net.transpose(part, order)
        )
        volume = net.transpose(volume, order)
    return net.finish(net.op("Relu", volume))


@few
@given(st.integers(2, 4), st.sampled_from(["zeros", "input"]), st.booleans())
def test_a_volume_filled_in_place_is_joined(depth, ground, turned):
    result = mends(fill_by_concat, filled(depth, ground, turned=turned), "rk3588")

    assert not {"ScatterND", "Gather", "Transpose"} & set(op_types(result))


def test_scattered_places_fill_no_box():
    model = one("ScatterND", (6, 2), np.array([[4], [0], [2]]), (3, 2))

    leaves(fill_by_concat, model, target="rk3588")


def remainder(kind, divisor, fmod=0, bound=3000.0):
    net = ModelBuilder(13)
    x = net.op("Clip", net.op("Mul", net.input((40,)), 50.0), min=-bound, max=bound)
    x = net.op("Cast", x, to=kind)
    return net.finish(net.op("Mod", x, divisor, fmod=fmod))


@few
@given(st.integers(1, 100), st.integers(0, 1), st.sampled_from([6, 7]))
def test_mod_of_integers(divisor, fmod, kind):
    mends(remainder_by_division, remainder(kind, divisor, fmod), "bm1684x")


def test_mod_of_floats_and_of_indices():
    net = ModelBuilder(13)
    indices = net.multi("TopK", 2, net.input((1, 900)), [20], axis=1)[1]

    mends(remainder_by_division, net.finish(net.op("Mod", indices, 41)), "bm1684")
    mends(remainder_by_division, remainder(1, 0.25, fmod=1), "bm1684x")


@pytest.mark.parametrize(
    ("model", "chip", "reason"),
    [
        (remainder(7, -3), "bm1684", "may not be positive"),
        (remainder(7, 3), "cv181x", "no Floor"),
        (remainder(1, 0.3, fmod=1), "bm1684", "would round"),
        (remainder(7, 3, bound=1e9), "bm1684", "too large"),
        (remainder(7, 3), "bm1688", "too large"),
    ],
)
def test_other_remainders_are_left(model, chip, reason):
    leaves(remainder_by_division, model, reason, chip)


def computed_slice(length, axis=0, step=1, kind=np.int64, is_fixed=True):
    net = ModelBuilder(17)
    table, place = net.input((12, 12, 3)), net.input((), kind)
    end = net.op("Add", place, length) if is_fixed else net.input((), kind)
    starts, ends = (
        net.op("Concat", net.op("Unsqueeze", x, axes=[0]), np.array([last], kind), axis=0)
        for x, last in ((place, 1), (end, 99))
    )
    settings = (np.array(x, kind) for x in ([axis, 2], [step, 1]))
    return net.finish(net.op("Slice", table, starts, ends, *settings))


@few
@given(st.integers(1, 5), st.sampled_from([0, -2]), small, st.sampled_from([np.int32, np.int64]))
def test_a_slice_from_a_computed_start(length, axis, step, kind):
    table = np.arange(432, dtype=np.float32).reshape(12, 12, 3)
    samples = [{"x0": table, "x1": np.array(start, kind)} for start in (0, 7, -6)]

    mends(slice_by_gather, computed_slice(length, axis, step, kind), "rk3588", samples)


def test_a_slice_of_a_computed_length_is_left():
    leaves(slice_by_gather, computed_slice(2, is_fixed=False), "depends on the data")
    leaves(slice_by_gather, computed_slice(20), "always cut short")


def contrib(op_type, source, result, *weights, **settings):
    names = ["" if each is None else f"w{index}" for index, each in enumerate(weights)]
    stored = [onnx.numpy_helper.from_array(x, n) for x, n in zip(weights, names) if n]
    inputs = [names[0], "x", *names[1:]] if "Gather" in op_type else ["x", *names]
    node = onnx.helper.make_node(op_type, inputs, ["y"], domain="com.microsoft", **settings)
    x = onnx.helper.make_tensor_value_info("x", *source)
    y = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, result)
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph([node], "packed", [x], [y], stored)
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def packed_matmul(inputs=48, bits=4, zeros=None, has_bias=False, **settings):
    dice, blocks = np.random.default_rng(0), -(-inputs // 16)
    offsets = {
        "packed": dice.integers(0, 256, 6 * -(-blocks * bits // 8), np.uint8),
        "float": dice.uniform(0, 15, 6 * blocks).astype(np.float32),
    }
    return contrib(
        "MatMulNBits",
        (onnx.TensorProto.FLOAT, [1, 5, inputs]),
        [1, 5, 6],
        dice.integers(0, 256, (6, blocks, 2 * bits), np.uint8),
        dice.uniform(0.01, 0.1, 6 * blocks).astype(np.float32),
        offsets.get(zeros),
        None,
        np.arange(6, dtype=np.float32) if has_bias else None,
        **{"K": inputs, "N": 6, "bits": bits, "block_size": 16} | settings,
    )


@few
@given(st.sampled_from([32, 40, 48]), st.sampled_from([None, "packed", "float"]), st.booleans())
def test_four_bit_weights_are_unpacked(inputs, zeros, has_bias):
    result = mends(unpack_matmul, packed_matmul(inputs, 4, zeros, has_bias), "rk3588")

    assert op_types(result)[0] == "MatMul"


def test_three_bit_weights_are_left():
    leaves(unpack_matmul, packed_matmul(bits=3), "2, 4 or 8 bits")


@pytest.mark.parametrize("dequantize", [False, True])
def test_a_hub_model_that_lets_onnxruntime_round_its_input_is_unpacked(dequantize):
    result = npuopt.optimize(packed_matmul(accuracy_level=4), "rk3588", dequantize=dequantize)

    assert result.report.exit_code == 0 and "MatMulNBits" not in op_types(result.model)


@pytest.mark.skipif(IS_OLD_RUNTIME, reason="it has other defaults for this operator")
@few
@given(st.booleans())
def test_a_four_bit_table_is_unpacked(has_zeros):
    dice = np.random.default_rng(0)
    table, zeros = (dice.integers(0, 256, (9, size), np.uint8) for size in (16, 1))
    scales = dice.uniform(0.01, 0.1, (9, 2)).astype(np.float32)
    ports = (onnx.TensorProto.INT64, [1, 4]), [1, 4, 32]
    weights = table, scales, *([zeros] if has_zeros else [])
    model = contrib("GatherBlockQuantized", *ports, *weights, bits=4, block_size=16)

    mends(unpack_table, model, "rk3588", [{"x": np.array([[8, 0, 3, 3]])}])


@pytest.mark.parametrize("chip", ["rk3588", "bm1684x", "bm1684"])
@settings(max_examples=2)
@given(st.booleans())
def test_pytorchs_guard_for_empty_rows(chip, feeds_values):
    net = ModelBuilder(17)
    scores = net.op("MatMul", net.input((1, 2, 4, 3)), net.weight(3, 4))
    mask = net.op("Where", net.input((1, 1, 4, 4), np.bool_), np.float32(0), np.float32(-np.inf))
    weights = net.op("Softmax", net.op("Add", scores, mask), axis=-1)
    y = net.op("Where", net.op("IsNaN", weights), np.float32(0), weights)
    model = net.finish(net.op("MatMul", y, net.weight(4, 5)) if feeds_values else y)
    sample = {"x0": net.weight(1, 2, 4, 3), "x1": np.tri(4, k=-1, dtype=bool)[None, None]}

    assert "IsNaN" not in op_types(mends(unmask_empty_rows, model, chip, [sample]))


@few
@given(st.permutations([0, 3, 5]))
def test_a_split_loses_its_empty_part(lengths):
    net = ModelBuilder(13)
    parts = net.multi("Split", 3, net.input((2, 8)), axis=1, split=lengths)

    result = assert_rewrites(drop_empty_splits, net.finish(net.concat(parts[::-1], 1)))

    assert len(result.model.graph.node[0].output) == 2
    assert_declines(drop_empty_splits, one("Split", (2, 8), outputs=2))


def padded(sizes, pads, fill=None, source="Tanh", **settings):
    net = ModelBuilder(13)
    return net.finish(net.op("Pad", net.op(source, net.input(sizes)), pads, fill, **settings))


@few
@given(st.integers(2, 4), st.integers(0, 3), st.integers(0, 1), st.sampled_from([None, 2.0]))
def test_channels_are_padded_by_a_conv(axes, before, border, fill):
    pads = [0, before, *[border] * (axes - 2), 0, 4, *[0] * (axes - 2)]

    result = mends(pad_channels_by_conv, padded((2, 6, 3, 5)[:axes], pads, fill), "rv1106")

    assert count(result, "Conv") == 1


def test_other_pads_of_channels_are_left():
    pads = [0, 0, 0, 0, 0, 2, 0, 0]
    for model, reason in (
        (padded((1, 16, 3, 3), pads), None),
        (padded((1, 6, 3, 3), pads, mode="edge"), "crops, or copies"),
        (padded((1, 6, 3, 3), pads, source="Exp"), "infinity"),
    ):
        leaves(pad_channels_by_conv, model, reason, "rk3588")


@few
@given(st.integers(0, 2), st.sampled_from([(), (3,), (2, 3)]), st.booleans())
def test_parallel_gathers_are_joined(axis, sizes, is_chained):
    net = ModelBuilder(13)
    x = net.op("Tanh", net.input((4, 4, 4)))
    first, second = (net.op("Gather", x, net.input(s, np.int64), axis=axis) for s in (sizes, (2,)))
    peak = net.op("ArgMax", net.reshape(net.slice(second, dict.fromkeys(range(3), range(1))), [1]))
    model = net.finish(first, net.op("Gather", x, peak, axis=axis) if is_chained else second)
    sample = {"x0": net.weight(4, 4, 4), "x1": np.full(sizes, 3), "x2": np.array([1, -2])}

    assert count(mends(gather_once, model, "rk3588", [sample]), "Gather") == 1 + is_chained


@few
@given(
    st.sampled_from(["Add", "Sub", "Mul", "Div"]),
    st.sampled_from([(2, 3, 4, 3, 2), (1, 3, 2, 3, 4, 2), (1, 1, 3, 1, 4, 2, 2)]),
    st.integers(0, 3),
)
def test_arithmetic_on_many_axes(op_type, sizes, trailing):
    number = np.random.default_rng(0).uniform(1, 2, sizes[len(sizes) - trailing :])

    mends(compute_with_four_axes, one(op_type, sizes, np.asarray(number, np.float32)), "rk3588")


@few
@given(st.integers(2, 3), st.integers(0, 1), small, st.integers(1, 2))
def test_output_padding_of_a_volume(size, pad, gap, extra):
    weight = np.random.default_rng(0).standard_normal((2, 3, *[size] * 3), np.float32)
    window = {"strides": [3] * 3, "pads": [pad] * 6, "dilations": [gap] * 3}
    model = one("ConvTranspose", (1, 2, 2, 3, 2), weight, output_padding=[1, 0, extra], **window)

    mends(crop_less_at_the_end, model, "rk3588")


@pytest.mark.vendor
def test_a_deform_conv_agrees_in_fp16_though_its_positions_round(installed, tmp_path):
    net = ModelBuilder(19)
    x = net.input((1, 4, 48, 48))
    offsets = net.conv(x, net.weight(18, 4, 1, 1) / 4)
    model = net.finish(net.op("DeformConv", x, net.weight(4, 4, 3, 3), offsets, pads=[1] * 4))
    options = {"output": tmp_path / "m.onnx", "compile": npuopt.CompileOptions()}

    report = npuopt.optimize(model, installed("rk3588"), **options).report

    assert report.exit_code == 0 and report.compilation.outputs[0].error < 0.02
