"""What can be refused before torch starts, each time with the command that would work."""

from __future__ import annotations

import importlib.util
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import InputError
from ..sniff import Kind
from . import audit, user_code
from .job import ExportJob

INSTALL = "pip install 'npuopt[torch]'"
_SHAPE = "--input-shape 1,3,224,224"
_OWN_SHAPE = "Put the model's own input shape after --input-shape."
_PACKAGES = {"ultralytics", "torchvision", "timm", "transformers", "numpy", "omegaconf"}


def require_convertible(job: ExportJob) -> None:
    """Raise InputError with everything that the call still lacks, in one message."""
    kind, options = job.info.kind, job.options
    if options.source and not options.source.exists():
        raise InputError(f"--source {options.source} does not exist. Give the model's code folder.")
    if options.factory:
        user_code.parse_factory(options.factory)
    causes: list[str] = []
    flags: list[str] = []
    for cause, flag in _needs(job):
        causes.append(cause)
        flags += [flag] * bool(flag)
    if not is_installed("torch"):
        causes.append(f"Converting it needs PyTorch, which is not installed: {INSTALL}")
    elif kind is Kind.EXPORTED_PROGRAM and not is_installed("onnxscript"):
        causes.append(f"Converting it needs onnxscript, which is not installed: {INSTALL}")
    elif kind is Kind.SAFETENSORS and not is_installed("safetensors"):
        causes.append(f"Reading it needs safetensors, which is not installed: {INSTALL}")
    if causes:
        raise InputError("\n".join([_what(job), *causes, *[job.retry(*flags)] * bool(flags)]))


def is_installed(package: str) -> bool:
    """Looks for a top-level package without importing it."""
    try:
        spec = importlib.util.find_spec(package) if package.isidentifier() else None
    except ValueError:
        return False
    # A folder that merely has the name, such as ./models, gives a spec with no origin.
    return spec is not None and spec.origin is not None


def _what(job: ExportJob) -> str:
    info = job.info
    details = [f"written by {info.origin}"] if info.origin else []
    if info.container == "legacy":
        details.append("in the format of torch.save before PyTorch 1.6")
    text = ", ".join([f"{job.path} is {info.kind.value}", *details])
    if info.kind in (Kind.TORCHSCRIPT, Kind.EXPORTED_PROGRAM):
        return f"{text}."
    return f"{text}. It is not TorchScript and holds no graph, so no vendor compiler can load it."


def _listed(names: Sequence[str]) -> str:
    telling = sorted(names, key=lambda name: name.startswith(("torch.", "numpy.", "__builtin__.")))
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, telling[:3])) + more


def _needs(job: ExportJob) -> Iterator[tuple[str, str]]:
    """Each thing that is lacking, and the flag that supplies it."""
    info, options = job.info, job.options
    has_graph = info.kind in (Kind.TORCHSCRIPT, Kind.EXPORTED_PROGRAM)
    if not options.trust_pickle:
        code = audit.code_in(job.path, info.kind) if has_graph else info.classes
        if code:
            yield (
                f"Loading it runs code that the file chooses ({_listed(code)}). "
                "Allow that only if you trust where it came from.",
                "--trust-pickle",
            )
    if not has_graph and not options.source:
        yield from _needs_code(job)
    if info.kind in (Kind.STATE_DICT, Kind.SAFETENSORS) and not options.factory:
        yield (
            "Name the class or function that builds the model, such as model:Net or "
            "'torchvision.models:resnet18(num_classes=10)'. "
            "Add --source DIR if its code is not in the current folder.",
            "--factory MODULE:CALLABLE",
        )
    knows_shape = info.kind is Kind.EXPORTED_PROGRAM or (
        info.kind is Kind.CHECKPOINT and info.origin
    )
    if not options.input_shapes and not knows_shape:
        yield f"The file does not record its input shape. {_OWN_SHAPE}", _SHAPE


def _needs_code(job: ExportJob) -> Iterator[tuple[str, str]]:
    names = [name for name in job.info.classes if re.fullmatch(r"\w+(\.\w+)+", name)]
    known = {"torch", "__builtin__", "copy_reg", *sys.stdlib_module_names} - {"__main__"}
    lacking = [
        name
        for name in names
        if (top := name.partition(".")[0]) not in known
        and (top == "__main__" or not is_installed(top))
    ]
    if not lacking:
        return
    packages = sorted({name.partition(".")[0] for name in lacking} & _PACKAGES)
    own = [name for name in lacking if name.partition(".")[0] not in _PACKAGES]
    # Training writes its checkpoints somewhere below the code, so look upwards.
    places = [Path.cwd(), *job.path.resolve().parents]
    found = next((p for p in places if all(user_code.defines(p, n) for n in own or lacking)), None)
    if packages and (own or not found):
        yield f"It needs code that is not installed: pip install {' '.join(packages)}", ""
    if found and (found != Path.cwd() or not job.options.trust_pickle):
        yield f"Its code seems to be in {found}.", f"--source {shlex.quote(str(found))}"
    elif own and not found:
        where = (
            "the YOLOv5 repository that trained it (https://github.com/ultralytics/yolov5)"
            if job.info.origin == "YOLOv5"
            else "the folder of the code that trained it"
        )
        yield f"It needs the code of {_listed(own)}: DIR is {where}.", "--source DIR"
