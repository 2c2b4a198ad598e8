"""The optional passes that help Sophgo's chips. Their gains are TPU-MLIR 1.30.2's estimates."""

from __future__ import annotations

from dataclasses import replace

from ...passes import speed
from ...rewrite.rule import preferring
from .cost import Arithmetic, SophgoCost

# For bm1684x, only single blocks were compiled.
_BOTH = {
    speed.TRIM_KERNELS: "taps that only read padding are not computed",
    speed.MERGE_BRANCHES: "a RepVGG block is one layer",
    speed.MERGE_SIBLINGS: "a map is read once, and needs no Concat",
    speed.FOLD_THROUGH_CONCAT: "each BatchNorm that it folds is one layer fewer",
    speed.GATHER_PIXELS: "a stem has whole groups of channels, and fewer taps",
    speed.PICK_TOKEN_FIRST: "the last MLP runs for one token",
    speed.CHAIN_POOLS: "an SPP block reads its map with smaller windows",
    speed.FOLD_INTO_PROJECTIONS: "a LayerNorm's weights are layers of their own",
    speed.SPLIT_DILATIONS: "a dilation over 15 is computed with its zeros",
    speed.SHORTEN_HEADS: "the casts round a detector's Softmax get 16 or 64 lanes, not 4",
    speed.SKIP_COPIES: "a Split stores its map in memory and loads it again",
    speed.MOVE_BLOCKS_BY_CONV: "a Conv keeps the map on the chip, and a Transpose does not",
    speed.RESTORE_HARDSWISH: "in INT8 it is one table, not three layers",
    speed.SHORTEN_ELEMENTWISE: "each layer that it saves is a pass over a map",
    speed.TURN_REGIONS: "each Transpose that it saves stores a map and loads it again",
    # exchange-channels is faster still, but gave four times the error in INT8.
    speed.SELECT_CHANNELS: "a shuffle stays on the chip",
    speed.ABSORB_SHUFFLES: "a shuffle is no layer any more",
    speed.WIDEN_GROUPS: "narrow groups leave most lanes idle",
    speed.TOKENS_TO_CONV: "a MatMul takes one row at a time",
    speed.PACK_PIXELS: "a narrow map leaves most lanes idle",
}
# A MatMul of computed tensors is far faster as a Conv with a computed weight, but that Conv's
# result is wrong in INT8, and in FP32 on an odd number of channels. So no pass writes one.
_BM1684_ONLY = {
    # average-by-conv is as fast, but gave twice the error in INT8.
    speed.AVERAGE_IN_BLOCKS: "an average of over 225 pixels otherwise runs in FP32, after a cast",
    speed.STACK_HEADS: "a cast uses all the lanes",
    speed.TRANSPOSE_ATTENTION: "a product has fewer rows",
}

_UNTIMED_FORM = "; no board has timed it"
BM1684X_PREFERENCES = preferring({each: why + _UNTIMED_FORM for each, why in _BOTH.items()})
BM1684_PREFERENCES = BM1684X_PREFERENCES | preferring(
    {each: why + _UNTIMED_FORM for each, why in _BM1684_ONLY.items()}
)

# Read from the compiler's profiles of single layers.
_FP32 = Arithmetic(
    element_bytes=4,
    pictures=1,
    weight_bytes=4,
    pixels=32,
    inputs=1,
    channels=2,
    ragged_steps=7,
    depthwise_steps=4,
    closing_steps=10,
    curve=8.6,
    ramp=0.6,
    sum=0.13,
    product=0.13,
    scaling=0.13,
    pool=2,
)
_INT8 = Arithmetic(
    element_bytes=1,
    pictures=4,
    weight_bytes=1,
    pixels=64,
    inputs=1,
    channels=4,
    ragged_steps=24,
    depthwise_steps=2,
    closing_steps=40,
    curve=1.7,
    ramp=1.7,
    sum=0.7,
    product=1.6,
    scaling=0.55,
    pool=2,
)
_BM1684 = SophgoCost(
    source="fitted to TPU-MLIR 1.30.2's estimates, and to no board",
    error=1.1,
    megahertz=550,
    bytes_per_cycle=52.8,
    in_int8=_INT8,
    in_float=_FP32,
    has_few_int8_layers=True,
)
_BM1684X = replace(
    _BM1684,
    source="fitted to TPU-MLIR 1.30.2's estimates of a few layers, and to no board",
    error=1.5,
    megahertz=1000,
    bytes_per_cycle=46,
    in_int8=_INT8._replace(
        pictures=1,
        pixels=4,
        inputs=64,
        channels=1,
        depthwise_steps=1,
        closing_steps=1,
        curve=1,
        ramp=1,
        sum=0.1,
        product=0.1,
        scaling=0.1,
        pool=1,
    ),
    in_float=_FP32._replace(
        pixels=16, channels=1, depthwise_steps=1, closing_steps=2, curve=3.6, ramp=0.3, pool=0.1
    ),
    has_few_int8_layers=False,
    to_int8=0.3,
    to_float=0.3,
    max_dilation=255,
)
ENGINES = {
    "bm1684": _BM1684,
    "bm1684x": _BM1684X,
    "bm1688": replace(
        _BM1684X,
        source="assumed: three times bm1684x's time",
        error=2,
        pace=3,
    ),
    "cv181x": replace(
        _BM1684X,
        source="assumed: its compiler gives no estimate, so this is 30 times bm1684x's time",
        error=3,
        pace=30,
    ),
}
