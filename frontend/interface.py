"""Fixing a model's input shapes, binding inputs, and choosing its outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import InputError, unknown_name
from ..irgraph import facts
from ..irgraph.query import Array, Shape, is_tensor, static_shape
from .state import cache_pairs

GivenShapes = Sequence[tuple[str | None, Shape]]
# From an input's name, its sizes so far and every input's name, to its shape in the samples.
FromSamples = Callable[[str, Sequence[int | None], Sequence[str]], Shape | None]


def describe(value: ir.Value) -> str:
    """Such as "images [batch,3,224,224]"."""
    if value.shape is None:
        return f"{value.name} (no shape)"
    sizes = (d if _is_fixed(d) else getattr(d, "value", None) or "?" for d in value.shape.dims)
    return f"{value.name} [{','.join(map(str, sizes))}]"


def _is_fixed(size: object) -> bool:
    return isinstance(size, int) and size >= 0


def _inputs_text(graph: ir.Graph) -> str:
    return f"Its inputs are: {', '.join(map(describe, graph.inputs)) or '(none)'}."


def _input_named(graph: ir.Graph, name: str) -> ir.Value:
    for value in graph.inputs:
        if value.name == name:
            return value
    raise InputError(f"The model has no input {name!r}. {_inputs_text(graph)}")


def bind_inputs(
    graph: ir.Graph, values: Mapping[str, Any], shapes: GivenShapes
) -> dict[str, Array]:
    """Turn the named inputs into constants. Returns their values."""
    bound = {}
    for name, given in values.items():
        value = _input_named(graph, name)
        if value.dtype is None or not is_tensor(value):
            raise InputError(f"The input {name!r} is not a tensor, so it cannot be bound.")
        wanted = np.asarray(given)
        with np.errstate(all="ignore"):
            data = wanted.astype(value.dtype.numpy()) if wanted.dtype.kind in "biuf" else None
        if data is None or (data.dtype.kind in "biu" and not np.array_equal(data, wanted)):
            raise InputError(
                f"The input {name!r} is {value.dtype.numpy()}, and cannot hold {given}."
            )
        sizes = dict(shapes).get(name)
        if sizes is None and value.shape is not None:
            sizes = tuple(d if isinstance(d, int) and d >= 0 else -1 for d in value.shape.dims)
        try:
            if sizes is not None and data.size == 1:
                data = np.full([abs(size) for size in sizes], data.item(), data.dtype)
            elif sizes is not None and (data.ndim != len(sizes) or -1 not in sizes):
                data = data.reshape(sizes)
        except ValueError:
            raise InputError(
                f"{data.size} values do not fit the input {describe(value)}."
                " Give one value, or one for each element."
            ) from None
        graph.inputs.remove(value)
        value.const_value, value.shape = ir.Tensor(data), ir.Shape(data.shape)
        graph.register_initializer(value)
        bound[name] = data
    return bound


def fix_input_shapes(
    graph: ir.Graph, shapes: GivenShapes, from_samples: FromSamples | None = None
) -> list[str]:
    """Give every input a static shape. Returns notes for the user."""
    notes: list[str] = []
    symbols: dict[str, int] = {}
    for value, sizes in _assign(graph, shapes).items():
        if any(size < 1 for size in sizes) and tuple(sizes) != static_shape(value):
            raise InputError(
                f"The shape {list(sizes)} of {value.name!r} needs sizes of at least 1."
            )
        if value.shape is not None:
            if len(value.shape) != len(sizes):
                raise InputError(
                    f"The input {value.name!r} has {len(value.shape)} axes, and the shape"
                    f" {list(sizes)} has {len(sizes)}. {_inputs_text(graph)}"
                )
            pairs = list(zip(value.shape.dims, sizes))
            symbols |= {name: size for d, size in pairs if (name := _symbol(d))}
            if any(_is_fixed(old) and old != size for old, size in pairs):
                notes.append(
                    f"{describe(value)} was exported at that size, and is now {list(sizes)}."
                )
        value.shape = ir.Shape(sizes)

    for value in graph.inputs:
        if not value.dtype or not is_tensor(value):
            raise InputError(
                f"The input {value.name!r} is not a plain tensor, and an NPU takes only those."
                " Export the model with tensors as its inputs."
            )
    batches = {_symbol(v.shape[0]) for v in graph.inputs if v.shape and not _is_fixed(v.shape[0])}
    for value in graph.inputs:
        known = static_shape(value)
        if known is not None and min(known, default=0) >= 0:
            continue
        dims: list[Any] = [
            d if _is_fixed(d) else symbols.get(_symbol(d) or "") for d in value.shape or ()
        ]
        open_axes = [axis for axis, size in enumerate(dims) if size is None]
        is_batch = (
            [axis == 0 or _symbol(value.shape[axis]) in batches - {None} for axis in open_axes]
            if value.shape
            else []
        )
        dims = [1 if dict(zip(open_axes, is_batch)).get(i) else x for i, x in enumerate(dims)]
        if value.shape is None or None in dims:
            names = [str(each.name) for each in graph.inputs]
            found = from_samples(str(value.name), dims, names) if from_samples and dims else None
            if found is None or value.shape is None:
                raise _still_open(graph, value, dims)
            notes.append(f"{describe(value)} was set to {list(found)}; --input-shape sets another.")
            symbols |= {name: x for d, x in zip(value.shape.dims, found) if (name := _symbol(d))}
            dims = list(found)
        elif open_axes:
            notes.append(
                f"The dynamic batch of {value.name} was set to 1; --input-shape sets another."
            )
        value.shape = ir.Shape(dims)
    return notes


def _still_open(graph: ir.Graph, value: ir.Value, dims: Sequence[int | None]) -> InputError:
    is_tokens = value.dtype is not None and value.dtype.is_integer() and len(dims) == 2
    example = ",".join(str(size or (128 if is_tokens else 224)) for size in dims)
    return InputError(
        f"The input {describe(value)} has a dynamic size, and an NPU needs a fixed one."
        f" Pass, for example, --input-shape {value.name}:{example or '1,3,224,224'}"
        + (
            ". For a cache that grows, --cache-length 256 sets all sizes."
            if cache_pairs(graph)
            else ""
        )
    )


def _symbol(size: object) -> str | None:
    name = getattr(size, "value", None)
    return None if name in (None, "", "?", "None") else str(name)


def _assign(graph: ir.Graph, shapes: GivenShapes) -> dict[ir.Value, Shape]:
    """Shapes without a name go, in order, to the remaining inputs or to the dynamic ones."""
    assigned: dict[ir.Value, Shape] = {}
    for name, sizes in shapes:
        if name is not None and assigned.setdefault(_input_named(graph, name), sizes) != sizes:
            raise InputError(f"The input {name!r} was given two shapes. Give it one.")
    unnamed = [sizes for name, sizes in shapes if name is None]
    if not unnamed:
        return assigned
    rest = [value for value in graph.inputs if value not in assigned]
    dynamic = [v for v in rest if v.shape is None or not all(map(_is_fixed, v.shape.dims))]
    for candidates in (rest, dynamic):
        if len(candidates) == len(unnamed):
            return assigned | dict(zip(candidates, unnamed))
    raise InputError(
        f"It is not clear which input a shape is for: write NAME:SHAPE. {_inputs_text(graph)}"
    )


def choose_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    """Make these tensors the graph's outputs."""
    tensors = {str(value.name): value for node in graph for value in node.outputs if value.name}
    by_node = {node.name: node for node in graph}
    chosen = []
    for name in dict.fromkeys(names):
        if name not in tensors and name in by_node:
            outputs = ", ".join(str(value.name) for value in by_node[name].outputs)
            raise InputError(
                f"{name!r} is a node, and --outputs takes tensors. It gives: {outputs}."
            )
        if name not in tensors:
            raise unknown_name("computed tensor", name, tensors)
        chosen.append(tensors[name])
    graph.outputs[:] = chosen


def settle_output_shapes(graph: ir.Graph) -> None:
    """Keep the declared name of each size that stayed dynamic, and a rank that was not inferred."""
    for value in graph.outputs:
        declared = facts.DECLARED_SHAPE[value]
        if declared is None or static_shape(value) is not None:
            continue
        if value.shape is None or len(value.shape) == len(declared):
            found = value.shape.dims if value.shape else [None] * len(declared)
            value.shape = ir.Shape(
                [new if _is_fixed(new) else _symbol(old) for old, new in zip(declared.dims, found)]
            )
