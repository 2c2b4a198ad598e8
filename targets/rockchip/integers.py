"""How Rockchip's chips compute in 8-bit integers."""

from __future__ import annotations

from dataclasses import replace

from ...irgraph.kinds import operators
from ...rewrite.integers import MOVING_OPERATORS, USUAL_OPERATORS, Integers, ShortWeights

RKNN1 = Integers(
    source="RKNN-Toolkit User Guide 1.7.5, 3.2.2 and 7.2: asymmetric_quantized-u8, for each tensor",
    operators=USUAL_OPERATORS | operators("ReduceMax ReduceMean"),
    keeps_scale=MOVING_OPERATORS,
    zero_points=True,
    unsigned=True,
    weight_zero_points=True,
    per_channel_weights=False,
    float_products=False,  # A float Conv leaves the convolution cores, and is many times slower.
)


RKNN2 = Integers(
    source="measured: RKNN-Toolkit2 2.5.0's simulator, on Q/DQ graphs",
    operators=USUAL_OPERATORS | operators("ReduceMax ReduceMean"),
    keeps_scale=MOVING_OPERATORS,
    zero_points=True,
)


RKNN2_WITHOUT_FLOATS = replace(RKNN2, float_products=False, only_integers=True)
RKNN2_WITH_INT16 = replace(
    RKNN2_WITHOUT_FLOATS,
    has_int16=True,  # API Reference 2.3.2, 2.2.
    only_int8=operators("DepthToSpace Resize"),  # Toolkit 2.5.0 crashes on some.
)

SHORT_WEIGHTS = {
    "w4a16": ShortWeights(
        source="the weights read back from RKNN-Toolkit2 2.5.0's simulator",
        bits=4,
        group=32,
        has_zero_points=False,
        operators=operators("Conv Gemm MatMul"),
        has_partial_groups=True,
    )
}
