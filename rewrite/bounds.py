"""Limits on what npuopt takes on, set well above real models. `--limit` raises them."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..errors import InputError
from ..irgraph.loops import least_steps
from ..irgraph.names import origin
from ..irgraph.query import static_shape, subgraphs
from ..irgraph.shapes import Provenance, source_of
from ..verify.interpreter import evaluate
from ..verify.runtime import CannotRun


@dataclass(frozen=True)
class Bounds:
    """Past these, a file is far more likely broken than big."""

    max_nodes: int = 1_000_000
    max_nesting: int = 16
    max_tensor_bytes: int = 8 << 30
    max_unroll: int = 20_000  # Nodes that one loop or recurrent layer may become.
    max_loop_steps: int = 1_000_000  # Nodes that one Loop runs, over all its trips.
    max_dequantize_error: int = 25  # Percent: how far --dequantize may move an output.

    def require(self, name: str, found: int, what: str) -> None:
        """Refuse a model that is past the limit `name`."""
        limit: int = getattr(self, name)
        if found > limit:
            raise InputError(
                f"{what}, and the limit {name} is {limit:,}."
                f" If the model is right, raise it with --limit {name}={found}."
            )

    def require_size(self, value: ir.Value) -> None:
        """Refuse a tensor that is too large to compute."""
        sizes = static_shape(value)
        if sizes and (count := math.prod(sizes)) * 16 > self.max_tensor_bytes:
            size = count * (4 if value.dtype is None else value.dtype.numpy().itemsize)
            what = f"The tensor {value.name!r} of shape {list(sizes)} takes {size:,} bytes"
            self.require("max_tensor_bytes", size, what)

    def require_end(self, node: ir.Node) -> None:
        """Refuse a Loop that is sure to run for too long to be checked."""
        steps = least_steps(node, _known_number) if subgraphs(node) else 1
        if steps == math.inf:
            raise InputError(
                f"The Loop in {origin(node)!r} never ends: it has no trip count, and its"
                " condition stays true. Export the model again."
            )
        if steps > self.max_loop_steps:
            what = f"The Loop in {origin(node)!r} runs {steps:,.0f} nodes over all its trips"
            self.require("max_loop_steps", int(steps), what)


def _known_number(value: ir.Value) -> float | None:
    if source_of(value) is Provenance.CONSTANTS:
        with suppress(CannotRun):
            data = np.ravel(evaluate([value])[0])
            return float(data[0]) if data.size == 1 else None
    return None
