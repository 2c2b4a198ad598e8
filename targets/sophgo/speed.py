"""The optional passes that help Sophgo's chips. Cycles are TPU-MLIR 1.30.2's estimates."""

from __future__ import annotations

from dataclasses import replace

from ...passes import speed
from ...rewrite.rule import preferring
from .cost import Arithmetic, SophgoCost

# Measured for bm1684, in FP32 unless INT8 or a cast is named.
# For bm1684x, only single blocks were compiled.
_BOTH = {
    speed.TRIM_KERNELS: "DeepLabV3 takes 3.9 ms, not 83.4",
    speed.MERGE_BRANCHES: "a RepVGG block takes 25 thousand cycles, not 27",
    speed.MERGE_SIBLINGS: "MixNet-S takes 2.2 ms, not 4.2",
    speed.FOLD_THROUGH_CONCAT: "each BatchNorm that it folds is one layer fewer",
    speed.GATHER_PIXELS: "ResNet-18 takes 1.2 ms in INT8, not 1.6",
    speed.PICK_TOKEN_FIRST: "it saves DeiT-Tiny's last MLP for 196 of 197 tokens",
    speed.CHAIN_POOLS: "an SPP block takes 23 thousand cycles, not 42",
    speed.FOLD_INTO_PROJECTIONS: "a LayerNorm without weights takes 56 thousand cycles, not 103",
    speed.SPLIT_DILATIONS: "a dilation of 18 on a 22x22 map takes 63 thousand cycles, not 755",
    speed.SHORTEN_HEADS: "the casts round a detector's Softmax get 16 or 64 lanes, not 4",
    speed.SKIP_COPIES: "a Split stores its map in memory and loads it again",
    speed.MOVE_BLOCKS_BY_CONV: "a Conv keeps the map on the chip, and a Transpose does not",
    speed.RESTORE_HARDSWISH: "in INT8 it is one table, not three layers",
    speed.SHORTEN_ELEMENTWISE: "each layer that it saves is a pass over a map",
    speed.TURN_REGIONS: "each Transpose that it saves stores a map and loads it again",
    # exchange-channels is faster still, but gave four times the error in INT8.
    speed.SELECT_CHANNELS: "ShuffleNetV2 takes 0.83 ms, not 0.96",
    speed.ABSORB_SHUFFLES: "measured together with select-channels",
    speed.WIDEN_GROUPS: "a Conv with 32 groups of 4 channels takes 17 thousand cycles, not 28",
    speed.TOKENS_TO_CONV: "with fold-into-projections, ConvNeXt-Tiny takes 13.5 ms, not 36.3",
    speed.PACK_PIXELS: "PP-OCR's detector takes 2.0 ms, not 4.4, and YOLOv8n 3.2, not 3.7",
}
# A MatMul of computed tensors is far faster as a Conv with a computed weight, but that Conv's
# result is wrong in INT8, and in FP32 on an odd number of channels. So no pass writes one.
_BM1684_ONLY = {
    # average-by-conv is as fast, but gave twice the error in INT8.
    speed.AVERAGE_IN_BLOCKS: "an average of over 225 pixels otherwise runs in FP32, after a cast",
    speed.STACK_HEADS: "a cast of DeiT-Tiny's queries takes 2 us, not 16",
    speed.TRANSPOSE_ATTENTION: "a product in MobileViT takes 134 thousand cycles, not 1073",
}

BM1684_PREFERENCES = preferring(_BOTH | _BM1684_ONLY)
BM1684X_PREFERENCES = preferring(_BOTH)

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
