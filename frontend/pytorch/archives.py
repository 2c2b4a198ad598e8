"""Loading the PyTorch files that hold a graph: TorchScript and torch.export programs."""

from __future__ import annotations

import importlib
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ...errors import InputError, NpuoptError, unknown_name
from . import subject
from .job import ExportJob, brief
from .subject import Subject

_GPU_IN_SCRIPT = re.compile(rb'torch\.device\("(cuda|mps)(:\d+)?"\)')
_GPU_IN_PROGRAM = re.compile(rb'\{"type": "(cuda|mps)", "index": \w+\}')


@contextmanager
def _loading(job: ExportJob) -> Iterator[Path]:
    """A copy for the CPU, without compiled libraries, holding just what the audit could see."""
    copy = job.folder / "copy.pt2"
    try:
        with zipfile.ZipFile(job.path) as old, zipfile.ZipFile(copy, "w") as new:
            for member in old.infolist():
                name = member.filename
                if "aotinductor" in name.partition("/")[2].lower() or member.is_dir():
                    continue
                if name.endswith((".py", ".json")):
                    text = _GPU_IN_SCRIPT.sub(b'torch.device("cpu")', old.read(member))
                    new.writestr(name, _GPU_IN_PROGRAM.sub(b'{"type": "cpu", "index": null}', text))
                else:
                    large = member.file_size >= zipfile.ZIP64_LIMIT
                    with old.open(member) as read, new.open(name, "w", force_zip64=large) as write:
                        shutil.copyfileobj(read, write)
        yield copy
    except NpuoptError:
        raise
    except Exception as error:
        raise InputError(
            f"PyTorch {torch.__version__} cannot load {job.path}: {brief(error)}. Check that the "
            "file is whole, and use the PyTorch version and operator libraries that saved it."
        ) from None
    finally:
        copy.unlink(missing_ok=True)


def _refuse_training(job: ExportJob, operator: str, arguments: dict[str, Any]) -> None:
    """Tracing writes the mode into the graph, where eval() no longer reaches it."""
    drops = "dropout" in operator and arguments.get("train") and arguments.get("p")
    learns = "batch_norm" in operator and arguments.get("training")
    if drops or (learns and arguments.get("running_mean") is not None):
        raise InputError(
            f"{job.path} was saved in training mode: its {operator} would "
            f"{'drop values at random' if drops else 'ignore the trained statistics'}. "
            "Call model.eval() before tracing or exporting, and save it again."
        )


def load_script(job: ExportJob) -> Subject:
    with _loading(job) as copy:
        if b"ops.torchvision." in _script_source(copy):
            importlib.import_module("torchvision")  # It registers those operators.
        model = torch.jit.load(str(copy), map_location="cpu")
    if not hasattr(model, "forward"):
        raise InputError(f"{job.path} has no forward method. Trace the model, and save it again.")
    model.eval()
    if any(weight.dtype in (torch.half, torch.bfloat16) for weight in model.parameters()):
        model.float()
        job.notes.append("Its half-precision weights were widened to float32.")
    graph = model.inlined_graph  # Its nodes are only valid while it is held.
    for node in graph.nodes():
        if node.kind().startswith("aten::") and re.search("dropout|batch_norm", node.kind()):
            names = [a.name for a in torch._C.parse_schema(node.schema()).arguments]
            values = {name: value.toIValue() for name, value in zip(names, node.inputs())}
            for name, value in zip(names, node.inputs()):
                if name == "running_mean" and value.type().kind() != "NoneType":
                    values[name] = value
            _refuse_training(job, node.kind(), values)
    return subject.of_module(model, job.options.input_shapes, job)


def _script_source(path: Path) -> bytes:
    with zipfile.ZipFile(path) as archive:
        return b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".py"))


def load_program(job: ExportJob) -> Subject:
    with _loading(job) as copy:
        program = torch.export.load(copy)
    for node in program.graph.nodes:
        if schema := getattr(node.target, "_schema", None):
            names = [argument.name for argument in schema.arguments]
            _refuse_training(job, schema.name, dict(zip(names, node.args)) | dict(node.kwargs))

    declared = {n.name: n.meta.get("val") for n in program.graph.find_nodes(op="placeholder")}
    specs = [s.arg for s in program.graph_signature.input_specs if s.kind.name == "USER_INPUT"]
    saved = pytree.tree_leaves(program.example_inputs) if program.example_inputs else []
    examples = dict(zip((spec.name for spec in specs), saved))
    fakes = {s.name: declared[s.name] for s in specs if torch.is_tensor(declared.get(s.name))}
    inputs: dict[str, Any] = {}
    for name, shape in _shapes(fakes, job).items():
        old = examples.get(name)
        usable = old is not None and not old.is_floating_point() and tuple(old.shape) == shape
        inputs[name] = old if usable else subject.example(shape, fakes[name].dtype)
    module = program.module()

    def call(*tensors: Any) -> Any:
        given = dict(zip(inputs, tensors))
        flat = [given[s.name] if s.name in given else getattr(s, "value", None) for s in specs]
        args, kwargs = pytree.tree_unflatten(flat, program.call_spec.in_spec)
        return module(*args, **kwargs)

    try:
        result = call(*(tensor.clone() for tensor in inputs.values()))
    except Exception as error:
        listed = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
        raise InputError(
            f"{job.path} does not run on {listed}: {brief(error)}. "
            "Give --input-shape a shape that it was exported for."
        ) from None
    return Subject(program, call, inputs, subject.output_names(result, list(inputs), job))


def _shapes(fakes: dict[str, Any], job: ExportJob) -> dict[str, tuple[int, ...]]:
    """The shapes to check at: those given, or else those that the program was exported with."""
    shapes = {
        name: tuple(size if isinstance(size, int) else size.node.hint or 2 for size in fake.shape)
        for name, fake in fakes.items()
    }
    named = {name for name, _ in job.options.input_shapes}
    unnamed = (name for name in fakes if name not in named)
    for given, shape in job.options.input_shapes:
        name = given or next(unnamed, None)
        if name is None:
            raise InputError(f"--input-shape gives too many shapes for {', '.join(fakes)}.")
        if name not in fakes:
            raise unknown_name("input", name, fakes)
        sizes = [size if isinstance(size, int) else "?" for size in fakes[name].shape]
        if len(sizes) != len(shape) or any(a not in ("?", b) for a, b in zip(sizes, shape)):
            raise InputError(
                f"{job.path} was exported for {name} [{', '.join(map(str, sizes))}], not "
                f"{list(shape)}. Correct --input-shape, or export it again at that shape."
            )
        shapes[name] = shape
    return shapes
