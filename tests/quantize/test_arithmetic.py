"""The Q/DQ model: valid for any graph, and true to the scheme and to the chip's rules."""

import numpy as np
import onnx
import onnxruntime
import pytest
from compiler_graphs import error, normal, run
from hypothesis import given
from hypothesis import strategies as st
from int8_models import PADDED, PICTURE, int8_error, mobile_net, quantize, samples, weight
from onnx.numpy_helper import to_array
from text_models import model

import npuopt
from npuopt.frontend.onnx_file import read_onnx
from npuopt.irgraph.shapes import refresh
from npuopt.quantize.export import float_model, qdq_model
from npuopt.quantize.grid import TensorGrid
from npuopt.quantize.linear import Linear
from npuopt.quantize.search import search_for_scheme
from npuopt.quantize.workbench import Brief, Workbench
from npuopt.tasks import recognise
from npuopt.testing import add_conv, assert_same_interface, builders, shapes
from npuopt.verify import Runnable

CHIPS = ["rk1808", "rk3588", "rv1106", "bm1684", "bm1684x"]
TOKENS = [
    {"ids": np.random.default_rng(i).integers(0, 20, (1, 8)), "mask": np.float32([range(8)]) % 3}
    for i in range(8)
]
GRAPHS = {
    "attention": (
        model(
            "int64[1,8] ids, float[1,8] mask",
            """a = Gather(table, ids) b = LayerNormalization(a, gain) q = MatMul(b, wq)
            r = Add(q, gain) k = Transpose<perm=[0,2,1]>(b) s = MatMul(r, k) t = Min(mask, one)
            u = Sub(t, one) v = Mul(u, huge) w = Add(s, v) p = Softmax(w) c = MatMul(p, b)
            d = Div(c, root) e = Erf(d) f = Add(e, one) g = Mul(c, f) h = Mul(g, half)
            y = MatMul(h, wq)""",
            17,
            **{"table": normal(20, 16), "gain": (16,), "wq": weight(16, 16) / 4},
            **{"one": 1.0, "huge": 1e4, "root": 2**0.5, "half": 0.5},
        ),
        TOKENS,
    ),
    "recurrent": (
        model(
            "float[4,1,8] x",
            "a, y1 = LSTM<hidden_size=8>(x, w, r) b = Reshape(a, rows) y = Gemm(b, dense)",
            w=weight(1, 32, 8) * 6,
            r=weight(1, 32, 8, seed=1) * 6,
            rows=[4, 8],
            dense=weight(8, 5),
        ),
        [{"x": normal(4, 1, 8, seed=i)} for i in range(8)],
    ),
    "decoder": (
        model(
            PICTURE,
            f"""a = Conv<{PADDED}, strides=[2,2]>(x, w1) b = LeakyRelu(a)
            c, d = Split<axis=1>(b) e = ConvTranspose<strides=[2,2]>(c, w2)
            f = Resize(d, , twice) g = GlobalAveragePool(f) h = HardSigmoid(g) i = Mul(f, h)
            j = Add(e, i) k = Conv<{PADDED}, group=2>(j, w3) y = Add(k, ramp) y1 = Tanh(k)""",
            w1=weight(16, 3, 3, 3),
            w2=weight(8, 8, 2, 2),
            w3=weight(4, 4, 3, 3),
            twice=[1.0, 1, 2, 2],
            ramp=normal(1, 4, 16, 16),
        ),
        samples(8),
    ),
    "dead": (
        model(
            PICTURE,
            "a = Conv(x, w, low) b = Relu(a) c = Conv(b, none) y = Add(c, x) y1 = Identity(x)",
            w=weight(3, 3, 1, 1),
            low=[-99.0] * 3,
            none=np.zeros((3, 3, 1, 1), np.float32),
        ),
        samples(8),
    ),
}


def assert_right_under_default_options(int8, feeds):
    """onnxruntime then fuses the pairs into kernels of its own, and quantises what lies between."""
    session = onnxruntime.InferenceSession(int8.SerializeToString())
    for got, want in zip(session.run(None, feeds), run(int8, feeds).values()):
        assert error(got, want) < 0.01


@pytest.mark.parametrize("chip", ["rk3588", "bm1684"])
def test_onnxruntimes_default_kernels_neither_saturate_nor_round_a_float_layer(chip, tmp_path):
    body = f"a = Conv<{PADDED}>(x, w) b = Relu(a) c = Conv(b, uneven) d = Tanh(c) y = Conv(d, v)"
    uneven = weight(8, 16, 1, 1, spread=16) / 50
    v = weight(4, 8, 1, 1) / np.abs(uneven).mean(axis=(1, 2, 3)).clip(0.05).reshape(8, 1, 1)
    source = model(PICTURE, body, w=1 + weight(16, 3, 3, 3), uneven=uneven, v=v)
    data = [{"x": np.abs(each["x"]) / 20} for each in samples(3)]
    (tmp_path / "r.json").write_text('{"version": 2, "ranges": {}, "floats": ["c"]}')
    int8 = quantize(source, chip, data, ranges=tmp_path / "r.json").int8
    assert_right_under_default_options(int8, data[0])
    stored = {tensor.name: to_array(tensor) for tensor in int8.graph.initializer}
    assert stored["b.weight.integers"].dtype == np.uint8  # Other processors would not show it.


@pytest.mark.parametrize("chip", ["rk1808", "rk3588", "bm1684"])
@pytest.mark.parametrize("name", GRAPHS)
def test_any_legal_graph_is_quantised(name, chip):
    source, data = GRAPHS[name]
    result = quantize(source, chip, data, max_slowdown=0)
    assert result.report.legal
    onnx.checker.check_model(result.int8, full_check=True)
    assert_same_interface(source, result.int8)
    assert "QuantizeLinear" in {node.op_type for node in result.int8.graph.node}
    assert int8_error(source, result.int8, data) < 0.08
    assert_right_under_default_options(result.int8, data[0])


