"""Dense layers of an unlucky width, loud GRUs, and norms of large maps."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from legalizing import count

from npuopt.passes.decompose.recurrent import split_lstm_batch
from npuopt.passes.faults.gemms import fill_last_lane
from npuopt.passes.faults.recurrent import clip_gate_inputs
from npuopt.passes.faults.rows import normalise_in_other_rows
from npuopt.targets import get_target
from npuopt.testing import ModelBuilder, assert_declines, assert_rewrites, builders

BM1684 = get_target("bm1684").with_limits({"whole_last_lane": 256})
RK3588 = get_target("rk3588").with_limits({"max_aligned_norm_map": 100})


def dense(net, op_type, columns, transposed=False):
    x, weight = net.input((2, 4)), net.weight(*(4, columns)[:: -1 if transposed else 1])
    if op_type == "MatMul":
        return net.finish(net.op(op_type, x, weight))
    return net.finish(net.op(op_type, x, weight, net.weight(columns), transB=int(transposed)))


@given(builders(), st.sampled_from(["Gemm", "MatMul"]), st.integers(129, 255), st.booleans())
def test_a_last_lane_is_filled(net, op_type, columns, transposed):
    model = dense(net, op_type, columns, transposed and op_type == "Gemm")

    assert count(assert_rewrites(fill_last_lane, model, target=BM1684).model, "Slice") == 1


@pytest.mark.parametrize("columns", [128, 256, 257])
def test_other_widths_stay(columns):
    assert_declines(fill_last_lane, dense(ModelBuilder(), "Gemm", columns), target=BM1684)


def gru(net, direction="forward", before=None, memory=0.3, batch=1, state=False):
    x, sides = net.input((3, batch, 4)), 1 + (direction == "bidirectional")
    inputs = [net.op(before, x) if before else x, net.weight(sides, 12, 4)]
    inputs += [net.weight(sides, 12, 4) * memory, net.weight(sides, 24), None]
    inputs += [net.input((sides, batch, 4)) if state else None]
    settings = {"hidden_size": 4, "linear_before_reset": 1, "direction": direction}
    return net.finish(*net.multi("GRU", 2, *inputs, **settings))


@given(builders(), st.sampled_from(["forward", "bidirectional"]))
def test_a_gru_gets_its_gates_inputs_clipped(net, direction):
    result = assert_rewrites(clip_gate_inputs, gru(net, direction), target=BM1684).model

    assert count(result, "GRU") == count(result, "Clip") == 1


@pytest.mark.parametrize("changes", [{"state": True}, {"memory": 12}])
def test_a_gru_whose_state_is_loud_is_unrolled(changes):
    model = gru(ModelBuilder(), **changes)

    assert not count(assert_rewrites(clip_gate_inputs, model, target=BM1684).model, "GRU")


def test_a_gru_on_bounded_input_stays():
    assert_declines(clip_gate_inputs, gru(ModelBuilder(), before="Tanh"), target=BM1684)


@given(builders(), st.integers(2, 3))
def test_a_two_way_gru_runs_once_for_each_item(net, batch):
    model = gru(net, "bidirectional", batch=batch, state=True)

    assert count(assert_rewrites(split_lstm_batch, model, target=BM1684).model, "GRU") == batch


def norm(net, sizes, was_line=False):
    x = net.input((*sizes[:2], sizes[2] * sizes[3]) if was_line else sizes)
    factors = net.weight(sizes[1]), net.weight(sizes[1])
    return net.finish(net.op("InstanceNormalization", net.reshape(x, sizes), *factors))


@given(builders(), st.integers(7, 17), st.sampled_from([16, 32]), st.booleans())
def test_a_large_map_is_normalised_in_other_rows(net, height, width, was_line):
    model = norm(net, (1, 16, height, width), was_line)

    assert_rewrites(normalise_in_other_rows, model, target=RK3588)


@pytest.mark.parametrize("sizes", [(1, 16, 6, 16), (1, 8, 9, 16), (1, 16, 9, 15), (2, 16, 9, 16)])
def test_other_maps_stay(sizes):
    assert_declines(normalise_in_other_rows, norm(ModelBuilder(), sizes), target=RK3588)
