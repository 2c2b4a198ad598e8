"""Nodes, inputs and outputs that change nothing, and nodes that repeat another."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_models import model

import npuopt
from npuopt.passes.simplify.duplicates import merge_duplicates
from npuopt.passes.simplify.noops import (
    drop_default_inputs,
    drop_empty_parts,
    drop_identity,
    drop_neutral_operand,
    drop_unused_outputs,
    merge_casts,
    settle_ceil_mode,
)
from npuopt.testing import assert_declines, assert_rewrites, builders, op_types, shapes

IDENTITIES = {
    **dict.fromkeys(["Identity", "Dropout", "Clip", "Relu", "Sum", "Max"], lambda sizes: {}),
    "Cast": lambda sizes: {"to": 1},
    "Concat": lambda sizes: {"axis": 1},
    "Split": lambda sizes: {"split": sizes[:1]},
    "Reshape": lambda sizes: {"shape": [0, -1, *sizes[2:]]},
    "Expand": lambda sizes: {"shape": [1, sizes[-1]]},
    "Tile": lambda sizes: {"repeats": [1] * 4},
    "Transpose": lambda sizes: {"perm": range(4)},
    "Pad": lambda sizes: {"pads": [0] * 8, "mode": "edge"},
    "Slice": lambda sizes: {"starts": [-99], "ends": [99], "axes": [2]},
    "Resize": lambda sizes: {"sizes": sizes, "mode": "linear"},
    "MaxPool": lambda sizes: {"kernel_shape": [1, 1]},
    "Gather": lambda sizes: {"indices": np.arange(-sizes[1], 0), "axis": 1},
    "ReduceMean": lambda sizes: {"axes": [0]},
}


@given(builders(), shapes(3), st.permutations(sorted(IDENTITIES)))
def test_identities_go(net, sizes, order):
    y = net.op("Relu", net.input((1, *sizes)))
    for op_type in sorted(order, key=lambda name: name != "Relu"):
        y = net.op(op_type, y, **IDENTITIES[op_type]((1, *sizes)))
    assert op_types(assert_rewrites(drop_identity, net.finish(y)).model) == ["Relu"]


def test_a_transpose_of_axes_of_size_one_goes():
    before = model("float[2,1,1] x", "t = Transpose<perm=[0,2,1]>(x) y = Neg(t)")
    assert op_types(assert_rewrites(drop_identity, before).model) == ["Neg"]


@given(builders(), shapes(1, 3), st.sampled_from(["Add", "Sub", "Mul", "Div", "Pow"]), st.data())
def test_zeros_and_ones_go(net, sizes, op_type, data):
    neutral = np.full(sizes[data.draw(st.integers(0, 3)) :], op_type not in ("Add", "Sub"))
    pair = net.op("Tanh", net.input(sizes)), neutral.astype(np.float32)
    is_swapped = op_type in ("Add", "Mul") and data.draw(st.booleans())
    before = net.finish(net.op(op_type, *(pair[::-1] if is_swapped else pair)))
    assert op_types(assert_rewrites(drop_neutral_operand, before).model) == ["Tanh"]


@given(builders(), st.permutations([0, 0, 2, 3]), st.sampled_from([1, -1]))
def test_empty_parts_go(net, widths, axis):
    before = net.finish(net.op("Concat", *(net.input([2, n]) for n in widths), axis=axis))
    (concat,) = assert_rewrites(drop_empty_parts, before).model.graph.node
    assert len(concat.input) == 2


@given(builders([17, 21]), shapes(4, min_size=2), st.booleans())
def test_unread_outputs_go(net, sizes, pools):
    x = net.input(sizes)
    if pools:
        y = net.multi("MaxPool", 2, x, kernel_shape=[2, 2], storage_order=1)[0]
    else:
        y = net.multi("LayerNormalization", 3, x, net.weight(sizes[-1]))[0]
    (node,) = assert_rewrites(drop_unused_outputs, net.finish(y)).model.graph.node
    assert len(node.output) == 1


@given(builders(), shapes(3))
def test_full_lengths_and_zero_peepholes_go(net, sizes):
    steps, batch, features = sizes
    weights = net.weight(1, 8, features), net.weight(1, 8, 2)
    lengths, peepholes = np.full(batch, steps, np.int32), np.zeros((1, 6), np.float32)
    y = net.op(
        "LSTM", net.input(sizes), *weights, sequence_lens=lengths, P=peepholes, hidden_size=2
    )
    (lstm,) = assert_rewrites(drop_default_inputs, net.finish(y)).model.graph.node
    assert len(lstm.input) == 3


@given(builders([19]), st.sampled_from(["constant", "edge", "wrap"]), st.permutations([0, -1, 1]))
def test_a_pads_axes_go(net, mode, axes):
    y = net.op("Pad", net.input([3, 3, 3]), [1, 0, 2, 1], 1.5, axes[:2], mode=mode)
    after = assert_rewrites(drop_default_inputs, net.finish(y), opset=11).model
    assert len(after.graph.node[0].input) == 3
    assert after.opset_import[0].version == (19 if mode == "wrap" else 11)


@given(builders([17, 22]), st.sampled_from(["MaxPool", "AveragePool"]), st.data())
def test_a_pool_states_the_size_that_runtimes_give_it(net, op_type, data):
    # Size, kernel, stride and padding. On the first axis the last window would start past the data.
    first = data.draw(st.sampled_from([(2, 1, 2, 0), (2, 3, 3, 1), (5, 2, 2, 1), (6, 2, 3, 0)]))
    sizes, kernel, strides, pads = zip(first, data.draw(st.sampled_from([(5, 2, 2, 0), first])))
    counts = data.draw(st.integers(0, 1)) if op_type == "AveragePool" else None
    window = {"kernel_shape": kernel, "strides": strides, "pads": pads * 2}
    y = net.op(op_type, net.input([1, 2, *sizes]), **window, ceil_mode=1, count_include_pad=counts)
    after = assert_rewrites(settle_ceil_mode, net.finish(y), opset=17).model
    onnx.checker.check_model(after, full_check=True)


WIDENINGS = [("FLOAT", "DOUBLE"), ("FLOAT16", "FLOAT"), ("BOOL", "INT64"), ("INT8", "INT32")]


@given(builders(), st.sampled_from([*WIDENINGS, ("UINT8", "INT64"), ("UINT8", "FLOAT")]), st.data())
def test_a_cast_that_loses_nothing_is_skipped(net, kinds, data):
    source, middle = (ir.DataType[name] for name in kinds)
    last = data.draw(st.sampled_from([ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.BOOL]))
    y = net.op("Cast", net.op("Cast", net.input([9], source.numpy()), to=middle), to=last)
    assert len(assert_rewrites(merge_casts, net.finish(y)).model.graph.node) == 1


@given(builders(), shapes(1, 3), st.integers(2, 4), st.booleans())
def test_a_value_is_computed_once(net, sizes, copies, are_outputs):
    x, weight = net.input(sizes), net.weight(sizes[-1])
    twins = [net.op("Elu", net.op("Mul", x, weight.copy()), alpha=0.5) for _ in range(copies)]
    before = net.finish(*twins) if are_outputs else net.finish(net.op("Sum", *twins))
    after = op_types(assert_rewrites(merge_duplicates, before).model)
    assert after.count("Mul") == after.count("Elu") == 1


def test_copies_that_the_target_needs_stay_apart():
    @npuopt.constraint("Tanh")
    def own_input(node):
        return None if npuopt.used_once(node.inputs[0]) else "its input is shared"

    chip = npuopt.Target(name="chip", limits=(own_input.at(source="assumed"),))
    before = model("float[3] x", "a = Neg(x) b = Neg(x) y = Tanh(a) y1 = Relu(b)")
    assert_declines(merge_duplicates, before, "a copy of its own", target=chip)
    assert_rewrites(merge_duplicates, before)


NEAR_MISSES = {
    drop_identity: [
        "y = Identity(x)",
        "t = Dropout(x, half, yes) y = Neg(t)",
        "t, y1 = Dropout(x) y = Neg(t)",
        "t = Cast<to=6>(x) y = Neg(t)",
        "t = Clip(x, , half) y = Neg(t)",
        "t = Clip(x, v) y = Neg(t)",
        "t = Transpose<perm=[0,1,3,2]>(x) y = Neg(t)",
        "t = Pad(x, shift) y = Neg(t)",
        "t = Slice(x, last, far, last, last) y = Neg(t)",
        't = Resize<mode="linear">(x, , scales) y = Neg(t)',
        "t = Gather<axis=3>(x, swap) y = Neg(t)",
        "t = Max(x, half) y = Neg(t)",
        "t = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x) y = Neg(t)",
        "t, y1 = MaxPool<kernel_shape=[1,1]>(x) y = Neg(t)",
    ],
    drop_neutral_operand: [
        "y = Sub(zero, x)",
        "y = Div(one, x)",
        "y = Pow(one, x)",
        "y = Mul(x, zero)",
        "y = Add(v, zeros)",
        "y = Mul(x, nearly)",
    ],
    drop_empty_parts: ["y = Concat<axis=0>(x, x)"],
    drop_unused_outputs: ["y, y1 = MaxPool<kernel_shape=[2,2]>(x)"],
    drop_default_inputs: [
        "y = Pad(x, shift)",
        "y = LSTM<hidden_size=1>(s, w, w, , short)",
        "y = LSTM<hidden_size=1>(s, w, w, , , , , holes)",
    ],
    settle_ceil_mode: [
        "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)",
        "y = MaxPool<kernel_shape=[1,1], strides=[3,3]>(x)",
    ],
    merge_casts: [
        "t = Cast<to=10>(x) y = Cast<to=1>(t)",
        "t = Cast<to=7>(x) y = Cast<to=1>(t)",
        "t = Cast<to=11>(n) y = Cast<to=7>(t)",
        "t = Cast<to=1>(n) y = Cast<to=7>(t)",
    ],
    merge_duplicates: [
        "y = Elu<alpha=0.5>(x) y1 = Elu(x)",
        "y = Mul(x, half) y1 = Mul(x, one)",
        "y = Sub(x, v) y1 = Sub(v, x)",
        "y = RandomNormalLike(x) y1 = RandomNormalLike(x)",
        "y = QuantizeLinear(x, half) y1 = QuantizeLinear(x, half)",
    ],
}
WEIGHTS = {
    **{"zero": 0.0, "half": 0.5, "one": 1.0, "yes": True, "zeros": [0.0] * 3},
    **{"nearly": [1, 1, 1.001], "shift": [0, 0, 0, 1, 0, 0, 0, -1], "scales": [1, 1, 1.2, 1.2]},
    **{"last": [-1], "far": [-99], "swap": [0, 2, 1], "w": (1, 4, 1), "holes": (1, 3)},
    "short": np.int32([1]),
}


@pytest.mark.parametrize(
    ("rule", "body"), [(rule, body) for rule, cases in NEAR_MISSES.items() for body in cases]
)
def test_near_miss(rule, body):
    inputs = "float[1,2,3,3] x, float v, int64[2] n, float[2,1,1] s"
    assert_declines(rule, model(inputs, body, **WEIGHTS))
