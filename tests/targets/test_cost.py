"""The chips' models of time."""

from dataclasses import replace

import pytest
from speed_blocks import BLOCKS, block
from text_models import model

from npuopt import get_target
from npuopt.codegen.names import Origins
from npuopt.frontend.source import Source
from npuopt.irgraph.shapes import refresh
from npuopt.targets import BUILT_IN
from npuopt.targets.rockchip.cost.table import Row, row_time
from npuopt.targets.rockchip.toolkit2.log import read_layer_table


def graph_of(proto):
    graph = Source(proto).load().graph
    for node in graph:
        refresh(node)
    return graph


def times(chip, precision, inputs, body, **constants):
    """The time of each node."""
    engine = get_target(chip).engine
    return [engine.node(node, precision) for node in graph_of(model(inputs, body, **constants))]


SILU = "t = Conv<pads=[1,1,1,1], strides=[{0},{0}]>(x, w) s = Sigmoid(t) y = Mul(t, s)"
PLAIN = "y = Conv<pads=[1,1,1,1]>(x, w)"


@pytest.mark.parametrize(
    ("precision", "source", "body", "weight", "measured"),
    [
        ("int8", "1,3,640,640", SILU.format(2), (16, 3, 3, 3), 1822),
        ("int8", "1,16,160,160", SILU.format(1), (16, 16, 3, 3), 442),
        ("int8", "1,32,80,80", SILU.format(1), (32, 32, 3, 3), 122),
        ("int8", "1,256,20,20", SILU.format(1), (64, 256, 3, 3), 76),
        ("int8", "1,32,80,80", "y = Concat<axis=1>(x, x, x, x)", (1,), 130),
        ("int8", "4,16,1,8400", "y = Softmax<axis=1>(x)", (1,), 2050),
        ("fp16", "1,64,128,128", PLAIN, (64, 64, 3, 3), 1463),
    ],
)
def test_rk3588_is_near_what_boards_measured(precision, source, body, weight, measured):
    predicted = sum(times("rk3588", precision, f"float[{source}] x", body, w=weight))
    assert 1 / 1.3 < predicted / measured < 1.3


@pytest.mark.parametrize(
    ("source", "window", "weight", "measured"),
    [
        ("1,40,288,512", "pads=[2,2,2,2]", (40, 40, 5, 5), 25018),
        ("1,40,288,512", "pads=[1,1,1,1], strides=[2,2]", (80, 40, 4, 4), 7874),
        ("1,80,144,256", "pads=[1,1,1,1], strides=[2,2]", (160, 80, 4, 4), 5931),
    ],
)
def test_rk3588_is_near_a_board_that_is_not_in_the_fit(source, window, weight, measured):
    """From github.com/formkk/Img_enhance_demo_rk3588, in FP16."""
    (predicted,) = times(
        "rk3588", "fp16", f"float[{source}] x", f"y = Conv<{window}>(x, w)", w=weight
    )
    assert 1 / 1.3 < predicted / measured < 1.3


def test_a_pad_on_the_cpu_takes_what_a_board_measured():
    pad = Row("Pad", True, 2, ((1, 256, 64, 64),), (1, 256, 66, 66), 0, 2048)
    assert row_time(pad, get_target("rk3588").engine) == pytest.approx(2840, rel=0.1)


def test_a_tables_rows_are_copied_whole():
    rows, numbers = (
        times("rk3588", "fp16", f"int64[{count}] x", "y = Gather(w, x)", w=(100, width))[0]
        for count, width in ((64, 384), (64 * 384, 1))
    )
    assert rows < numbers / 10


@pytest.mark.parametrize(
    ("activation", "low", "high"),
    [("y = Relu(t)", 2.2, 2.4), ("s = Sigmoid(t) y = Mul(t, s)", 1, 1.01)],
)
def test_three_cores_share_a_conv_unless_its_activation_needs_a_table(activation, low, high):
    graph = graph_of(model("float[1,64,40,40] x", f"t = Conv(x, w) {activation}", w=(64, 64, 3, 3)))
    one = get_target("rk3588").engine
    assert low <= one.nodes(graph, "int8") / replace(one, cores=3).nodes(graph, "int8") <= high


def test_a_narrow_int8_map_pays_for_all_lanes():
    narrow, full = (
        sum(times("rk3588", "int8", "float[1,8,80,80] x", SILU.format(1), w=(filters, 8, 3, 3)))
        for filters in (16, 32)
    )
    assert narrow > 0.95 * full


