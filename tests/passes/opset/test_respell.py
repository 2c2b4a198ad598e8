"""Lowering and raising the opset."""

import itertools
import re

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_models import model, opset_of

import npuopt
from npuopt.frontend.source import Source
from npuopt.irgraph.query import Declined
from npuopt.passes.opset.changes import CHANGED_MEANING
from npuopt.passes.opset.respell import respell
from npuopt.passes.simplify.constants import fold_constants, fold_shape
from npuopt.passes.simplify.noops import settle_ceil_mode
from npuopt.testing import (
    apply,
    assert_rewrites,
    assert_same_interface,
    assert_same_outputs,
    builders,
    networks,
    op_types,
    shapes,
)
from npuopt.verify.runtime import newest_opset

INPUTS = "float[2,4,3,5] x, int64[1] n, int32[2] i, float[1,1,2,2,2] cube"
WEIGHTS = {
    **{"none": np.zeros(0, np.int64), "zero": [0], "one": [1], "two": 2, "last": [-1]},
    **{"half": 0.5, "yes": True, "no": False, "parts": [1, 3], "flat": [2, -1], "c": (4,)},
    **{"pads": [0, 0, 1, 0, 0, 0, 2, 1], "up": [1, 1, 2, 1.5], "down": [1, 1, 0.7, 0.5]},
    **{"mixed": [1, 1, 2, 0.5], "hw": [7, 9], "big": [6, 99], "sizes": [2, 4, 5, 4]},
    **{"k": (4, 3, 5), "grid": (2, 2, 2, 2), "boxes": [[0.5, 0.2, 3, 2]], "q0": np.int8(3)},
    **{"where": np.zeros((2, 4, 1, 5), np.int64), "new": (2, 4, 1, 5), "w": (1, 8, 5)},
    **{"r": (1, 8, 2), "steps": [6, 4, 5], "signal": [2, 12, 5, 1], "grid3": (1, 1, 1, 1, 3)},
}
ASPECT = 'y = Resize<axes=[2,3], mode="linear", keep_aspect_ratio_policy="not_larger">'
BRANCHES = """y = If(yes) <
    then_branch = a () => (float[2,4,3,5] p) { p = Softmax<axis=1>(x) },
    else_branch = b () => (float[2,4,3,5] p) { s = ReduceSum(x, one)  p = Add(s, x) }>"""

