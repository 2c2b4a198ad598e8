"""onnxruntime's own operators, which its optimisers write, as standard ones."""

from __future__ import annotations

from ...rewrite.rule import Pass, Stage
from . import attention, layers, norms, packed, positions

PASS = Pass(
    "unfuse-onnxruntime",
    "Write the operators that onnxruntime's optimisers fuse as standard ones.",
    [
        layers.unfuse_conv,
        layers.unfuse_gemm,
        layers.unfuse_matmul,
        layers.unfuse_gelu,
        layers.unfuse_bias,
        layers.restore_standard_operator,
        layers.expand_retired_operator,
        norms.unfuse_layer_norm,
        norms.unfuse_skip_norm,
        norms.unfuse_embedding,
        norms.unfuse_group_norm,
        attention.unfuse_attention,
        attention.unfuse_multi_head_attention,
        attention.unfuse_grouped_attention,
        packed.unpack_matmul,
        packed.unpack_table,
        positions.unfuse_rotation,
        positions.tabulate_position_bias,
    ],
    Stage.SIMPLIFY,
)
