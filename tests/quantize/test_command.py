"""--quantize int8 as a user calls it: files, verdicts, the range table and bad calls."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from compiler_graphs import normal, run
from int8_models import mobile_net, quantize, samples
from onnx.numpy_helper import to_array
from text_models import model

import npuopt

CALL = "m.onnx -t bm1684 -o out.onnx --quantize int8 --data samples"


@pytest.fixture
def folder(cli):
    onnx.save(mobile_net(spread=7), "m.onnx")
    Path("samples").mkdir()
    for index, sample in enumerate(samples(32)):
        np.save(f"samples/{index:02}.npy", sample["x"])


def test_it_needs_no_toolchain_and_says_what_it_kept(cli, folder):
    code, said = cli(CALL)
    assert code == 0 and "On 8 held-out samples: loss of " in said and "\u00b1" in said
    assert {"out.onnx", "out.int8.onnx", "out.ranges.json"} <= {p.name for p in Path().iterdir()}
    assert "QuantizeLinear" not in {node.op_type for node in onnx.load("out.onnx").graph.node}
    cli(f"{CALL} --max-loss 0.01 -o strict.onnx --report s.html --report s.json")
    worst = npuopt.Report.load("s.json").accuracy["layers"][0]
    page = Path("s.html").read_text(encoding="utf-8")
    assert "Loss by layer" in page and worst["share"] > 0.05 and f"{worst['share']:.1%}" in page


def test_an_edited_range_is_obeyed_and_a_ruinous_one_fails_the_run(cli, folder):
    cli(CALL)
    first, table = Path("out.int8.onnx").read_bytes(), Path("out.ranges.json").read_text()
    edited = json.loads(table)
    assert edited["version"] == 2 and edited["gains"]
    assert cli(f"{CALL} --ranges out.ranges.json")[0] == 0
    assert Path("out.ranges.json").read_text() == table
    assert Path("out.int8.onnx").read_bytes() == first

    edited["ranges"]["b"]["high"] = 255 * 64
    edited["floats"] = ["y"]
    Path("mine.json").write_text(json.dumps(edited), encoding="utf-8-sig")
    code, said = cli(f"{CALL} --ranges mine.json")
    assert code == 5 and "OVER" in said and "Try leaving out --ranges" in said
    stored = {x.name: to_array(x) for x in onnx.load("out.failed/out.int8.onnx").graph.initializer}
    assert stored["b.scale"] == 64 and "y.scale" not in stored
    assert cli(f"{CALL} --ranges mine.json --max-loss 100")[0] == 0


def test_copies_of_one_sample_are_no_evidence():
    report = quantize(mobile_net(), "rk3588", samples(1) * 40).report
    assert report.exit_code == 6 and "one distinct sample is too few" in report.accuracy.doubt
    assert any("39 of the samples are identical" in note for note in report.notes)


@pytest.mark.parametrize("count", [4, 31])
def test_few_samples_are_still_judged(count):
    """One scale for both features drowns the second, which is all that the model reads."""
    source = model("float[1,2] x", "y = Gemm(x, w)", w=np.float32([[0, 0], [1, -1]]))
    rows = [{"x": normal(1, 2, seed=seed) * np.float32([3000, 1])} for seed in range(count)]
    report = quantize(source, "rk3588", rows).report
    assert report.exit_code in (5, 6) and "samples lose less" not in report.accuracy.advice


def test_whole_numbers_take_every_sample_to_settle():
    source = model("float[1,2] x", "a = Gemm(x, w) y = ArgMax<axis=1>(a)", w=np.eye(2, dtype="f"))
    rows = [{"x": np.float32([[(-1) ** seed * (1 + seed / 64), 0]])} for seed in range(64)]
    assert quantize(source, "rk3588", rows[:16]).report.exit_code == 6
    report = quantize(source, "rk3588", rows).report
    assert report.exit_code == 0 and report.accuracy.losses[0].samples == 64


def test_a_plugin_brings_a_task(cli, folder):
    text = "import npuopt\n@npuopt.task('y', limit=1)\ndef strict(floats, int8):\n    return 0.9\n"
    Path("mine.py").write_text(text)
    code, said = cli(f"{CALL} --plugin mine.py")
    assert code == 5 and "custom, by your strict" in said and "your score 90.0%" in said


@pytest.mark.parametrize(
    ("line", "encoding"),
    [("{1}\n", "utf-8"), ("{0:02}.npy,{1}\r\n", "utf-16"), ("{0:02} {1}\n", "ascii")],
)
def test_labels_give_both_accuracies(cli, folder, line, encoding):
    answers = [run(mobile_net(spread=7), sample)["y"].argmax() for sample in samples(32)]
    lines = [line.format(*entry) for entry in enumerate(answers)]
    text = "".join(["file,class\n", *lines[::-1]] if "{0" in line else lines)
    Path("labels.txt").write_bytes(text.encode(encoding))
    code, said = cli(f"{CALL} --labels labels.txt")
    assert code == 0 and "top-1 in floats 100.0" in said and "top-1 in INT8" in said


def test_a_function_of_the_users_judges():
    def halved(expected, actual):
        return 0.5 * (expected["y"].shape == actual["y"].shape)

    report = quantize(mobile_net(), "rk1808", samples(32), task=halved).report
    assert report.exit_code == 5 and report.accuracy["values"] == {"your score": 50}
    with pytest.raises(npuopt.InputError, match="from 0 to 1"):
        quantize(mobile_net(), "rk1808", samples(4), task=lambda expected, actual: 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("m.onnx -t rk3588 --quantize int8", "needs samples"),
        ("m.onnx -t rk3588 --max-loss 1", "Add --quantize int8"),
        ("m.onnx -t rk3588 --quantize fp16", "Add --compile"),
        (f"{CALL} --calibration kl", "Give it --compile"),
        (f"{CALL} --compile --calibration mmse", "Did you mean 'mse'"),
        (f"{CALL} --task clases", "Did you mean 'classes'"),
        (f"{CALL} --task boxes", "no layout that --task boxes can read"),
        (f"{CALL} --max-loss nan", "from 0 up"),
        (f"{CALL} --labels short.txt", "2 classes for 32 samples"),
        (f"{CALL} --ranges other.json", "no tensor 'nowhere'"),
        (f"{CALL} --ranges short.txt", "line 2 is not JSON"),
    ],
)
def test_a_bad_call_names_its_cause_and_writes_nothing(cli, folder, call, message):
    Path("short.txt").write_text("1\n2\n")
    npuopt.write_ranges({"nowhere": npuopt.Range(0, 255, 1, 0, "uint8")}, "other.json")
    code, said = cli(call)
    assert code == 2 and message in said and not list(Path().glob("out*"))
