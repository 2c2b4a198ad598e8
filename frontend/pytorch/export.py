"""Exporting to ONNX, with nothing of this machine left in the file."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import torch

from ...errors import InputError
from . import quantized
from .job import ExportJob, brief
from .subject import Subject


def write(subject: Subject, path: Path, job: ExportJob) -> None:
    # Tracing comes first: it reads TorchScript and quantised models, and writes opset 17, the
    # highest that any target takes. The newer exporter knows more operators.
    attempts = [(False, 17), (False, 20), (True, 18)]
    is_program = isinstance(subject.model, torch.export.ExportedProgram)
    if is_program:
        attempts = attempts[2:]
    elif isinstance(subject.model, torch.jit.ScriptModule):
        attempts = attempts[:2]
    errors = []
    for dynamo, opset in attempts:
        try:
            if not dynamo:
                quantized.register(opset)
            torch.onnx.export(
                subject.model,
                () if is_program else tuple(x.clone() for x in subject.inputs.values()),
                str(path),
                input_names=list(subject.inputs),
                output_names=subject.output_names,
                opset_version=opset,
                dynamo=dynamo,
                verbose=False,
                external_data=False,  # Still used where the model is too big for one file.
            )
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Make room there.") from None
        except Exception as error:
            errors.append(error)
        else:
            _tidy(path, subject.metadata)
            return
    cause: BaseException = errors[0]
    while cause.__cause__:
        cause = cause.__cause__
    raise InputError(
        f"PyTorch {torch.__version__} cannot export {job.path} to ONNX: {brief(cause)}. "
        "Replace that operation in the model's code, or export the model without it."
    )


def _parts(graph: Any) -> Iterator[Any]:
    yield graph
    if isinstance(graph, onnx.GraphProto):
        yield from (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _parts(attribute.g)


def _tidy(path: Path, metadata: dict[str, str]) -> None:
    """Drop the stack traces, which hold file paths and memory addresses."""
    model = onnx.load(path, load_external_data=False)
    for graph in (model.graph, *model.functions):
        for part in _parts(graph):
            part.ClearField("doc_string")
            part.ClearField("metadata_props")
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())