# The model's opset, the opsets to move it to, and the model.
MOVES = [
    (7, [11, 12], "y = Upsample<scales=[1.0,1.0,2.0,3.0]>(x)"),
    (7, [11, 17], 'y = Upsample<mode="linear", scales=[1.0,1.0,2.0,1.5]>(x)'),
    (9, [11, 17], "y = Upsample(x, up)"),
    (10, [11, 17], "y = Resize(x, up) y1 = Resize(x, down)"),
    (10, [11, 17], "y = Resize(x, mixed)"),
    (10, [11, 17], 'y = Resize<mode="linear">(x, mixed)'),
    (13, [11, 12], 'y = Resize<mode="linear">(x, , , sizes) y1 = Resize(x, , down)'),
    (18, [11, 17], 'y = Resize<axes=[3,2], mode="linear", antialias=1>(x, , , hw)'),
    (18, [11, 17], f"{ASPECT}(x, , , big)"),
    (7, [11, 13], "y = Clip<min=0.0>(x) y1 = Clip<min=-1.0, max=6.0>(x)"),
    (13, [11, 12], "y = Clip(x, , half)"),
    (7, [11, 18], "y = Pad<pads=[0,0,1,0,0,0,2,1], value=1.5>(x)"),
    (19, [11, 17], "y = Pad(x, parts, half, last)"),
    (9, [11, 13], "y = Slice<starts=[1], ends=[-1], axes=[3]>(x)"),
    (9, [11, 12], "y, y1 = TopK<k=2, axis=1>(x)"),
    (9, [11, 16], "y = Scatter<axis=2>(x, where, new)"),
    (7, [11, 17], "y = BatchNormalization<spatial=1>(x, c, c, c, c)"),
    (7, [11, 17], "y = BatchNormalization<spatial=0>(x, k, k, k, k)"),
    (15, [11, 12], "y = BatchNormalization<training_mode=0>(x, c, c, c, c)"),
    (7, [12], "y, unused = Dropout<ratio=0.3>(x)"),
    (13, [11], "y, y1 = Dropout(x, half, no)"),
    (11, [13, 18], "y, y1 = Split<axis=1>(x) y2, y3 = Split<axis=1, split=[1,3]>(x)"),
    (13, [11, 18], "y, y1 = Split<axis=1>(x, parts)"),
    (18, [11, 13], "y, y1, y2 = Split<axis=-1, num_outputs=3>(x)"),
    (13, [11], "t = Unsqueeze(x, last) y = Squeeze(t) y1 = Squeeze(t, last)"),
    (11, [13], "t = Unsqueeze<axes=[-1,0]>(x) y = Squeeze<axes=[0]>(t)"),
    (21, [11, 13], "y = Reshape<allowzero=1>(x, flat)"),
    (18, [11, 17], "y = ReduceMax(x, none) y1 = ReduceMean<keepdims=0>(x)"),
    (18, [11, 17], "y = ReduceSum<noop_with_empty_axes=1>(x, none)"),
    pytest.param(
        18,
        [11, 17],
        "y = ReduceSumSquare<noop_with_empty_axes=1>(x)",
        marks=pytest.mark.skipif(newest_opset() < 24, reason="onnxruntime 1.23 cannot run it"),
    ),
    (18, [11, 17], "y = ReduceMin<noop_with_empty_axes=1>(x, last)"),
    (11, [13, 18], "y = ReduceSum<axes=[1,-1]>(x) y1 = ReduceL2(x)"),
    (19, [11, 17], "y = AveragePool<kernel_shape=[2,2], dilations=[1,1], ceil_mode=1>(x)"),
    (13, [9], "t = Flatten(x) y = Gemm<transB=1>(t, t)"),
    (15, [11], "y = Pow(x, two)"),
    (21, [11, 17], "y = Cast<to=6, saturate=0>(x)"),
    (21, [11, 17], "q = QuantizeLinear<axis=0>(x, half, q0) y = DequantizeLinear(q, half, q0)"),
    (21, [13, 17], "q = QuantizeLinear<output_dtype=3>(x, c) y = DequantizeLinear(q, c)"),
    (20, [16, 17], 'y = GridSample<mode="cubic">(x, grid) y1 = GridSample(x, grid)'),
    (16, [20], "y = GridSample(x, grid)"),
    (10, [16], "y = RoiAlign(x, boxes, zero)"),
    (16, [11], 'y = RoiAlign<coordinate_transformation_mode="output_half_pixel">(x, boxes, zero)'),
    (20, [17], "t = Reshape(x, signal) y = DFT(t)"),
    (17, [20], "t = Reshape(x, signal) y = DFT(t)"),
    (14, [11], 't = Reshape(x, steps) "", y = LSTM<hidden_size=2, layout=0>(t, w, r)'),
    (17, [11, 12], BRANCHES),
]
# The model's opset, the lowest that holds it, the model, and why opset 11 does not.
STUBBORN = [
    (21, 14, "y = Trilu(x)", "has no Trilu"),
    (17, 14, "y = Relu(i)", "does not take tensor(int32)"),
    (17, 13, "y = ReduceSum(x, n)", "computed"),
    (17, 14, "y = Reshape<allowzero=1>(x, n)", "no allowzero"),
    (21, 19, 'y = Pad<mode="wrap">(x, pads)', "needs opset 19"),
    (21, 19, "y = AveragePool<kernel_shape=[2,2], dilations=[2,2]>(x)", "no dilations"),
    (17, 12, "y = ArgMax<select_last_index=1>(x)", "no select_last_index"),
    (21, 18, 'y = ScatterElements<axis=2, reduction="max">(x, where, new)', "needs opset 18"),
    (19, 18, 'y = Resize<mode="linear", antialias=1>(x, , down)', "no antialias"),
    (19, 18, f"{ASPECT}(x, , , hw)", "aspect ratio"),
    (21, 19, 'y = Resize<coordinate_transformation_mode="half_pixel_symmetric">(x, , up)', "newer"),
    (17, 13, "y = QuantizeLinear(x, c)", "per-channel"),
    (17, 16, "y = RoiAlign(x, boxes, zero)", "half_pixel"),
    (22, 20, "y = GridSample(cube, grid3)", "2-D sampling"),
    (21, 21, "y = GroupNormalization<num_groups=2>(x, c, c)", "changed meaning"),
    (17, 14, BRANCHES.replace("Softmax<axis=1>", "Trilu"), "inside it"),
]


