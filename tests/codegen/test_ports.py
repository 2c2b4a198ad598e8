"""Inputs and outputs that a compiler gets in another layout or type than the ONNX file has."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from compiler_graphs import error, run

import npuopt
from npuopt.codegen import Request
from npuopt.testing import ModelBuilder

pytestmark = pytest.mark.vendor


def frame(channels, dtype=np.float32):
    return np.random.default_rng(0).integers(0, 256, (1, 12, 10, channels)).astype(dtype)


@pytest.mark.parametrize(("chip", "channels"), [("rk3588", 3), ("rk3588", 1), ("rv1106", 3)])
def test_an_nhwc_picture_reaches_the_board_as_it_is(compiler_for, chip, channels):
    net, x, mean = ModelBuilder(), frame(channels), [100, 120, 140][:channels]
    picture = net.transpose(net.input(x.shape), [0, 3, 1, 2])
    model = net.finish(net.conv(picture, net.weight(8, channels, 3, 3)))
    request = Request("int8", [{"x0": x}], mean, [64], feeds=[{"x0": x}])

    build = compiler_for(chip).build(model, request=request)

    assert (
        error(build.outputs[0]["y0"], run(model, {"x0": np.float32((x - mean) / 64)})["y0"]) < 0.03
    )
    assert not {"Transpose", "Sub"} & {layer.op for layer in build.estimate.layers}
    if chip == "rk3588":
        [given] = build.interface.inputs
        assert (given.shape, given.stored.dtype) == (x.shape, "int8")


def test_an_nhwc_mask_needs_no_transpose_on_the_cpu(compiler_for):
    net = ModelBuilder()
    mask = net.op("Sigmoid", net.conv(net.input((1, 3, 128, 96)), net.weight(1, 3, 1, 1)))
    model, feeds = (
        net.finish(net.reshape(mask, (1, 128, 96, 1))),
        [{"x0": net.weight(1, 3, 128, 96)}],
    )

    build = compiler_for("rv1106").build(model, request=Request("int8", feeds, feeds=feeds))

    assert build.ok and build.interface.outputs[0].shape == (1, 128, 96, 1)
    assert error(build.outputs[0]["y0"], run(model, feeds[0])["y0"]) < 0.03


def test_a_quantised_picture_is_given_as_bytes(compiler_for):
    net, x, grid = ModelBuilder(), frame(3, np.uint8), (np.float32(1 / 128), np.uint8(128))
    picture = net.op(
        "DequantizeLinear", net.transpose(net.input(x.shape, x.dtype), [0, 3, 1, 2]), *grid
    )
    stored = (30 * net.weight(8, 3, 1, 1)).astype(np.int8)
    weight = net.op("DequantizeLinear", stored, np.float32(0.005), np.int8(0))
    y = net.op("QuantizeLinear", net.op("Conv", picture, weight, kernel_shape=[1, 1]), *grid)
    model = net.finish(net.op("DequantizeLinear", y, *grid))

    build = compiler_for("rk3588").build(model, request=Request(feeds=[{"x0": x}]))

    [given] = build.interface.inputs
    assert (given.shape, given.mean, given.std) == (x.shape, (128,), (128,))
    assert error(build.outputs[0]["y0"], run(model, {"x0": x})["y0"]) < 0.03


@pytest.mark.parametrize("chip", ["rk3588", "bm1684"])
def test_bfloat16_ports_compile(installed, tmp_path, chip):
    net = ModelBuilder(17)
    x = net.input((2, 16), ml_dtypes.bfloat16)
    model = net.finish(net.op("MatMul", x, net.weight(16, 8).astype(ml_dtypes.bfloat16)))

    result = npuopt.optimize(
        model, installed(chip), output=tmp_path / "m.onnx", compile=npuopt.CompileOptions()
    )

    assert result.report.exit_code == 0
    assert result.model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16
