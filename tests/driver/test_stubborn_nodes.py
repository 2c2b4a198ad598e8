import numpy as np
from legalizing import one

import npuopt


def test_a_node_that_is_respelled_on_the_way_is_still_named():
    """It cannot reach opset 11, but can move from 21 to 14, which makes a new node of it."""
    model = one("Reshape", (2, 3), ((2,), np.int64), opset=21, allowzero=1)
    model.graph.node[0].name = "stubborn"
    target = npuopt.get_target("rk1808").derive("dynamic", without=["static_shapes"])
    data = [{"x0": np.ones((2, 3)), "x1": np.array([3, 2])}]

    report = npuopt.optimize(model, target, data=data).report

    assert report.after.opset == 14
    assert [(each.node, each.constraint) for each in report.blockers] == [("stubborn", "opset")]


def test_an_empty_tensor_is_not_legal():
    report = npuopt.optimize(one("Relu", (0, 3)), "rk3588").report

    assert [each.constraint for each in report.blockers] == ["no_empty_tensors"]


def test_no_rewrite_leaves_a_model_that_onnxruntime_cannot_load():
    """It has a float64 Gemm, but no float64 Conv."""
    model = one("Gemm", ((2, 3), np.float64), np.ones((3, 4)), np.ones(4))

    report = npuopt.optimize(model, "rk1808").report

    assert report.check.verdict == "verified"
    assert "--float32" in report.blockers[0].advice
    assert npuopt.optimize(model, "rk1808", float32=True).report.exit_code == 0
