import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from legalizing import count, leaves, mends, one, refusing, weight_count

from npuopt.passes.decompose import movement
from npuopt.passes.decompose.resize import (
    repeat_pixels_plainly,
    resize_by_weights,
    resize_line_as_plane,
)
from npuopt.passes.decompose.selection import runs
from npuopt.testing import ModelBuilder, builders, op_types, shapes
from npuopt.verify.runtime import newest_opset

route = movement.route_by_constant_indices
INDICES = ((2, 1), np.int64)


@given(st.lists(st.integers(0, 9), max_size=12))
def test_runs_hold_the_indices_in_order(indices):
    assert [index for part in runs(indices) for index in part] == indices


@given(
    builders([16, 18]),
    shapes(1, 4),
    st.sampled_from(["none", "add", "mul"]),
    st.booleans(),
    st.data(),
)
def test_scatter(net, sizes, reduction, is_stored, data):
    depth = data.draw(st.integers(1, len(sizes)))
    places = net.random.permutation(list(np.ndindex(sizes[:depth])))[
        : data.draw(st.integers(1, 30))
    ]
    values = (net.weight if is_stored else lambda *n: net.input(n))(len(places), *sizes[depth:])
    y = net.op("ScatterND", net.input(sizes), places, values, reduction=reduction)

    mends(route, net.finish(y))


def test_assigning_to_a_slice_needs_no_gather():
    grid = np.stack(np.meshgrid([0], range(50), range(2, 4), indexing="ij"), axis=-1)
    result = mends(route, one("ScatterND", (1, 50, 6), grid, (1, 50, 2)), "bm1684")

    assert sorted(op_types(result)) == ["Concat", "Slice", "Slice"]


@given(builders(), shapes(1, 4), st.sampled_from(["GatherND", "GatherElements"]), st.data())
def test_gathers(net, sizes, op_type, data):
    axis = data.draw(st.integers(0, len(sizes) - 1))
    if op_type == "GatherND":
        indices = net.random.integers(
            0, sizes[: axis + 1], (data.draw(st.integers(1, 30)), axis + 1)
        )
        y = net.op(op_type, net.input(sizes), indices)
    else:
        y = net.op(
            op_type,
            net.input(sizes),
            net.random.integers(-sizes[axis], sizes[axis], sizes),
            axis=axis,
        )

    mends(route, net.finish(y))


@given(shapes(1, 3), st.data())
def test_tile(sizes, data):
    repeats = [data.draw(st.sampled_from([1, 2, 19])) for _ in sizes]

    mends(movement.tile_as_concat, one("Tile", sizes, repeats))


@given(shapes(1, 3), st.integers(2, 20), st.booleans())
def test_expanding_the_batch(sizes, batch, has_axis):
    source = (1,) * has_axis + (1, *sizes[1:])

    mends(movement.expand_batch_as_concat, one("Expand", source, [batch, *sizes]))


@given(
    shapes(2, 4, min_size=3), st.sampled_from(["constant", "reflect", "edge", "wrap"]), st.data()
)
def test_every_pad_mode(sizes, mode, data):
    low = -1 if mode == "constant" else 0
    pads = [data.draw(st.integers(low, 2)) for _ in sizes * 2]
    pads[0] = data.draw(st.integers(1, 2))
    fill = data.draw(st.sampled_from([None, 1.5, -math.inf])) if mode == "constant" else None

    mends(movement.pad_by_concat, one("Pad", sizes, pads, fill, opset=19, mode=mode))


@pytest.mark.parametrize("mode", ["reflect", "edge"])
def test_a_mirrored_border_before_a_conv(mode):
    net = ModelBuilder()
    padded = net.op("Pad", net.input([1, 2, 5, 5]), [0, 0, 1, 2, 0, 0, 2, 1], mode=mode)
    model = net.finish(net.op("Conv", padded, net.weight(2, 2, 3, 3)))

    assert count(mends(movement.pad_by_concat, model), "Pad") == 0


def test_a_large_border_does_not_swell_the_file():
    model = one("Pad", (1, 64, 64, 64), [0, 0, 9, 9, 0, 0, 9, 9], 1.0)

    assert weight_count(mends(movement.pad_by_concat, model)) < 100


@given(builders(), st.integers(2, 3), st.integers(2, 3), st.booleans())
def test_pixel_shuffle(net, block, channels, after_conv):
    x = net.input([2, channels * block**2, 2, 3])
    if after_conv:
        x = net.op(
            "Conv", x, net.weight(*[channels * block**2] * 2, 1, 1), net.weight(channels * block**2)
        )
    model = net.finish(net.op("DepthToSpace", x, blocksize=block, mode="CRD"))

    assert count(mends(movement.reorder_before_depth_to_space, model), "Transpose") != after_conv


@given(st.integers(2, 3), st.integers(1, 3))
@pytest.mark.skipif(newest_opset() < 28, reason="the mode came at opset 28")
def test_pixel_unshuffle(block, channels):
    model = one("SpaceToDepth", (1, channels, 6, 6), opset=28, blocksize=block, mode="CRD")

    mends(movement.reorder_after_space_to_depth, model)


COORDINATES = "half_pixel pytorch_half_pixel align_corners asymmetric half_pixel_symmetric".split()


