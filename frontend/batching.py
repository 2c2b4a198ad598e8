"""--batch: a model that takes several samples at once, and samples in such groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from ..errors import InputError
from ..irgraph.query import Array, Shape, shape
from ..verify.inputs import made_up_samples
from ..verify.metric import MODEL_TOLERANCE
from ..verify.models import Runnable, draws_unseeded
from ..verify.noise import jitter
from ..verify.runtime import CannotRun
from ..verify.tally import difference
from .interface import describe
from .onnx_file import read_onnx
from .samples import Dataset, LazySamples, Sample
from .source import Source

Axes = Mapping[str, int]  # That of the batch, for each input that has one.


def with_batch(source: Source, size: int) -> Source:
    """The model for `size` samples at once. It is refused unless each keeps its own results."""
    graph = source.load().graph
    if not graph.inputs or not shape(graph.inputs[0]):
        raise InputError("--batch needs a first input whose first axis is the batch.")
    first = graph.inputs[0]
    is_given = any(name in (None, first.name) for name, _ in source.input_shapes)
    if is_given and shape(first)[0] not in (1, size):
        raise InputError(
            f"--batch {size} contradicts the shape {describe(first)}. Give one of them."
        )
    axes = _batch_axes(read_onnx(source.file, source.bounds).model.graph, graph)

    def sized(count: int) -> Source:
        shapes = {str(value.name): shape(value) for value in graph.inputs}
        shapes |= {name: resized(shapes[name], axis, count) for name, axis in axes.items()}
        bound = [(name, x) for name, x in source.input_shapes if name in source.bound]
        return replace(source, input_shapes=[*bound, *shapes.items()], batch_axes=axes)

    if size > 1:
        _require_independence(sized(1), sized(size), axes, size)
    return sized(size)


def resized(sizes: Shape, axis: int, count: int) -> Shape:
    """The shape with a batch of `count`."""
    return (*sizes[:axis], count, *sizes[axis + 1 :])


def _batch_axes(declared: ir.Graph, graph: ir.Graph) -> Axes:
    """An axis with the name of the first input's first, or else a first axis like it."""
    exported = {value.name: list(value.shape or ()) for value in declared.inputs}
    first, axes = graph.inputs[0], {}
    names = [x for x in exported[first.name][:1] if getattr(x, "value", None)]
    for value in graph.inputs:
        dims, sizes = exported[value.name], shape(value)
        is_setting = len(sizes) == 1 and dims == [1] and value is not first
        if names and names[0] in dims:
            axes[str(value.name)] = dims.index(names[0])
        elif sizes[:1] == shape(first)[:1] and not is_setting:
            axes[str(value.name)] = 0
    return axes


def _require_independence(single: Source, batched: Source, axes: Axes, size: int) -> None:
    """Two samples alternate in the batch, so that any mixing of them shows."""
    one, several = Runnable(single.load), Runnable(batched.load)
    try:
        usual = next(made_up_samples(one.model.graph))[0]
        pair = usual, usual | {name: _another(usual[name]) for name in axes}
        items = [index % 2 for index in range(size)]
        results = [one.run(sample) for sample in pair]
        found = several.run(_joined([pair[item] for item in items], axes))
    except CannotRun as error:
        raise InputError(
            f"The model does not run with a batch of {size}: {error}. Export it with that batch."
        ) from None
    if draws_unseeded(one.model.graph):
        return

    def agrees(name: str, item: int, piece: Array) -> bool:
        def rerun(seed: int) -> list[Array]:
            return [one.interpret(pair[item], jitter(seed))[name]]

        return difference([results[item][name]], [piece], [name], MODEL_TOLERANCE, rerun).agrees

    for name, got in found.items():
        pieces = _pieces(np.asarray(got), np.shape(results[0][name]), size)
        if pieces is None or not all(map(partial(agrees, name), items, pieces)):
            raise InputError(
                f"With a batch of {size}, the output {name!r} is not each sample's own result."
                " End the model before it with --outputs, or export it with that batch."
            )


def _another(array: Array) -> Array:
    """Values of the same kind, in other places, and for floats of another size."""
    moved = np.roll(array, 7)
    return np.asarray(moved / 2, array.dtype) if array.dtype.kind == "f" else moved


def _pieces(output: Array, alone: Shape, size: int) -> list[Array] | None:
    """Each sample's share of an output. One that has no batch is the same for all."""
    if output.shape == alone:
        return [output] * size
    if output.shape == (size, *alone):  # A Squeeze takes away only a batch of 1.
        return list(output)
    grown = (x for x, n in enumerate(alone) if output.shape == resized(alone, x, n * size))
    axis = next(grown, None)
    return None if axis is None else np.split(output, size, axis)


def _joined(samples: Sequence[Sample], axes: Axes) -> Sample:
    stacked = {name: np.concatenate([x[name] for x in samples], at) for name, at in axes.items()}
    return samples[0] | stacked


def in_batches(data: Dataset, axes: Axes, size: int) -> Dataset:
    """Single samples, `size` to a batch. A last batch that is short takes the first ones."""
    samples, starts = data.samples, range(0, len(data.samples), size)

    def read(start: int) -> Sample:
        return _joined([samples[(start + row) % len(samples)] for row in range(size)], axes)

    grouped = LazySamples([partial(read, start) for start in starts])
    return replace(data, samples=grouped, sources=data.sources[::size], lengths=[len(starts)])
