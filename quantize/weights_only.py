"""Short weights under activations in floats, rounded so that the compiler keeps them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..frontend.normalization import Sample
from ..irgraph.builder import stored
from ..irgraph.edit import Editor
from ..irgraph.names import origin
from ..irgraph.query import Array, dtype, operand, reads, shape
from ..rewrite.integers import ShortWeights
from ..rewrite.progress import Progress
from ..verify.interpreter import interpret
from ..verify.runtime import Data
from .linear import Linear
from .rounding import Bounds, WeightGrid, compensated

_EXAMPLES = 4096  # Rows of a layer's input that its rounding is fitted to.
_FEWEST_SAMPLES = 8
_MOST_BYTES = 256 << 20  # Of the samples and of their largest tensors, which are held together.
_LEAST_SCALE = 1e-6


def short_layers(graph: ir.Graph, form: ShortWeights) -> list[Linear]:
    """Those whose weights the compiler shortens."""
    layers = (Linear.of(node) for node in graph if node.op_type in form.operators)
    return [
        layer
        for layer in layers
        if layer and (form.has_partial_groups or layer.weights.matrix.shape[2] % form.group == 0)
    ]


@dataclass(frozen=True)
class _Groups:
    """The numbers that each weight of a layer can take. Each array has the matrix's shape."""

    scale: Array
    bounds: Bounds  # In steps from zero. A group's extreme weights are held, as they set its scale.

    @classmethod
    def of(cls, layer: Linear, form: ShortWeights) -> _Groups:
        matrix = layer.weights.matrix.astype(np.float32)
        size = form.group if layer.taps == 1 else matrix.shape[2]
        parts = [
            _one_group(matrix[..., start : start + size], form)
            for start in range(0, matrix.shape[2], size)
        ]
        scale, least, greatest = (np.concatenate(each, axis=2) for each in zip(*parts))
        return cls(scale, (least, greatest))

    def nearest(self, matrix: Array) -> Array:
        return np.asarray(np.rint(matrix / self.scale).clip(*self.bounds) * self.scale)

    def fitted(self, matrix: Array, x: Array, y: Array) -> Array:
        """See `compensated`."""
        widest = self.scale.max(axis=2, keepdims=True)
        units, grid = self.scale / widest, WeightGrid(widest, 0, 0, 0)
        least, greatest = (end * units for end in self.bounds)
        return self.nearest(compensated(matrix, grid, (least, greatest), x, y, units) * widest)


def _one_group(weights: Array, form: ShortWeights) -> tuple[Array, Array, Array]:
    """Each weight's scale, and the least and the greatest number of steps that it may have."""
    top, width = 2**form.bits - 1, weights.shape[2]
    if form.has_zero_points:
        low = weights.min(axis=2, keepdims=True, initial=0)
        scale = np.maximum(
            (weights.max(axis=2, keepdims=True, initial=0) - low) / top, _LEAST_SCALE
        )
        least = np.rint(low / scale)
        greatest = least + top
        is_lowest = np.arange(width) == weights.argmin(axis=2)[..., None]
        is_highest = np.arange(width) == np.where(is_lowest, -np.inf, weights).argmax(2)[..., None]
    else:
        scale = np.maximum(np.abs(weights).max(axis=2, keepdims=True) / (top // 2), _LEAST_SCALE)
        least, greatest = np.full_like(scale, -(top // 2)), np.full_like(scale, top // 2)
        is_peak = np.arange(width) == np.abs(weights).argmax(axis=2)[..., None]
        is_lowest, is_highest = is_peak & (weights < 0), is_peak & (weights > 0)
    ends = np.where(is_highest, greatest, least), np.where(is_lowest, least, greatest)
    return np.broadcast_to(scale, weights.shape), *ends


def round_to_nearest(graph: ir.Graph, form: ShortWeights) -> None:
    """Change the graph's weights as the compiler would."""
    editor = Editor(graph)
    for layer in short_layers(graph, form):
        _put(editor, layer, _Groups.of(layer, form).nearest(layer.weights.matrix))
    editor.remove_all_dead()


def round_compensated(
    graph: ir.Graph, form: ShortWeights, samples: Sequence[Sample], progress: Progress
) -> None:
    """Change the graph's weights. Each layer makes up for its own errors, and for those before it.

    Raises CannotRun.
    """
    layers, editor = {layer.node: layer for layer in short_layers(graph, form)}, Editor(graph)
    chosen = samples[: _count(list(layers.values()), samples[0])]
    exact = [{value: each[str(value.name)] for value in graph.inputs} for each in chosen]
    rounded, nodes = [dict(known) for known in exact], list(graph)
    readers = Counter(value for node in nodes for value in reads(node))
    for done, node in enumerate(nodes):
        progress("Rounding the weights", done / len(nodes))
        inputs = reads(node)
        _run(node, exact)
        if layer := layers.get(node):
            x, y = _examples(layer, exact, rounded)
            _put(editor, layer, _Groups.of(layer, form).fitted(layer.weights.matrix, x, y))
        _run(node, rounded)
        readers.subtract(inputs)
        for known in (*exact, *rounded):
            for value in (x for x in (*inputs, *node.outputs) if not readers[x]):
                known.pop(value, None)
    editor.remove_all_dead()


def _places(layer: Linear, sizes: Sequence[int]) -> int:
    """How many rows a result of this shape has."""
    return math.prod(sizes) // len(layer.weights.bias)


def _count(layers: Sequence[Linear], sample: Sample) -> int:
    """Enough samples for every layer's examples, as far as memory allows."""
    sizes = [shape(layer.node.outputs[0]) for layer in layers]
    held = sum(x.nbytes for x in sample.values()) + 4 * max(map(math.prod, sizes))
    # Padding fills most of a batch of short texts, so there are several rows for each example.
    wanted = 4 * _EXAMPLES // min(map(_places, layers, sizes))
    return max(min(wanted, _MOST_BYTES // held), _FEWEST_SAMPLES)


def _run(node: ir.Node, samples: Sequence[dict[ir.Value, Data]]) -> None:
    outputs = [value for value in node.outputs if value.name]
    for known in samples:
        known.update(zip(outputs, interpret([node], known, outputs)))


def _examples(
    layer: Linear,
    exact: Sequence[Mapping[ir.Value, Data]],
    rounded: Sequence[Mapping[ir.Value, Data]],
) -> tuple[Array, Array]:
    """What the weights will multiply, and what they should give: [groups, examples, channels]."""
    matrix, random = layer.weights.matrix.astype(np.float32), np.random.default_rng(0)
    sizes = exact[0][layer.node.outputs[0]].shape
    each = math.ceil(_EXAMPLES / len(exact))
    places = [random.permutation(_places(layer, sizes))[:each] for _ in exact]

    def rows(samples: Sequence[Mapping[ir.Value, Data]]) -> Array:
        found = [layer.patches(known[layer.x], sizes, at) for known, at in zip(samples, places)]
        joined = np.concatenate(found).astype(np.float32)
        return joined.reshape(len(joined), len(matrix), -1).swapaxes(0, 1)

    return rows(rounded), rows(exact) @ matrix.swapaxes(1, 2)


def _put(editor: Editor, layer: Linear, matrix: Array) -> None:
    """In a constant of its own, since a table of embeddings may share the old one."""
    value = stored(layer.stored(matrix).astype(dtype(operand(layer.node, 1))))
    layer.node.replace_input_with(1, value)
    editor.store([value], origin(layer.node))
