"""The optional passes that help RKNN-Toolkit2's chips. Cycles are 2.5.0's estimates."""

from __future__ import annotations

from .engine import Engine

# Measured for rk3588 in FP16. For rk3566, only single blocks were compiled.
_BOTH = {
    "gemm-to-conv": "the same cycles, and IResNet-18 loses its one CPU layer",
    "trim-kernels": "with split-dilations, DeepLabV3 takes 5.65 million cycles, not 8.87",
    "merge-branches": "a RepVGG block moves 34% less memory",
    "merge-siblings": "joined 1x1 Convs take 52 thousand cycles, not 70",
    "fold-through-concat": "with shorten-elementwise, MixNet-S moves 33% less memory",
    "restore-hardswish": "PP-OCR's recogniser moves 19% less memory",
    "gather-pixels": "ResNet-18 takes 4.19 million cycles, not 6.14, and DeiT-Tiny 2.34, not 10.87",
    "pick-token-first": "DeiT-Tiny takes 5% fewer cycles, and moves 2% less memory",
    "chain-pools": "an SPP block moves 10% less memory",
    "split-dilations": "with trim-kernels, a TCN takes 12% fewer cycles and moves 40% less memory",
    "exchange-channels": "ShuffleNetV2 takes 14% fewer cycles, and moves 3% less memory",
    "absorb-shuffles": "measured together with exchange-channels",
    "widen-groups": "a Conv with 32 groups of 4 channels takes 15 thousand cycles, not 60",
    "shorten-elementwise": "PP-OCR's recogniser moves 17% less memory",
    "mean-to-pool": "MobileNetV3-Small has 1 Reshape or Transpose, not 32",
    "leave-the-cpu": "each of these layers runs on the CPU as it is, and on the NPU afterwards",
}

PREFERENCES = {"rk3566": _BOTH, "rk3588": _BOTH}

# Fitted to the estimates of single Convs in FP16.
ENGINES = {
    "rk3566": Engine(input_lanes=16, output_lanes=8, depthwise_lanes=32, elements_per_cycle=3.3),
    "rk3588": Engine(input_lanes=32, output_lanes=16, depthwise_lanes=64, elements_per_cycle=11.8),
}
