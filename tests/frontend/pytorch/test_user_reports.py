"""Three situations in which users' PyTorch files failed in the vendors' tools, rebuilt whole."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]
nn = torch.nn


def run(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]


def test_an_old_format_torch_save_file_for_rknn(cli):
    """RKNN-Toolkit says only "failed finding central directory"."""
    net = nn.Sequential(nn.Conv2d(3, 4, 3, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout())
    torch.save(net, "model.pt", _use_new_zipfile_serialization=False)

    code, text = cli("model.pt -t rk1808")
    assert code == 2
    assert "before PyTorch 1.6" in text
    code, text = cli(text.splitlines()[-1].strip())

    assert code == 0, text
    x = torch.randn(1, 3, 224, 224)
    np.testing.assert_allclose(run("model.rk1808.onnx", x), net.eval()(x).detach(), atol=1e-5)


def test_a_quantisation_aware_model_for_rv1126(cli):
    """It builds in RKNN-Toolkit, and then fails to load with RKNN_ERR_MODEL_INVALID."""
    quantization = pytest.importorskip("torch.ao.quantization")
    torch.backends.quantized.engine = "qnnpack"
    block = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.Flatten(), nn.Linear(128, 20), quantization.DeQuantStub()]
    net = nn.Sequential(quantization.QuantStub(), *block, *head)
    net.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    net = quantization.prepare_qat(quantization.fuse_modules_qat(net, [["1", "2", "3"]]))
    for _ in range(20):
        net(torch.randn(16, 3, 8, 8))
    net, x = quantization.convert(net.eval()), torch.randn(1, 3, 8, 8)
    torch.jit.trace(net, x).save("qat.pt")
    command = "qat.pt -t rv1126 --input-shape 1,3,8,8"

    code, text = cli(command)
    assert code == 1, text
    assert "--dequantize" in text
    assert "per-channel" in text
    code, text = cli(f"{command} --dequantize")

    assert code == 0, text
    assert not [n for n in onnx.load("qat.rv1126.onnx").graph.node if "uantize" in n.op_type]
    np.testing.assert_allclose(run("qat.rv1126.onnx", x), net(x), atol=4 * net[6].scale)


@pytest.mark.vendor
def test_a_yolo_checkpoint_for_bm1684(cli, installed, tmp_path, monkeypatch):
    """bmnetp says only "file not found: archive/constants.pkl"."""
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("YOLO_OFFLINE", "True")
    ultralytics = pytest.importorskip("ultralytics")
    installed("bm1684")
    ultralytics.YOLO("yolov5n.yaml").save("best.pt")

    code, text = cli("best.pt -t bm1684 --input-shape 1,3,64,64 --compile")
    assert code == 2
    assert "written by Ultralytics" in text
    code, text = cli(text.splitlines()[-1].strip())

    assert code == 0, text
    assert Path("best.bm1684.bmodel").read_bytes().startswith(b"\xee\xaa\x55\xff")
