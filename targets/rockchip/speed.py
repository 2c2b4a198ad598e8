"""What is fast on Rockchip's chips: their models of time, and the optional passes that help."""

from __future__ import annotations

from dataclasses import replace

from ...passes import fuse, speed
from ...rewrite.rule import preferring
from .cost.load import Lanes, Load, Rates
from .cost.nodes import RockchipCost

_ON_BOARDS = "; boards confirm it"
_UNTIMED_FORM = "; no board has timed it"
_CONFIRMED = {
    speed.GATHER_PIXELS: "a stem fills the lanes, and has fewer taps",
    speed.CHAIN_POOLS: "an SPP block reads its map with smaller windows",
    speed.LEAVE_THE_CPU: "these layers run on the CPU as they are, and on the NPU afterwards",
    speed.SHORTEN_HEADS: "a detector's head moves its maps fewer times",
}
_REASONED = {
    fuse.GEMM_TO_CONV: "it saves a Reshape on the CPU",
    speed.TRIM_KERNELS: "taps that only read padding are not computed",
    speed.MERGE_BRANCHES: "a RepVGG block is one layer",
    speed.MERGE_SEPARABLE: "a narrow depthwise block is one layer, and not three to five",
    speed.MERGE_SIBLINGS: "a map is read once, and needs no Concat",
    speed.FOLD_THROUGH_CONCAT: "each BatchNorm that it folds is one layer fewer",
    speed.RESTORE_HARDSWISH: "it is one table in the Conv, and not three layers",
    speed.PICK_TOKEN_FIRST: "the last MLP runs for one token",
    speed.FOLD_INTO_PROJECTIONS: "each block of a Swin loses a Gather and a Split",
    speed.PACK_WIDE_KERNELS: "a wide depthwise kernel needs no sum of tiles",
    speed.SPLIT_DILATIONS: "the zeros between wide taps are not computed",
    speed.SELECT_CHANNELS: "a shuffle and a Split become one-hot Convs",
    speed.EXCHANGE_CHANNELS: "it is tried where select-channels would be no faster",
    speed.ABSORB_SHUFFLES: "a shuffle is no layer any more",
    speed.WIDEN_GROUPS: "a Conv with groups runs as a Split, a Conv for each group and a Concat",
    speed.SHORTEN_ELEMENTWISE: "each layer that it saves is a pass over a map",
    speed.AVERAGE_BY_CONV: "the last step of an average joins the next Conv",
    speed.ALIGN_CONCATS: "a Concat of whole groups is a copy, and of others a Conv",
    speed.CONVOLVE_BEFORE_RESIZE: "the Conv has a quarter of the pixels",
    speed.MOVE_BLOCKS_BY_CONV: "a Transpose moves one element at a time",
    speed.MEAN_TO_POOL: "a mean needs no Transposes round it",
    speed.WIDEN_HEADS: "each block of MobileViT loses four Reshapes",
    speed.PACK_PIXELS: "a map of 16 channels pays for 32 lanes",
}
PREFERENCES = preferring(
    {each: reason + _ON_BOARDS for each, reason in _CONFIRMED.items()}
    | {speed.SKIP_COPIES: "each stage of a YOLO loses a Split and an Add; a board gained 1.4%"}
    | {each: reason + _UNTIMED_FORM for each, reason in _REASONED.items()}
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
    core_gain=0.65,  # Three cores give ReLU networks 2.2 to 2.4 times the speed on boards.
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
