"""Selecting Convs on a chip that stops unsigned results at 127."""

import numpy as np
import pytest
from compiler_graphs import normal
from hypothesis import given, settings
from hypothesis import strategies as st
from text_models import model

import npuopt
from npuopt.passes.board.unsigned import keep_selection_whole
from npuopt.targets import get_target
from npuopt.testing import assert_declines, assert_rewrites, op_types

BM1684 = get_target("bm1684")
RECTIFIED = "r = Relu(x) t = Sigmoid(x) j = Concat<axis=2>(r, t) y = Conv(j, s)"
READ = "p = Conv(x, s) q = Reshape(p, rows) y = Conv(q, w)"


def selecting(body, order=(2, 0)):
    picks = np.eye(4, dtype=np.float32)[list(order)][:, :, None, None]
    return model("float[1,4,4,4] x", body, s=picks, w=normal(3, 2, 1, 1), rows=[1, 2, 2, 8])


@settings(max_examples=3)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=2))
def test_a_selection_gets_a_relu_or_another_sign(order):
    result = assert_rewrites(keep_selection_whole, selecting(RECTIFIED, order), target=BM1684)
    assert op_types(result.model)[-2:] == ["Conv", "Relu"]

    result = assert_rewrites(keep_selection_whole, selecting(READ, order), target=BM1684)
    assert_declines(keep_selection_whole, result.model, target=BM1684)


@pytest.mark.parametrize("body", [RECTIFIED, READ])
def test_a_whole_run_checks_the_rewrite_and_keeps_it(body):
    rewrites = npuopt.optimize(selecting(body), "bm1684").report.rewrites

    assert [x.kept for x in rewrites if x.rule == keep_selection_whole.name] == [True]


@pytest.mark.parametrize(
    ("body", "chip"),
    [
        (RECTIFIED, "bm1684x"),
        ("y = Conv(x, s)", "bm1684"),
        ("r = Relu(x) p = Conv(r, s) y = Relu(p)", "bm1684"),
    ],
)
def test_other_convs_stay(body, chip):
    assert_declines(keep_selection_whole, selecting(body), target=get_target(chip))
