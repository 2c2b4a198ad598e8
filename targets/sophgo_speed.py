"""The optional passes that help Sophgo's chips. Cycles are TPU-MLIR 1.30.2's estimates."""

from __future__ import annotations

from dataclasses import replace

from .engine import Engine

PREFERENCES: dict[str, dict[str, str]] = {"bm1684": {}, "bm1684x": {}}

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
    computed_weight_alignment=2,  # With an odd number, the simulator's result is wrong.
    keeps_maps_on_chip=True,
)
ENGINES = {
    "bm1684": _BM1684,
    "bm1684x": replace(
        _BM1684, pixel_lanes=16, depthwise_steps=2, odd_channel_steps=0, elements_per_cycle=7.2
    ),
}
