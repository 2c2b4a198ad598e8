import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from legalizing import count, leaves, mends, one

from npuopt.passes.decompose import masks
from npuopt.testing import ModelBuilder, builders, shapes

FILLS = st.sampled_from([0.0, -1e4, -3.4e38, -np.inf, None])
COMPARISONS = ["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"]


def samples_for(model):
    """Whole numbers, so that comparisons tie, and infinities in the first input."""
    random = np.random.default_rng(0)
    sample = {}
    for value in model.graph.input:
        kind = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        sizes = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        sample[value.name] = random.integers(-1, 2, sizes).astype(kind)
    holed = np.where(random.random(sample["x0"].shape) < 0.3, -np.inf, sample["x0"])
    return [sample, sample | {"x0": holed.astype(sample["x0"].dtype)}]


def branches(net, sizes, fill, is_raw):
    """A value that is finite, or else an input that may be a mask, and what replaces it."""
    x = net.input(sizes)
    x = x if is_raw else net.op("Tanh", x)
    return x, net.op("Tanh", net.input(sizes[1:])) if fill is None else np.float32(fill)


@given(builders(), shapes(1, 4), FILLS, st.booleans(), st.booleans(), st.data())
def test_a_constant_mask(net, sizes, fill, is_raw, is_swapped, data):
    mask = net.random.random(sizes[data.draw(st.integers(0, len(sizes) - 1)) :]) < 0.5
    pair = branches(net, sizes, fill, is_raw)[:: -1 if is_swapped else 1]
    model = net.finish(net.op("Where", mask, *pair))

    mends(masks.select_by_constant_mask, model, samples=samples_for(model))


@given(shapes(1, 3), st.booleans())
def test_a_uniform_mask(sizes, choice):
    model = one("Where", np.full(sizes, choice), sizes, sizes[1:])

    assert count(mends(masks.drop_uniform_mask, model, "rk3588"), "Where") == 0


def test_a_mixed_mask_is_not_dropped():
    leaves(masks.drop_uniform_mask, one("Where", np.array([True, False]), (2,), (2,)))


def test_scores_under_a_causal_mask_need_no_gather():
    net = ModelBuilder()
    scores = net.op("MatMul", net.input([2, 20, 8]), net.weight(8, 20))
    masked = net.op("Where", np.tril(np.ones((20, 20), bool)), scores, -np.inf)
    result = mends(masks.select_by_constant_mask, net.finish(net.op("Softmax", masked)))

    assert count(result, "Gather") == 0


def test_a_constant_mask_keeps_hiding_nan():
    net = ModelBuilder()
    model = net.finish(net.op("Where", np.arange(4) < 2, net.op("Log", net.input([4])), 0.0))

    mends(masks.select_by_constant_mask, model, samples=[{"x0": np.float32([1, 2, -1, 0])}])


def logic(draw, net, sizes, depth=2):
    kind = draw(
        st.sampled_from(["input", "compare", "Not", "And", "Or", "Xor"][: 2 + 4 * bool(depth)])
    )
    if kind == "input":
        return net.op("Cast", net.input(sizes, np.int64), to=onnx.TensorProto.BOOL)
    if kind == "compare":
        x = net.input(sizes, draw(st.sampled_from([np.float32, np.int64])))
        return net.op(draw(st.sampled_from(COMPARISONS)), x, draw(st.integers(0, 1)))
    return net.op(kind, *(logic(draw, net, sizes, depth - 1) for _ in range(1 + (kind != "Not"))))


@given(builders([13, 18]), shapes(2, 4), FILLS, st.booleans(), st.booleans(), st.data())
def test_a_computed_mask(net, sizes, fill, is_raw, is_swapped, data):
    pair = branches(net, sizes, fill, is_raw)[:: -1 if is_swapped else 1]
    mask = net.op("Unsqueeze", logic(data.draw, net, sizes[1:]), axes=[0])
    model = net.finish(net.op("Where", mask, *pair))

    mends(masks.select_by_computed_mask, model, samples=samples_for(model))


@given(builders([13, 18]), shapes(1, 3), st.data())
def test_a_mask_that_is_multiplied_in(net, sizes, data):
    x = net.op("Tanh", net.input(sizes))
    mask = net.op("Not", logic(data.draw, net, sizes))
    model = net.finish(net.op("Mul", x, net.op("Cast", mask, to=onnx.TensorProto.FLOAT)))

    mends(masks.mask_as_arithmetic, model, samples=samples_for(model))


@given(shapes(2, 4), st.integers(-3, 3), st.integers(0, 1))
def test_triangles(sizes, diagonal, upper):
    model = one("Trilu", sizes, np.int64(diagonal), opset=14, upper=upper)

    mends(masks.triangle_as_mask, model, samples=samples_for(model))


def guarded(test, branch):
    net = ModelBuilder()
    x, other = net.input([4]), net.input([4])
    return net.finish(net.op("Where", test(net, x, other), net.op(branch, x), 0.0))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (guarded(lambda net, x, _: net.op("Greater", x, 0.0), "Log"), "drops may be NaN"),
        (guarded(lambda net, x, y: net.op("Greater", x, y), "Tanh"), "two infinities"),
        (
            guarded(lambda net, x, _: net.op("Less", net.op("Sqrt", x), 1.0), "Tanh"),
            "compares may be NaN",
        ),
        (one("Where", ((2,), bool), ((2,), np.uint8), np.uint8(1)), "neither floats nor"),
    ],
)
def test_masks_that_arithmetic_would_get_wrong(model, reason):
    leaves(masks.select_by_computed_mask, model, reason)


def test_logic_that_the_target_has_is_kept():
    net = ModelBuilder()
    mask = net.op("Greater", net.input([3]), 0.0)

    leaves(masks.mask_as_arithmetic, net.finish(net.op("Cast", mask, to=1)), target="bm1684")
