"""--split-host on the command line: its files, and those that an earlier run left."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from compiler_graphs import pictures, run
from misfit_models import PICTURE, nms_detector, run_chain, with_front_end, with_middle, with_tail

import npuopt
from npuopt.cli.main import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(model, *flags, target="rk1808", name="in.onnx", **saving):
        onnx.save(model, name, **saving)
        code = main([name, "-t", target, "-o", "m.onnx", *flags])
        return code, "".join(capsys.readouterr())

    return call


def files():
    return sorted(path.name for path in Path().glob("m.*"))


def test_the_parts_are_written_beside_the_model(cli):
    code, said = cli(nms_detector(), "--split-host", "--report", "r.json")
    assert code == 0 and files() == ["m.onnx", "m.post.onnx"]
    assert "To the host: nms" in said and "Wrote m.onnx, m.post.onnx" in said
    got = run_chain(map(onnx.load, files()), PICTURE)
    np.testing.assert_array_equal(got["kept"], run(nms_detector(), PICTURE)["kept"])
    host = json.loads(Path("r.json").read_text())["host"]
    assert list(host["parts"]["post"]["outputs"]) == ["kept", "boxes"]
    assert npuopt.Report.load("r.json").is_split


def test_the_manuals_way_to_run_the_parts_works(cli):
    cli(nms_detector(), "--split-host")
    page = (Path(__file__).parents[2] / "docs/when-it-does-not-fit.md").read_text(encoding="utf-8")
    scope = {"image": PICTURE["x"]}
    exec(page.split("```python")[1].split("```")[0], scope)
    np.testing.assert_array_equal(scope["tensors"]["kept"], run(nms_detector(), PICTURE)["kept"])


def test_a_later_run_removes_the_parts_that_it_does_not_need(cli):
    external = {"save_as_external_data": True, "location": "in.data"}
    assert cli(with_front_end(), "--split-host", **external)[0] == 0
    assert {"m.pre.onnx", "m.onnx.data"} < set(files())

    code, said = cli(nms_detector(), "--split-host")
    assert code == 0 and "m.pre.onnx belonged to an earlier m.onnx" in said
    assert not [name for name in files() if ".pre." in name]
    assert cli(nms_detector())[0] == 1 and "m.post.onnx" not in files()


def test_a_file_of_the_users_own_is_never_removed(cli):
    onnx.save(with_middle(), "m.pre.onnx")
    Path("m.post.onnx").write_text("notes")
    code, said = cli(with_tail([], ["features"]))
    assert code == 0 and files() == ["m.onnx", "m.post.onnx", "m.pre.onnx"]
    assert "m.pre.onnx is not npuopt's" in said


def test_a_part_never_replaces_the_input(cli):
    code, said = cli(nms_detector(), "--split-host", name="m.post.onnx")
    assert code == 2 and "is an input" in said and files() == ["m.post.onnx"]
    assert onnx.load("m.post.onnx") == nms_detector()


def test_the_same_call_gives_the_same_bytes(cli):
    results = []
    for _ in range(2):
        cli(nms_detector(), "--split-host")
        results.append([Path(name).read_bytes() for name in files()])
    assert results[0] == results[1]


def test_a_chain_is_written_in_a_stated_order_and_later_removed(cli):
    code, said = cli(with_middle(), "--split-host", "--report", "r.json", "--report", "r.html")

    assert code == 0 and "in 2 parts" in said and "3. NPU: part3" in Path("r.html").read_text()
    order = [(name, on_npu) for name, on_npu, _ in npuopt.Report.load("r.json").order]
    assert order == [("npu", True), ("part2", False), ("part3", True)]
    for chain in (["m.onnx", "m.part2.onnx", "m.part3.onnx"], ["m.onnx", "m.post.onnx"]):
        got = run_chain(map(onnx.load, chain), PICTURE)["y"]
        np.testing.assert_allclose(got, run(with_middle(), PICTURE)["y"], atol=1e-5)
    assert cli(with_middle())[0] == 1 and files() == ["m.onnx"]


@pytest.mark.vendor
def test_every_part_on_the_npu_is_compiled(cli, installed):
    installed("bm1684")
    code, said = cli(with_middle(), "--split-host", "--compile", target="bm1684")
    assert code == 0 and said.count("its simulator agrees") == 2, said
    assert {"m.bmodel", "m.part3.bmodel"} < set(files())


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        (["--max-host-share", "50"], "without --split-host"),
        (["--split-host", "--max-host-share", "101"], "0 to 100"),
        (["--split-host", "--max-host-share", "nan"], "0 to 100"),
    ],
)
def test_a_bad_share_is_refused(cli, flags, cure):
    code, said = cli(with_middle(), *flags)
    assert code == 2 and cure in said and not files()


def test_samples_reach_the_npu_through_the_front_end(cli):
    """The build folder for a toolkit that is not installed shows what a compiler would get."""
    raw = pictures(1)[0]["x"]
    np.save("picture.npy", raw)
    flags = ["--compile", "--quantize", "int8", "--data", "picture.npy", "--mean", "128"]
    _, said = cli(with_front_end(), "--split-host", *flags, "--std", "64")

    assert "does not apply the mean and std" in said
    assert json.loads(Path("m.build/build.json").read_text())["mean"] is None
    fed = np.load("m.build/calibration/0-input-0.npy").transpose(0, 3, 1, 2)
    np.testing.assert_allclose(fed, np.arctan((raw - 128) / 64), atol=1e-6)


def test_nothing_is_calibrated_behind_a_front_end_that_cannot_run(cli):
    model = with_front_end()
    model.graph.node[0].domain = "mine"
    model.opset_import.append(onnx.helper.make_opsetid("mine", 1))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("angles", 1, [1, 3, 12, 12]))
    np.save("picture.npy", PICTURE["x"])
    int8 = ["--compile", "--quantize", "int8", "--data", "picture.npy"]
    code, said = cli(model, "--split-host", *int8)
    assert code == 2 and "cannot run Atan" in said and not files()

    code, said = cli(model, "--split-host")
    assert code == 1 and "Not checked as a whole" in said and files() == ["m.onnx", "m.pre.onnx"]


def test_the_check_and_the_compiler_share_one_mean(tmp_path):
    def compile_(mean, options):
        model, output = with_tail([], ["features"]), tmp_path / "m.onnx"
        npuopt.optimize(model, "rk1808", output=output, mean=mean, compile=options)

    compile_([5], npuopt.CompileOptions())
    assert json.loads((tmp_path / "m.build/build.json").read_text())["mean"] == [[5, 5, 5]]
