"""Preconditions that only odd models fail: empty tensors, rare types, old opsets, broken nodes."""

from dataclasses import replace

import numpy as np
import pytest
from text_models import model

import npuopt
from npuopt import rule
from npuopt.irgraph.query import dtype, operand
from npuopt.irgraph.steps import require_free_rounding
from npuopt.passes.catalog import PASSES
from npuopt.passes.decompose.pool_chains import pool_within_map
from npuopt.passes.limits.tensors import no_float16
from npuopt.testing import assert_declines
from npuopt.verify.runtime import CannotRun

RULES = {each.name: each for group in PASSES for each in group.rules}
ANY_CHIP = npuopt.Target(name="takes anything")
TARGETS = {
    "fold_constants": ANY_CHIP,
    "widen_float16": ANY_CHIP.derive("wide", add=[no_float16.at(source="a test")]),
    "chain_pools": ANY_CHIP.derive("narrow", add=[pool_within_map.at(source="a test")]),
}
WEIGHTS = {
    "mask": np.array([True, False]),
    "inf": np.float32([np.inf, 1]),
    "half": np.float16(1),
    "zero": np.array([0]),
    "one": np.array([1]),
    "nine": np.array([9]),
    "none": np.array([0, 2]),
    "huge": 1 << 29,
    "large": 1 << 19,
    "many": np.array([1 << 15]),
    "trips": 2,
    "first": 0,
    "yes": True,
    "c": (2,),
    "w": (1, 2, 2),
    "pair": np.array([[0], [1]]),
    "twice": [1.0, 1.0, 2.0, 2.0],
    "shrunk": [1.0, 1.0, 0.1, 0.1],
    "roi": [0.0, 0.5],
    "two": [2.0],
    "sizes": np.array([4, 4]),
    "empty": np.zeros(0, np.float32),
    "scale": np.float32(0.5),
}
BRANCHES = """If(on) <then_branch = a () => (float16[2] p) { p = Neg(x) },
    else_branch = b () => (float16[2] q) { q = Abs(x) }>"""
BROKEN_LOOP = """y = Loop(trips, yes, x) <body = b(int64 i, bool on, float[2] a) =>
    (bool go, float[2] e) { go = Gather(mask, nine) e = Neg(a) }>"""
OLD_SCAN = """y = Scan("", x) <num_scan_inputs=1, body = b(float[2] a) => (float[2] e) {
    e = Neg(a) }>"""
CUSTOM_BLOCK = "y = acme.Block(x) <body = b(float[2] a) => (float[2] e) { e = Softmax(a) }>"
CROP = 'Resize<coordinate_transformation_mode="tf_crop_and_resize", axes=[3]>(x, roi, two)'
MAP = "float[1,1,4,4] x"

# The rule, the model's inputs, its nodes, its opset, and a part of the reason.
# fmt: off
MISSES = [
    ("expand_definition", "float[4] x", "k = NonZero(x) t = Cast<to=1>(k)"
     " y = LayerNormalization(t, two)", 17, "not fixed"),
    ("expand_definition", "float[2] x", "y = SequenceMap(x)", 18, "does not define"),
    ("mask_as_arithmetic", "float16[2] x", "g = Less(x, half) y = Cast<to=1>(g)", 13, "float32"),
    ("mask_as_arithmetic", "uint64[2] x, uint64[2] z", "g = Less(x, z) y = Cast<to=1>(g)", 13,
     "unsigned"),
    ("select_by_constant_mask", "uint8[2] x", "y = Where(mask, x, x)", 16, "neither floats"),
    ("select_by_constant_mask", "float[2] x", "y = Where(mask, c, inf)", 16, "constants alone"),
    ("triangle_as_mask", "float[0,2] x", "y = Trilu(x)", 14, "empty"),
    ("route_by_constant_indices", "float[2] x", "y = GatherElements(x, nine)", 13, "evaluated"),
    ("route_by_constant_indices", "float[2] x", 'y = ScatterND<reduction="add">(x, pair, x)', 16,
     "accumulates"),
    ("expand_batch_as_concat", "float[1,2] x", "y = Expand(x, none)", 13, "empty"),
    ("flatten_for_norm", "float[1,2,2,2,2] x",
     "y, y1, y2 = BatchNormalization<training_mode=1>(x, c, c, c, c)", 15, "statistics"),
    ("chain_pools", "float[1,1,4,1] x", "y = MaxPool<kernel_shape=[1,3], pads=[0,2,0,2]>(x)", 13,
     "one element wide"),
    ("unroll_recurrence", "float[0,1,2] x", "y = RNN<hidden_size=2>(x, w, w)", 14, "empty"),
    ("resize_by_weights", "float[1,1,9000,2] x",
     'y = Resize<axes=[2,3], keep_aspect_ratio_policy="not_smaller">(x, "", "", sizes)', 18,
     "too large"),
    ("resize_by_weights", MAP, 'y = Resize(x, "", shrunk)', 13, "empty"),
    ("resize_by_weights", MAP, 'y = Resize<mode="sinc">(x, "", twice)', 13, "evaluated"),
    ("resize_by_weights", "float[1,1,0,4] x", 'y = Resize(x, "", twice)', 13, "input is empty"),
    ("fold_constants", "float[2] x", "y = Range(first, huge, trips)", 13, "swell"),
    ("fold_constants", "float[2] x", "y = Range(first, large, trips)", 13, "swell"),
    ("gather_by_matmul", "int64[2] x", "g = Gather(x, zero) m = Mul(g, nine) y = Add(m, m)", 13,
     "gathers integers"),
    ("fold_constants", "float[2] x", "y = Tile(c, many)", 13, "swell"),
    ("unroll_loop", "float[2] x", BROKEN_LOOP, 13, "cannot be evaluated"),
    ("unroll_scan", "float[1,3,2] x", OLD_SCAN, 8, "opset 8"),
    ("settle_ceil_mode", "float[1,1,4,5] x",
     "y, y1 = MaxPool<kernel_shape=[1,2], strides=[2,2], ceil_mode=1>(x)", 13, "indices"),
    ("widen_float16", "float16[2] x, bool on", f"y = {BRANCHES}", 13, "subgraph"),
    ("widen_float16", "float16[2] x", "y = SequenceConstruct(x)", 13, "sequence"),
    ("widen_float16", "float[2,2] x", "y = EyeLike<dtype=10>(x)", 13, "its own values"),
    ("edit_sequence", "float[2] x", "s = SequenceConstruct(x) y = SequenceErase(s)", 13, "empty"),
    ("read_sequence", "float[2] x", "s = SequenceEmpty() y = ConcatFromSequence<axis=0>(s)", 13,
     "empty"),
]
# The same, and the opset that is to be written.
UNSPELLABLE = [
    (MAP, "y = Resize(x, empty, twice)", 11, 10, "one coordinate mode"),
    (MAP, 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, empty, twice)',
     11, 13, "was removed"),
    (MAP, f"y = {CROP}", 18, 17, "crops some"),
    (MAP, "y, y1 = Dropout(x)", 10, 13, "not defined in inference"),
    ("int8[2] x", "y = DequantizeLinear<output_dtype=10>(x, scale)", 23, 17, "another type"),
    ("float[2] x", CUSTOM_BLOCK, 13, 11, "custom operator"),
    ("float[1,3,2] x", OLD_SCAN, 8, 11, "inputs changed"),
    ("float[1,2] x", "y, y1, y2, y3, y4 = BatchNormalization(x, c, c, c, c)", 9, 14, "fewer"),
]
# fmt: on