@st.composite
def resizes(draw):
    plane, mode = (
        draw(shapes(2, min_size=2, max_size=9)),
        draw(st.sampled_from(["nearest", "linear", "cubic"])),
    )
    scales = [draw(st.sampled_from([0.6, 1.0, 1.5, 2.0])) for _ in plane]
    after = [int(size * scale) for size, scale in zip(plane, scales)]
    assume(
        all(new != old or scale == 1 for new, old, scale in zip(after, plane, scales))
        and after != list(plane)
    )
    extent = {"sizes": [1, 2, *after]} if draw(st.booleans()) else {"scales": [1.0, 1.0, *scales]}
    return one(
        "Resize",
        (1, 2, *plane),
        opset=19,
        mode=mode,
        coordinate_transformation_mode=draw(st.sampled_from(COORDINATES)),
        nearest_mode=draw(
            st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
        ),
        antialias=draw(st.integers(0, mode != "nearest")),
        **extent,
    )


@given(resizes(), st.booleans())
def test_every_resize_mode(model, by_matmul):
    target = refusing("exact_resize", "Resize")
    if by_matmul:
        target = refusing("no_gather_resize", "Gather", base=target)

    mends(resize_by_weights, model, target)


@given(st.sampled_from(["not_larger", "not_smaller"]), st.sampled_from(["nearest", "linear"]))
def test_sizes_that_keep_the_aspect_ratio(policy, mode):
    settings = {"axes": [2, 3], "keep_aspect_ratio_policy": policy, "mode": mode}

    mends(
        resize_by_weights,
        one("Resize", (1, 2, 7, 10), opset=18, sizes=[9, 9], **settings),
        "rk3588",
    )


def test_a_crop_that_reaches_outside():
    settings = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    roi = np.float32([0, 0, 0.4, 0.6, 1, 1, 1.2, 1.7])
    model = one("Resize", (1, 1, 4, 4), roi, sizes=[1, 1, 3, 3], mode="linear", **settings)

    mends(resize_by_weights, model)


@given(st.sampled_from(["nearest", "linear"]), st.sampled_from(COORDINATES[:4]), st.integers(2, 3))
def test_a_line_is_resized_as_a_plane(mode, coordinates, scale):
    settings = {"mode": mode, "coordinate_transformation_mode": coordinates}
    model = one("Resize", (1, 2, 5), scales=[1.0, 1.0, scale], **settings)

    assert count(mends(resize_line_as_plane, model), "Resize") == 1


SCATTERED = np.random.default_rng(0).permutation(64).reshape(-1, 1)
KEEPS_ASPECT = {"opset": 18, "mode": "cubic", "keep_aspect_ratio_policy": "not_larger"}


@pytest.mark.parametrize(
    ("rule", "model", "reason", "chip"),
    [
        (route, one("GatherND", (3, 2), INDICES), "depend on the data", "rk1808"),
        (route, one("GatherND", (3,), np.int64([1])), "scalar", "rk1808"),
        (route, one("GatherND", (4097, 4096), [[1]]), "too large", "rk1808"),
        (route, one("GatherND", (64,), SCATTERED), "no regular pattern", "bm1684"),
        (
            route,
            one("ScatterND", (3,), [[1], [1]], (2,), opset=16, reduction="add"),
            "twice",
            "rk1808",
        ),
        (movement.tile_as_concat, one("Tile", (2,), [0]), "empty", "rk1808"),
        (movement.expand_batch_as_concat, one("Expand", (2, 1), [2, 3]), None, "rk1808"),
        (movement.pad_by_concat, one("Pad", (2, 2), [0, 1, 0, 1], mode="edge"), None, "rk1808"),
        (movement.pad_by_concat, one("Pad", (2, 2), [0, -2, 0, 1]), "crops everything", "rk1808"),
        (
            movement.reorder_before_depth_to_space,
            one("DepthToSpace", (1, 4, 1, 1), blocksize=2),
            None,
            "rk1808",
        ),
        (
            resize_line_as_plane,
            one("Resize", (1, 1, 5), scales=[1, 1, 1.5]),
            "no plain scaling",
            "rk1808",
        ),
        (
            resize_line_as_plane,
            one("Resize", (1, 1, 5), scales=[1.0, 1, 2], mode="cubic"),
            "in 2-D too",
            "rk1808",
        ),
        (resize_by_weights, one("Resize", (1, 1, 2, 2), scales=[1.0, 1, 2, 2]), None, "rk1808"),
        (
            resize_by_weights,
            one("Resize", ((1, 2), np.int32), sizes=[1, 4], mode="linear"),
            "integers",
            "rk1808",
        ),
        (resize_by_weights, one("Resize", (1, 9000), sizes=[1, 4]), "too large", "rk1808"),
        (
            resize_by_weights,
            one("Resize", (3, 5), sizes=[7, 7], **KEEPS_ASPECT),
            "aspect",
            "rk1808",
        ),
    ],
)
def test_near_misses(rule, model, reason, chip):
    leaves(rule, model, reason, chip)


@given(
    shapes(2, min_size=2),
    st.integers(2, 4),
    st.integers(2, 3),
    st.sampled_from(["rk1808", "bm1684"]),
)
def test_tensorflows_nearest_resize_stays_a_resize(sizes, down, across, chip):
    how = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    model = one("Resize", (1, 2, *sizes), scales=[1.0, 1, down, across], opset=11, **how)

    assert op_types(mends(repeat_pixels_plainly, model, chip)) == ["Resize"]


@given(st.integers(2, 9), st.integers(2, 9))
def test_a_blend_of_one_pixel_is_a_repeat(down, across):
    how = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    model = one("Resize", (1, 2, 1, 1), scales=[1.0, 1, down, across], **how)

    assert op_types(mends(repeat_pixels_plainly, model, "bm1684x")) == ["Resize"]


def test_a_resize_that_shifts_its_pixels_is_no_repeat():
    how = {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "floor"}
    model = one("Resize", (1, 2, 3, 3), scales=[1.0, 1, 2, 2], **how)

    leaves(repeat_pixels_plainly, model, target="bm1684")
