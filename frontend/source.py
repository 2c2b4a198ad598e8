"""The model that a user brings, as ONNX with its inputs and outputs settled."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from ..errors import InputError
from ..irgraph.edit import Editor
from ..irgraph.names import origin
from ..irgraph.query import Array
from ..irgraph.shapes import refresh
from ..rewrite.bounds import Bounds
from . import batch, interface, tflite
from .onnx_file import read_onnx
from .pytorch import TorchOptions, convert
from .sniff import Kind, identify
from .usage import Usage, complete_metadata, read_usage

ModelLike = str | os.PathLike[str] | onnx.ModelProto


@dataclass
class Source:
    """Loads the same prepared model as often as it is asked, since rewriting uses one up."""

    file: Path | onnx.ModelProto
    input_shapes: interface.GivenShapes = ()
    input_values: Mapping[str, Any] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    bounds: Bounds = field(default_factory=Bounds)
    conversion_notes: Sequence[str] = ()
    from_samples: interface.FromSamples | None = None
    given: Path | None = None  # The user's file, of which `file` may be a conversion.
    made_from: Collection[Path] = ()  # The user's weight files, if `file` is derived from them.
    batch_axes: Mapping[str, int] = field(default_factory=dict)  # By input, under --batch.
    # Found while loading.
    usage: Usage | None = None
    notes: list[str] = field(default_factory=list)
    bound: dict[str, Array] = field(default_factory=dict)
    weight_files: set[Path] = field(default_factory=set)
    _batch_edits: batch.Edits | None = field(default=None, init=False)  # Not for other shapes.

    def load(self) -> ir.Model:
        """A fresh copy of the model, with the shapes that follow from its inputs' alone."""
        loaded = read_onnx(self.file, self.bounds)
        graph = loaded.model.graph
        self.bound = interface.bind_inputs(graph, self.input_values, self.input_shapes)
        shapes = [(name, sizes) for name, sizes in self.input_shapes if name not in self.bound]
        self.notes = [*self.conversion_notes, *loaded.notes]
        self.notes += complete_metadata(loaded.model, self.given) if self.given else []
        self.usage = read_usage(loaded.model, self.given)
        shapes = shapes or self._usual_shapes(graph)
        declared = {value: value.shape[0] for value in graph.inputs if value.shape}
        self.notes += interface.fix_input_shapes(graph, shapes, self.from_samples)
        self.weight_files = loaded.weight_files
        if self.outputs:
            interface.choose_outputs(graph, self.outputs)
        Editor(graph).remove_all_dead()
        for value in graph.inputs:
            self.bounds.require_size(value)
        if self._batch_edits is None:
            exported = batch.changed_batches(declared)
            self._batch_edits = batch.find_edits(graph, exported) if exported else {}
        batch.apply_edits(graph, self._batch_edits)
        for node in graph:
            _infer_shapes(node)
            self.bounds.require_end(node)
            for value in node.outputs:
                self.bounds.require_size(value)
        return loaded.model

    def _usual_shapes(self, graph: ir.Graph) -> list[tuple[str | None, tuple[int, ...]]]:
        """The size that comes with the model, for a picture whose samples have none."""
        if not (self.usage and self.usage.size):
            return []
        names = [str(value.name) for value in graph.inputs]
        for name, value in zip(names, graph.inputs):
            dims = [x if isinstance(x, int) and x > 0 else None for x in value.shape or ()]
            if len(dims) != 4 or dims[2:] != [None, None]:
                continue
            if self.from_samples and self.from_samples(name, [dims[0] or 1, *dims[1:]], names):
                continue
            sizes = (dims[0] or 1, dims[1] or 3, *self.usage.size)
            flag = f"--input-shape {name}:{','.join(map(str, sizes))}"
            self.notes.append(f"Taken from {self.usage.source}: {flag}.")
            return [(name, sizes)]
        return []


def _infer_shapes(node: ir.Node) -> None:
    """This is the first that looks at a node's inputs and attributes, which may be anything."""
    try:
        refresh(node)
    except (LookupError, ValueError, TypeError, ArithmeticError, ir.serde.SerdeError) as error:
        raise InputError(
            f"The node {origin(node)!r} is not a valid {node.op_type}: its inputs or attributes"
            f" are malformed ({error}). Export the model again."
        ) from None


def as_onnx(
    model: ModelLike, torch: TorchOptions, scratch: Path
) -> tuple[Path | onnx.ModelProto, list[str]]:
    """The ONNX form of whatever was given, with notes. Another format is converted in `scratch`."""
    if isinstance(model, onnx.ModelProto):
        return model, []
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"Pass a path or an onnx.ModelProto, not a {type(model).__name__}.")
    path = Path(model)
    info = identify(path)
    if info.kind is Kind.ONNX:
        return path, []
    if info.kind is Kind.TFLITE:
        return tflite.convert(path, scratch)
    conversion = convert(path, info, torch, scratch)
    return conversion.onnx_path, conversion.notes
