"""Rules that merge layers, and put fully connected ones in the form that a target prefers."""

from __future__ import annotations

from ...rewrite.rule import Pass
from . import affine, chains, dense, padding

GEMM_TO_CONV = Pass(
    "gemm-to-conv",
    "Write Gemm, and MatMul by a constant, as Conv.",
    [dense.add_computed_bias, dense.gemm_to_conv, dense.activate_before_reshape],
    optional=True,
)
MERGE_POINTWISE = Pass(
    "merge-pointwise",
    "Before quantising, merge the Convs that the compiler would merge and round again.",
    [chains.merge_pointwise_into_next],
    optional=True,
)
PASSES = (
    Pass(
        "fold-batchnorm",
        "Fold BatchNorm, and per-channel Mul and Add, into the layer before or after.",
        [
            affine.fold_into_previous_layer,
            affine.fold_into_next_layer,
            affine.merge_affine,
        ],
    ),
    Pass(
        "fold-padding",
        "Fold a zero Pad into the padding of the Conv or pool after it.",
        [padding.fold_pad_into_conv, padding.fold_pad_into_pool],
    ),
    GEMM_TO_CONV,
    MERGE_POINTWISE,
)
