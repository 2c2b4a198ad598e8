"""How Sophgo's chips compute in 8-bit integers."""

from __future__ import annotations

from dataclasses import replace

from ...irgraph.kinds import operators
from ...passes import fuse
from ...rewrite.integers import AVERAGES, MOVING_OPERATORS, USUAL_OPERATORS, Integers, ShortWeights

BM1684X = Integers(
    source="TPU-MLIR's TopToTpuPass.cpp, and the files that 1.30.2 lowers",
    operators=USUAL_OPERATORS - operators("Gather"),
    keeps_scale=MOVING_OPERATORS | operators("LeakyRelu PRelu"),
    zero_points=False,
    multiplier_bits=8,
    blends_in_resize=False,
    passes=(fuse.MERGE_POINTWISE.name,),
)


CV181X = replace(
    BM1684X, source="measured: TPU-MLIR 1.30.2's simulator of cv181x", always_signed=True
)


BM1684 = replace(
    BM1684X,
    source="TPU-MLIR's lowerings for BM1684, and the files that 1.30.2 lowers",
    operators=BM1684X.operators - {"ConvTranspose"},  # With a bias, its INT8 results are wrong.
    keeps_scale=BM1684X.keeps_scale | AVERAGES,
    per_channel_weights=False,
    bias_bits=16,
    shift_only=True,
    unsigned_needs_relu=True,
    rounds_half_up=True,
    largest_pool=225,
    batched_products=False,
)

SHORT_WEIGHTS = {
    f"w{bits}f16": ShortWeights(
        source="TPU-MLIR's A16MatMulAdjust, and the weights read back from 1.30.2's simulator",
        bits=bits,
        group=64,
        has_zero_points=True,
        operators=operators("Gemm MatMul"),
        has_partial_groups=False,
    )
    for bits in (8, 4)
}