def test_a_chip_without_floats_leaves_a_matmul_to_the_vendor():
    source = model("float[1,8,16] x", "y = MatMul(x, w)", w=weight(16, 16))
    with pytest.raises(npuopt.InputError, match="--calibration vendor"):
        quantize(source, "rv1106", [{"x": normal(1, 8, 16)}])


def searched(source, chip):
    loaded, data = read_onnx(source).model, samples(12)
    for node in loaded.graph:
        refresh(node)
    target = npuopt.get_target(chip)
    tasks = recognise(loaded, map(Runnable(lambda: loaded).run, data), "signal")
    bench = Workbench(loaded.graph, Brief(target, tasks, data[3:], data[:3], most_slowdown=0))
    return loaded, search_for_scheme(bench).best.scheme


@pytest.mark.parametrize("chip", CHIPS)
def test_the_written_model_computes_what_was_chosen(chip):
    loaded, scheme = searched(mobile_net(spread=4, classifies=False), chip)
    feeds = samples(1, seed=5)[0]
    chosen = scheme.finish([scheme.network.feeds(feeds)])[0][0]
    assert error(run(qdq_model(loaded, scheme), feeds)["y"], chosen) < 0.01
    assert error(run(float_model(loaded, scheme), feeds)["y"], chosen) < 0.05


def layers_of(int8):
    """For each Conv and Gemm: the stored operands of the DQs before it and of the Q after it."""
    stored = {tensor.name: to_array(tensor) for tensor in int8.graph.initializer}
    makers = {node.output[0]: node for node in int8.graph.node}
    readers = {node.input[0]: node for node in int8.graph.node}
    for node in (each for each in int8.graph.node if each.op_type in ("Conv", "Gemm")):
        last = node
        while last.op_type != "QuantizeLinear":
            last = readers[last.output[0]]
        assert {makers[name].op_type for name in node.input} == {"DequantizeLinear"}
        yield [[stored.get(x) for x in n.input] for n in (*map(makers.get, node.input), last)]


@pytest.mark.parametrize("bias", [0.2, 40])
def test_a_shift_only_chip_gets_what_its_compiler_would_derive(bias):
    source, data = mobile_net(bias=bias, classifies=False), samples(12)
    result = quantize(source, "bm1684", data, max_slowdown=0)
    for (_, x, _), (whole, step, zero), (sums, _, _), (_, y, _) in layers_of(result.int8):
        shift = np.log2(y / x / step)
        assert shift >= 0 and abs(shift - round(shift)) < 1e-4
        assert 64 <= np.abs(whole.astype(int) - zero).max() <= 127
        assert np.abs(sums).max() < 32767
    assert int8_error(source, result.int8, samples(8, seed=1)) < 0.05


@pytest.mark.parametrize("chip", ["rk1808", "rk3588"])
def test_a_bias_survives_where_training_left_no_weights(chip):
    faint = weight(4, 3, 1, 1) * np.float32([1e-9, 1e-9, 1e-8, 1e-8]).reshape(4, 1, 1, 1)
    source = model(PICTURE, "y = Conv(x, w, b)", w=faint, b=(4,))
    assert int8_error(source, quantize(source, chip, samples(2)).int8, samples(2)) < 0.01


def test_trained_ranges_are_kept():
    body = """a = Conv(x, w) b = QuantizeLinear(a, step, zero) c = DequantizeLinear(b, step, zero)
        y = Conv(c, w)"""
    source = model(PICTURE, body, w=weight(3, 3, 1, 1), step=0.01, zero=np.uint8(100))
    options = {"data": samples(8), "dequantize": True, "quantize": npuopt.QuantizeOptions()}
    (*_, (_, scale, zero)), _ = layers_of(npuopt.optimize(source, "rk1808", **options).int8)
    assert (scale, zero) == (np.float32(0.01), 100)


def test_toolkit_1_gets_one_unsigned_scale_for_each_tensor():
    layers = list(layers_of(quantize(mobile_net(), "rk1808", samples(8)).int8))
    assert len(layers) == 6
    for (_, _, zero), (whole, step, _), *_ in layers:
        assert zero.dtype == whole.dtype == np.uint8 and step.shape == ()
        assert (whole.min(), whole.max()) == (0, 255)  # So the toolkit finds this grid again.


@given(st.floats(-1e3, 0), st.floats(1e-3, 1e3), st.sampled_from(CHIPS))
def test_a_grid_covers_its_span_and_survives_a_range_table(low, high, chip):
    integers = npuopt.get_target(chip).integers
    grid = TensorGrid.over((low, high), integers)
    ends = np.float32([low, high, 0])
    assert np.abs(grid.round(ends) - ends).max() <= 0.51 * grid.scale
    assert TensorGrid.over(grid.span, integers) == grid


@given(builders(), shapes(3, 5), st.data())
def test_a_conv_is_a_product_of_its_patches(net, sizes, data):
    source = net.finish(add_conv(data.draw, net, net.input(sizes)))
    graph = read_onnx(source).model.graph
    linear, x = Linear.of(graph[-1]), normal(*sizes)
    matrix = linear.weights.matrix
    result = linear.product(x, linear.stored(matrix))
    rows = linear.rows(result, np.arange(result.size // result.shape[1]))
    patches = linear.patches(x, result.shape, np.arange(len(rows)))
    products = np.einsum("ngk,gok->ngo", patches.reshape(len(rows), len(matrix), -1), matrix)
    np.testing.assert_allclose(products.reshape(rows.shape), rows, atol=1e-4)
