"""Converting TorchScript."""

import numpy as np
import onnx
import pytest
from torch_files import assert_computes, names, outputs, rewrite, run

from npuopt.errors import InputError

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]
nn = torch.nn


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
            torch.ops.aten.save(x, "trace")  # What torch.save is in a script.
            return x

    torch.jit.script(Writes()).save("net.pt")
    with pytest.raises(InputError, match=r"(?s)torch\.save.*--trust-pickle$"):
        run("net.pt")
    assert not (tmp_path / "trace").exists()


class Unexportable(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x)


def test_an_operator_with_no_onnx_form_is_named(here):
    torch.jit.script(Unexportable()).save("net.pt")
    with pytest.raises(InputError, match=r"cannot export.*linalg_eig"):
        run("net.pt")
