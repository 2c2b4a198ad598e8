"""--compile, from the options to the printed lines."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from compiler_graphs import between_convs, node, pictures, small_net
from rich.console import Console

import npuopt
from npuopt.cli.compiled import print_compilation
from npuopt.codegen.request import choose_precision
from npuopt.driver.settings import Settings
from npuopt.driver.steps import part_build
from npuopt.errors import InputError
from npuopt.passes.catalog import PASSES
from npuopt.targets import get_backend, get_target


@pytest.fixture
def compile_(tmp_path):
    """Compiles a model as it is: no rule mends it, and no limit stops it."""

    def compile_(model, target, samples=None, **options):
        inputs = {k: options.pop(k) for k in ("mean", "std", "channel_order") if k in options}
        report = npuopt.optimize(
            model,
            target.derive(target.name, limits=()),
            output=tmp_path / "m.v1.onnx",
            compile=npuopt.CompileOptions(**options),
            data=samples,
            **inputs,
            skip=[each.name for each in PASSES if each.name != "convert-opset"],
        ).report
        report.to_json()
        return report.compilation

    return compile_


def files(folder):
    return sorted(path.name.removeprefix("m.v1.") for path in folder.iterdir())


def printed(result):
    console = Console(file=io.StringIO())
    print_compilation(result, console)
    return console.file.getvalue()


@pytest.mark.parametrize(
    ("chip", "options", "facts", "said"),
    [
        ("bm1684", {"quantize": "fp16"}, {}, "no fp16 mode"),
        ("rv1106", {"quantize": "fp16"}, {}, "no fp16 mode"),
        ("rv1106", {}, {}, "only in INT8.*--data"),
        ("rk3588", {"quantize": "int8"}, {}, "--data"),
        ("rk3588", {"quantize": "int8"}, {"have_ranges": True}, "--data"),
        ("rk3588", {"quantize": "int4"}, {}, "no precision 'int4'"),
        ("rk3588", {"quantize": "fp16"}, {"quantized": True}, "already quantised"),
        ("bm1684", {}, {"quantized": True}, "--dequantize"),
    ],
)
def test_a_precision_that_cannot_work_is_refused(chip, options, facts, said):
    target = get_target(chip)
    backend, asked = get_backend(target.toolchain), options.get("quantize")
    with pytest.raises(InputError, match=said):
        choose_precision(target, backend, asked, have_data=False, **facts)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"std": (1, 0, 1)}, "above 0"),
        ({"mean": (float("nan"),)}, "finite"),
        ({"mean": (1, 2), "std": (1, 2, 3)}, "2 numbers"),
        ({"channel_order": "gbr"}, "rgb or bgr"),
        ({"min_cosine": 95}, "-1 to 1"),
        ({"timeout": 0}, "--timeout"),
        ({"quantize": "int8"}, "--data"),
    ],
)
def test_what_cannot_work_is_refused_and_nothing_is_written(compile_, tmp_path, options, said):
    with pytest.raises(InputError, match=said):
        compile_(small_net()[0], get_target("rk3588"), **options)
    assert not files(tmp_path)


def test_the_vendors_file_never_replaces_the_onnx_file(tmp_path):
    asked = {"output": tmp_path / "m.rknn", "compile": npuopt.CompileOptions()}
    with pytest.raises(InputError, match=r"m\.onnx"):
        npuopt.optimize(small_net()[0], "rk3588", **asked)


@pytest.mark.parametrize(("chip", "left"), [("rk1808", ["build", "onnx"]), ("rk3588", ["onnx"])])
def test_a_missing_toolchain_is_a_result(compile_, tmp_path, monkeypatch, chip, left):
    monkeypatch.setenv("NPUOPT_CACHE", str(tmp_path / "empty"))
    for name in ("RKNN1", "RKNN2"):
        monkeypatch.delenv(f"NPUOPT_{name}_PYTHON", raising=False)
    result = compile_(small_net()[0], get_target(chip))
    assert not result.ok and "not installed" in result.cause
    assert ("build.py" in result.cause) == (chip == "rk1808")
    assert files(tmp_path) == left


@pytest.mark.vendor
@pytest.mark.parametrize(("chip", "suffix"), [("rk3588", "rknn"), ("bm1684", "bmodel")])
def test_a_right_model_is_written_and_reported(compile_, installed, tmp_path, chip, suffix):
    model, _ = small_net()
    model.graph.node[2].name = "[red]head\x1b[2J"
    result = compile_(model, installed(chip), mean=(120,), std=(50, 60, 70), keep_script=True)

    assert result.ok and result.checked, result.cause
    assert files(tmp_path) == sorted([suffix, f"{suffix}.log", "build", "onnx"])
    assert 0 < result.outputs[0]["error"] < result.outputs[0]["bound"] < 0.003
    assert "[red]head\\x1b[2J" in printed(result) and "estimate" in printed(result)


@pytest.mark.vendor
@pytest.mark.parametrize("chip", ["rk3588", "bm1684"])
def test_a_small_real_fault_is_caught(compile_, installed, tmp_path, chip):
    """Both compilers fuse a zero Pad into MaxPool, which is wrong where all values are negative."""
    nodes = [
        node("LeakyRelu", ["a"], ["leaky"], alpha=0.25),  # The slope sets the size of the fault.
        node("Pad", ["leaky", "pads"], ["p"]),
        node("MaxPool", ["p"], ["b"], kernel_shape=[3, 3], strides=[2, 2]),
    ]
    model, _ = between_convs(nodes, {"pads": np.array([0, 0, 1, 1] * 2)}, size=20)
    (tmp_path / "m.v1.rknn").write_text("old")
    (tmp_path / "m.v1.bmodel").write_text("old")

    result = compile_(model, installed(chip))

    [output] = result.outputs
    assert output["verdict"] == "differs" and output["bound"] < output["error"] < 0.01
    assert not result.ok and "disagrees" in result.cause and result.artifact is None
    assert Path(result.log).exists() and not Path(result.log).with_suffix("").exists()


@pytest.mark.vendor
def test_the_reference_is_the_original_and_not_the_compiled_graph(compile_, installed, monkeypatch):
    changed = between_convs([node("Relu", ["a"], ["b"])])[0]
    real = part_build.Compiler.build
    monkeypatch.setattr(
        part_build.Compiler, "build", lambda s, _, *a, **k: real(s, changed, *a, **k)
    )
    original = between_convs([node("LeakyRelu", ["a"], ["b"], alpha=0.01)])[0]
    assert "disagrees" in compile_(original, installed("rk3588")).cause


@pytest.mark.vendor
def test_a_model_that_fp16_disturbs_gets_a_wider_bound(compile_, installed):
    nodes = [node("Exp", ["a"], ["e"]), node("Mul", ["e", "k"], ["m"]), node("Sin", ["m"], ["b"])]
    result = compile_(between_convs(nodes, {"k": np.float32(9)})[0], installed("rk3588"))
    assert result.checked, result.cause
    assert 0.003 < result.outputs[0]["error"] < result.outputs[0]["bound"]


@pytest.mark.vendor
def test_the_tanh_formula_for_gelu_is_no_fault(compile_, installed):
    nodes = [
        node("Sub", ["a", "two"], ["u"]),  # The formula is worst for negative values.
        node("Div", ["u", "root"], ["v"]),
        node("Erf", ["v"], ["e"]),
        node("Add", ["e", "one"], ["f"]),
        node("Mul", ["u", "f"], ["g"]),
        node("Mul", ["g", "half"], ["b"]),
    ]
    numbers = {"two": 2, "root": 2**0.5, "one": 1, "half": 0.5}
    model, _ = between_convs(nodes, {name: np.float32(x) for name, x in numbers.items()})
    result = compile_(model, installed("bm1684"))
    assert result.checked, result.cause
    assert result.outputs[0]["error"] > 0.001


@pytest.mark.vendor
@pytest.mark.parametrize(("least", "ok"), [(0.99, True), (0.9999999, False)])
def test_int8_is_judged_by_cosine(compile_, installed, least, ok):
    options = {"mean": (128,), "std": (64,), "min_cosine": least}
    result = compile_(small_net()[0], installed("rv1106"), samples=pictures(3), **options)
    assert (result.ok, result.precision) == (ok, "int8")
    assert 0.99 < result.outputs[0]["cosine"] < 1


@pytest.mark.vendor
def test_a_simulator_out_of_time_is_not_checked(compile_, installed, monkeypatch):
    real = Settings.request
    monkeypatch.setattr(Settings, "request", lambda x: replace(real(x), simulation_timeout=1e-6))
    result = compile_(between_convs([node("Relu", ["a"], ["b"])], size=200)[0], installed("bm1684"))

    assert result.ok and not result.checked
    assert result.outputs[0]["verdict"] == "not checked"
    assert "NOT CHECKED" in printed(result) and "agrees" not in printed(result)
