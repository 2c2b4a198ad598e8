"""Most tests call the worker directly, so that torch is imported once."""

import sys

import pytest
from torch_files import NET, forget, imported

from npuopt.frontend.pytorch import launch


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    pytest.importorskip("torch").manual_seed(1)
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
