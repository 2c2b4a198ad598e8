"""--dequantize on what onnxruntime's quantiser really writes, and on graphs written by hand."""

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from npuopt.errors import InputError
from npuopt.quantize.dequantize import dequantize, per_channel_scales
from npuopt.quantize.ranges import Range, read_ranges, write_ranges

NET = """net (float[1,3,8,8] x) => (float[1,6] logits, float[1,6] scores) {
    a = Conv <pads=[1,1,1,1]> (x, w1, b1)
    relu = Relu(a)
    b = Conv(relu, w2)
    relu6 = Clip(b, zero, six)
    c = Conv(relu, w3)
    clamped = Clip(c, least, most)
    gate = Sigmoid(clamped)
    product = Mul(relu6, gate)
    total = Add(product, clamped)
    leaky = LeakyRelu <alpha=0.3> (total)
    pooled = MaxPool <kernel_shape=[2,2], strides=[2,2]> (leaky)
    mean = AveragePool <kernel_shape=[2,2], strides=[2,2]> (relu)
    both = Concat <axis=1> (pooled, mean)
    global = GlobalAveragePool(both)
    flat = Reshape(global, rows)
    hidden = MatMul(flat, w4)
    logits = Gemm <transB=1> (hidden, w5, b5)
    scores = Softmax <axis=1> (logits)
}"""
WEIGHTS = {"w1": (4, 3, 3, 3), "b1": (4,), "w2": (4, 4, 1, 1), "w3": (4, 4, 1, 1)}
WEIGHTS |= {"w4": (8, 5), "w5": (6, 5), "b5": (6,)}


def parse(text, opset=13, **constants):
    header = f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(header + text)
    for name, value in constants.items():
        array = np.float32(value) if isinstance(value, float) else value
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def run(model, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})


def floats(quantised, **options):
    model = ir.from_proto(onnx.load_from_string(quantised.SerializeToString()))
    ranges = dequantize(model, **options)
    result = ir.to_proto(model)
    onnx.checker.check_model(result, full_check=True)
    assert list(result.graph.input) == list(quantised.graph.input)
    assert [(o.name, o.type) for o in result.graph.output] == [
        (o.name, o.type) for o in quantised.graph.output
    ]
    assert not [op for op in op_types(result) if "Linear" in op or "Integer" in op or "QG" in op]
    return result, ranges


def op_types(model):
    return [node.op_type for node in model.graph.node]


def samples(count, scale=1.0):
    return (np.random.default_rng(5).normal(size=(count, 1, 3, 8, 8)) * scale).astype(np.float32)


@pytest.fixture
def float_path(tmp_path):
    random = np.random.default_rng(0)
    weights = {n: random.normal(0, 0.5, shape).astype(np.float32) for n, shape in WEIGHTS.items()}
    limits = {"zero": 0.0, "six": 6.0, "least": -1.0, "most": 1.0, "rows": np.int64([1, 8])}
    onnx.save(parse(NET, **weights, **limits), tmp_path / "float.onnx")
    return tmp_path / "float.onnx"


def quantise(path, **options):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter({"x": x} for x in samples(16))

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(path, path.with_name("q.onnx"), Reader(), **options)
    return onnx.load(path.with_name("q.onnx"))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("kind", [QuantType.QUInt8, QuantType.QInt8])
@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_static_quantisation_differs_by_rounding_only(float_path, form, kind, per_channel):
    # 7-bit weights, because onnxruntime's own kernels overflow on some processors.
    options = {"activation_type": kind, "per_channel": per_channel, "reduce_range": True}
    quantised = quantise(float_path, quant_format=form, **options)
    assert "Relu" not in op_types(quantised)

    model, ranges = floats(quantised)

    for x in (*samples(3), *samples(3, scale=10)):
        for name, actual, expected in zip(("logits", "scores"), run(model, x), run(quantised, x)):
            np.testing.assert_allclose(actual, expected, atol=6 * ranges[name].scale)
    assert bool(per_channel_scales(ir.from_proto(quantised))) == per_channel
    assert ranges["x"].high == pytest.approx(samples(16).max(), abs=ranges["x"].scale)
    assert ranges["x"].dtype == ("uint8" if kind is QuantType.QUInt8 else "int8")
    assert {n.output[0] for n in model.graph.node if n.op_type == "Conv"} <= set(ranges)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_the_lean_graph_still_has_the_absorbed_activations(float_path, form):
    quantised = quantise(float_path, quant_format=form, activation_type=QuantType.QUInt8)

    (lean, ranges), (full, _) = floats(quantised, keep_saturation=False), floats(quantised)

    assert len(lean.graph.node) < len(full.graph.node)
    for x in samples(4):
        expected = run(onnx.load(float_path), x)[0]
        np.testing.assert_allclose(run(lean, x)[0], expected, atol=6 * ranges["logits"].scale)


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantisation(float_path, per_channel):
    target = float_path.with_name("q.onnx")
    options = {"weight_type": QuantType.QUInt8, "per_channel": per_channel}
    quantization.quantize_dynamic(float_path, target, **options)
    quantised = onnx.load(target)
    assert "ConvInteger" in op_types(quantised)

    model, ranges = floats(quantised)

    (x,) = samples(1)
    assert ranges == {}
    np.testing.assert_allclose(run(model, x)[0], run(quantised, x)[0], atol=0.05)


