"""Converting checkpoints that hold a pickled model."""

import pathlib
import pickle
import shlex

import numpy as np
import onnx_ir as ir
import pytest
from torch_files import NET, assert_computes, forget, home, imported, outputs, rewrite, run

from npuopt.errors import CheckError, InputError
from npuopt.frontend.usage import read_usage

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]
nn = torch.nn


# The shape of YOLOv5's classes, written for this test: a head that caches its grid.
YOLO = """
import torch
from torch import nn

class Detect(nn.Module):
    export = False

    def __init__(self):
        super().__init__()
        self.nl, self.grid, self.m = 1, [torch.zeros(1)], nn.Conv2d(3, 6, 32, 32)
        self.register_buffer("anchor_grid", torch.ones(1, 1, 1, 1))

    def _make_grid(self, nx, ny, i=0):
        return torch.arange(nx * ny).float().view(1, 1, ny, nx), torch.ones(1, 1, ny, nx)

    def forward(self, x):
        raw = self.m(x)
        if self.training:
            return [raw]
        if self.grid[0].shape[2:] != raw.shape[2:]:
            self.grid[0], self.anchor_grid[0] = self._make_grid(raw.shape[3], raw.shape[2])
        return ((raw.sigmoid() + self.grid[0]) * self.anchor_grid[0]).flatten(2), [raw]

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.stride = Detect(), torch.tensor([32.0])

    def forward(self, x, augment=False):
        return self.head(x)
"""


@pytest.mark.parametrize("zipped", [True, False])
def test_a_refusal_gives_the_command_that_works(code, zipped):
    net, path = code.Net(), home(code) / "best.pt"
    torch.save(net, path, _use_new_zipfile_serialization=zipped)
    forget("netcode")

    with pytest.raises(InputError, match=r"netcode\.Net") as refusal:
        run(path)
    *_, trust, flag, source = shlex.split(str(refusal.value).splitlines()[-1])

    assert (trust, flag) == ("--trust-pickle", "--source")
    assert_computes(run(path, trust_pickle=True, source=pathlib.Path(source)), net)
    assert sorted(file.name for file in pathlib.Path(source).iterdir()) == ["best.pt", "netcode.py"]


def test_a_training_checkpoint_from_a_windows_gpu(here, code):
    ema = code.Net().half()
    torch.save(
        {
            "model": nn.DataParallel(code.Net().half()),
            "ema": nn.DataParallel(ema),
            "loss": nn.MSELoss(),
            "folder": pathlib.PurePosixPath("runs"),
        },
        "last.pt",
    )

    def as_on_windows(name, data):
        if not name.endswith("data.pkl"):
            return data
        data = data.replace(b"PurePosixPath", b"WindowsPath")
        return data.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")

    rewrite("last.pt", as_on_windows)

    conversion = run("last.pt", trust_pickle=True, source=home(code))

    assert_computes(conversion, ema)
    assert "Took the checkpoint's 'ema', not 'model'." in conversion.notes


def test_a_model_saved_with_plain_pickle(here, code):
    net = code.Net()
    pathlib.Path("net.pkl").write_bytes(pickle.dumps(net))
    assert_computes(run("net.pkl", trust_pickle=True, source=home(code)), net)


def test_a_class_from_the_training_script_is_found_without_training(here, code, tmp_path):
    net = code.Net()
    torch.save(net, "net.pt")
    rewrite("net.pt", lambda _, data: data.replace(b"cnetcode\n", b"c__main__\n"))
    script = f"import a_plotting_library\n{NET}\nlog = open('trace', 'w')\nlog.close()\n"
    (tmp_path / "train.py").write_text(script)

    assert_computes(run("net.pt", trust_pickle=True), net)
    assert not (tmp_path / "trace").exists()


def test_code_of_another_version_is_named(here, code):
    torch.save(code.Net(), "net.pt")
    forget("netcode")
    (home(code) / "netcode.py").write_text("")
    with pytest.raises(InputError, match=r"does not match the code found.*'Net'"):
        run("net.pt", trust_pickle=True, source=home(code))


def test_a_yolov5_checkpoint_gives_one_output_at_its_trained_size(here, tmp_path):
    (tmp_path / "v5/models").mkdir(parents=True)
    (tmp_path / "v5/models/yolo.py").write_text(YOLO)
    model = imported(tmp_path / "v5", "models.yolo").Model().half()
    model.head.grid = [torch.full((1, 1, 2, 2), 99.0)]  # Stale, and of the size to be asked for.
    torch.save({"model": model, "ema": None, "opt": {"imgsz": 50}}, "best.pt")

    conversion = run("best.pt", [], trust_pickle=True, source=tmp_path / "v5")

    x = torch.rand(1, 3, 64, 64)
    (actual,) = outputs(conversion, x)
    expected = model.float().head.m(x).sigmoid().flatten(2) + torch.arange(4)
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)
    with pytest.raises(InputError, match=r"multiples of 32.*64x64"):
        run("best.pt", [(None, (1, 3, 50, 50))], trust_pickle=True, source=tmp_path / "v5")


def test_an_ultralytics_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("YOLO_OFFLINE", "True")
    yolo = pytest.importorskip("ultralytics").YOLO("yolo11n.yaml")
    yolo.save("best.pt")
    torch.save(torch.load("best.pt", weights_only=False) | {"train_args": {"imgsz": 64}}, "best.pt")
    with pytest.raises(InputError, match=r"(?s)Ultralytics.*rk1808 --trust-pickle$"):
        run("best.pt", [])

    conversion = run("best.pt", [], trust_pickle=True)

    x = torch.rand(1, 3, 64, 64)
    (actual,) = outputs(conversion, x)
    expected = yolo.model.half().float().eval()(x)[0]
    assert actual.shape == (1, 84, 84)
    assert read_usage(ir.load(conversion.onnx_path), None).resize == "letterbox"
    np.testing.assert_allclose(actual, expected.detach(), rtol=1e-4, atol=1e-6)


def test_a_branch_that_tracing_fixed_is_caught(here, code):
    torch.save(code.Branches(), "net.pt")
    with pytest.raises(CheckError, match="differs from PyTorch at 'output0'"):
        run("net.pt", trust_pickle=True, source=home(code))
