"""The inputs that a region is run on: random where anything goes, real where it does not."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

import numpy as np
import onnx_ir as ir

from ..irgraph import facts
from ..irgraph.query import (
    Array,
    Shape,
    is_float,
    is_tensor,
    readers,
    reads,
    static_shape,
)
from ..irgraph.regions import ancestors
from ..irgraph.shapes import Provenance, source_of
from .interpreter import interpret
from .noise import is_setting
from .runtime import CannotRun, Data

MAGNITUDES = (1.0, 1e-3, 1e2)
_POOL_SIZE = 1_000_003  # A prime, so that a repeat never lines up with a row or a channel.
_SMALL = 4096
_REMEMBERED_BYTES = 128 << 20


@cache
def _pool(magnitude: float) -> Array:
    if magnitude != 1:
        return _pool(1.0) * np.float32(magnitude)
    return np.random.default_rng(0).standard_normal(_POOL_SIZE, np.float32)


def normal(sizes: Shape, magnitude: float, salt: int, kind: np.dtype[np.generic]) -> Array:
    """Seeded normal noise. Cut from one pool, since drawing it would cost more than the check."""
    count, pool = math.prod(sizes), _pool(magnitude)
    start = (salt * 104_729 + int(math.log10(magnitude) + 4) * 7919) % _POOL_SIZE
    data = pool[start : start + count]
    if data.size < count:
        data = np.concatenate([data, np.resize(pool, count - data.size)])
    return data.reshape(sizes).astype(kind, copy=False)


def is_free(value: ir.Value) -> bool:
    """Whether any floats of the right shape are a valid value for this tensor."""
    return (
        is_float(value)
        and static_shape(value) is not None
        and source_of(value) is Provenance.INPUTS
        and not is_setting(value)
    )


def guess_shape(value: ir.Value) -> Shape | None:
    """A shape that suits a layer which reads a tensor of unknown shape."""
    for node in readers(value, "Conv", "ConvTranspose", "MatMul", "Gemm", "BatchNormalization"):
        weight = static_shape(node.inputs[1])
        if node.inputs[0] is not value or not weight or not is_tensor(value):
            continue
        if node.op_type == "Conv":
            channels = weight[1] * node.attributes.get_int("group", 1)
            return (1, channels, *(4 * taps + 20 for taps in weight[2:]))
        if node.op_type == "Gemm":
            return (2, weight[node.attributes.get_int("transB", 0)])
        return (2, weight[0], *(8 for _ in weight[2:]))
    return None


def keep_excerpt(value: ir.Value, data: Array) -> Array:
    """Note a few thousand elements from all over the tensor, for the probes of later regions."""
    if value.const_value is None and value not in facts.EXCERPT and is_float(value) and data.size:
        few = data
        while few.size > _SMALL:
            few = few[(*(slice(None),) * int(np.argmax(few.shape)), slice(None, None, 2))]
        facts.EXCERPT[value] = few.copy()
    return data


class Trace:
    """The real value of any tensor for one sample, worked out only when it is asked for."""

    def __init__(self, feeds: Mapping[ir.Value, Data]) -> None:
        self._feeds = feeds
        self._large: OrderedDict[ir.Value, Array] = OrderedDict()
        self._large_bytes = 0

    def take_excerpts(self, graph: ir.Graph) -> None:
        """The sample is the user's own, so have it reach every region. This runs the graph once."""
        with suppress(CannotRun):
            interpret(graph, self._feeds, graph.outputs, disturb=keep_excerpt, stood_in=set())

    def _is_known(self, value: ir.Value) -> bool:
        return value in self._feeds or value in self._large or value in facts.SAMPLE

    def _recall(self, value: ir.Value) -> Data:
        if value in self._feeds:
            return self._feeds[value]
        return self._large[value] if value in self._large else facts.SAMPLE[value]

    def _remember(self, value: ir.Value, data: Array) -> Array:
        if value.const_value is not None or self._is_known(value):
            return data
        if data.size <= _SMALL:
            facts.SAMPLE[value] = data
            return data
        self._large[value] = data
        self._large_bytes += data.nbytes
        while self._large_bytes > _REMEMBERED_BYTES:
            self._large_bytes -= self._large.popitem(last=False)[1].nbytes
        return data

    def real(self, values: Sequence[ir.Value]) -> list[Data]:
        """The values that these tensors take. Raises CannotRun if the model does not get there."""
        nodes = ancestors(values, self._is_known)
        if failed := next((node for node in nodes if facts.CANNOT_RUN[node]), None):
            raise CannotRun(facts.CANNOT_RUN[failed])
        needed = [*values, *(value for node in nodes for value in reads(node))]
        feeds = {value: self._recall(value) for value in needed if self._is_known(value)}
        try:
            return interpret(nodes, feeds, values, disturb=self._remember, stood_in=set())
        except CannotRun as error:
            # Remembered, so that each later region does not run the whole model again.
            for node in nodes[-1:] if len(values) == 1 else ():
                facts.CANNOT_RUN[node] = str(error)
            raise
