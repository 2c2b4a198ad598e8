"""Made-up inputs for a whole model, for when the user gives no samples."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ..irgraph.kinds import RESHAPES
from ..irgraph.query import (
    Array,
    dtype,
    is_float,
    is_op,
    other_operand,
    readers,
    scalar,
    shape,
    static_shape,
)
from .probes import normal

Sample = dict[str, Array]
_PATCHES = (1, 3, 7, 17)  # Sides, in pixels. They do not line up with a network's strides.
_AMPLE = 1 << 15  # Elements. A second picture of noise this large shows nothing new.


def made_up_samples(graph: ir.Graph) -> Iterator[list[Sample]]:
    """Lists of samples, each plainer than the last, for a model that refused the ones before."""
    random = np.random.default_rng(0)
    is_ample = all(is_float(v) and math.prod(shape(v)) >= _AMPLE for v in graph.inputs)
    yield [
        {str(v.name): _varied(v, salt + 31 * turn, random) for salt, v in enumerate(graph.inputs)}
        for turn in range(1 if is_ample else 2)
    ]
    for whole in (1, 0):
        yield [{str(v.name): _plain(v, salt, whole) for salt, v in enumerate(graph.inputs)}]


def made_up_pictures(
    samples: Sequence[Sample], channel_axes: Mapping[str, int], low: float, high: float
) -> list[Sample]:
    """The samples, with pictures from `low` to `high` as these inputs: patches of every size."""
    random = np.random.default_rng(0)

    def picture(like: Array, channel_axis: int) -> Array:
        shape, total = like.shape, np.zeros(like.shape, np.float32)
        sides = [axis for axis in range(like.ndim)[-3:] if axis != channel_axis]
        for patch in _PATCHES:
            few = [-(-size // patch) if axis in sides else size for axis, size in enumerate(shape)]
            layer = random.standard_normal(few, np.float32) * patch**0.5
            for axis in sides:
                layer = layer.take(np.arange(shape[axis]) // patch, axis)
            total += layer
        pixels = np.rint(128 + total * (56 / sum(_PATCHES) ** 0.5)).clip(0, 255)
        return np.asarray(low + pixels * ((high - low) / 255), like.dtype)

    return [
        sample | {name: picture(sample[name], axis) for name, axis in channel_axes.items()}
        for sample in samples
    ]


def _varied(value: ir.Value, salt: int, random: np.random.Generator) -> Array:
    sizes, kind = shape(value), dtype(value)
    if kind.kind not in "iub":
        return _plain(value, salt, 1) if kind.kind == "O" else normal(sizes, 1.0, salt, kind)
    if rows := table_rows(value):
        return np.asarray(random.integers(0, rows, sizes)).astype(kind)
    if kind.itemsize == 1 and kind.kind != "b":
        return np.asarray(random.integers(0, 256, sizes)).astype(kind)
    if np.prod(sizes) == 1:
        modes = [scalar(other_operand(node, value)) for node in readers(value, "Equal")]
        return np.full(sizes, next((mode for mode in modes if mode is not None), 1), kind)
    # Most likely an attention mask: keep the first position, and hide some of the others.
    mask = random.random(sizes) < 0.75
    mask[..., :1] = True
    return mask.astype(kind)


def _plain(value: ir.Value, salt: int, whole: int) -> Array:
    sizes, kind = shape(value), dtype(value)
    if kind.kind in "iubO":
        return np.full(sizes, "text" if kind.kind == "O" else whole, kind)
    size = np.abs(normal(sizes, 1.0, salt, np.dtype(np.float32)))
    return np.asarray(size / (1 + size) + (1 - whole)).astype(kind)


def table_rows(value: ir.Value) -> int | None:
    """The size of the smallest table that the value indexes, as token ids do."""
    found = []
    for node in readers(value):
        if is_op(node, "Gather") and node.inputs[1] is value:
            sizes = static_shape(node.inputs[0])
            found.append(sizes[node.attributes.get_int("axis", 0)] if sizes else None)
        elif is_op(node, "Cast", *RESHAPES) and node.inputs[0] is value:
            found.append(table_rows(node.outputs[0]))
    return min(filter(None, found), default=None)
