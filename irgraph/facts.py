"""What is noted on a node or a value beside what ONNX stores: one typed table.

A column whose type is another file's own is declared in that file.
"""

from __future__ import annotations

from collections.abc import Set
from typing import Any, Generic, TypeVar

import onnx_ir as ir
from numpy.typing import NDArray

Owner = TypeVar("Owner", ir.Node, ir.Value)
T = TypeVar("T")


def _row(owner: ir.Node | ir.Value) -> dict[Any, Any]:
    return owner.meta.data


class Fact(Generic[Owner, T]):
    """One column of the table, read and written as `FACT[node]`. A clone gets a copy of it."""

    def __init__(self, default: T) -> None:
        self._default = default

    def __getitem__(self, owner: Owner) -> T:
        found: T = _row(owner).get(self, self._default)
        return found

    def __setitem__(self, owner: Owner, fact: T) -> None:
        _row(owner)[self] = fact

    def __contains__(self, owner: Owner) -> bool:
        return self in _row(owner)

    def forget(self, owner: Owner) -> None:
        """Go back to the default."""
        _row(owner).pop(self, None)


# The name of the user's node that this one comes from.
ORIGIN: Fact[ir.Node, str] = Fact("")
# Where it stands in topological order.
PLACE: Fact[ir.Node, tuple[int, ...]] = Fact(())
# How many rewrites it descends from, and the last few rules' names.
LINEAGE: Fact[ir.Node, tuple[int, tuple[str, ...]]] = Fact((0, ()))
# The rules that are not to be tried on it again.
REJECTED: Fact[ir.Node, Set[str]] = Fact(frozenset())
# Where each input of a Concat starts on its axis, and where the last one ends.
PART_STARTS: Fact[ir.Node, tuple[int, ...]] = Fact(())
# A Cast that only gives a widened node's result its old type.
RESTORES_TYPE: Fact[ir.Node, bool] = Fact(False)
# It has been run to find its output's shape.
MEASURED: Fact[ir.Node, bool] = Fact(False)
# It has been run, and onnxruntime has its operator but not for these types.
LACKS_KERNEL: Fact[ir.Node, bool] = Fact(False)
# Why the model does not run as far as this node.
CANNOT_RUN: Fact[ir.Node, str] = Fact("")
# The chip will compute it in FP16, as a layer of its own.
IN_FP16: Fact[ir.Node, bool] = Fact(False)
# What it was made of when the rewriter last saw it.
FINGERPRINT: Fact[ir.Node, tuple[object, ...]] = Fact(())

# The shape that the user's file gave for an output.
DECLARED_SHAPE: Fact[ir.Value, ir.Shape | None] = Fact(None)
# The `quantize.ranges.Range` that training gave it.
TRAINED_RANGE: Fact[ir.Value, Any] = Fact(None)
# What a small tensor holds for the first sample.
SAMPLE: Fact[ir.Value, NDArray[Any] | None] = Fact(None)
# Some of what it holds for the first of the user's own samples.
EXCERPT: Fact[ir.Value, NDArray[Any] | None] = Fact(None)
# Its shape, type and stored tensor when the rewriter last saw it.
CLAIMS: Fact[ir.Value, tuple[object, ...] | None] = Fact(None)
# How many times it should be halved to suit FP16's range. Negative for doubling.
HALVINGS: Fact[ir.Value, int] = Fact(0)
# A step function reads it, or reads something computed from it.
FEEDS_STEP: Fact[ir.Value, bool] = Fact(False)

# Facts about a tensor that hold for whatever replaces it.
INHERITED: tuple[Fact[ir.Value, Any], ...] = (DECLARED_SHAPE, TRAINED_RANGE, SAMPLE, EXCERPT)
