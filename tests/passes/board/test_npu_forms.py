"""NPU forms for the chips whose runtime has few layers on its CPU, or none."""

import numpy as np
import pytest
from fault_models import model_of, written_norm
from hypothesis import given, settings
from hypothesis import strategies as st
from legalizing import count, leaves, mends, one
from text_models import model

import npuopt
from npuopt.passes.board import npu_forms, reported, small_tpus
from npuopt.passes.decompose.norms import join_written_norm
from npuopt.testing import ModelBuilder, assert_rewrites, op_types

SMALL = st.sampled_from(["rv1106", "rv1106b", "rk2118"])
MAPS = st.tuples(st.just(1), st.integers(2, 5), st.integers(3, 9), st.integers(3, 9))
AXES = st.sets(st.integers(1, 3), min_size=1).map(sorted)
few = settings(max_examples=15)


def resize(sizes, after, mode="linear", coordinates="half_pixel"):
    settings = {"mode": mode, "coordinate_transformation_mode": coordinates}
    return one("Resize", sizes, sizes=[*sizes[:2], *after], **settings)


@few
@given(MAPS, AXES, st.booleans(), SMALL)
def test_a_minimum_becomes_a_maximum(sizes, axes, keep, chip):
    reduction = one("ReduceMin", sizes, axes=axes, keepdims=int(keep))
    for before in (reduction, one("Min", sizes, (1, sizes[1], 1, 1))):
        assert not {"Min", "ReduceMin"} & {
            *op_types(mends(npu_forms.minimum_as_maximum, before, chip))
        }


def test_a_minimum_of_integers_or_on_a_large_chip_stays():
    whole = ((1, 4), np.int64)
    leaves(npu_forms.minimum_as_maximum, one("Min", whole, whole), "integers", "rv1106")
    leaves(npu_forms.minimum_as_maximum, one("Min", (1, 4), (1, 4)), None, "rk3588")


@few
@given(MAPS, st.floats(-2, 2, width=32), SMALL)
def test_a_maximum_with_a_scalar_becomes_a_clip(sizes, bound, chip):
    before = one("Max", sizes, np.float32(bound))

    assert op_types(mends(npu_forms.scalar_maximum_as_clip, before, chip)) in (["Clip"], ["Relu"])
    leaves(npu_forms.scalar_maximum_as_clip, before, None, "rk3588")


@few
@given(MAPS, AXES, st.booleans())
def test_a_reduce_max_needs_no_cpu(sizes, axes, keep):
    before = one("ReduceMax", sizes, axes=axes, keepdims=int(keep))

    assert not count(mends(npu_forms.maximum_by_halving, before, "rk2118"), "ReduceMax")


FRACTIONS = st.tuples(st.integers(1, 7), st.integers(1, 7))


@given(
    st.sampled_from([(3, 2), (2, 3), (3, 4), (5, 2), (7, 5), (4, 7)]), FRACTIONS, st.integers(2, 3)
)
def test_a_linear_resize_by_a_fraction_becomes_a_box_filter(rows, columns, times):
    sizes = (1, 2, rows[1] * times, columns[1] * times)
    before = resize(sizes, (rows[0] * times, columns[0] * times))

    after = mends(npu_forms.resize_by_box_filter, before, "rv1106")

    assert count(after, "Conv") == 1 and not count(after, "Gather")


@pytest.mark.parametrize("chip", ["rv1106", "rk2118"])
@pytest.mark.parametrize(
    "before",
    [resize((1, 2, 9, 9), (11, 11)), resize((1, 2, 4, 4), (8, 8), coordinates="align_corners")],
)
def test_any_other_linear_resize_becomes_weighted_sums(before, chip):
    leaves(npu_forms.resize_by_box_filter, before, None, chip)

    after = mends(npu_forms.borrow_npu_form, before, chip)

    assert count(after, "Gather" if chip == "rv1106" else "MatMul")


@few
@given(MAPS, st.integers(1, 3), st.sampled_from([-2, -1, 2]), SMALL)
def test_a_slice_loses_its_steps(sizes, axis, step, chip):
    sizes = (1, 5, *sizes[2:])
    ends = ([-1], [-99]) if step < 0 else ([0], [99])
    before = one("Slice", sizes, *ends, [axis], [step])

    mends(npu_forms.slice_without_steps, before, chip)
    leaves(npu_forms.slice_without_steps, before, None, "rk3588")


@few
@given(st.integers(1, 3), st.integers(2, 5), st.permutations([(0, 0), (0, 1), (1, 0), (1, 1)]))
def test_a_focus_becomes_one_conv(channels, half, phases):
    net = ModelBuilder()
    x, side = net.input((1, channels, 2 * half, 2 * half)), 2 * half
    parts = [net.slice(x, {2: range(a, side, 2), 3: range(b, side, 2)}) for a, b in phases]
    before = net.finish(net.concat(parts, 1))

    assert op_types(mends(npu_forms.focus_as_one_conv, before, "rv1106")) == ["Conv"]
    leaves(npu_forms.focus_as_one_conv, before, None, "rk3588")


