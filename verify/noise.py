"""Disturbed rounding: shows which results of the old graph are decided by rounding alone."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..irgraph.kinds import RECURRENT, SETTINGS, operators
from ..irgraph.query import Array, is_op, readers
from .interpreter import Disturb

# About eight units in the last place of a float32, and one of a float16.
_JITTER = {2: 1e-3, 4: 1e-6, 8: 1e-6}
# Runtimes compute these by way of 1 + something, so their error does not shrink with the result.
_ABSOLUTE = RECURRENT | operators("""
    Sigmoid Tanh Erf Softplus Elu Selu Celu HardSigmoid LogSoftmax Gelu Mish Swish HardSwish
    Sin Cos Log ReduceLogSum ReduceLogSumExp
""")
_ABSOLUTE_JITTER = 1e-7
_LARGE_CONSTANT = 1 << 16


def is_setting(value: ir.Value) -> bool:
    """Whether a reader takes the value as a scale, a threshold or the like, rather than as data."""
    return any(
        node.inputs[index] is value
        for node in readers(value, *SETTINGS)
        for index in SETTINGS[node.op_type]
        if index < len(node.inputs)
    )


def jitter(seed: int) -> Disturb:
    """Moves every float that may have been rounded by a few units in its last place."""
    random = np.random.default_rng(seed)

    def disturb(value: ir.Value, data: Array) -> Array:
        is_large_weight = value.const_value is not None and data.size > _LARGE_CONSTANT
        if data.dtype.kind != "f" or is_large_weight or is_setting(value):
            return data
        step = np.abs(data, dtype=np.result_type(data, np.float32)) * _JITTER[data.itemsize]
        with np.errstate(all="ignore"):
            if is_op(value.producer(), *_ABSOLUTE):
                step = step + _ABSOLUTE_JITTER
            else:
                # Whole numbers are exact, and a size or an index may be made from them.
                step = np.where(data == np.rint(data), 0, step)
            moved = data + step * (2 * random.random(data.shape, np.float32) - 1)
            # Rounding never changes a sign, and never makes a NaN of an infinity.
            moved = np.where(np.isfinite(data), np.copysign(moved, data), data)
            return moved.astype(data.dtype)

    return disturb
