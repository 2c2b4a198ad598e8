"""The chips of RKNN-Toolkit2. Measurements are of release 2.5.0's compiler and simulator."""

from __future__ import annotations

from dataclasses import replace

from ....irgraph.kinds import operators
from ....passes.decompose import SPLIT_KERNELS
from ....passes.faults.attention import no_bare_attention_output, plain_attention
from ....passes.faults.pieces import max_one_channel_batch
from ....passes.faults.uncured import no_short_integers
from ....passes.limits.common import COMMON_LIMITS
from ....passes.limits.tensors import plain_pad, plain_resize
from ....passes.limits.windows import max_depthwise_kernel
from ....rewrite.target import Target
from .. import integers
from ..speed import ENGINES, PREFERENCES
from .board import SMALL_RUNTIME, placement_limits, reported_limits
from .faults import FAULTS, MEASURED, RK2118_FAULTS, RK3588_FAULTS, SMALL_FAULTS

_LIST = "RKNN Compiler Support Operator List 2.3.2"

_NPU_OPERATORS = operators("""
    Add AveragePool BatchNormalization Cast Clip Concat Conv ConvTranspose DepthToSpace
    DequantizeLinear Div Dropout Elu Erf Expand Flatten GRU Gather Gemm GlobalAveragePool
    GlobalMaxPool HardSigmoid HardSwish Identity InstanceNormalization LSTM LayerNormalization
    LeakyRelu MatMul Max MaxPool Mul PRelu Pad Pow QuantizeLinear ReduceMax ReduceMean
    ReduceSum Relu Reshape Resize Sigmoid Slice Softmax Softplus Split Sqrt
    Squeeze Sub Tanh Transpose Unsqueeze Upsample Where
""")
_CPU_OPERATORS = operators("""
    And ArgMax ArgMin Atan Ceil Cos Equal Exp Floor GatherElements Greater GreaterOrEqual GridSample
    LRN Less LessOrEqual Log LogSoftmax MaxRoiPool MaxUnpool Min Mod Not OneHot ReduceMin
    ReverseSequence RoiAlign Round ScatterND Sign Sin SpaceToDepth Tile TopK
""")
# The oldest core fuses no attention, and does not run a batch as channels.
_SPARED = (plain_attention, no_bare_attention_output, max_one_channel_batch)

_BASE = Target(
    name="rknn2",
    description="Rockchip, RKNN-Toolkit2",
    toolchain="rknn2",
    precisions=("fp16", "int8"),  # Its API Reference gives INT16 to RV1103 and RV1106 alone.
    min_opset=12,
    max_opset=17,
    operators=_NPU_OPERATORS,
    cpu_operators=_CPU_OPERATORS,
    operator_source=f"RKNNToolkit2 OPs Support 2.3.2, and {MEASURED}",
    limits=(
        replace(
            max_depthwise_kernel.at(8, source=f"{_LIST}, 3.x.6"),
            shows="`Depthwise: Invalid kernel width of 9`, in older releases (from a user's log)",
        ),
        plain_pad.at(source=f"{MEASURED}: wrap runs on the CPU, and cropping logs an error"),
        replace(
            plain_resize.at(source=_LIST), shows="`Segmentation fault`", seen_in="a cubic Resize"
        ),
        replace(
            no_short_integers.at(source=MEASURED),
            shows="`Not Support Dtype: 2`; `Not support input data type 'int16'`",
        ),
        *FAULTS,
        *COMMON_LIMITS,
    ),
    preferences=PREFERENCES,
    integers=integers.RKNN2,
    short_weights=integers.SHORT_WEIGHTS,
    remarks={
        SPLIT_KERNELS.name: "RKNN-Toolkit2 2.5.0 compiles depthwise kernels up to 31, and estimates"
        " them faster unsplit. Older releases abort on them. If yours is 2.5.0, pass"
        " --limit max_depthwise_kernel=31.",
    },
)


def _large(name: str, family: str = "", *, cpu: str = "ReduceMax", cores: int = 1) -> Target:
    """A chip whose runtime can give any layer to the CPU. `cpu` has more that go there."""
    family, cpu_operators = family or name, _CPU_OPERATORS | operators(cpu)
    faults = RK3588_FAULTS if family == "rk3588" else ()
    return _BASE.derive(
        name,
        platform=name,
        add=(*faults, *placement_limits(family, None), *reported_limits(family)),
        without=_SPARED if "Softmax" in cpu_operators else (),
        cores=cores,
        cpu_operators=cpu_operators,
        engine=replace(ENGINES[family], cpu_operators=cpu_operators),
    )


def _with_w4a16(chip: Target) -> Target:
    return replace(chip, precisions=(*chip.precisions, "w4a16"))


def _small(name: str, family: str, *precisions: str) -> Target:
    """A chip with no floats on its NPU, and few layers on its CPU. LSTM crashes or needs one."""
    return _BASE.derive(
        name,
        platform=name,
        add=(*SMALL_FAULTS, *placement_limits(family, SMALL_RUNTIME), *reported_limits(family)),
        without=("GRU", "LSTM", "Sqrt"),
        precisions=("int8", *precisions),
        integers=integers.RKNN2_WITH_INT16 if precisions else integers.RKNN2_WITHOUT_FLOATS,
        cpu_operators=operators("Exp ReduceMax ScatterND"),
        cpu_layers=SMALL_RUNTIME,
        engine=ENGINES["rv1106"],
    )


_RK2118 = _BASE.derive(
    "rk2118",
    platform="rk2118",
    add=(*RK2118_FAULTS, *placement_limits("rk2118", frozenset()), *reported_limits("rk2118")),
    without=["ReduceMax"],
    precisions=("fp16",),
    integers=None,
    cpu_operators=frozenset(),
    cpu_layers=frozenset(),
    engine=ENGINES["rv1106"],
)

TARGETS = (
    _RK2118,
    _large("rk3562"),
    _large("rk3566", cpu="ReduceMax Softmax"),
    _large("rk3568", "rk3566", cpu="ReduceMax Softmax"),
    _with_w4a16(_large("rk3576", cpu="", cores=2)),
    _large("rk3588", cores=3),
    _large("rk3588s", "rk3588", cores=3),
    _small("rv1103", "rv1106", "int16"),
    _small("rv1103b", "rv1106b"),
    _small("rv1106", "rv1106", "int16"),
    _small("rv1106b", "rv1106b"),
    _with_w4a16(_large("rv1126b", cpu="")),
)
