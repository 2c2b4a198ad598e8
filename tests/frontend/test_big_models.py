"""External data in and out, and weights that stay on disk until they are needed."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from text_models import model

import npuopt
from npuopt.frontend.source import Source
from npuopt.testing import assert_same_outputs


def network():
    body = "a = Gather(table, x) b = MatMul(a, w) y = Mul(b, c)"
    return model("int64[4] x", body, table=(1 << 14, 64), w=(64, 8), c=(8,))


@pytest.fixture
def external(cli):
    onnx.save(network(), "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    return Path("m.onnx")


def test_reading_a_model_leaves_its_weights_on_disk(external):
    tracemalloc.start()
    graph = Source(external).load().graph
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < graph.initializers["table"].const_value.nbytes / 4


def test_external_weights_come_out_in_one_file_beside_the_result(cli, external):
    Path("out").mkdir()
    assert cli("m.onnx -t rk3588 -o out/r.onnx")[0] == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["r.onnx", "r.onnx.data"]
    assert Path("out/r.onnx").stat().st_size < 4000
    assert_same_outputs(network(), onnx.load("out/r.onnx"))


def test_weights_too_big_for_one_file_become_external(cli, monkeypatch):
    monkeypatch.setattr("npuopt.irgraph.store.INLINE_LIMIT", 1 << 20)
    result = npuopt.optimize(network(), "rk3588", output="r.onnx")
    assert result.report.files == ["r.onnx", "r.onnx.data"]
    assert_same_outputs(network(), onnx.load("r.onnx"))


def test_the_inputs_weight_file_is_never_overwritten(cli):
    onnx.save(network(), "m.onnx", save_as_external_data=True, location="r.onnx.data")
    weights = Path("r.onnx.data").read_bytes()
    for output in ("r.onnx", "r.onnx.data"):
        code, text = cli(f"m.onnx -t rk3588 -o {output}")
        assert code == 2
        assert "would be overwritten" in text
    assert Path("r.onnx.data").read_bytes() == weights


def test_a_truncated_weight_file_is_named(cli, external):
    np.zeros(9).tofile("table")
    code, text = cli("m.onnx -t rk3588")
    assert code == 2
    assert "table is truncated" in text
