"""Loading the PyTorch files that need the model's code: pickled models, and weights alone."""

from __future__ import annotations

import io
import pathlib
import pickle
import sys
import types
from pathlib import Path
from typing import Any

import torch

from ...errors import InputError, NpuoptError
from .. import foreign
from ..sniff import Kind
from . import subject, user_code, weights, yolo
from .job import ExportJob, brief
from .subject import Subject


def load(job: ExportJob) -> Subject:
    source = job.options.source or Path.cwd()
    folder = source.parent if source.is_file() else source
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True  # Leave the user's folder as it was.
    saved = _read(job, source)
    if job.options.factory:
        model = _build(job.options.factory, folder, job)
        weights.load_into(model, saved, job)
    else:
        model = _pickled_model(saved, job)
    model = _for_inference(model, job)
    if yolo.is_yolo(model):
        return yolo.prepare(model, saved, job)
    if not job.options.input_shapes:
        raise InputError(
            f"{job.path} does not record its input shape. Put the model's own after "
            f"--input-shape. {job.retry('--input-shape 1,3,224,224')}"
        )
    return subject.of_module(model, job.options.input_shapes, job)


def _missing_module(error: ModuleNotFoundError, job: ExportJob) -> InputError:
    looked = job.options.source or "the current folder"
    return InputError(
        f"{job.path} needs the Python module {error.name!r}, which is neither installed nor in "
        f"{looked}. Install it with pip, or give the folder that holds it with --source DIR."
    )


def _pickle_module(source: Path, job: ExportJob) -> Any:
    """A stand-in for `pickle` that finds classes where another machine or script left them."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module.startswith("pathlib") and name in ("WindowsPath", "PosixPath"):
                return getattr(pathlib, f"Pure{name}")
            if (module, name) == ("torch.storage", "_load_from_bytes"):
                return lambda data: torch.load(io.BytesIO(data), "cpu", weights_only=False)
            if module == "__main__":
                return _from_script(name, source, job)
            return super().find_class(module, name)

    module = types.ModuleType("pickle")
    vars(module).update(vars(pickle), Unpickler=Unpickler)
    return module


def _from_script(name: str, source: Path, job: ExportJob) -> Any:
    scripts = user_code.scripts_defining(source, name)
    if len(scripts) != 1:
        found = f"several do: {', '.join(s.name for s in scripts)}" if scripts else "none does"
        raise InputError(
            f"{job.path} needs {name!r} from the script that saved it. One Python file in {source} "
            f"must define it, but {found}. Give that script with --source FILE.py."
        )
    return getattr(user_code.definitions(scripts[0]), name)


def _read(job: ExportJob, source: Path) -> Any:
    try:
        if job.info.kind is Kind.SAFETENSORS:
            from safetensors.torch import load_file

            return load_file(job.path)
        # An open file, because torch.load would choose a format by the suffix.
        with job.path.open("rb") as file:
            if not job.options.trust_pickle:
                return torch.load(file, "cpu", weights_only=True)
            module = _pickle_module(source, job)
            if job.info.container == "pickle":
                return module.Unpickler(file).load()
            try:
                return torch.load(file, "cpu", module, weights_only=False)
            except UnicodeDecodeError:  # Saved by Python 2.
                file.seek(0)
                return torch.load(file, "cpu", module, weights_only=False, encoding="latin1")
    except NpuoptError:
        raise
    except ModuleNotFoundError as error:
        raise _missing_module(error, job) from None
    except (AttributeError, ImportError) as error:
        raise InputError(
            f"{job.path} does not match the code found: {brief(error)}. "
            "Give the version of the code that trained it with --source DIR."
        ) from None
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and not job.options.trust_pickle:
            raise InputError(
                f"PyTorch cannot read {job.path} as weights alone, and reading it in full may run "
                f"code. Allow that only if you trust the file. {job.retry('--trust-pickle')}"
            ) from None
        raise InputError(
            f"PyTorch cannot read {job.path}: {brief(error)}. "
            f"It may be truncated or damaged. {foreign.AGAIN}"
        ) from None


def _build(text: str, folder: Path, job: ExportJob) -> Any:
    try:
        model = user_code.build(user_code.parse_factory(text), folder)
    except NpuoptError:
        raise
    except ModuleNotFoundError as error:
        raise _missing_module(error, job) from None
    except Exception as error:
        raise InputError(
            f"--factory {text} failed: {type(error).__name__}: {brief(error)}. Check the name, "
            "and give any arguments in brackets, as in 'model:Net(classes=10)'."
        ) from None
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"--factory {text} returned {type(model).__name__}. Make it return a torch.nn.Module."
        )
    return model


def _pickled_model(saved: Any, job: ExportJob) -> Any:
    found = [(key, v) for key, v in weights.entries(saved) if isinstance(v, torch.nn.Module)]
    # Losses and metrics are modules too.
    losses = torch.nn.modules.loss._Loss
    found = [
        (key, v) for key, v in found if not key or (v.state_dict() and not isinstance(v, losses))
    ]
    if not found:
        raise InputError(
            f"{job.path} holds no model that can be found. Name the class or function that builds "
            f"it. {job.retry('--factory MODULE:CALLABLE')}"
        )
    return weights.choose(found, job)


def _for_inference(model: Any, job: ExportJob) -> Any:
    wrappers = ("DataParallel", "DistributedDataParallel", "AveragedModel", "OptimizedModule")
    while type(model).__name__ in wrappers:
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
    if any(weight.dtype in (torch.half, torch.bfloat16) for weight in model.parameters()):
        job.notes.append("Its half-precision weights were widened to float32.")
    model.float().eval()
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if torch.is_tensor(value) and value.dtype in (torch.half, torch.bfloat16):
                setattr(module, name, value.float())  # float() reaches only registered tensors.
            elif isinstance(value, torch.device):
                setattr(module, name, torch.device("cpu"))
        if isinstance(module, torch.nn.GELU) and not hasattr(module, "approximate"):
            module.approximate = "none"  # Pickled before PyTorch 1.12.
        if hasattr(module, "disable_observer"):
            module.disable_observer()  # They learn in eval mode too, which moves the scales.
        if type(module).__name__ == "FusedMovingAvgObsFakeQuantize":
            module.__class__ = type(module).__base__  # The same arithmetic, in a form that exports.
    return model
