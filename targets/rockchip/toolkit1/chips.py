"""The chips of RKNN-Toolkit 1.x. All of this is from documents: the toolkit was not run."""

from __future__ import annotations

from ....irgraph.kinds import QUANTISERS, operators
from ....passes.board.reported import quantisable_weights
from ....passes.faults.operands import stored_factors
from ....passes.faults.transposed import explicit_transposed_padding
from ....passes.faults.windows import no_pad_before_pool
from ....passes.fuse import GEMM_TO_CONV
from ....passes.limits.arithmetic import (
    erf_only_in_gelu,
    scalar_pow,
    single_lstm_batch,
    softmax_has_batch,
    softplus_only_in_mish,
    unbroadcast_div,
    unit_elu_alpha,
)
from ....passes.limits.common import COMMON_LIMITS
from ....passes.limits.integer_layers import (
    INTEGER_LAYERS,
    max_integer_kernel,
    no_quantiser_pairs,
    per_tensor_scales,
)
from ....passes.limits.tensors import (
    arg_drops_axis,
    depth_first_depth_to_space,
    plain_pad,
    plain_resize,
    planar_norm,
    unexpanded_batch,
    unpadded_batch,
    whole_resize,
    zero_pad_value,
    zeros_before_conv,
)
from ....passes.limits.windows import (
    equal_dilations,
    grouped_weights_are_constant,
    max_depthwise_kernel,
    max_kernel_per_stride,
    max_pool_per_stride,
    no_ceil_mode,
    planar_conv,
    planar_pool,
    undilated_pool,
)
from ....rewrite.constraint import Severity
from ....rewrite.rule import preferring
from ....rewrite.target import Target
from .. import integers
from ..speed import ENGINES


def _sheet(rows: str) -> str:
    return f"RKNN_OP_Support_And_Limit 1.7.5, {rows}"


_GUIDE = "documented: RKNN-Toolkit User Guide 1.7.5"
_KERNEL_TIP = "RKNN Toolkit Trouble Shooting 1.7.5, chapter 9, tip 1"
_ACUITY = "assumed: measured in acuitylite 6.57.1, a relative of this toolkit's importer"
_OLD_RUNTIME = "measured: onnxruntime 1.5.2, which this toolkit ships with, gives another shape"

_RK1808 = Target(
    name="rk1808",
    description="Rockchip, RKNN-Toolkit 1.x",
    toolchain="rknn1",
    precisions=("fp16", "int8", "int16"),
    min_opset=11,
    max_opset=11,
    operators=operators("""
        Abs Add ArgMax ArgMin AveragePool BatchNormalization Cast Clip Concat Conv ConvTranspose
        CumSum DepthToSpace Div Dropout Elu Erf Exp Expand Flatten Floor Gather Gemm
        GlobalAveragePool GlobalMaxPool HardSigmoid Identity InstanceNormalization LRN LSTM
        LeakyRelu Log LogSoftmax MatMul MaxPool Mul PRelu Pad Pow Reciprocal ReduceMax ReduceMean
        ReduceMin ReduceProd ReduceSum Relu Reshape Resize Round Sigmoid Sin Slice Softmax Softplus
        SpaceToDepth Split Sqrt Squeeze Sub Sum Tanh Transpose Unsqueeze Upsample
    """)
    | QUANTISERS
    | INTEGER_LAYERS,
    operator_source="RKNN OP Support 1.7.1 and RKNN_OP_Support_And_Limit 1.7.5",
    limits=(
        max_depthwise_kernel.at(
            8, source="npuopt's choice, after Toolkit2's limit; this toolkit documents none"
        ),
        max_kernel_per_stride.at(10, source=_KERNEL_TIP),
        max_pool_per_stride.at(10, source="assumed: the toolkit may turn a pool into a Conv"),
        planar_conv.at(source=_sheet("rows 6-11")),
        planar_pool.at(source=_sheet("rows 15-22")),
        equal_dilations.at(source=_sheet("rows 6-11")),
        grouped_weights_are_constant.at(source=_sheet("rows 12-14")),
        undilated_pool.at(source=_sheet("rows 18-20")),
        no_ceil_mode.at(source=_sheet("rows 18-20; assumed for AveragePool")),
        plain_pad.at(source=_sheet("rows 27-35")),
        zero_pad_value.at(source=_sheet("rows 27-35")),
        zeros_before_conv.at(source=_sheet("rows 6-8")),
        unpadded_batch.at(source=_sheet("rows 27-35")),
        unexpanded_batch.at(source=_sheet("rows 120-121")),
        plain_resize.at(source=_sheet("rows 72-77")),
        whole_resize.at(source=_sheet("rows 72-77")),
        depth_first_depth_to_space.at(source=_sheet("row 80")),
        arg_drops_axis.at(source=_sheet("rows 137-138")),
        planar_norm.at(source=_sheet("rows 62-67")),
        stored_factors.given("BatchNormalization").at(
            source="assumed from Toolkit2, which reads them as weights"
        ),
        unbroadcast_div.at(source=_sheet("rows 40, 68 and 86")),
        erf_only_in_gelu.at(source=_sheet("rows 39-40")),
        softplus_only_in_mish.at(source=_sheet("rows 47 and 57")),
        unit_elu_alpha.at(source=_sheet("row 38")),
        scalar_pow.at(source=_sheet("row 98")),
        softmax_has_batch.at(source=_sheet("rows 46 and 56")),
        single_lstm_batch.at(source=_sheet("row 71")),
        no_pad_before_pool.at(source=_ACUITY, severity=Severity.FAULT),
        explicit_transposed_padding.at(source=_OLD_RUNTIME, severity=Severity.FAULT),
        no_quantiser_pairs.at(source=f"{_GUIDE}, 7.3.5"),
        per_tensor_scales.at(source=f"{_GUIDE}, 3.2.2"),
        max_integer_kernel.at(8, source="npuopt's choice, as for a depthwise Conv"),
        quantisable_weights.at(
            source=f"documented: {_sheet('rows 12-14')}", severity=Severity.BOARD
        ),
        *COMMON_LIMITS,
    ),
    preferences=preferring({GEMM_TO_CONV: "assumed from Toolkit2, where it saves a CPU Reshape"}),
    per_channel_scales=False,
    integers=integers.RKNN1,
    plain_names=True,
)

_NAMES = ("rk1808", "rk1806", "rk3399pro", "rv1109", "rv1126")
TARGETS = tuple(_RK1808.derive(name, platform=name, engine=ENGINES[name]) for name in _NAMES)
