"""Shape arithmetic and constants."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_models import model

import npuopt
from npuopt.passes.simplify.constants import (
    drop_broadcast,
    fold_constants,
    fold_refused_repeats,
    fold_shape,
)
from npuopt.testing import assert_declines, assert_rewrites, builders, op_types, shapes

BOUNDS = st.none() | st.integers(-6, 6)


@given(builders([15, 21]), shapes(0, 4), BOUNDS, BOUNDS)
def test_shape_and_size_become_numbers(net, sizes, start, end):
    x = net.input(sizes)
    before = net.finish(net.op("Shape", x, start=start, end=end), net.op("Size", x))
    assert op_types(assert_rewrites(fold_shape, before).model) == ["Identity", "Identity"]


@given(builders(), shapes(2, 4), st.data())
def test_shape_arithmetic_leaves_one_reshape(net, sizes, data):
    x = net.input(sizes)
    size = net.op("Gather", net.op("Shape", x), np.array(data.draw(st.integers(-2, 1))))
    size = net.op("Div", net.op("Mul", size, 3), 3)
    target = net.op("Concat", net.op("Unsqueeze", size, axes=[0]), np.array([-1]), axis=0)
    before = net.finish(net.op("Flatten", net.op("Reshape", x, target)))
    after = assert_rewrites([fold_constants, fold_shape], before).model
    assert op_types(after) == ["Reshape", "Flatten"]


@given(builders(), shapes(1, 3), st.lists(st.sampled_from(["Exp", "Transpose", "Neg"]), min_size=1))
def test_arithmetic_on_weights_is_done_once(net, sizes, steps):
    weight = net.constant(net.weight(*sizes))
    for op_type in steps[:3]:
        weight = net.op(op_type, weight)
    before = net.finish(net.op("Mul", net.input([1]), weight))
    assert op_types(assert_rewrites(fold_constants, before).model) == ["Mul"]


@given(builders(), shapes(1, 4), st.sampled_from(["Add", "Div", "Max", "Less"]), st.data())
def test_an_operator_broadcasts_by_itself(net, sizes, op_type, data):
    small = [data.draw(st.sampled_from([1, size])) for size in sizes]
    x, seed = net.input(sizes), net.input(small)
    wide = data.draw(
        st.sampled_from(
            [
                lambda: net.op("Expand", seed, list(sizes)),
                lambda: net.op("Expand", net.positive(*small[1:]), list(sizes)),
                lambda: net.op("Tile", seed, [a // b for a, b in zip(sizes, small)]),
                lambda: net.op("ConstantOfShape", list(sizes), value=np.float32([2])),
            ]
        )
    )()
    before = net.finish(net.op(op_type, *data.draw(st.permutations([x, wide]))))
    assert op_types(assert_rewrites(drop_broadcast, before).model) == [op_type]


@given(builders(), st.integers(20, 30))
def test_a_repeat_that_the_target_refuses_is_stored_as_a_last_resort(net, rows):
    wide = net.op("Expand", net.weight(1, 1000), [rows, 1000])
    before = net.finish(net.op("Concat", net.input([1, 1000]), wide, axis=0))
    assert_declines(fold_constants, before, "swell", target="rk1808")
    assert_declines(fold_refused_repeats, before)
    after = assert_rewrites(fold_refused_repeats, before, target="rk1808").model
    assert op_types(after) == ["Concat"]


@pytest.mark.parametrize("target", ["rk1808", "rk3588", "bm1684"])
@pytest.mark.parametrize(
    "wide",
    [
        "t = Expand(row, sizes)",
        "t = Tile(row, times)",
        "t = ConstantOfShape<value=float[1] {2}>(sizes)",
        "e = Expand(row, sizes) t = Sqrt(e)",
        "e = Expand(row, sizes) t = Transpose(e)",
    ],
)
def test_repeats_do_not_swell_the_file(wide, target):
    weights = {"row": (1, 400), "sizes": [400, 400], "times": [400, 1]}
    result = npuopt.optimize(model("float[400,400] x", f"{wide} y = Mul(x, t)", **weights), target)
    assert result.report.exit_code == 0
    assert result.model.ByteSize() < 4000


@pytest.mark.parametrize(
    ("rule", "body", "reason"),
    [
        (fold_shape, "t = NonZero(x) y = Shape(t)", None),
        (fold_shape, "t = NonZero(x) y = Size(t)", None),
        (fold_constants, "y = RandomNormal<shape=[2], seed=1.0>()", None),
        (fold_constants, "t = RandomUniformLike(w) y = Neg(t)", None),
        (fold_constants, "y = Dropout(w, half, yes)", None),
        (fold_constants, "q = QuantizeLinear(w, half) y = DequantizeLinear(q, half)", None),
        (fold_constants, "y = Expand(w, large)", "swell"),
        (fold_constants, "y = Tile(w, large)", "swell"),
        (fold_constants, "y = Gather(w, large)", "cannot be evaluated"),
        (drop_broadcast, "t = Expand(v, small) y = Add(v, t)", None),
        (drop_broadcast, "t = Tile(w, twice) y = Add(x, t)", None),
        (drop_broadcast, "t = Expand(v, small) y = Div(x, t)", None),
    ],
)
def test_near_miss(rule, body, reason):
    weights = {"w": (1, 2), "large": [20_000, 2], "small": [1, 4], "twice": [1, 2]}
    before = model("float[1,4] x, float[1] v", body, half=0.5, yes=True, **weights)
    assert_declines(rule, before, reason, target="rk1808")
