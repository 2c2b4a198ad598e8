"""What is fast on Rockchip's chips: their models of time, and the optional passes that help."""

from __future__ import annotations

from dataclasses import replace

from ...passes import fuse, speed
from ...rewrite.rule import preferring
from .cost.load import Lanes, Load, Rates
from .cost.nodes import CpuRates, RockchipCost

# Times are predicted for rk3588 in INT8, from the layers that RKNN-Toolkit2 2.5.0 builds.
PREFERENCES = preferring(
    {
        fuse.GEMM_TO_CONV: "IResNet-18 loses its one CPU layer",
        speed.TRIM_KERNELS: "with split-dilations, DeepLabV3 takes 10.4 ms, not 17.5",
        speed.MERGE_BRANCHES: "a RepVGG block moves 34% less memory",
        speed.MERGE_SIBLINGS: "with fold-through-concat, MixNet-S takes 6.3 ms, not 9.5",
        speed.FOLD_THROUGH_CONCAT: "each BatchNorm that it folds is one layer fewer",
        speed.RESTORE_HARDSWISH: (
            "with shorten-elementwise, PP-OCR's recogniser takes 8.2 ms, not 10.3"
        ),
        speed.GATHER_PIXELS: "ResNet-18 takes 3.4 ms, not 4.4",
        speed.PICK_TOKEN_FIRST: "it saves DeiT-Tiny's last MLP for 196 of 197 tokens",
        speed.CHAIN_POOLS: "an SPP block moves 10% less memory",
        speed.FOLD_INTO_PROJECTIONS: "each block of a Swin loses a Gather and a Split",
        speed.PACK_WIDE_KERNELS: "a 31x31 depthwise kernel on 32 channels takes 1.0 ms, not 3.9",
        speed.SHORTEN_HEADS: "YOLOv8n's head at 320 takes 1.4 ms, not 2.6",
        speed.SPLIT_DILATIONS: "with trim-kernels, a TCN takes 0.28 ms, not 0.50",
        speed.SELECT_CHANNELS: "ShuffleNetV2 takes 2.1 ms, not 2.3",
        speed.EXCHANGE_CHANNELS: "it is tried where select-channels would be no faster",
        speed.ABSORB_SHUFFLES: "measured together with select-channels",
        speed.WIDEN_GROUPS: (
            "a Conv with groups runs as a Split, a Conv for each group and a Concat"
        ),
        speed.SHORTEN_ELEMENTWISE: "measured together with restore-hardswish",
        speed.AVERAGE_BY_CONV: "PP-OCR's classifier takes 0.99 ms, not 1.08",
        speed.SKIP_COPIES: "each stage of a YOLO loses a Split and an Add",
        speed.ALIGN_CONCATS: "joining two maps of 232 channels and 7x7 pixels takes 11 us, not 33",
        speed.CONVOLVE_BEFORE_RESIZE: (
            "the Conv has a quarter of the pixels, and the Resize fewer channels"
        ),
        speed.MOVE_BLOCKS_BY_CONV: "Swin's first merging of patches takes 0.06 ms, not 1.6",
        speed.MEAN_TO_POOL: "MobileNetV3-Small takes 1.7 ms, not 2.6",
        speed.LEAVE_THE_CPU: (
            "each of these layers runs on the CPU as it is, and on the NPU afterwards"
        ),
        speed.WIDEN_HEADS: "each block of MobileViT loses four Reshapes",
        speed.PACK_PIXELS: "a 16-channel 3x3 Conv with SiLU at 160x160 takes 0.26 ms, not 0.49",
    }
)

# bench/boards/fit.py gives the rates. The lanes are read from the compiler's counts of cycles.
RK3588 = RockchipCost(
    source="fitted to published timings of layers on one rk3588 core at 1 GHz",
    error=1.2,
    rates=Rates(
        layer=6.24,
        load=Load(
            moved_kb=0.0986,
            looked_up_kb=0.512,
            kcycles=1.03,
            deep_kcycles=0.72,
            pooled_kb=0.262,
            heads=20.1,
            softmax=3.66,
            norm=1.87,
            transposed=1.84,
            reshaped=2.28,
        ),
    ),
    cpu_rates=CpuRates(gather=76.6, resize=4.3, other=17.2),
    output_rate=0.122,
    int8_lanes=Lanes(inputs=32, filters=32, depthwise=64),
    float_lanes=Lanes(inputs=32, filters=16, depthwise=64),
)


def _like_rk3588(pace: float, chip: str, *lanes: Lanes) -> RockchipCost:
    """No layer's time is published for the other chips. `pace` makes the model, with the chip's own
    lanes, as much slower than rk3588 as the median model of the vendor's zoo 2.3.2 is."""
    int8_lanes, float_lanes = lanes or (RK3588.int8_lanes, RK3588.float_lanes)
    source = f"scaled from rk3588 by the vendor's timings of whole models on {chip}"
    return replace(
        RK3588, source=source, error=1.4, pace=pace, int8_lanes=int8_lanes, float_lanes=float_lanes
    )


_RK3566 = _like_rk3588(2.19, "rk3566", Lanes(32, 16, 32), Lanes(16, 8, 32))
_RK3576 = _like_rk3588(0.88, "rk3576")
_RK1808 = _like_rk3588(1.73, "rk1808")
_UNTIMED = "no timing of this chip is published, so this is {}'s time"
ENGINES = {
    "rk3588": RK3588,
    "rk3576": _RK3576,
    "rk3562": _like_rk3588(1.73, "rk3562", Lanes(32, 16, 64), Lanes(32, 8, 64)),
    "rk3566": _RK3566,
    "rk3568": _RK3566,
    "rk1808": _RK1808,
    "rk1806": _RK1808,
    "rk3399pro": _RK1808,
    "rv1109": _like_rk3588(3.45, "rv1109"),
    "rv1126": _like_rk3588(2.36, "rv1126"),
    "rv1126b": replace(_RK3576, source=_UNTIMED.format("rk3576"), error=2),
    **dict.fromkeys(
        ("rv1103", "rv1106"), replace(_RK3566, source=_UNTIMED.format("rk3566"), error=2)
    ),
}
