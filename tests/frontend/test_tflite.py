import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import npuopt
from npuopt.environments import Environment
from npuopt.errors import InputError, ToolchainError
from npuopt.frontend import tflite
from npuopt.frontend.exports import DiffersError, largest_error
from npuopt.testing import op_types


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    place, folder = Environment(tflite.CONVERTER), tmp_path_factory.mktemp("tflite")
    if (python := place.locate()) is None:
        pytest.skip(f"The converter is not installed. {place.how_to_get}")
    script = Path(__file__).with_name("tflite_models.py")
    subprocess.run([python, script, folder], env=place.variables(python), check=True)
    return folder


@pytest.mark.vendor
def test_mediapipes_transposed_conv_is_converted_and_checked(files, tmp_path):
    path, notes = tflite.convert(files / "segmenter.tflite", tmp_path)

    model = onnx.load(path)
    assert "ConvTranspose" in op_types(model) and len(model.graph.output) == 1
    assert float(notes[0].rpartition(" ")[2].rstrip(".")) < 1e-5
    assert str(tmp_path).encode() not in path.read_bytes()

    checked = onnx.load(path.with_name("checked.onnx"))
    [bias] = (tensor for tensor in checked.graph.initializer if np.prod(tensor.dims) == 2)
    bias.raw_data = np.float32([1, -2.01]).tobytes()
    onnx.save(checked, path)
    with pytest.raises(DiffersError):
        largest_error(tflite.results(path, path.with_name("probes.npz"), False), coarse=False)


@pytest.mark.vendor
def test_a_quantised_file_compiles_in_one_call(files, installed, tmp_path):
    result = npuopt.optimize(
        files / "quantised.tflite",
        installed("rk3588"),
        output=tmp_path / "m.onnx",
        compile=npuopt.CompileOptions(),
    )

    assert result.report.exit_code == 0 and (tmp_path / "m.rknn").exists()
    assert result.model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    assert result.model.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT


@pytest.mark.vendor
def test_an_unknown_operator_and_a_cut_file_are_named(files, tmp_path):
    (tmp_path / "cut.tflite").write_bytes((files / "quantised.tflite").read_bytes()[:200])

    with pytest.raises(InputError, match="TransformLandmarks"):
        npuopt.optimize(files / "custom.tflite", "rk3588")
    with pytest.raises(InputError, match="truncated or damaged"):
        npuopt.optimize(tmp_path / "cut.tflite", "rk3588")


def test_without_the_converter_the_message_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUOPT_CACHE", str(tmp_path))
    monkeypatch.delenv("NPUOPT_TFLITE_PYTHON", raising=False)
    (tmp_path / "model.bin").write_bytes(b"\x1c\0\0\0TFL3" + bytes(40))

    with pytest.raises(ToolchainError, match="npuopt toolchain install tflite"):
        npuopt.optimize(tmp_path / "model.bin", "rk3588")
