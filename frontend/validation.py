"""Refusing a broken ONNX file early, with the cause and the cure."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PurePath

import onnx
import onnx_ir as ir

from ..errors import InputError
from ..irgraph.query import operands, reads, subgraphs
from ..rewrite.bounds import Bounds
from ..verify.runtime import newest_opset

OLDEST_OPSET = 7
_ALWAYS_KNOWN = 21  # Every onnxruntime that we allow runs this opset.


def graphs_of(graph: onnx.GraphProto, depth: int = 0) -> Iterator[tuple[onnx.GraphProto, int]]:
    """The graph and all of its subgraphs, each with how deep it is nested."""
    yield graph, depth
    for inner in _inner_graphs(graph.node):
        yield from graphs_of(inner, depth + 1)


def _inner_graphs(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield attribute.g
            elif attribute.type == onnx.AttributeProto.GRAPHS:
                yield from attribute.graphs


def validate_proto(proto: onnx.ModelProto, label: str, bounds: Bounds) -> None:
    """Check the opset and the size of a model before anything is built from it."""
    opset = next((o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")), None)
    if not proto.graph.output or not proto.opset_import:
        lacks = "no opset" if proto.graph.output else "no graph with outputs"
        raise InputError(
            f"{label} has {lacks}: it is truncated, or not an ONNX model."
            " Download or export it again."
        )
    if opset is not None and opset < OLDEST_OPSET:
        raise InputError(
            f"{label} has opset {opset}, and onnxruntime cannot check one below {OLDEST_OPSET}."
            " Export it again at opset 11 to 17, or raise it with onnx.version_converter."
        )
    if opset is not None and opset > _ALWAYS_KNOWN and opset > newest_opset():
        raise InputError(
            f"{label} has opset {opset}, and the installed onnx and onnxruntime can check opset"
            f" {newest_opset()} at most. Upgrade them, or export the model at an older opset."
        )
    # Protobuf hands over as bytes the text that it cannot decode.
    if garbled := next((text for text in _texts(proto) if isinstance(text, bytes)), None):
        raise InputError(
            f"{label} holds text that is not UTF-8 ({garbled[:40]!r}): it is damaged, or its names"
            " are in another encoding. Download or export it again."
        )
    count, depth = _inlined_size(proto, label)
    bounds.require("max_nesting", depth, f"{label} nests graphs {depth} deep")
    bounds.require("max_nodes", count, f"{label} has {count:,} nodes")


def _texts(proto: onnx.ModelProto) -> Iterator[str | bytes]:
    """The names and descriptions in a model."""
    yield from (proto.producer_name, proto.producer_version, proto.domain, proto.doc_string)
    yield from (opset.domain for opset in proto.opset_import)
    yield from (text for entry in proto.metadata_props for text in (entry.key, entry.value))
    for graph, _ in graphs_of(proto.graph):
        for part in (graph, *graph.input, *graph.output, *graph.initializer, *graph.node):
            yield from (part.name, part.doc_string)
        for value in (*graph.input, *graph.output):
            yield from (size.dim_param for size in value.type.tensor_type.shape.dim)
        for node in graph.node:
            yield from (node.op_type, node.domain, *node.input, *node.output)
            yield from (attribute.name for attribute in node.attribute)


def _inlined_size(proto: onnx.ModelProto, label: str) -> tuple[int, int]:
    """The number of nodes and the depth of nesting, once every function is inlined."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}

    @cache
    def of_function(key: tuple[str, str, str]) -> tuple[int, int]:
        return of_nodes(functions[key].node)

    def of_nodes(nodes: Sequence[onnx.NodeProto]) -> tuple[int, int]:
        keys = [(node.domain, node.op_type, node.overload) for node in nodes] if functions else []
        called = [of_function(key) for key in keys if key in functions]
        nested = [of_nodes(graph.node) for graph in _inner_graphs(nodes)]
        depths = [depth for _, depth in called] + [depth + 1 for _, depth in nested]
        return len(nodes) + sum(count for count, _ in called + nested), max(depths, default=0)

    try:
        return of_nodes(proto.graph.node)
    except RecursionError:
        raise InputError(f"{label} has a function that calls itself. Export it again.") from None


def locate_weights(tensor: ir.ExternalTensor, folder: Path | None, label: str) -> Path:
    """Point an external tensor at its file, which must be whole and in the model's folder."""
    name = str(tensor.location)
    if folder is None:
        raise InputError(
            f"The model's weights are in {name}, and were not loaded."
            " Pass the model's path, or load it with onnx.load."
        )
    path = folder / name
    if "\0" in name or PurePath(name).anchor or ".." in PurePath(os.path.normpath(name)).parts:
        raise InputError(
            f"{label} keeps weights in {name}, which is outside the model's folder."
            " Copy that file beside the model, and save the model with that location."
        )
    if not path.is_file():
        raise InputError(f"{label} keeps weights in {name}, which is missing. Put it at {path}.")
    if path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise InputError(f"The weight file {path} is truncated. Download or export it again.")
    # A link is the user's own doing, as in the model hub's cache. onnx_ir would not follow it.
    tensor.base_dir, tensor._location = path.resolve().parent, path.resolve().name
    return path


def require_data(tensor: onnx.TensorProto, label: str) -> None:
    """onnx_ir reads a tensor that has a shape but no data as zeros."""
    fields = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")
    if not tensor.HasField("raw_data") and not any(getattr(tensor, name) for name in fields):
        raise InputError(f"{label} has no data. Export the model again, with its weights.")


def validate_graph(graph: ir.Graph, label: str) -> None:
    """Check that every tensor is defined, and sort the nodes."""
    for scope in (graph, *graph.subgraphs()):
        users = [(f"the node {n.name or n.op_type!r} reads", operands(n)) for n in scope]
        for who, values in (*users, ("the graph outputs", scope.outputs)):
            for value in values:
                if not (value.producer() or value.is_graph_input() or value.is_initializer()):
                    raise InputError(
                        f"{label} is broken: {who} the tensor {value.name!r}, which is undefined."
                        " Export it again, or fix the edit that removed its source."
                    )
    if not _is_sorted(graph):
        try:
            graph.sort()
        except ValueError:
            raise InputError(
                f"{label} is broken: its nodes form a cycle through {_on_cycle(graph)!r}."
                " Export it again, or fix the edit that closed the cycle."
            ) from None


def _is_sorted(graph: ir.Graph) -> bool:
    seen: set[ir.Node] = set()
    for node in graph:
        for value in reads(node):
            if (source := value.producer()) and source.graph is graph and source not in seen:
                return False
        if not all(map(_is_sorted, subgraphs(node))):
            return False
        seen.add(node)
    return True


def _on_cycle(graph: ir.Graph) -> str:
    import networkx as nx

    edges = [(v.producer(), n) for n in graph.all_nodes() for v in reads(n) if v.producer()]
    node = nx.find_cycle(nx.DiGraph(edges))[0][1]
    return str(node.name or node.outputs[0].name)
