"""Convs in a row that a compiler would merge on its own, after their scales were chosen."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...irgraph.query import producer, require, used_once
from ...irgraph.views import Conv
from ...rewrite.rule import Builder, Replacement, rule

_MOST_GROWTH = 20  # TPU-MLIR's own bound, in Conv1x1Convkxk2dMerge.


@rule("Conv")
def merge_pointwise_into_next(node: ir.Node, new: Builder) -> Replacement:
    """Merge a 1x1 Conv into an unpadded Conv after it, if no activation stands between them."""
    before = producer(node.inputs[0], "Conv")
    if before is None or not used_once(node.inputs[0]):
        return None
    first, second = Conv.of(before), Conv.of(node)
    if not first.is_pointwise or second.group > 1 or any(second.window.pads):
        return None
    matrix, kernel = first.weight().reshape(first.out_channels, -1), second.weight()
    growth = kernel.size / len(matrix) * first.in_channels / (kernel.size + matrix.size)
    require(growth <= _MOST_GROWTH, f"the weights would grow over {_MOST_GROWTH} times")
    weight = np.moveaxis(np.tensordot(kernel, matrix, (1, 0)), -1, 1)
    bias = second.bias() + kernel.reshape(*kernel.shape[:2], -1).sum(axis=2) @ first.bias()
    return new.conv(first.x, weight, bias, like=second)
