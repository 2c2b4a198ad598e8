"""The optional passes that help RKNN-Toolkit2's chips. Cycles are 2.5.0's estimates."""

from __future__ import annotations

from .engine import Engine

_BOTH = {
    "gemm-to-conv": "the same cycles, and IResNet-18 loses its one CPU layer",
}

PREFERENCES = {"rk3566": _BOTH, "rk3588": _BOTH}

# Fitted to the estimates of single Convs in FP16.
ENGINES = {
    "rk3566": Engine(input_lanes=16, output_lanes=8, depthwise_lanes=32, elements_per_cycle=3.3),
    "rk3588": Engine(input_lanes=32, output_lanes=16, depthwise_lanes=64, elements_per_cycle=11.8),
}
