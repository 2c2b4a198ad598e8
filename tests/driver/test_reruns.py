"""A rerun loses neither an edited range table nor, if it fails, an earlier build."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from compiler_graphs import normal
from text_models import model

from npuopt.files import publish

INT8 = "m.onnx -t rk3588 -o o.onnx --data rows.npy --quantize int8"


@pytest.fixture(autouse=True)
def folder(cli):
    body = "h = Gemm(x, a) r = Relu(h) y = Gemm(r, b)"
    onnx.save(model("float[1,8] x", body, a=normal(8, 16), b=normal(16, 4, seed=1)), "m.onnx")
    np.save("rows.npy", normal(64, 8))


def edit(path="o.ranges.json", **changes):
    table = json.loads(Path("o.ranges.json").read_text())
    entry = table["ranges"]["x"]
    entry |= {key: by(entry[key]) if callable(by) else by for key, by in changes.items()}
    Path(path).write_text(json.dumps(table))
    return Path(path).read_bytes()


def contents(*names):
    files = (file for name in names for file in (Path(name), *Path(name).rglob("*")))
    return {file: file.read_bytes() for file in files if file.is_file()}


def test_an_edited_table_is_kept_and_an_untouched_one_is_replaced(cli):
    cli(INT8)
    assert cli(INT8)[0] == 0 and not list(Path().glob("*.edited*"))

    mine = edit(low=-4.5, high=4.5)
    assert cli(f"{INT8} --ranges o.ranges.json")[0] == 0
    assert Path("o.ranges.json").read_bytes() == mine

    assert "--ranges o.ranges.edited.json" in cli(INT8)[1]
    again = edit(high=5.5)
    cli(INT8)
    assert [file.read_bytes() for file in sorted(Path().glob("*.edited*"))] == [mine, again]


def test_an_edit_that_would_have_no_effect_is_refused(cli):
    cli(INT8)
    for changes, cause in [
        ({"dtype": "int16"}, "dtype 'int16'"),
        ({"dtype": "float16", "high": 5.5}, "dtype 'float16'"),
        ({"dtype": "uint8"}, "cannot be set"),
        ({"dtype": "uint8", "high": 5.5}, "cannot be set"),
        ({"zero_point": lambda old: old + 9}, "cannot be set"),
        ({"scale": 0.05}, "cannot be set"),
    ]:
        edit("mine.json", **changes)
        code, said = cli(f"{INT8} --ranges mine.json")
        assert code == 2 and cause in said, changes


def test_a_run_that_loses_its_accuracy_spares_the_int8_model(cli):
    cli(INT8)
    before = contents("o.onnx", "o.int8.onnx", "o.ranges.json")
    edit("mine.json", low=-1000.5, high=1000.5)

    code, said = cli(f"{INT8} --ranges mine.json")

    assert code == 5 and contents(*before) == before
    assert "o.failed" in said and Path("o.failed/o.int8.onnx").is_file()


@pytest.mark.vendor
def test_failed_runs_spare_the_compiled_file_its_folder_and_the_bundle(cli, installed):
    installed("rk3588")
    flags = "m.onnx -t rk3588 -o o.onnx --data rows.npy --keep-script --bundle b"
    cli(INT8)
    edit("mine.json", low=-1000.5, high=1000.5)
    assert cli(flags)[0] == 0
    before = contents("o.onnx", "o.rknn", "o.rknn.log", "o.build", "b")

    code, said = cli(f"{flags} --vendor-option no_such_option=2")
    assert code == 4 and "o.failed/o.rknn.log" in said and Path("o.failed/o.rknn.log").is_file()
    assert cli(f"{flags} --quantize int8 --ranges mine.json")[0] != 0

    assert contents("o.onnx", "o.rknn", "o.rknn.log", "o.build", "b") == before


def test_a_folder_comes_back_if_its_successor_cannot_be_moved_in(monkeypatch):
    for name in ("old", "draft"):
        Path(name).mkdir()
        Path(name, "file").write_text(name)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        publish(Path("draft"), Path("old"))

    assert Path("old/file").read_text() == "old"
