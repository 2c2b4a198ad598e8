"""What npuopt says of a compiled file, against the real compilers."""

import numpy as np
import pytest
from compiler_graphs import error, normal, pictures, run, small_net
from text_models import model

import npuopt
from npuopt.codegen import Request

pytestmark = pytest.mark.vendor

BRANCHES = {
    "exp": "Exp(a)",
    "erf": "Erf(a)",
    "power": "Pow(p, odd)",
    "square": "Pow(a, two)",
    "least": "ReduceMin<axes=[1]>(a)",
    "scaled": 'Resize<mode="linear">(a, , half_again)',
    "doubled": 'Resize<mode="linear">(a, , twice)',
    "smaller": "Min(a, p)",
}


def branches(names):
    body = " ".join(f"y{i} = {BRANCHES[name]}" for i, name in enumerate(names))
    scales = {"half_again": [1, 1, 1.5, 1.5], "twice": [1.0, 1, 2, 2], "odd": 1.5, "two": 2.0}
    text = f"a = Conv(x, w) b = Conv(x, v) p = Sigmoid(b) {body}"
    weights = {"w": normal(8, 8, 1, 1) / 3, "v": normal(8, 8, 1, 1, seed=1) / 3}
    proto = model("float[1,8,16,16] x", text, 17, **weights, **scales)
    for node in proto.graph.node:
        node.name = node.output[0]
    return proto


def test_the_warnings_are_the_compilers_cpu_layers(compiler_for):
    proto = branches(BRANCHES)

    on_cpu = {layer.node for layer in compiler_for("rk3588").build(proto).estimate.cpu_layers}

    assert len(on_cpu) == 6
    assert {problem.node for problem in npuopt.check(proto, "rk3588")} == on_cpu


def test_a_small_runtime_gets_only_layers_that_it_has(compiler_for):
    proto, feeds = branches(["least", "scaled", "smaller"]), [{"x": normal(1, 8, 16, 16)}]
    compiler, request = compiler_for("rv1106"), Request(calibration=feeds, feeds=feeds)
    assert "the board would not load the file" in compiler.build(proto, request=request).cause

    build = compiler.build(npuopt.optimize(proto, "rv1106").model, request=request)

    assert [layer.op for layer in build.estimate.cpu_layers] == ["ReduceMax"]
    assert all(error(build.outputs[0][y], want) < 0.05 for y, want in run(proto, feeds[0]).items())


def quantised():
    samples = [{"x": sample["x"] / 100} for sample in pictures(2)]
    return npuopt.optimize(
        small_net()[0], "rk3588", data=samples, quantize=npuopt.QuantizeOptions()
    )


@pytest.mark.parametrize(
    ("chip", "precision", "source"),
    [
        ("rk3588", "int8", "float"),
        ("rv1106", "int16", "float"),
        ("rk3588", "int8", "pairs"),
        ("bm1684x", "int8", "float"),
    ],
)
def test_the_simulators_outputs_lie_on_the_stated_grid(compiler_for, chip, precision, source):
    proto = quantised().int8 if source == "pairs" else small_net()[0]
    feeds = [{"x": pictures(1)[0]["x"] / 100}]
    request = Request(precision, feeds, feeds=feeds, integer_io=True)

    build = compiler_for(chip).build(proto, request=request)

    (given,), (result,) = build.interface.inputs, build.interface.outputs
    assert given.shape == ((1, 12, 12, 3) if chip != "bm1684x" else (1, 3, 12, 12))
    assert (given.stored.dtype[-1], result.stored.dtype) == (precision[-1], precision)
    highest = np.iinfo(given.stored.dtype).max - given.stored.zero_point
    assert 0.99 < highest * given.stored.scale / feeds[0]["x"].max() < 2
    steps = build.outputs[0]["y"] / result.stored.scale + result.stored.zero_point
    assert np.abs(steps - np.rint(steps)).max() < 0.02
    assert np.iinfo(precision).max / 2 < np.abs(steps).max() <= np.iinfo(precision).max + 1.02


def test_integer_weights_alone_are_a_build_in_floats(compiler_for):
    weights = {"k": np.int8(normal(8, 8, 1, 1) * 30), "s": 0.01, "z": np.int8(0)}
    proto = model("float[1,8,4,4] x", "w = DequantizeLinear(k, s, z) y = Conv(x, w)", **weights)

    build = compiler_for("rk3588").build(proto)

    assert build.interface.outputs[0].stored.dtype == "float16"
    assert "the chip computes in FP16" in build.notes[0]
    with pytest.raises(npuopt.InputError, match="Only the model's weights"):
        compiler_for("rk3588").build(proto, request=Request("int8"))


@pytest.mark.parametrize("chip", ["rk3588", "bm1684x"])
def test_a_vendor_option_reaches_the_vendor(compiler_for, chip):
    request = Request(vendor_options={"no_such_thing": 1})

    assert "no_such_thing" in compiler_for(chip).build(small_net()[0], request=request).cause
