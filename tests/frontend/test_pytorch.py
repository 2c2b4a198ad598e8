"""Converting real PyTorch files. Most tests call the worker directly, to import torch once."""

import importlib
import io
import json
import os
import pathlib
import pickle
import shlex
import sys
import zipfile
from argparse import Namespace

import numpy as np
import onnx
import onnxruntime
import pytest

from npuopt.errors import CheckError, InputError
from npuopt.frontend.pytorch import TorchOptions, convert, launch
from npuopt.frontend.sniff import Kind, identify

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]
nn = torch.nn

SHAPE = [(None, (1, 3, 8, 8))]
NET = """
import torch
from torch import nn

WIDTH = 4

class Net(nn.Module):
    def __init__(self, classes=5, depth=1):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, WIDTH, 3), nn.BatchNorm2d(WIDTH)
        self.blocks = nn.Sequential(*(nn.Conv2d(WIDTH, WIDTH, 1) for _ in range(depth)))
        self.drop, self.fc = nn.Dropout(0.5), nn.Linear(WIDTH, classes)
        self.norm.running_mean.uniform_(-1, 1)

    def forward(self, image):
        x = self.blocks(self.norm(self.conv(image)).relu())
        return self.fc(self.drop(x.mean((2, 3))))

class Branches(nn.Module):
    def forward(self, x):
        scores = x * 1e-3 if x.min() >= 0 else x * 1.01e-3
        return torch.cat([x * 500, scores], 1)
"""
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


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    torch.manual_seed(1)
    yield
    forget("netcode", "models", "models.yolo")


@pytest.fixture
def here(monkeypatch):
    """Run the worker in this process."""
    from npuopt.frontend.pytorch import worker

    monkeypatch.setattr(launch, "run_in_child", worker.run)


@pytest.fixture
def code(tmp_path):
    """A module with Net in it, in a folder that is not on the import path."""
    folder = tmp_path / "my 代码"
    folder.mkdir()
    (folder / "netcode.py").write_text(NET)
    return imported(folder, "netcode")


def imported(folder, name):
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    module = importlib.import_module(name)
    sys.path.pop(0)
    return module


def forget(*names):
    for name in names:
        sys.modules.pop(name, None)


def home(module):
    return pathlib.Path(module.__file__).parent


def run(path, shapes=SHAPE, folder="out", **options):
    pathlib.Path(folder).mkdir(exist_ok=True)
    path = pathlib.Path(path)
    chosen = TorchOptions(shapes, command=f"npuopt {path} -t rk1808", **options)
    return convert(path, identify(path), chosen, pathlib.Path(folder).resolve())


def outputs(conversion, *inputs):
    session = onnxruntime.InferenceSession(str(conversion.onnx_path))
    return session.run(None, {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs)})


def assert_computes(conversion, model, shape=(1, 3, 8, 8)):
    x = torch.randn(shape)
    (actual,) = outputs(conversion, x)
    np.testing.assert_allclose(actual, model.float().eval()(x).detach(), atol=1e-5)


def names(values):
    return [value.name for value in values]


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    changed = {name: change(name, data) for name, data in members.items()}
    assert changed != members
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in changed.items():
            archive.writestr(name, data)


class MakesFolder:
    """Leaves a trace if it is ever unpickled."""

    def __reduce__(self):
        return os.mkdir, ("trace",)


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("how", ["trace", "script", "freeze", "half"])
def test_torchscript_converts(here, code, how):
    net = code.Net().half().float().eval()
    module = torch.jit.trace(net, torch.rand(1, 3, 8, 8))
    if how == "script":
        module = torch.jit.script(net.train())
    module = torch.jit.freeze(module) if how == "freeze" else module
    (module.half() if how == "half" else module).save("net.bin")

    conversion = run("net.bin")

    assert_computes(conversion, net)
    assert names(onnx.load(conversion.onnx_path).graph.input) == ["image"]
    assert conversion.error < 1e-5


def test_a_trace_made_in_training_mode_is_refused(here, code):
    torch.jit.trace(code.Net(), torch.rand(2, 3, 8, 8), check_trace=False).save("net.pt")
    with pytest.raises(InputError, match=r"training mode.*eval\(\)"):
        run("net.pt")


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)

    def forward(self, tokens, features):
        total = self.embed(tokens) + features
        return {"total": total, "mean": total.mean(1) + torch.ones(4, device="cpu")}


