"""The optional passes that help Sophgo's chips. Cycles are TPU-MLIR 1.30.2's estimates."""

from __future__ import annotations

from dataclasses import replace

from .engine import Engine

# Measured for bm1684 in FP32. For bm1684x, only single blocks were compiled.
_BOTH = {
    "trim-kernels": "DeepLabV3 takes 3.9 ms, not 83.4",
    "merge-branches": "a RepVGG block takes 25 thousand cycles, not 27",
    "merge-siblings": "MixNet-S takes 2.2 ms, not 4.2",
    "fold-through-concat": "each BatchNorm that it folds is one layer fewer",
    "gather-pixels": "a 16x16 patch embedding takes 50 thousand cycles, not 129",
    "pick-token-first": "it saves DeiT-Tiny's last MLP for 196 of 197 tokens",
    "chain-pools": "an SPP block takes 23 thousand cycles, not 42",
    "fold-into-projections": "a LayerNorm without weights takes 56 thousand cycles, not 103",
    "split-dilations": "a dilation of 18 on a 22x22 map takes 63 thousand cycles, not 755",
    # exchange-channels is faster still, but gave four times the error in INT8.
    "select-channels": "ShuffleNetV2 takes 0.83 ms, not 0.96",
    "absorb-shuffles": "measured together with select-channels",
    "widen-groups": "a Conv with 32 groups of 4 channels takes 17 thousand cycles, not 28",
    "tokens-to-conv": "with fold-into-projections, ConvNeXt-Tiny takes 13.5 ms, not 36.3",
    "pack-pixels": "PP-OCR's detector takes 2.0 ms, not 4.4, and YOLOv8n 3.2, not 3.7",
}
# A MatMul of computed tensors is far faster as a Conv with a computed weight, but that Conv's
# result is wrong in INT8, and in FP32 on an odd number of channels. So no pass writes one.
_BM1684_ONLY = {"transpose-attention": "a product in MobileViT takes 134 thousand cycles, not 1073"}

PREFERENCES = {"bm1684": _BOTH | _BM1684_ONLY, "bm1684x": _BOTH}

# Fitted to the estimates of single layers in FP32.
_BM1684 = Engine(
    input_lanes=1,
    output_lanes=64,
    pixel_lanes=32,
    step_cycles=1,
    depthwise_steps=4,
    odd_channel_steps=7,
    closing_steps=10,
    curve_steps=276,
    max_stride=15,
    max_dilation=15,
    elements_per_cycle=13.2,
    channel_alignment=1,
    keeps_maps_on_chip=True,
)
ENGINES = {
    "bm1684": _BM1684,
    "bm1684x": replace(
        _BM1684,
        pixel_lanes=16,
        depthwise_steps=2,
        odd_channel_steps=0,
        max_dilation=255,
        elements_per_cycle=7.2,
    ),
}
