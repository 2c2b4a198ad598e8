"""The judges of a simulator's outputs must be able to fail, and must not cry wolf."""

import numpy as np
import pytest
from compiler_graphs import normal

from npuopt.verify.agreement import judge_by_cosine, judge_by_rounding
from npuopt.verify.rounding import to_short

Y = normal(1, 16, 8, 8)


def off_by(error, y=Y):
    return y * (1 + error * np.sign(normal(*y.shape, seed=5)))


def judge(got, want=Y, precision="fp16", rounded=None):
    runs = [[to_short(want, "fp16") if rounded is None else rounded]]
    return judge_by_rounding("y", [want], [got], precision, lambda: iter(runs))


@pytest.mark.parametrize(
    ("precision", "error", "noise", "verdict"),
    [
        ("fp16", 0.001, 0.0003, "agrees"),
        ("fp16", 0.004, 0.0003, "differs"),
        ("fp16", 0.03, 0.02, "agrees"),
        ("fp16", 0.1, 0.02, "differs"),
        ("fp16", 0.5, 0.5, "differs"),
        ("fp32", 1e-5, 0, "agrees"),
        ("fp32", 0.001, 0, "differs"),
        ("fp32", 0.003, 0.002, "agrees"),
        ("fp32", 0.053, 0.1, "not checked"),
        ("fp16", 0.11, 0.1, "not checked"),
    ],
)
def test_the_bound_follows_the_models_own_noise(precision, error, noise, verdict):
    check = judge(off_by(error), precision=precision, rounded=off_by(noise))
    assert check.verdict == verdict
    assert check.error == pytest.approx(error, rel=0.05)
    assert ("--data" in check.detail) == (verdict == "not checked")
    assert verdict != "agrees" or check.bound <= 0.05


def test_what_cannot_be_measured():
    assert judge(Y[:, :, 1:]).verdict == "differs"
    assert judge(np.where(Y > 2, np.nan, Y)).verdict == "differs"
    assert judge(Y, np.full_like(Y, np.nan)).verdict == "not checked"
    assert judge(Y, np.zeros_like(Y)).verdict == "differs"


def test_a_mask_hides_no_error():
    want = np.where(Y > 1, -3.4e38, Y)
    assert judge(np.where(Y > 1, -np.inf, Y), want).verdict == "agrees"
    assert judge(np.where(Y > 1, -3.4e38, off_by(0.01)), want).verdict == "differs"
    assert judge(np.where(Y > 1, 0, Y), want).verdict == "differs"


def boxes_and_scores():
    want = np.abs(normal(1, 24, 100)) * np.where(np.arange(24) < 4, 500, 0.01)[:, None]
    return want, np.where(np.arange(24)[:, None] < 4, want, 0)


def test_large_channels_hide_no_error_in_small_ones():
    want, emptied = boxes_and_scores()
    check = judge(emptied, want)
    assert check.error < check.bound and check.verdict == "differs"
    assert "axis 1" in check.detail
    assert "flattens 20 of its 24 channels" in judge_by_cosine("y", [want], [emptied], 0.9).detail


def test_whole_numbers_may_differ_only_where_rounding_flips_some():
    want = np.arange(100)
    got = np.where(want == 7, 8, want)
    assert judge(got, want, rounded=want).verdict == "differs"
    assert judge(got, want, rounded=np.where(want == 3, 4, want)).verdict == "agrees"
    assert judge_by_cosine("y", [want], [got], 0.9).verdict == "not checked"


def test_cosine_takes_the_worst_sample():
    assert judge_by_cosine("y", [Y, Y], [Y, off_by(0.1)], 0.99).verdict == "agrees"
    assert judge_by_cosine("y", [Y, Y], [Y, off_by(0.2)], 0.99).verdict == "differs"
    assert judge_by_cosine("y", [Y], [Y * 0], 0.5).verdict == "differs"
