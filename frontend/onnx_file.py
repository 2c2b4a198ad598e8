"""Reading ONNX into the IR: sorted, with functions inlined and every constant a stored array."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ..errors import InputError
from ..irgraph import facts
from ..irgraph.inline import constant_of
from ..irgraph.names import make_names_unique
from ..irgraph.query import is_op
from ..irgraph.schemas import signature_of
from ..rewrite.bounds import Bounds
from . import validation

_AGAIN = "Export the model again."


@dataclass
class Loaded:
    """A model in the IR, and what was learned while reading it."""

    model: ir.Model
    weight_files: set[Path] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


def read_onnx(source: Path | onnx.ModelProto, bounds: Bounds | None = None) -> Loaded:
    """Read and validate a model. A ModelProto is never changed. External weights stay on disk."""
    label = str(source) if isinstance(source, Path) else "The model"
    proto = _parse(source) if isinstance(source, Path) else source
    validation.validate_proto(proto, label, bounds or Bounds())
    try:
        with _quiet():
            loaded = Loaded(ir.serde.deserialize_model(_densified(proto)))
    except (ir.serde.SerdeError, ValueError, TypeError, IndexError) as error:
        while error.__cause__ is not None:
            error = error.__cause__  # type: ignore[assignment]
        cause = str(error).split(". ")[0][:200]
        raise InputError(f"{label} is not a valid ONNX model: {cause}. {_AGAIN}") from None
    del proto
    model, graph = loaded.model, loaded.model.graph
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    _inline_functions(model, label)
    for node in graph.all_nodes():
        node.version = model.opset_imports.setdefault(node.domain, 1)
    folder = source.parent if isinstance(source, Path) else None
    for scope in (graph, *graph.subgraphs()):
        _store_constants(scope, folder, loaded, label)
    weights = [value for value in graph.inputs if value.const_value is not None]
    for value in weights:
        graph.inputs.remove(value)
    if weights and model.ir_version > 3:
        loaded.notes.append(f"{len(weights)} inputs have stored values, and were taken as weights.")
    validation.validate_graph(graph, label)
    make_names_unique(graph)
    _drop_annotations(graph)
    return loaded


@contextmanager
def _quiet() -> Iterator[None]:
    """onnx_ir logs what we go on to report in one message."""
    logger = logging.getLogger("onnx_ir")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size >= 2**31:
            raise InputError(
                f"{path} is over 2 GB, which no ONNX reader can parse."
                " Save it again with its weights as external data."
            )
        return onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except DecodeError:
        raise InputError(
            f"{path} is truncated or corrupt, nested too deeply, or not ONNX at all."
            " Download or export it again."
        ) from None


def _densified(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The IR has no sparse tensors, and would drop them."""

    def sparse_constants(graph: onnx.GraphProto) -> list[onnx.AttributeProto]:
        nodes = (node for node in graph.node if node.op_type == "Constant")
        return [a for node in nodes for a in node.attribute if a.name == "sparse_value"]

    graphs = [graph for graph, _ in validation.graphs_of(proto.graph)]
    if not any(graph.sparse_initializer or sparse_constants(graph) for graph in graphs):
        return proto
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    for graph, _ in validation.graphs_of(copy.graph):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        del graph.sparse_initializer[:]
        for attribute in sparse_constants(graph):
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
    return copy


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _inline_functions(model: ir.Model, label: str) -> None:
    if not model.functions:
        return
    from onnx_ir.passes.common import InlinePass

    for function in model.functions.values():
        # The standard lets them differ only where no operator's meaning does.
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    try:
        InlinePass()(model)
    except (ir.passes.PassError, ir.passes.PreconditionError, ValueError) as error:
        raise InputError(f"{label} has a function that cannot be inlined: {error}") from None
    model.functions.clear()


def _store_constants(graph: ir.Graph, folder: Path | None, loaded: Loaded, label: str) -> None:
    def stored(tensor: ir.TensorProtocol, name: str | None) -> ir.TensorProtocol:
        if isinstance(tensor, ir.ExternalTensor):
            loaded.weight_files.add(validation.locate_weights(tensor, folder, label))
        try:
            data = tensor.numpy()
        except (ValueError, TypeError, AssertionError, OSError, MemoryError) as error:
            raise InputError(
                f"{label}: the weight {name!r} is damaged ({error}). {_AGAIN}"
            ) from None
        if tensor.dtype is ir.DataType.STRING:
            return ir.StringTensor(np.array(data, dtype=object))
        if isinstance(tensor, ir.TensorProtoTensor) and data.size and not data.flat[0]:
            validation.require_data(tensor.raw, f"{label}: the weight {name!r}")
        data = data.view()
        data.flags.writeable = False  # A rule must not change the model through `constant`.
        return ir.Tensor(data, tensor.dtype)

    for node in list(graph):
        if is_op(node, "Constant") and len(node.attributes) == len(node.outputs) == 1:
            old, tensor = node.outputs[0], constant_of(node)
            if not old.is_graph_output():
                value = ir.Value(name=old.name, const_value=tensor)
                old.replace_all_uses_with(value)
                graph.remove(node)
                graph.register_initializer(value)
                continue
        for name, attribute in node.attributes.items():
            if attribute.type is ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, stored(attribute.value, node.name))
    for value in graph.initializers.values():
        assert value.const_value is not None
        value.const_value = tensor = stored(value.const_value, value.name)
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())


def _drop_annotations(graph: ir.Graph) -> None:
    """Stored shapes may be stale, so they are inferred again. A custom operator's cannot be."""
    for node in graph.all_nodes():
        if signature_of(node) is not None:
            for value in node.outputs:
                if value.is_graph_output():
                    facts.DECLARED_SHAPE[value] = value.shape
                else:
                    value.type = None
                value.shape = None