@few
@given(MAPS, st.lists(st.integers(0, 2), min_size=4, max_size=4).filter(any))
def test_a_reflection_becomes_a_concat(sizes, pads):
    before = one("Pad", sizes, [0, 0, *pads[:2], 0, 0, *pads[2:]], mode="reflect")

    assert not count(mends(npu_forms.reflect_by_concat, before, "rv1106b"), "Pad")


def test_a_reflection_that_crops_is_left_to_another_rule():
    before = one("Pad", (1, 2, 5, 5), [0, 0, -1, 1, 0, 0, 1, 1], mode="reflect")
    leaves(npu_forms.reflect_by_concat, before, "crops", "rv1106b")


@few
@given(MAPS)
def test_a_large_map_is_transposed_in_bands(sizes):
    chip = npuopt.get_target("rv1106").with_limits({"max_transposed_pixels": 2 * sizes[3]})

    after = mends(npu_forms.transpose_in_bands, one("Transpose", sizes, perm=[0, 2, 3, 1]), chip)

    assert count(after, "Conv") == 2 * sizes[2]


@pytest.mark.parametrize(
    ("sizes", "perm", "reason"),
    [((1, 2, 91, 91), [0, 2, 1, 3], "NCHW to NHWC"), ((1, 2, 2, 9000), [0, 2, 3, 1], "too long")],
)
def test_a_transpose_that_has_no_bands_stays(sizes, perm, reason):
    leaves(npu_forms.transpose_in_bands, one("Transpose", sizes, perm=perm), reason, "rv1106")


@few
@given(MAPS, st.integers(2, 5))
def test_other_rules_forms_are_borrowed(sizes, power):
    even = (*sizes[:2], 2 * sizes[2], 2 * sizes[3])
    for before in (
        one("AveragePool", sizes, kernel_shape=[3, 3], pads=[1] * 4),
        one("SpaceToDepth", even, blocksize=2),
        one("Pow", sizes, np.float32(power)),
    ):
        assert before.graph.node[0].op_type not in op_types(
            mends(npu_forms.borrow_npu_form, before, "rv1106b")
        )


@pytest.mark.parametrize("body", ["y = Sqrt(x)", "y = Div(gain, x)", "y = Erf(x)"])
@pytest.mark.parametrize("chip", ["rv1103", "rv1106b"])
def test_what_has_no_npu_form_is_refused(body, chip):
    report = npuopt.optimize(model("float[1,2,4,4] x", body, 17, gain=(4,)), chip).report

    assert report.exit_code == 1 and "host" in report.blockers[0].advice


WITH_NORMS = {"no_computed_statistics": None}


def test_a_small_chip_takes_a_layer_norm_only_if_the_user_vouches_for_its_runtime():
    norm = model("float[1,2,4,4] x", "y = LayerNormalization(x, gain)", 17, gain=(4,))

    report = npuopt.optimize(norm, "rv1106").report

    assert report.exit_code == 1 and "librknnmrt 2.3.2" in report.blockers[0].advice
    assert npuopt.optimize(norm, "rv1106", limits=WITH_NORMS).report.exit_code == 0


@few
@given(st.sampled_from([[2], [1, 2]]), st.sampled_from([12, 17]))
def test_a_written_norm_needs_no_sqrt(axes, opset):
    before = model_of(written_norm(axes), (1, 5, 8), opset)

    target = npuopt.get_target("rv1106").with_limits(WITH_NORMS)

    assert "LayerNormalization" in op_types(mends(join_written_norm, before, target))


def test_a_written_norm_over_the_channels_is_left():
    before = model_of(written_norm([1]), (1, 5, 8))

    assert "Sqrt" in op_types(npuopt.optimize(before, "rv1106").model)


def test_a_small_chip_refuses_a_norm_of_a_large_map():
    norm = model("float[1,2,181,181] x", "y = InstanceNormalization(x, g, g)", 17, g=(2,))

    assert "max_normalised_together" in {each.constraint for each in npuopt.check(norm, "rv1106")}


@pytest.mark.parametrize(
    ("channels", "side", "fits"), [(24, 96, False), (12, 96, True), (24, 90, True)]
)
def test_a_small_chip_refuses_a_norm_of_a_deep_map(channels, side, fits):
    inputs = f"float[1,{channels},{side},{side}] x"
    norm = model(inputs, "y = InstanceNormalization(x, g, g)", 17, g=(channels,))

    target = npuopt.get_target("rv1106").with_limits(WITH_NORMS)

    assert any(each.blocks for each in npuopt.check(norm, target)) != fits


def test_a_small_chip_refuses_token_ids():
    lookup = model("int64[1,4] x", "y = Gather(table, x)", 17, table=(5000, 8))

    assert "no_wide_indices" in {each.constraint for each in npuopt.check(lookup, "rv1106")}


def long_steps(setting, step, channels, taps):
    body = f"y = Conv<{setting}=[{step},{step}]>(x, w)"
    return model(f"float[1,{channels},20,20] x", body, w=(2, channels, taps, taps))


