import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from legalizing import count, leaves, mends, one

from npuopt import get_target
from npuopt.passes.decompose import indexing, integers, sampling
from npuopt.passes.faults import indices
from npuopt.testing import ModelBuilder, builders, op_types, shapes

FLAG = st.integers(0, 1)


@given(builders([12, 13, 18]), shapes(1, 4, min_size=2), shapes(0, 2), st.data())
def test_gather_nd(net, sizes, places, data):
    first = data.draw(st.integers(0, len(sizes) - 1))
    indexed = np.array(sizes[first : data.draw(st.integers(first + 1, len(sizes)))])
    indices = net.random.integers(-indexed, indexed, (*sizes[:first], *places, len(indexed)))
    y = net.op("GatherND", net.input(sizes), net.input(indices.shape, np.int64), batch_dims=first)
    samples = [{"x0": net.weight(*sizes), "x1": indices}]
    chip = data.draw(st.sampled_from(["rk1808", "rk3588"]))

    assert count(mends(indexing.gather_slices_flat, net.finish(y), chip, samples), "Gather") == 1


@given(builders(), shapes(1, 4), st.sampled_from([np.int32, np.int64]), st.data())
def test_gather_elements(net, sizes, kind, data):
    axis = data.draw(st.integers(-len(sizes), len(sizes) - 1))
    places = [data.draw(st.integers(1, size)) for size in sizes]
    places[axis] += 2
    indices = net.random.integers(-sizes[axis], sizes[axis], places).astype(kind)
    y = net.op("GatherElements", net.input(sizes), net.input(places, kind), axis=axis)
    samples = [{"x0": net.weight(*sizes), "x1": indices}]

    mends(indexing.gather_elements_flat, net.finish(y), samples=samples)


def from_the_back(op_type, length=6):
    net = ModelBuilder()
    indices = net.op("Sub", net.op("ArgMax", net.input((4, 6)), axis=1), 3)
    return net.finish(net.op(op_type, net.input((length, 1)), indices))


@pytest.mark.parametrize("op_type", ["Gather", "GatherElements", "GatherND"])
def test_computed_indices_are_counted_from_the_front(op_type):
    mends(indices.count_from_the_front, from_the_back(op_type), "bm1684")
    leaves(indices.count_from_the_front, from_the_back(op_type, 2**24 + 1), "too long", "bm1684")


def test_indices_that_are_never_negative_are_not_wrapped():
    net = ModelBuilder()
    x = net.input((5, 5))
    model = net.finish(net.op("GatherND", x, net.op("ArgMax", x, axis=1)))

    assert "Clip" not in op_types(mends(indexing.gather_slices_flat, model, "rk3588"))


@given(
    builders([16, 20]),
    shapes(4, 5, max_size=3),
    st.sampled_from(["linear", "nearest", "cubic"]),
    st.sampled_from(["zeros", "border", "reflection"]),
    FLAG,
)
def test_grid_sample(net, sizes, mode, padding, aligned):
    sizes = sizes if net.opset == 20 and mode != "cubic" else sizes[:4]
    sizes = (*sizes[:2], *(size + 1 for size in sizes[2:]))
    points = (sizes[0], *(3, 4, 2)[: len(sizes) - 2], len(sizes) - 2)
    mode = f"bi{mode}" if net.opset < 20 and mode != "nearest" else mode
    inputs = net.input(sizes), net.input(points)
    y = net.op("GridSample", *inputs, mode=mode, padding_mode=padding, align_corners=aligned)
    grids = [net.weight(*points), 4 * net.weight(*points), np.round(2 * net.weight(*points)) / 2]
    samples = [{"x0": net.weight(*sizes), "x1": grid} for grid in grids]

    chip = "bm1684" if "cubic" in mode else "rk3588" if len(sizes) == 5 else "rk1808"

    mends(sampling.sample_by_gathers, net.finish(y), chip, samples)


@given(builders(), st.sampled_from([np.int32, np.int64]), st.sampled_from(["Abs", "Sign"]))
def test_the_size_and_sign_of_any_integer(net, kind, op_type):
    numbers = np.array([0, 1, -1, 2**24 + 1, -(2**24) - 1, np.iinfo(kind).max], kind)
    model = net.finish(net.op(op_type, net.input(numbers.shape, kind)))
    chip = "rk3588" if op_type == "Abs" else "rk1808"

    mends(integers.take_sign_in_float, model, chip, [{"x0": numbers}])


@pytest.mark.parametrize(("offset", "floats"), [(3, ["LeakyRelu"]), (0, [])])
def test_a_small_distance_is_taken_in_float(offset, floats):
    net = ModelBuilder()
    model = net.finish(net.op("Abs", net.op("Sub", net.op("ArgMax", net.input((7, 9))), offset)))

    result = op_types(mends(integers.take_sign_in_float, model, "rk3588"))

    assert [name for name in result if name in ("LeakyRelu", "Mul")] == floats


def sampled(x=(1, 2, 3, 3), **settings):
    return one("GridSample", x, (1, 2, 2, 2), opset=16, **settings)


def sampled_root():
    net = ModelBuilder(16)
    x = net.op("Sqrt", net.input((1, 2, 3, 3)))
    return net.finish(net.op("GridSample", x, net.input((1, 2, 2, 2))))


NO_ROUNDING = get_target("rk1808").derive("plain", without=["Floor", "Round"])
NO_INDICES = ((0, 1), np.int64)


@pytest.mark.parametrize(
    ("rule", "model", "reason", "chip"),
    [
        (indexing.gather_slices_flat, one("GatherND", (3, 2), NO_INDICES), "empty", "rk1808"),
        (
            indexing.gather_elements_flat,
            one("GatherElements", (3, 2), NO_INDICES),
            "empty",
            "rk1808",
        ),
        (sampling.sample_by_gathers, sampled(((1, 2, 3, 3), np.float64)), "one float", "rk1808"),
        (sampling.sample_by_gathers, sampled((1, 0, 3, 3)), "empty", "rk1808"),
        (sampling.sample_by_gathers, sampled_root(), "may be NaN", "rk1808"),
        (sampling.sample_by_gathers, sampled(), "no Floor", NO_ROUNDING),
        (sampling.sample_by_gathers, sampled(mode="nearest"), "no Round", NO_ROUNDING),
        (integers.take_sign_in_float, one("Abs", ((3,), np.int16)), "narrow", "rk3588"),
        (integers.take_sign_in_float, one("Abs", (3,)), None, "rk3588"),
    ],
)
def test_near_misses(rule, model, reason, chip):
    leaves(rule, model, reason, chip)
