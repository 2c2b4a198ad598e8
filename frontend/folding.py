"""Folding an input's mean and std into a model's first Conv, so that it takes raw values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..irgraph.edit import Splicer
from ..irgraph.kinds import RESHAPES
from ..irgraph.query import (
    Array,
    Declined,
    constant,
    is_constant,
    is_op,
    operands,
    sole_reader,
    static_shape,
)
from ..irgraph.views import Conv
from ..verify.runtime import run_node
from .normalization import Normalization

_MOVERS = (*RESHAPES, "SpaceToDepth", "Transpose")


def normalized_name(input_name: str) -> str:
    """What the result of the Conv that `Fold.apply` may add is called."""
    return f"{input_name}.normalized"


@dataclass(frozen=True)
class Fold:
    """An input's way to the tensor that Convs read, and that tensor's statistics by channel."""

    path: tuple[ir.Value, ...]  # These will hold raw values.
    mean: Array
    std: Array
    is_free: bool  # Whether it adds no layer.

    @classmethod
    def of(cls, value: ir.Value, by: Normalization) -> Fold | None:
        """None unless Convs read the input, moved or not, with one mean and std to a channel."""
        if (sizes := static_shape(value)) is None or value.dtype is not ir.DataType.FLOAT:
            return None
        path, maps = [value], [np.broadcast_to(x, sizes).astype("f4") for x in (by.mean, by.std)]
        while (mover := sole_reader(path[-1], *_MOVERS)) and _has_stored_settings(mover):
            stored = {setting: constant(setting) for setting in operands(mover)[1:]}
            maps = [run_node(mover, stored | {path[-1]: each})[0] for each in maps]
            path.append(mover.outputs[0])
        readers = path[-1].consumers()
        are_convs = all(is_op(x, "Conv") and _has_stored_settings(x) for x in readers)
        if not readers or not are_convs or path[-1].is_graph_output():
            return None
        mean, std = (np.moveaxis(each, 1, 0).reshape(each.shape[1], -1) for each in maps)
        if np.ptp(mean, axis=1).any() or np.ptp(std, axis=1).any():
            return None
        try:
            pads = any(any(Conv.of(node).window.pads) for node in readers)
        except Declined:
            return None
        # A Conv pads with zeros, where raw values would have the mean.
        return cls(tuple(path), mean[:, 0], std[:, 0], not (pads and mean.any()))

    def apply(self, new: Splicer) -> None:
        """Change the Convs' weights and biases, or put a depthwise Conv before them."""
        x = self.path[-1]
        readers = [node for node in new.editor.graph if node in x.consumers()]
        if not self.is_free:
            new.anchor, new.nodes = readers[0], []
            weight = (1 / self.std).reshape(-1, *[1] * (len(x.shape or ()) - 1))
            bias = -self.mean / self.std
            result = new.conv(x, weight.astype("f4"), bias.astype("f4"), group=len(bias))
            new.editor.redirect(x, result, new.nodes)
            result.name = normalized_name(str(self.path[0].name))
            return
        for node in readers:
            conv = Conv.of(node)
            weight = conv.weight().astype(np.float64)
            grouped = weight.reshape(conv.group, len(weight) // conv.group, weight.shape[1], -1)
            mean, std = (each.reshape(conv.group, 1, -1, 1) for each in (self.mean, self.std))
            bias = conv.bias() - (grouped * mean / std).sum(axis=(2, 3)).ravel()
            stored = (grouped / std).reshape(weight.shape), bias
            new.set_weights(node, *(each.astype(np.float32) for each in stored))


def _has_stored_settings(node: ir.Node) -> bool:
    return all(map(is_constant, operands(node)[1:]))