X = np.linspace(-9, 9, 24, dtype=np.float32).reshape(2, 3, 4)
GRIDS = {"s": 0.05, "z": np.int8(-20), "s2": 0.1, "z2": np.int8(7)}


@pytest.mark.parametrize(
    ("body", "step"),
    [
        ("y = DequantizeLinear(q, s, z)", 0.05),
        ("y = DequantizeLinear(q, s2, z2)", 0.1),
        ("c = Cast <to=3> (q)  y = DequantizeLinear(c, s, z)", 0.05),
        ("r = Relu(q)  y = DequantizeLinear(r, s, z)", 0.05),
        ("r = Clip(q, z, z2)  y = DequantizeLinear(r, s, z)", 0.05),
        ("p = Pad(q, pads)  y = DequantizeLinear(p, s, z)", 0.05),
        (
            "a, b = Split <axis=2> (q) c = Concat <axis=2> (b, a) y = DequantizeLinear(c, s, z)",
            0.05,
        ),
        ("n = Abs(q)  y = DequantizeLinear(n, s, z)", 0.0),
        ("d = DequantizeLinear(q, s, z)  n = Shape(q)  y = Reshape(d, n)", 0.05),
        ("p = QuantizeLinear(x, scales, zeros)  y = DequantizeLinear(p, scales, zeros)", 0.05),
        ("p = QuantizeLinear(w, s, z)  d = DequantizeLinear(p, s, z)  y = Mul(x, d)", 0.0),
        ("y = com.microsoft.QLinearAdd(q, s, z, q, s2, z2, s2, z2)", None),
        (
            """y = If (yes) <then_branch = a () => (float[2,3,4] t) {t = DequantizeLinear(q, s, z)},
            else_branch = b () => (float[2,3,4] e) {e = DequantizeLinear(q, s2, z2)}>""",
            0.05,
        ),
    ],
)
def test_integer_tensors_keep_their_meaning(body, step):
    kind = "int8" if step is None else "float"
    quantised = parse(
        f"g (float[2,3,4] x) => ({kind}[2,3,4] y) {{ q = QuantizeLinear(x, s, z)  {body} }}",
        opset=14,
        pads=np.int64([0, 0, 1, 0, 0, -1]),
        scales=np.float32([0.01, 0.05, 0.02]),
        zeros=np.int8([0, 100, -128]),
        w=np.float32([0.123, -100, 1, 2]),
        yes=np.True_,
        **GRIDS,
    )

    model, _ = floats(quantised)

    tolerance = 1 if step is None else step / 2 + 1e-5
    np.testing.assert_allclose(run(model, X)[0], run(quantised, X)[0], atol=tolerance)
    assert ("Round" in op_types(model)) == (step is None or "Abs" in body)


@pytest.mark.parametrize("opset", [10, 13])
def test_integer_inputs_and_outputs_keep_their_types(opset):
    text = """g (int8[24] x) => (int8[24] y) {
        d = DequantizeLinear(x, s, z)  r = Tanh(d)  y = QuantizeLinear(r, s2, z2) }"""
    quantised, x = parse(text, opset, **GRIDS), np.arange(-120, 120, 10, dtype=np.int8)
    np.testing.assert_array_equal(run(floats(quantised)[0], x), run(quantised, x))


@pytest.mark.parametrize(
    ("first", "scale", "expected"),
    [
        ("Sigmoid", 1 / 256, ["Sigmoid"]),
        ("Tanh", 1 / 255, ["Tanh", "Relu"]),
        ("Relu", 0.02, ["Clip"]),
    ],
)
def test_only_ends_that_can_bite_cost_a_node(first, scale, expected):
    text = f"""g (float[2,3,4] x) => (float[2,3,4] y) {{
        a = {first}(x)  q = QuantizeLinear(a, s)  y = DequantizeLinear(q, s) }}"""
    quantised = parse(text, s=scale)
    model, ranges = floats(quantised)
    assert op_types(model) == expected
    assert ranges["y"].high == pytest.approx(255 * scale)
    np.testing.assert_allclose(run(model, X)[0], run(quantised, X)[0], atol=scale)


def test_a_scale_that_is_computed_is_refused():
    text = """g (float[4] x) => (float[4] y) { s = ReduceMax <keepdims=0> (x)
        q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s) }"""
    with pytest.raises(InputError, match="computed from the input"):
        floats(parse(text))


def test_the_range_table_survives_a_round_trip(tmp_path):
    ranges = {"输入:0": Range(-0.1, 25.4, 0.1, 1, "uint8")}
    write_ranges(ranges, tmp_path / "ranges.json")
    assert read_ranges(tmp_path / "ranges.json") == ranges


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "version 3"),
        ("25.4", "-3", "low <= high"),
        ("25.4", "NaN", "finite"),
        ("25.4", '"big"', "'x' needs a number as its `high`"),
        ('"high"', '"hihg"', "no key 'hihg'. Did you mean 'high'"),
        ('"high"', '"high": 1, "high"', "'high' is there twice"),
        ('"ranges"', '"float": ["x"], "ranges"', "no key 'float'. Did you mean 'floats'"),
        ('"ranges"', '"floats": "x", "ranges"', "`floats` must be a list"),
        ("}", "", "not a range table"),
    ],
)
def test_a_bad_range_table_is_refused(tmp_path, old, new, message):
    path = tmp_path / "ranges.json"
    write_ranges({"x": Range(-0.1, 25.4, 0.1, 1, "uint8")}, path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_ranges(path)
