"""Conv, ConvTranspose, Gemm and MatMul with stored weights, all seen as one matrix product."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from ..irgraph.query import (
    Array,
    Declined,
    Shape,
    argument,
    constant,
    is_constant,
    is_op,
    operand,
    optional_operand,
    other_operand,
    require,
)
from ..irgraph.views import Conv, Window
from ..rewrite.fusions import bias_adder, is_row
from ..verify.runtime import run_node

OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True)
class Weights:
    """What a linear layer multiplies by and adds."""

    matrix: Array  # [groups, outputs of a group, inputs of a group x taps]
    bias: Array  # [outputs]


@dataclass(frozen=True, eq=False)
class Linear:
    """A node that multiplies its first input by stored weights."""

    node: ir.Node
    weights: Weights
    window: Window | None  # None for a dense layer.
    adder: ir.Node | None = None  # The Add that holds a MatMul's bias.

    @classmethod
    def of(cls, node: ir.Node) -> Linear | None:
        """The view, or None if the node is no such layer."""
        if not is_op(node, *OPERATORS) or is_constant(node.inputs[0]):
            return None
        try:
            return cls._dense(node) if is_op(node, "Gemm", "MatMul") else cls._conv(node)
        except Declined:
            return None

    @classmethod
    def _dense(cls, node: ir.Node) -> Linear:
        stored, given = constant(node.inputs[1]), optional_operand(node, 2)
        if adder := bias_adder(node):
            given = other_operand(adder, node.outputs[0])
        settings = [argument(node, name, 1) for name in ("alpha", "beta")]
        require(stored.ndim == 2 and stored.size, "its weight is no matrix")
        require(settings == [1, 1] and not argument(node, "transA"), "it is no plain product")
        matrix = stored if argument(node, "transB") else stored.T
        bias = np.zeros(1, np.float32) if given is None else constant(given)
        require(is_row(bias), "its bias differs from row to row")
        return cls(node, Weights(matrix[None], np.resize(bias, len(matrix))), None, adder)

    @classmethod
    def _conv(cls, node: ir.Node) -> Linear:
        conv, stored = Conv.of(node), constant(node.inputs[1])
        require(stored.size, "its weight is empty")
        if conv.is_transposed:
            stored = stored.reshape(conv.group, -1, *stored.shape[1:]).swapaxes(1, 2)
        matrix = stored.reshape(conv.group, conv.out_channels // conv.group, -1)
        return cls(node, Weights(matrix, conv.bias().astype(np.float32)), conv.window)

    @property
    def x(self) -> ir.Value:
        """The computed input."""
        return operand(self.node)

    @property
    def taps(self) -> int:
        """How many weights join one input channel to one output channel."""
        return int(np.prod(self.window.kernel)) if self.window else 1

    @property
    def last(self) -> ir.Node:
        """The node that gives the sum with its bias."""
        return self.adder or self.node

    @property
    def channel_axis(self) -> int:
        """The axis of the input and of the result that holds channels."""
        return 1 if self.window else -1

    @property
    def stored_axis(self) -> int | None:
        """The axis of the stored weight that runs over the outputs, if one does."""
        if self.node.op_type == "ConvTranspose":
            return 1 if len(self.weights.matrix) == 1 else None
        return 0 if self.window or argument(self.node, "transB") else 1

    @cached_property
    def only_selects(self) -> bool:
        """Whether each output is a copy of one input, as in a shuffle written as a Conv."""
        matrix = self.weights.matrix
        if self.node.op_type != "Conv" or self.weights.bias.any():
            return False
        return bool((np.count_nonzero(matrix, axis=2) <= 1).all() and np.isin(matrix, (0, 1)).all())

    @cached_property
    def is_trained(self) -> bool:
        """False for round weights, as in the Conv with which a detector decodes its boxes."""
        some = self.weights.matrix * 1024
        return bool((some != np.rint(some)).any())

    def stored(self, matrix: Array) -> Array:
        """A matrix in the layout of the node's weight."""
        sizes = constant(self.node.inputs[1]).shape
        if self.node.op_type == "ConvTranspose":
            matrix = matrix.reshape(*matrix.shape[:2], -1, self.taps).swapaxes(1, 2)
        elif self.stored_axis == 1:
            matrix = matrix[0].T
        return np.ascontiguousarray(matrix.reshape(sizes))

    def product(self, x: Array, stored: Array, bias: Array | None = None) -> Array:
        """The result for a weight in the node's layout, and this bias instead of the node's."""
        values = {self.x: x, operand(self.node, 1): stored}
        if (slot := optional_operand(self.node, 2)) is not None:
            values[slot] = np.zeros_like(self.weights.bias) if bias is None else bias
        result: Array = run_node(self.node, values)[0]
        if slot is None and bias is not None:
            result += self.along_channels(bias)
        return result

    def along_channels(self, numbers: Array) -> Array:
        """One number for each channel, shaped to broadcast against the input or the result."""
        return numbers.reshape(-1, *[1] * (len(self.window.kernel) if self.window else 0))

    def channel_means(self, data: Array) -> Array:
        """The mean of each channel of the input or the result."""
        others = tuple(a for a in range(data.ndim) if a != self.channel_axis % data.ndim)
        return np.asarray(data.mean(axis=others), np.float64)

    def patches(self, x: Array, result_shape: Shape, places: Array) -> Array:
        """What the weights multiply at some of the result's places: [places, groups x inputs]."""
        if (window := self.window) is None:
            return np.asarray(x.reshape(-1, x.shape[-1])[places])
        batch, *at = np.unravel_index(places, (result_shape[0], *result_shape[2:]))
        if any(window.pads):
            x = np.pad(x, [(0, 0), (0, 0), *zip(window.begin, window.end)])
        views = sliding_window_view(x, window.spans, axis=tuple(range(2, x.ndim)))
        starts = [place * stride for place, stride in zip(at, window.strides)]
        taps = [slice(None, None, gap) for gap in window.dilations]
        index: Any = (batch, slice(None), *starts, *taps)
        return np.asarray(views[index].reshape(len(places), -1))

    def rows(self, result: Array, places: Array) -> Array:
        """A row of channels for each of these places of the result."""
        by_place = np.atleast_2d(np.moveaxis(result, self.channel_axis, -1))
        return np.asarray(by_place[np.unravel_index(places, by_place.shape[:-1])])
