import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from legalizing import count, leaves, mends, one

from npuopt.passes.decompose.guards import (
    drop_needless_nan_test,
    unmask_empty_rows,
    zero_empty_rows,
)
from npuopt.passes.speed.pools import maximum_to_pool
from npuopt.testing import ModelBuilder, builders

LOWEST = float(np.finfo(np.float32).min)


def attention(net, fill, test="IsNaN", masks=1, axis=-1, scores="Tanh", limit=-np.inf):
    """As PyTorch exports it. The first row is all masked."""
    allowed = (net.random.random((4, 4)) < 0.6) & (np.arange(4) > 0)[:, None]
    mask, x = np.where(allowed, 0, fill).astype(np.float32), net.op(scores, net.input([2, 4, 4]))
    mask = net.op("Add", net.op("Tanh", net.input([4, 4])), mask)
    for _ in range(masks):
        x = net.op("Add", x, mask)
    weights = net.op("Softmax", x, axis=axis)
    if test == "IsNaN":
        empty = net.op("IsNaN", weights)
    else:
        empty = net.op("Equal", net.reduce("ReduceMax", mask, [-1]), limit)
    return net.finish(net.op("Where", empty, 0.0, weights))


@given(builders([13, 20]), st.sampled_from([-1e4, LOWEST]), st.sampled_from(["rk1808", "rk3588"]))
def test_a_finite_mask_needs_no_guard(net, fill, chip):
    assert count(mends(drop_needless_nan_test, attention(net, fill), chip), "Where") == 0


@given(
    builders([13, 20]), st.sampled_from(["IsNaN", "Equal"]), st.sampled_from(["rk1808", "bm1684"])
)
def test_rows_that_are_all_masked_give_zeros(net, test, chip):
    rule = unmask_empty_rows if test == "IsNaN" else zero_empty_rows

    mends(rule, attention(net, -np.inf, test), chip)


@pytest.mark.parametrize(("fill", "masks"), [(-np.inf, 1), (LOWEST, 2)])
def test_a_guard_that_can_fire_is_not_dropped(fill, masks):
    leaves(drop_needless_nan_test, attention(ModelBuilder(), fill, masks=masks), "may be NaN")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"axis": 1}, "last axis"),
        ({"scores": "Log"}, "may be NaN"),
        ({"test": "Equal", "limit": 0.0}, "does not test"),
        ({"test": "Equal", "scores": "Identity"}, "does not test"),
    ],
)
def test_near_misses(settings, reason):
    leaves(zero_empty_rows, attention(ModelBuilder(), -np.inf, **settings), reason)


def test_scores_behind_a_written_rms_norm_hold_no_nan():
    net = ModelBuilder(17)
    x = net.op("MatMul", net.input([4, 8]), net.weight(8, 4))
    size = net.op("Sqrt", net.op("Add", net.reduce("ReduceMean", net.op("Pow", x, 2.0), [1]), 1e-6))
    scores = net.op("Mul", net.op("Mul", x, net.op("Reciprocal", size)), net.op("Cos", x))
    weights = net.op("Softmax", scores, axis=-1)
    model = net.finish(net.op("Where", net.op("IsNaN", weights), 0.0, weights))

    assert count(mends(drop_needless_nan_test, model, "rk3588"), "Where") == 0


def test_a_test_of_the_models_input_is_kept():
    leaves(drop_needless_nan_test, one("IsNaN", (3,)))


def test_a_maximum_that_finds_masked_rows_stays_a_reduction():
    net = ModelBuilder()
    peak = net.reduce("ReduceMax", net.input([1, 1, 4, 4]), [3])

    leaves(maximum_to_pool, net.finish(net.op("Equal", peak, -np.inf)), "a mask", "rk3588")


def test_a_guard_that_the_target_runs_is_kept():
    leaves(zero_empty_rows, attention(ModelBuilder(), -np.inf, "Equal"), target="rk3588")
