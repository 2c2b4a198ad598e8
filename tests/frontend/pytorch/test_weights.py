"""Converting weights alone, with --factory."""

import os
from argparse import Namespace

import pytest
from torch_files import MakesFolder, assert_computes, home, run

from npuopt.errors import InputError
from npuopt.frontend.sniff import Kind, identify

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]
nn = torch.nn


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


def test_a_crash_in_the_models_code_is_one_message(code):
    torch.save(code.Net().state_dict(), "w.pth")
    with pytest.raises(InputError, match="stopped with status 7"):
        run("w.pth", factory="os:_exit(7)")