def test_torchscript_with_named_integer_inputs_traced_on_a_gpu(here):
    net, inputs = TwoInputs(), (torch.tensor([[3, 9]]), torch.rand(1, 2, 4))
    torch.jit.trace(net, inputs, strict=False).save("net.pt")
    rewrite("net.pt", lambda _, data: data.replace(b'device("cpu")', b'device("cuda:0")'))

    conversion = run("net.pt", [("features", (1, 2, 4)), ("tokens", (1, 2))])

    assert names(onnx.load(conversion.onnx_path).graph.output) == ["total", "mean"]
    np.testing.assert_allclose(outputs(conversion, *inputs)[1], net(*inputs)["mean"].detach(), 1e-5)
    with pytest.raises(InputError, match="takes the inputs tokens, features"):
        run("net.pt", [(None, (1, 2))])
    with pytest.raises(InputError, match="Did you mean 'features'"):
        run("net.pt", [("tokens", (1, 2)), ("feature", (1, 2, 4))])


def test_a_wrong_shape_is_named(here, code):
    torch.jit.script(code.Net()).save("net.pt")
    with pytest.raises(InputError, match=r"does not run on image \[1, 8, 8, 3\].*channels"):
        run("net.pt", [(None, (1, 8, 8, 3))])


def test_torchscript_that_writes_files_needs_trust(tmp_path):
    class Writes(nn.Module):
        def forward(self, x):
            torch.save(x, "trace")
            return x

    torch.jit.script(Writes()).save("net.pt")
    with pytest.raises(InputError, match=r"(?s)torch\.save.*--trust-pickle$"):
        run("net.pt")
    assert not (tmp_path / "trace").exists()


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
    np.testing.assert_allclose(actual, expected.detach(), rtol=1e-4, atol=1e-6)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "state_dict": prefixed("module.", state)},
        lambda state: {
            "state_dict": prefixed("model._orig_mod.", state) | {"loss.w": torch.ones(1)}
        },
        lambda state: {"model": {k: v * 0 for k, v in state.items()}, "model_ema": state},
        lambda state: {k: v for k, v in state.items() if "num_batches" not in k},
    ],
)
def test_weights_load_into_a_factory(here, code, wrap):
    net = code.Net(classes=2)
    torch.save(wrap(net.state_dict()), "weights.pth")
    assert identify("weights.pth").kind is Kind.STATE_DICT
    assert_computes(run("weights.pth", factory="netcode:Net(classes=2)", source=home(code)), net)


def test_safetensors_load_into_a_factory_named_by_its_file(here, code):
    net = code.Net()
    pytest.importorskip("safetensors.torch").save_file(net.state_dict(), "weights.bin")
    assert_computes(run("weights.bin", factory=f"{code.__file__}:Net"), net)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("netcode:Net(depth=0)", r"the model lacks 2 \(blocks.0.weight"),
        ("netcode:Net(depth=2)", r"the file lacks 2 \(blocks.1.weight"),
        ("netcode:Net(classes=7)", "size mismatch for fc.weight"),
        ("netcode:Nett", "no attribute 'Nett'"),
        ("netkode:Net", "'netkode', which is neither installed nor in"),
        ("builtins:dict", "returned dict"),
    ],
)
def test_a_factory_that_does_not_fit_is_refused(here, code, factory, message):
    torch.save(code.Net().state_dict(), "weights.pth")
    with pytest.raises(InputError, match=message):
        run("weights.pth", factory=factory, source=home(code))


def test_two_sets_of_weights_are_not_chosen_between(here, code):
    torch.save({"teacher": code.Net().state_dict(), "student": code.Net().state_dict()}, "w.pth")
    with pytest.raises(InputError, match="'teacher', 'student'"):
        run("w.pth", factory="netcode:Net", source=home(code))


def test_objects_beside_weights_run_only_with_trust(here, code, tmp_path):
    net = code.Net()
    torch.save({"model": net.state_dict(), "args": Namespace(hook=MakesFolder())}, "w.pth")
    options = {"factory": "netcode:Net", "source": home(code)}
    with pytest.raises(InputError, match=r"--trust-pickle$"):
        run("w.pth", **options)
    assert not (tmp_path / "trace").exists()
    assert_computes(run("w.pth", trust_pickle=True, **options), net)
    assert (tmp_path / "trace").exists()


def test_a_pickled_loss_beside_weights_is_not_taken_for_the_model(here, code):
    net = code.Net()
    torch.save({"net": net.state_dict(), "criterion": nn.CrossEntropyLoss(torch.ones(5))}, "w.pth")
    options = {"trust_pickle": True, "source": home(code)}
    with pytest.raises(InputError, match=r"--factory MODULE:CALLABLE$"):
        run("w.pth", **options)
    assert_computes(run("w.pth", factory="netcode:Net", **options), net)