@few
@given(st.integers(1, 31), st.integers(16, 18))
def test_a_narrow_dilated_conv_gets_empty_channels(channels, step):
    mends(small_tpus.add_empty_channels, long_steps("dilations", step, channels, 2), "bm1688")
    leaves(small_tpus.add_empty_channels, long_steps("dilations", step, 32, 2), None, "bm1688")


@few
@given(st.integers(9, 18), st.integers(16, 18))
def test_a_large_kernel_with_a_long_stride_is_split(taps, step):
    mends(small_tpus.split_long_stride_kernel, long_steps("strides", step, 5, taps), "bm1688")
    leaves(
        small_tpus.split_long_stride_kernel, long_steps("strides", step, 3, taps), None, "bm1688"
    )


@pytest.mark.parametrize(("side", "is_legal"), [(127, True), (128, False)])
def test_rk2118_leaves_a_large_last_reshape_to_the_host(side, is_legal):
    weights = {"w": (16, 2, 1, 1), "s": [1, 16, -1]}
    before = model(f"float[1,2,128,{side}] x", "c = Conv(x, w) y = Reshape(c, s)", **weights)

    assert npuopt.optimize(before, "rk2118").report.legal == is_legal
    assert npuopt.optimize(before, "rk2118", split_host=True).report.legal


@few
@given(MAPS, st.lists(st.integers(-3, 2), min_size=1, max_size=12), st.integers(2, 3))
def test_a_short_gather_becomes_slices(sizes, indices, axis):
    before = one("Gather", sizes, indices, axis=axis)

    assert not count(mends(npu_forms.gather_as_slices, before, "cv181x"), "Gather")
    leaves(npu_forms.gather_as_slices, before, None, "rv1106")


def test_a_long_gather_stays():
    before = one("Gather", (1, 2, 3, 3), [0, 2] * 7, axis=2)
    leaves(npu_forms.gather_as_slices, before, "too many", "rk2118")


@few
@given(st.sampled_from([("LSTM", 4, ""), ("GRU", 3, ", linear_before_reset=1")]), st.integers(1, 4))
def test_a_recurrent_layer_gets_a_bias(kind, hidden):
    op_type, gates, more = kind
    body = f"y = {op_type}<hidden_size={hidden}{more}>(x, w, r)"
    before = model("float[3,1,2] x", body, w=(1, gates * hidden, 2), r=(1, gates * hidden, hidden))

    assert count(mends(small_tpus.state_recurrent_bias, before, "cv181x"), op_type) == 1


BROADCAST = "a = Tanh(x) s = GlobalAveragePool(a) t = Add(a, s) y = Relu(t)"
REPORTED = {
    "rk3588": model("float[1,2,4,4] x", BROADCAST),
    "rk3576": model("float[3,1,2] x", "y = LSTM<hidden_size=2>(x, w, r)", w=(1, 8, 2), r=(1, 8, 2)),
    "rv1126b": model(
        "float[1,2,5,5] x", 'a = Resize<mode="linear">(x, , , s) y = Tanh(a)', s=[1, 2, 4, 4]
    ),
}


@pytest.mark.parametrize("chip", REPORTED)
def test_a_reported_pattern_is_avoided_or_else_a_warning_with_its_source(chip):
    report = npuopt.optimize(REPORTED[chip], chip, skip="avoid-board-faults").report
    (warning,) = (each for each in report.problems if each.severity == "board")
    assert report.exit_code == 0 and "rknn-toolkit2/issues" in warning.reason

    report = npuopt.optimize(REPORTED[chip], chip).report
    assert report.exit_code == 0 and "board" not in [each.severity for each in report.problems]


@pytest.mark.parametrize(
    ("chip", "bias", "warns"),
    [("rv1126b", -10, True), ("rv1126b", -5, False), ("rk3588", -10, False)],
)
def test_a_very_low_bias_is_a_warning_on_the_chip_that_it_was_reported_for(chip, bias, warns):
    before = model("float[1,2,4,4] x", "y = Conv(x, w, b)", w=(2, 2, 1, 1), b=np.float32([0, bias]))

    assert ("no_very_low_bias" in [x.constraint for x in npuopt.check(before, chip)]) == warns


@few
@given(MAPS, st.integers(2, 12))
def test_the_ways_round_keep_the_results(sizes, width):
    inputs = f"float{list(sizes)} x"
    scaled = 'a = Resize<mode="linear">(x, , , s) y = Tanh(a)'
    before = model(inputs, scaled, s=[*sizes[:2], 2 * sizes[2], width])

    assert_rewrites([reported.avoid_reported_layer], before, target="rv1126b")
    after = assert_rewrites(
        [reported.relu_as_leaky_relu], model(inputs, BROADCAST), target="rk3588"
    )
    assert "Relu" not in op_types(after.model)
    leaves(reported.relu_as_leaky_relu, model(inputs, "t = Add(x, x) y = Relu(t)"), None, "rk3588")
    leaves(
        reported.relu_as_leaky_relu,
        model(inputs, BROADCAST.replace("Tanh", "Exp")),
        "NaN",
        "rk3588",
    )
