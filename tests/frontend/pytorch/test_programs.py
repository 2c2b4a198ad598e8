"""Converting torch.export programs."""

import io
import json
import pathlib

import pytest
from torch_files import MakesFolder, assert_computes, rewrite, run

from npuopt.errors import InputError

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


@pytest.fixture
def program(code):
    net = code.Net().eval()
    dynamic = {"image": {0: torch.export.Dim("batch"), 2: torch.export.Dim.AUTO}}
    exported = torch.export.export(net, (torch.rand(2, 3, 8, 8),), dynamic_shapes=dynamic)
    torch.export.save(exported, "net.pt2")
    return net


def test_an_exported_program_converts_to_the_same_bytes_with_no_paths(program, tmp_path):
    pathlib.Path("net.pt2").rename("net.model")
    first, second = run("net.model", []), run("net.model", [], folder="elsewhere")

    assert_computes(first, program, (1, 3, 12, 8))
    assert first.onnx_path.read_bytes() == second.onnx_path.read_bytes()
    assert tmp_path.name.encode() not in first.onnx_path.read_bytes()
    assert list(first.onnx_path.parent.iterdir()) == [first.onnx_path]


def test_an_exported_program_from_a_gpu_keeps_its_shape(here, program):
    rewrite("net.pt2", lambda _, d: d.replace(b'"cpu", "index": null', b'"cuda", "index": 0'))
    assert_computes(run("net.pt2"), program)
    with pytest.raises(InputError, match=r"exported for image \[\?, 3, \?, 8\]"):
        run("net.pt2", [(None, (1, 3, 8, 9))])


def test_a_program_exported_in_training_mode_is_refused(here, code):
    torch.export.save(torch.export.export(code.Net(), (torch.rand(2, 3, 8, 8),)), "net.pt2")
    with pytest.raises(InputError, match="training mode"):
        run("net.pt2", [])


def with_pickled_code(name, data):
    return saved(MakesFolder()) if "sample_inputs" in name else data


def with_code_as_guard(name, data):
    if "/models/" not in name:
        return data
    return json.dumps(json.loads(data) | {"guards_code": ["open('trace', 'w')"]}).encode()


def with_code_as_size(_, data):
    return data.replace(b'"expr_str": "', b"\"expr_str\": \"open('trace', 'w') and ")


@pytest.mark.parametrize("change", [with_pickled_code, with_code_as_guard, with_code_as_size])
def test_code_in_an_exported_program_needs_trust(program, tmp_path, change):
    rewrite("net.pt2", change)
    with pytest.raises(InputError, match=r"--trust-pickle$"):
        run("net.pt2")
    assert not (tmp_path / "trace").exists()


def test_the_child_stops_pickled_code_that_the_audit_missed(program, tmp_path, monkeypatch):
    rewrite("net.pt2", with_pickled_code)
    monkeypatch.setattr("npuopt.frontend.pytorch.audit.code_in", lambda *_: [])
    with pytest.raises(InputError, match=r"(?s)mkdir.*--trust-pickle$"):
        run("net.pt2")
    assert not (tmp_path / "trace").exists()