def test_a_truncated_old_format_file_is_named(here, code):
    torch.save(code.Net().state_dict(), "w.pth", _use_new_zipfile_serialization=False)
    os.truncate("w.pth", os.path.getsize("w.pth") - 10)  # noqa: PTH202
    with pytest.raises(InputError, match="truncated"):
        run("w.pth", factory="netcode:Net", source=home(code))


class Unexportable(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x)


def test_a_branch_that_tracing_fixed_is_caught(here, code):
    torch.save(code.Branches(), "net.pt")
    with pytest.raises(CheckError, match="differs from PyTorch at 'output0'"):
        run("net.pt", trust_pickle=True, source=home(code))


def test_an_operator_with_no_onnx_form_is_named(here):
    torch.jit.script(Unexportable()).save("net.pt")
    with pytest.raises(InputError, match=r"cannot export.*linalg_eig"):
        run("net.pt")


def test_a_crash_in_the_models_code_is_one_message(code):
    torch.save(code.Net().state_dict(), "w.pth")
    with pytest.raises(InputError, match="stopped with status 7"):
        run("w.pth", factory="os:_exit(7)")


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


def quantisation_aware_net(engine):
    quantization = pytest.importorskip("torch.ao.quantization")
    torch.backends.quantized.engine = "qnnpack"
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    stubs = quantization.QuantStub(), quantization.DeQuantStub()
    net = nn.Sequential(stubs[0], *layers, nn.Linear(72, 20), stubs[1])
    net.qconfig = quantization.get_default_qat_qconfig(engine)
    net = quantization.prepare_qat(quantization.fuse_modules_qat(net, [["1", "2", "3"]]))
    for _ in range(20):
        net(torch.randn(16, 3, 8, 8))
    return net.eval()


@pytest.mark.parametrize("engine", ["qnnpack", "fbgemm"])
def test_quantised_torchscript_converts_and_dequantizes(here, engine):
    import onnx_ir

    from npuopt.frontend.dequantize import dequantize, per_channel_scales

    net = torch.ao.quantization.convert(quantisation_aware_net(engine))
    x = torch.randn(1, 3, 8, 8)
    torch.jit.trace(net, x).save("net.pt")

    conversion = run("net.pt")

    step = net[6].scale
    np.testing.assert_allclose(outputs(conversion, x)[0], net(x), atol=1.01 * step)
    model = onnx_ir.load(conversion.onnx_path)
    assert bool(per_channel_scales(model)) == (engine == "fbgemm")
    ranges = dequantize(model)
    onnx_ir.save(model, conversion.onnx_path)
    assert not [node for node in model.graph if "uantize" in node.op_type or node.op_type == "Cast"]
    assert ranges["output0"].scale == pytest.approx(step)
    np.testing.assert_allclose(outputs(conversion, x)[0], net(x), atol=4 * step)


def test_a_model_still_in_quantisation_aware_training_keeps_its_scales(here):
    net = quantisation_aware_net("qnnpack")
    for module in net.modules():
        vars(module).pop("qconfig", None)  # It holds local functions, which do not pickle.
    torch.save(net, "net.pt")

    conversion = run("net.pt", trust_pickle=True)

    constants = onnx.load(conversion.onnx_path).graph.initializer
    values = [onnx.numpy_helper.to_array(tensor).ravel().tolist() for tensor in constants]
    assert net[0].activation_post_process.scale.tolist() in values


def test_quantised_relu6_and_batchnorm_which_pytorch_does_not_export(here):
    quantization = pytest.importorskip("torch.ao.quantization")
    torch.backends.quantized.engine = "qnnpack"
    norm = nn.BatchNorm2d(3, eps=0.5)
    norm.running_mean.uniform_(-1, 1)
    net = nn.Sequential(quantization.QuantStub(), norm, nn.ReLU6(), quantization.DeQuantStub())
    net.qconfig = quantization.get_default_qconfig("qnnpack")
    observed, x = quantization.prepare(net.eval()), torch.randn(1, 3, 8, 8) * 6
    observed(x)
    net = quantization.convert(observed)
    torch.jit.trace(net, x).save("net.pt")

    (actual,) = outputs(run("net.pt"), x)

    assert actual.max() == pytest.approx(6, abs=0.2)
    expected = net[1](net[0](x)).dequantize().clamp(0, 6)
    np.testing.assert_allclose(actual, expected, atol=1.01 * float(net[1].scale))