def built(inputs, body, opset):
    """The outputs' types are left open, since inference refuses some of these models."""
    names = [
        name
        for name in ("y", "y1", "y2", "y3", "y4")
        if f"{name}," in body + "," or f"{name} =" in body
    ]
    return model(inputs, body, opset, ", ".join(names), **WEIGHTS)


@pytest.mark.parametrize(("name", "inputs", "body", "opset", "reason"), MISSES)
def test_the_rule_says_why_it_declines(name, inputs, body, opset, reason):
    tried_everywhere = replace(RULES[name], mends=())
    target = TARGETS.get(name, "rk1808")
    assert_declines(tried_everywhere, built(inputs, body, opset), reason, target=target)


@pytest.mark.parametrize(("inputs", "body", "opset", "wanted", "reason"), UNSPELLABLE)
def test_a_node_that_another_opset_cannot_spell(inputs, body, opset, wanted, reason):
    assert_declines(RULES["respell"], built(inputs, body, opset), reason, opset=wanted)


@pytest.mark.parametrize(
    ("body", "build", "reason"),
    [
        ("y = Neg(x)", lambda n, new: new.op("Mish", operand(n)), "opset 13 has no Mish"),
        ("y = Neg(x)", lambda n, new: new.op("Abs", operand(n), axis=1), "has no axis"),
        ("y = Neg(x)", lambda n, new: new.like(n, axis=1), "no attribute axis"),
        ("y = Neg(x)", lambda n, new: new.reshape(operand(n), [0, 2]), "empty"),
        ("y = Neg(x)", lambda n, new: operand(n, 1), "missing"),
        ("y = acme.Odd(x)", lambda n, new: dtype(n.outputs[0]), "type of y"),
        ("y = Shape(x)", lambda n, new: require_free_rounding(n.outputs[0]), "integers"),
        ("y = Conv(x, c)", lambda n, new: npuopt.Conv.of(n), "no kernel"),
        ("y, y1 = Split(x)", lambda n, new: operand(n), "y1 is also read"),
    ],
)
def test_a_helper_declines_for_the_rule_that_asks(body, build, reason):
    assert_declines(rule()(build), built("float[2] x", body, 13), reason)


def test_a_faulty_built_in_rule_costs_only_its_own_rewrite(monkeypatch):
    def broken(node):
        raise KeyError("perm")

    monkeypatch.setattr("npuopt.passes.simplify.layout.permutation", broken)
    before = model("float[2,3] x", "t = Transpose(x) y = Transpose(t)")

    report = npuopt.optimize(before, ANY_CHIP).report

    assert report.exit_code == 0
    assert any("a fault in npuopt (KeyError" in note for note in report.notes)


def test_an_average_that_no_runtime_runs_is_left(monkeypatch):
    def refuses(*arguments):
        raise CannotRun("no kernel")

    monkeypatch.setattr("npuopt.passes.decompose.pools.interpret", refuses)
    before = model(MAP, "y = AveragePool<kernel_shape=[2,2], dilations=[2,2]>(x)", 19)

    assert_declines(RULES["average_as_conv"], before, "cannot be evaluated", target="rk1808")