@pytest.mark.parametrize(("more", "is_fused"), [("", True), ("y1 = Neg(t)", False)])
def test_a_relu_is_free_only_as_the_sole_reader_of_a_conv(more, is_fused):
    body = f"t = Conv(x, w) y = Relu(t) {more}"
    relu = times("rk3588", "int8", "float[1,8,8,8] x", body, w=(8, 8, 1, 1))[1]
    assert (relu == 0) == is_fused


@pytest.mark.parametrize(
    ("sizes", "perm", "is_free"),
    [
        ([1, 2, 16, 64], [0, 3, 1, 2], True),  # Heads of whole groups, and then the tokens first.
        ([1, 4, 8, 64], [0, 1, 3, 2], False),  # Heads narrower than a group of INT8 channels.
        ([1, 32, 8, 8], [0, 1, 3, 2], False),  # The pixels change places.
        ([1, 256, 4, 2], [0, 1, 2, 3], False),  # Pixels become channels.
    ],
)
def test_only_moves_that_keep_the_channels_in_their_lanes_are_free(sizes, perm, is_free):
    body = f"t = Conv(x, w) r = Reshape(t, sizes) y = Transpose<perm={perm}>(r)"
    moves = times("rk3588", "int8", "float[1,8,8,8] x", body, w=(32, 8, 1, 1), sizes=sizes)[1:]
    assert (sum(moves) == 0) == is_free


def test_a_softmax_costs_more_where_it_runs_on_the_cpu():
    fast, slow = (
        times(chip, "int8", "float[1,64,40,40] x", "y = Softmax<axis=1>(x)")[0]
        for chip in ("rk3562", "rk3566")
    )
    assert slow > 3 * fast


@pytest.mark.parametrize(("side", "stays_int8"), [(15, True), (16, False)])
def test_bm1684_casts_to_float_for_a_large_average(side, stays_int8):
    inputs, body = f"float[1,64,{side},{side}] x", "t = Conv(x, w) y = GlobalAveragePool(t)"
    pool = {
        precision: times("bm1684", precision, inputs, body, w=(64, 64, 1, 1))[1]
        for precision in ("int8", "fp32")
    }
    assert (pool["int8"] <= pool["fp32"]) == stays_int8


def test_a_node_of_unknown_shape_costs_nothing():
    graph = graph_of(model("float[4] x", "y = NonZero(x)"))
    assert get_target("rk3588").engine.graph(graph, "int8") == 0


@pytest.mark.parametrize("name", BLOCKS)
def test_every_chip_gives_every_block_a_time(name):
    graph = graph_of(block(name)[0])
    for target in BUILT_IN:
        for precision in target.precisions:
            assert 0 < target.engine.graph(graph, precision) < 1e6


TABLE = """Network Layer Information Table
D RKNN: [1] 0  InputOperator  INT8 CPU \\                        (1,32,80,80) 0/0/0  0    Input:x
D RKNN: [1] 1  ConvExSwish INT8 NPU (1,32,80,80),(32,32,3,3),(32) (1,32,80,80) 17717/57600/57600 {0} 209 Conv:a
D RKNN: [1] 2  Reshape INT8 NPU (1,32,80,80),(4) (2,16,1,6400) 0/0/0 {0} 200 Reshape:b
"""  # noqa: E501


@pytest.mark.parametrize("sparsity", ["", "0%"])
def test_a_compiled_layer_takes_as_long_as_its_nodes(sparsity):
    estimate = read_layer_table(TABLE.format(sparsity), Origins())
    nodes = times("rk3588", "int8", "float[1,32,80,80] x", SILU.format(1), w=(32, 32, 3, 3))
    assert estimate.microseconds(get_target("rk3588").engine) == pytest.approx(sum(nodes), 0.01)


def test_a_spelled_out_hard_swish_costs_what_the_operator_does():
    spelled = (
        "t = Conv(x, w) a = Add(t, three) c = Clip(a, zero, six) m = Mul(t, c) y = Div(m, six)"
    )
    constants = {"w": (32, 32, 1, 1), "three": 3.0, "zero": 0.0, "six": 6.0, "opset": 14}
    first, second = (
        sum(times("rk3588", "int8", "float[1,32,40,40] x", body, **constants))
        for body in (spelled, "t = Conv(x, w) y = HardSwish(t)")
    )
    assert first == pytest.approx(second)


@pytest.mark.parametrize(("precision", "is_joined"), [("int8", True), ("fp16", False)])
def test_rknn_joins_groups_that_do_not_fill_16_bytes(precision, is_joined):
    source, body = "float[1,128,14,14] x", "y = Conv<group={}>(x, w)"
    grouped = times("rk3588", precision, source, body.format(16), w=(128, 8, 3, 3))
    dense = times("rk3588", precision, source, body.format(1), w=(128, 128, 3, 3))
    assert (grouped == dense) == is_joined
