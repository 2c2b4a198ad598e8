"""A scheme in the forms that compilers and onnxruntime take."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from ..frontend.normalization import Normalization
from ..frontend.onnx_file import read_onnx
from ..irgraph.names import Names
from ..verify.models import Runnable
from .float_writer import FloatWriter
from .qdq_writer import QdqWriter
from .ranges import Table
from .scheme import Scheme


class FloatForm(NamedTuple):
    """A scheme as a float model, and the results of its nodes that run in floats."""

    model: onnx.ModelProto
    floats: list[str]


@dataclass(eq=False)
class Quantized:
    """A scheme in the forms that leave the quantiser."""

    model: onnx.ModelProto
    table: Table
    spans: dict[str, tuple[float, float]]
    has_integers: bool
    is_folded: bool  # Whether the float form applies the mean and std itself.
    _make_float_form: Callable[[], FloatForm]

    @classmethod
    def of(
        cls, model: ir.Model, scheme: Scheme, table: Table, folded: Mapping[str, Normalization]
    ) -> Quantized:
        """`model` has the mean and std of the `folded` inputs in it, and takes raw values."""

        def float_form() -> FloatForm:
            writer = FloatWriter(model, scheme)
            return FloatForm(writer.write(), writer.floats)

        in_int16 = scheme.int16_grids()
        spans = {str(value.name): grid.span for value, grid in (scheme.grids | in_int16).items()}
        for layer in scheme.network.layers:
            if layer.cap is not None and len(layer.nodes) > 1 and layer.name in spans:
                # For a compiler that keeps the Relu apart.
                spans[str(layer.nodes[-2].outputs[0].name)] = spans[layer.name]
        paired = qdq_model(model, scheme)
        _take_normalized(paired.graph, folded)
        return cls(paired, table, spans, bool(scheme.integer or in_int16), bool(folded), float_form)

    def in_floats(self) -> onnx.ModelProto:
        """For a compiler that takes `spans` and `floats` beside a float model."""
        return self._float_form.model

    @property
    def floats(self) -> list[str]:
        """The results of that model's nodes that run in floats."""
        return self._float_form.floats

    @cached_property
    def _float_form(self) -> FloatForm:
        return self._make_float_form()

    def runnable(self) -> Runnable:
        """The Q/DQ model, to be run."""
        return Runnable(lambda: read_onnx(self.model).model, self.model)


def float_model(model: ir.Model, scheme: Scheme) -> onnx.ModelProto:
    """The graph with the scheme's weights. Rounding them by the chip's rule changes nothing."""
    return FloatWriter(model, scheme).write()


def qdq_model(model: ir.Model, scheme: Scheme) -> onnx.ModelProto:
    """The graph that computes in onnxruntime what the chip will."""
    return QdqWriter(model, scheme).write()


def _take_normalized(graph: onnx.GraphProto, folded: Mapping[str, Normalization]) -> None:
    """The Q/DQ model has the original's inputs, so it first makes raw values of them again."""
    taken = [name for node in graph.node for name in (node.name, *node.input, *node.output)]
    names = Names(taken)
    for name, by in folded.items():
        std, mean, wide, raw = (names.fresh(f"{name}.{x}") for x in ("std", "mean", "wide", "raw"))
        for node in graph.node:
            node.input[:] = [raw if each == name else each for each in node.input]
        graph.initializer.extend(
            map(numpy_helper.from_array, (by.std.astype("f4"), by.mean.astype("f4")), (std, mean))
        )
        graph.node.insert(0, helper.make_node("Add", [wide, mean], [raw], raw))
        graph.node.insert(0, helper.make_node("Mul", [name, std], [wide], wide))