def moved(before, opset, rules=()):
    after = apply(rules, before, opset=opset, verify=False).model
    assert_same_interface(before, after)
    assert_same_outputs(before, after)
    return after


@pytest.mark.parametrize(("own", "opsets", "body"), MOVES)
def test_an_operator_that_changed_moves(own, opsets, body):
    before = model(INPUTS, body, own, **WEIGHTS)
    assert [opset_of(moved(before, opset)) for opset in opsets] == opsets


@pytest.mark.parametrize(("own", "lowest", "body", "reason"), STUBBORN)
def test_a_stubborn_node_holds_the_model_at_the_lowest_opset_that_has_it(own, lowest, body, reason):
    outputs = "float[?,?,?,?] y" if ", n)" in body or "GroupNorm" in body else None
    before = model(INPUTS, body, own, outputs, **WEIGHTS)
    node = Source(before).load().graph[-1]
    with pytest.raises(Declined, match=re.escape(reason)):
        respell.propose(node, npuopt.Builder(11, npuopt.Target(name="any")))
    after = apply([], before, opset=11).model
    assert opset_of(after) == lowest
    onnx.checker.check_model(after)


@given(
    builders([7, 11, 12, 13, 21]),
    shapes(2, 4),
    st.sampled_from(["Softmax", "LogSoftmax", "Hardmax"]),
    st.data(),
)
def test_softmax_keeps_its_meaning_across_opset_13(net, sizes, op_type, data):
    axis = data.draw(st.none() | st.integers(-len(sizes) * (net.opset > 7), len(sizes) - 1))
    before, opset = (
        net.finish(net.op(op_type, net.input(sizes), axis=axis)),
        17 if net.opset < 13 else 11,
    )
    assert opset_of(assert_rewrites(respell, before, opset=opset).model) == opset


@given(networks(8, opsets=[11, 12]), st.integers(13, newest_opset()))
def test_a_network_goes_up_to_any_opset_and_comes_down_again(before, opset):
    raised = moved(before, opset, [fold_shape, fold_constants, settle_ceil_mode])
    assert opset_of(raised) == opset
    assert opset_of(moved(raised, opset_of(before))) == opset_of(before)


def test_every_default_that_the_standard_changed_is_looked_after():
    schemas = [each for each in onnx.defs.get_all_schemas_with_history() if not each.domain]
    schemas.sort(key=lambda each: (each.name, each.since_version))
    changed = {
        new.name
        for old, new in itertools.pairwise(schemas)
        for name in old.attributes.keys() & new.attributes.keys()
        if old.name == new.name
        and 7 < new.since_version <= newest_opset()
        and old.attributes[name].default_value != new.attributes[name].default_value
    }
    assert "Softmax" in changed
    assert changed <= CHANGED_MEANING.keys()


def test_the_stubborn_node_is_named_and_the_rest_stays_right():
    before = model(
        INPUTS, "s = Softmax<axis=1>(x) [mine] y = ReduceSum(s, n)", 21, "float[?,?,?,?] y"
    )
    result = npuopt.optimize(before, "rk1808")
    assert (opset_of(result.model), result.report.exit_code) == (13, 1)
    assert result.report.check.verdict == "verified"
    assert {problem.node for problem in result.report.blockers} == {"mine"}
    assert "opset 13" in result.report.blockers[0].reason


def test_local_functions_are_inlined_with_their_attributes():
    before = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "local": 1]>
        g (float[2,3,4] x) => (float[2,3,4] y) { t = local.Twice<a=1>(x)  y = local.Twice<a=0>(t) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice <a> (x) => (y) { t = local.Once<axis: int = @a>(x)  y = Add(t, t) }
        <domain: "local", opset_import: ["": 18]>
        Once <axis> (x) => (y) { y = Softmax<axis: int = @axis>(x) }""")
    result = npuopt.optimize(before, "rk1808")
    assert (result.report.exit_code, opset_of(result.model), result.model.ir_version) == (0, 11, 6)
    assert op_types(result.model).count("Softmax") == 2
    assert not result.model.functions
    assert_same_outputs(before, result.model)
