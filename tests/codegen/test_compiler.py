"""The real compilers and simulators, on tiny graphs."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from compiler_graphs import (
    between_convs,
    conv,
    error,
    model_of,
    node,
    normal,
    pictures,
    run,
    small_net,
)

from npuopt.codegen import Request, write_build_folder
from npuopt.targets import get_backend, locate

pytestmark = pytest.mark.vendor
both = pytest.mark.parametrize("chip", ["rk3588", "bm1684"])
MEAN, STD = (30.0, 120.0, 220.0), (40.0, 60.0, 90.0)  # Far apart, so that a swap shows.


def assert_agrees(compiler, model, feeds, limit=0.003):
    build = compiler.build(model, request=Request(feeds=[feeds]))
    assert build.ok, build.cause
    expected = run(model, feeds)
    assert list(build.outputs[0]) == list(expected)
    for name, value in expected.items():
        assert error(build.outputs[0][name], value) < limit, name
    return build


@pytest.mark.parametrize("chip", ["rk3588", "bm1684", "bm1684x"])
def test_a_build_gives_a_file_an_estimate_and_the_right_outputs(compiler_for, chip, tmp_path):
    model, feeds = small_net()
    folder = tmp_path / "my 模型 $(x)"
    folder.mkdir()
    onnx.save(
        model, folder / "a b.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    model, _ = small_net()

    build = compiler_for(chip).build(
        folder / "a b.onnx", folder / "a b.out", Request(feeds=[feeds])
    )

    assert build.ok, build.cause
    assert build.artifact.stat().st_size > 1000
    assert {p.name for p in folder.iterdir()} == {"a b.onnx", "w", "a b.out", "a b.out.log"}
    assert error(build.outputs[0]["y"], run(model, feeds)["y"]) < 0.003
    assert build.estimate.total > 0 and build.estimate.traffic_kb > 0
    assert {layer.node for layer in build.estimate.layers} & {"/stem/Conv", "/stem/Relu"}
    assert sum(layer.cycles for layer in build.estimate.layers if layer.node == "/head/Conv") > 0
    assert not build.estimate.cpu_layers


@both
def test_nothing_is_simulated_without_feeds(compiler_for, chip):
    build = compiler_for(chip).build(small_net()[0])
    assert build.ok and build.outputs == () and build.estimate.total > 0


@both
def test_cpu_layers_go_by_the_users_node_names(compiler_for, chip):
    feeds = {"x": normal(1, 8, 4, 16)}
    nodes = [node("Relu", ["x"], ["r"]), node("TopK", ["r", "k"], ["v", "i"], "best, 三")]
    model = model_of(nodes, feeds, ["v", "i"], {"k": np.array([2])})
    build = compiler_for(chip).build(model)
    assert [layer.node for layer in build.estimate.cpu_layers] == ["best, 三"]


@both
def test_odd_names_and_several_inputs_and_outputs(compiler_for, chip):
    a, b = 'in, "a" 1', "input:0"
    outputs = ["输出", "file", "out:0", "out:0_Relu"]
    nodes = [
        conv(a, "w\n'1'", outputs[3], "the conv; rm"),
        node("Sub", [outputs[3], b], [outputs[1]], "same"),
        node("Relu", [outputs[1]], [outputs[2]], "名"),
        node("Mul", [outputs[2], b], [outputs[0]]),
    ]
    feeds = {b: normal(1, 8, 4, 6, seed=3), a: normal(1, 4, 4, 6)}
    model = model_of(nodes, feeds, outputs, {"w\n'1'": normal(8, 4, 1, 1)})
    build = assert_agrees(compiler_for(chip), model, feeds)
    assert "the conv; rm" in [layer.node for layer in build.estimate.layers]


@both
def test_outputs_that_repeat_or_are_inputs_or_constants(compiler_for, chip):
    feeds = {"unused": normal(2, 3), "x": normal(1, 4, 4, 6), "through": normal(1, 5)}
    nodes = [
        conv("x", "w", "y"),
        node("Identity", ["y"], ["again"]),
        node("Identity", ["through"], ["copy"]),
        node("Relu", ["y"], ["r"]),
        node("Identity", ["r"], ["last"]),
    ]
    outputs = ["x", "again", "copy", "y", "y", "c", "last"]
    model = model_of(nodes, feeds, outputs, {"w": normal(8, 4, 1, 1), "c": normal(3)})
    build = assert_agrees(compiler_for(chip), model, feeds)
    assert any("'y', which repeats" in note for note in build.notes)
    assert any("input 'unused'" in note for note in build.notes)


@both
def test_an_output_whose_last_node_the_compiler_removes(compiler_for, chip):
    feeds = {"x": normal(1, 4, 4, 6)}
    nodes = [
        conv("x", "w", "c"),
        node("Relu", ["c"], ["y1"]),
        node("Neg", ["c"], ["y2"]),
        node("Abs", ["c"], ["m"]),
        node("Reshape", ["m", "same"], ["y0"]),
    ]
    weights = {"w": normal(8, 4, 1, 1), "same": np.array([1, 8, 4, 6])}
    assert_agrees(compiler_for(chip), model_of(nodes, feeds, ["y0", "y1", "y2"], weights), feeds)


@both
@pytest.mark.parametrize("dtype", [np.int64, np.int32])
def test_integer_inputs(compiler_for, chip, dtype):
    feeds = {"ids": np.array([[3, 0, 9, 4]], dtype)}
    nodes = [node("Gather", ["table", "ids"], ["e"]), node("Relu", ["e"], ["y"])]
    model = model_of(nodes, feeds, ["y"], {"table": normal(10, 16)})
    assert_agrees(compiler_for(chip), model, feeds)


@both
def test_scalar_inputs_and_outputs(compiler_for, chip):
    feeds = {"x": normal(1, 4, 4, 6), "gain": np.array(1.5, np.float32)}
    nodes = [
        conv("x", "w", "c"),
        node("Mul", ["c", "gain"], ["y"]),
        node("ReduceMax", ["y"], ["top"], keepdims=0),
    ]
    model = model_of(nodes, feeds, ["y", "top"], {"w": normal(8, 4, 1, 1)})
    assert_agrees(compiler_for(chip), model, feeds)


@pytest.mark.parametrize(
    ("chip", "precision", "channels_last", "limit"),
    [
        ("rk3588", "fp16", False, 0.003),
        ("rk3588", "fp16", True, 0.003),
        ("bm1684", "fp32", False, 1e-5),
        ("bm1684", "fp32", True, 1e-5),
        ("bm1684x", "fp16", False, 0.003),
        ("rk3566", "int8", False, 0.05),
        ("rk3566", "int8", True, 0.05),
        ("rv1106", None, False, 0.05),
        ("bm1684", "int8", False, 0.05),
        ("bm1684x", "int8", False, 0.05),
    ],
)
def test_mean_and_std_mean_the_same_everywhere(compiler_for, chip, precision, channels_last, limit):
    model, feeds = small_net(channels_last)
    samples = pictures(4, feeds["x"].shape)
    request = Request(precision, samples, MEAN, STD, feeds=samples[:2])

    build = compiler_for(chip).build(model, request=request)

    assert build.ok, build.cause
    shape = (3,) if channels_last else (3, 1, 1)
    mean, std = (np.reshape(v, shape).astype(np.float32) for v in (MEAN, STD))
    for sample, outputs in zip(samples[:2], build.outputs, strict=True):
        found = error(outputs["y"], run(model, {"x": (sample["x"] - mean) / std})["y"])
        assert found < limit
        assert found > 0.003 or limit <= 0.003, "an INT8 build cannot be this exact"


@pytest.mark.parametrize("chip", ["rk3566", "bm1684"])
def test_int8_with_several_inputs(compiler_for, chip):
    samples = [{"a,b": normal(1, 4, 4, 6, seed=i), "v": normal(1, 8, seed=9 + i)} for i in range(4)]
    nodes = [
        conv("a,b", "w", "c"),
        node("Reshape", ["v", "shape"], ["column"]),
        node("Add", ["c", "column"], ["y"]),
    ]
    weights = {"w": normal(8, 4, 1, 1), "shape": np.array([1, 8, 1, 1])}
    model = model_of(nodes, samples[0], ["y"], weights)
    build = compiler_for(chip).build(model, request=Request("int8", samples, feeds=samples[:1]))
    assert build.ok, build.cause
    assert error(build.outputs[0]["y"], run(model, samples[0])["y"]) < 0.05


@pytest.mark.parametrize("chip", ["rk3588", "rv1106"])
def test_a_quantised_graph_builds_without_samples(compiler_for, chip):
    nodes = [
        node("QuantizeLinear", ["x", "sx", "zero"], ["xq"]),
        node("DequantizeLinear", ["xq", "sx", "zero"], ["xd"]),
        node("DequantizeLinear", ["wq", "sw", "zero"], ["w"]),
        conv("xd", "w", "c"),
        node("QuantizeLinear", ["c", "sy", "three"], ["cq"]),
        node("DequantizeLinear", ["cq", "sy", "three"], ["y"]),
    ]
    # With every zero point at 0, the toolkit would widen the scales by 128/127.
    scales = {"sx": np.float32(0.03), "sw": np.float32(0.01), "sy": np.float32(0.05)}
    weights = scales | {
        "zero": np.int8(0),
        "three": np.int8(3),
        "wq": (normal(8, 8, 1, 1) * 30).astype(np.int8),
    }
    feeds = {"x": normal(1, 8, 6, 6)}
    build = assert_agrees(compiler_for(chip), model_of(nodes, feeds, ["y"], weights), feeds, 0.05)
    steps = build.outputs[0]["y"] / scales["sy"]
    assert np.allclose(steps, steps.round(), atol=1e-3), "the trained scale was not kept"


@pytest.mark.parametrize("with_data", [True, False])
def test_trained_ranges_reach_tpu_mlir(compiler_for, with_data):
    model, _ = small_net()
    samples = pictures(2)
    # Too narrow for the data, so the output saturates only if the range is used.
    ranges = {"x": (-6.0, 6.0), "b": (0.0, 12.0), "y": (-0.5, 0.5)}
    request = Request("int8", samples if with_data else (), MEAN, STD, ranges, samples[:1])
    build = compiler_for("bm1684").build(model, request=request)
    assert build.ok, build.cause
    shaped = [np.reshape(v, (3, 1, 1)).astype(np.float32) for v in (MEAN, STD)]
    y = run(model, {"x": (samples[0]["x"] - shaped[0]) / shaped[1]})["y"]
    assert y.max() > 2
    assert error(build.outputs[0]["y"], y.clip(-0.5, 0.5)) < 0.1


def test_too_few_ranges_and_no_data_names_the_layer(compiler_for):
    request = Request("int8", ranges={"x": (-4.0, 4.0), "y": (-4.0, 4.0)})
    build = compiler_for("bm1684").build(small_net()[0], request=request)
    assert "b_Relu has no trained range, so --data is needed" in build.cause


def cubic(size):
    resize = node("Resize", ["a", "", "scales"], ["b"], f"resize{size}", mode="cubic")
    return between_convs([resize], {"scales": np.float32([1, 1, 2, 2])}, size)[0]


def unknown_to_tpu_mlir(size):
    return between_convs([node("Selu", ["a"], ["b"], f"selu{size}")], size=size)[0]


def asymmetric_resize(size):
    modes = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    resize = node("Resize", ["a", "", "scales"], ["b"], **modes)
    return between_convs([resize], {"scales": np.float32([1, 1, 2, 2])}, size)[0]


def dilated_pool(size):
    pool = node("MaxPool", ["a"], ["b"], kernel_shape=[2, 2], dilations=[2, 2], strides=[1, 1])
    return between_convs([pool], size=size)[0]


@pytest.mark.parametrize(
    ("chip", "make", "said"),
    [
        ("rk3588", cubic, "Segmentation fault"),
        ("rk3588", dilated_pool, "only support dilations=1"),  # Logged, and then it returns 0.
        ("bm1684", unknown_to_tpu_mlir, "Op not support:{'Selu'}"),
        ("bm1684", asymmetric_resize, "Interp.cpp"),
    ],
)
def test_a_failure_has_a_cause_a_signature_and_a_log(compiler_for, chip, make, said, tmp_path):
    compiler = compiler_for(chip)
    first, second = (compiler.build(make(n), tmp_path / "out") for n in (8, 12))

    assert not first.ok and said in first.cause and "\n" not in first.cause
    assert first.signature == second.signature
    assert [path.name for path in tmp_path.iterdir()] == ["out.log"]
    assert compiler.build(small_net()[0]).ok


@both
def test_time_limits(compiler_for, chip):
    model, feeds = small_net()
    slow = compiler_for(chip).build(model, request=Request(timeout=0.001))
    assert "did not finish" in slow.cause

    request = Request(feeds=[feeds] * 200, simulation_timeout=0.001)
    unchecked = compiler_for(chip).build(model, request=request)
    assert unchecked.ok and len(unchecked.outputs) < 200
    assert "did not finish" in unchecked.not_simulated


@both
def test_the_build_folder_works_without_npuopt(installed, chip, tmp_path):
    target = installed(chip)
    model, feeds = small_net()
    request = Request("int8", [feeds], feeds=[feeds], expected=[run(model, feeds)])
    write_build_folder(model, tmp_path / "first", target, get_backend(target.toolchain), request)
    folder = (tmp_path / "first").rename(tmp_path / "moved here")
    python = locate(target.toolchain)
    assert str(python) != sys.executable

    done = subprocess.run(
        [python, folder / "build.py"], cwd=tmp_path, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert 0 < float(done.stdout.partition("relative L2 error ")[2].split()[0]) < 0.05
    assert [*folder.glob("model.rknn"), *folder.glob("model.bmodel")]
