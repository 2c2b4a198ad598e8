"""Transformers: products in integers, the rest in floats, and gains for their loud channels."""

import json

import numpy as np
import onnx_ir as ir
import pytest
from compiler_graphs import error, run
from int8_models import PICTURE, encoder, int8_error, quantize, sentences, weight
from onnx.numpy_helper import to_array
from text_models import model

import npuopt
from npuopt.frontend.onnx_file import read_onnx
from npuopt.irgraph.shapes import refresh
from npuopt.quantize.export import float_model, qdq_model
from npuopt.quantize.tokens import among_tokens
from npuopt.quantize.workbench import Brief, Recipe, Rounding, Workbench
from npuopt.tasks import recognise
from npuopt.verify import Runnable

UNSEEN = sentences(16, seed=9)


def loaded(source) -> ir.Model:
    found = read_onnx(source).model
    for node in found.graph:
        refresh(node)
    return found


@pytest.mark.parametrize("chip", ["rk3588", "bm1684x"])
def test_loud_channels_are_smoothed_and_every_product_stays_in_integers(chip):
    plain, tuned = (quantize(encoder(), chip, sentences(n), max_slowdown=0) for n in (3, 32))
    integer = [layer.op_type for layer in tuned.report.accuracy.layers if not layer.in_floats]
    assert sorted(integer) == ["MatMul"] * 4 + ["Sigmoid"]
    assert int8_error(encoder(), tuned.int8, UNSEEN) < 0.04
    assert int8_error(encoder(), plain.int8, UNSEEN) > 0.2


def test_no_mul_is_added_where_no_channel_is_loud():
    steps = quantize(encoder(loud=1), "rk3588", sentences(32)).report.accuracy.steps
    assert "smoothing (preview)" not in [step.step for step in steps]


@pytest.mark.parametrize("lifts", [False, True])
def test_both_written_models_compute_with_the_gains(lifts):
    source, data = loaded(encoder()), sentences(12)
    tasks = recognise(source, map(Runnable(lambda: source).run, data), "signal")
    bench = Workbench(source.graph, Brief(npuopt.get_target("rk3588"), tasks, data[3:], data[:3]))
    floats = frozenset(layer for layer in bench.able if lifts and layer.name == "h")
    scheme = bench.make("", Recipe(Rounding.COMPENSATED, smooths=2, floats=floats)).scheme
    assert {"d", "j"} <= {value.name for value in scheme.gains}
    chosen = scheme.finish([scheme.network.feeds(UNSEEN[0])])[0][0]
    assert error(run(qdq_model(source, scheme), UNSEEN[0])["y"], chosen) < 0.002
    assert error(run(float_model(source, scheme), UNSEEN[0])["y"], chosen) < 0.05


def test_a_range_table_brings_the_gains_back(tmp_path):
    first = quantize(encoder(), "rk3588", sentences(32), tmp_path / "a.onnx")
    assert {"d", "j"} <= json.loads((tmp_path / "a.ranges.json").read_text())["gains"].keys()
    again = quantize(encoder(), "rk3588", sentences(32), ranges=tmp_path / "a.ranges.json")
    assert again.int8.SerializeToString() == first.int8.SerializeToString()


def test_padding_sets_no_scale():
    def scales(source):
        stored = quantize(source, "rk3588", sentences(3)).int8.graph.initializer
        return [to_array(x) for x in stored if x.name in ("a.scale", "v.scale", "q.scale")]

    quiet, loud = scales(encoder(loud=1)), scales(encoder(loud=1, padding=50))
    assert len(quiet) == 3 and np.allclose(quiet, loud)


def test_attention_between_convs_leaves_their_maps_in_integers():
    body = """a = Conv(x, w) b = Tanh(a) c = Reshape(b, flat) d = Transpose<perm=[0,2,1]>(c)
        e = MatMul(d, c) f = Softmax(e) g = MatMul(c, f) h = Reshape(g, square) i = Add(h, b)
        j = Concat<axis=1>(i, b) y = Tanh(j)"""
    source = model(PICTURE, body, w=weight(8, 3, 1, 1), flat=[1, 8, 256], square=[1, 8, 16, 16])
    found = among_tokens(loaded(source).graph)
    assert {node.outputs[0].name for node in found} == set("cdefgh")
