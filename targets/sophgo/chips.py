"""Sophgo's chips. Measurements are of TPU-MLIR 1.30.2's compiler and simulator."""

from __future__ import annotations

from ...irgraph.kinds import operators
from ...passes.limits.common import COMMON_LIMITS
from ...rewrite.target import Target
from . import integers
from .faults import (
    BM1684_FAULTS,
    BM1684X_FAULTS,
    BM1688_FAULTS,
    CV181X_FAULTS,
    MEASURED,
    SHARED_FAULTS,
)
from .speed import BM1684_PREFERENCES, BM1684X_PREFERENCES, ENGINES

_OPERATORS = operators("""
    Abs Acos Add And ArgMax ArgMin Atanh AveragePool BatchNormalization Cast Clip Concat Conv
    ConvTranspose Cos DepthToSpace Div Dropout Elu Equal Erf Exp Expand Flatten Floor GRU Gather
    Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual HardSigmoid HardSwish Identity
    InstanceNormalization LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax
    MatMul Max MaxPool Min Mul Neg Not Or PRelu Pad Pow Reciprocal ReduceL1 ReduceL2 ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize Sigmoid Sign Sin Slice Softmax
    Softplus SpaceToDepth Split Sqrt Squeeze Sub Tanh Tile Transpose Unsqueeze Upsample Xor
""")

_BM1684 = Target(
    name="bm1684",
    description="Sophgo, TPU-MLIR",
    toolchain="tpu-mlir",
    platform="bm1684",
    precisions=("fp32", "int8"),
    min_opset=13,
    max_opset=17,
    operators=_OPERATORS,
    cpu_operators=operators("GatherElements GatherND GridSample RoiAlign ScatterND TopK"),
    operator_source=f"TPU-MLIR 1.30.2's importer and BM1684 lowerings, and {MEASURED}",
    limits=(*SHARED_FAULTS, *BM1684_FAULTS, *COMMON_LIMITS),
    preferences=BM1684_PREFERENCES,
    engine=ENGINES["bm1684"],
    per_channel_scales=False,
    numbers_copies=True,  # It aborts if such a name is taken.
    integers=integers.BM1684,
)

_BM1684X = _BM1684.derive(
    "bm1684x",
    platform="bm1684x",
    add=BM1684X_FAULTS,
    without=[limit.constraint for limit in BM1684_FAULTS],
    operators=_OPERATORS | operators("Atan Ceil Cosh CumSum Round Sinh Softsign Tan Where"),
    precisions=("fp32", "fp16", "bf16", "int8", "w8f16", "w4f16"),
    preferences=BM1684X_PREFERENCES,
    engine=ENGINES["bm1684x"],
    per_channel_scales=True,
    least_fp16=2.0**-14,  # Measured on bm1688: Log stops there, and 0 / 1e-6 is NaN.
    integers=integers.BM1684X,
    short_weights=integers.SHORT_WEIGHTS,
)
_BM1688 = _BM1684X.derive(
    "bm1688",
    platform="bm1688",
    add=BM1688_FAULTS,
    operator_source=f"TPU-MLIR 1.30.2's importer, and {MEASURED}",
    precisions=("fp16", "fp32", "bf16", "int8", "w8f16", "w4f16"),
    cores=2,
    engine=ENGINES["bm1688"],
)
# Each of these aborts its compiler, except Floor and InstanceNormalization, which come out wrong,
# and CumSum, which runs on the CPU.
_CV181X_LACKS = operators("""
    Acos And ArgMax ArgMin Atan Atanh Ceil Cos Cosh CumSum Equal Floor Gather Greater GreaterOrEqual
    InstanceNormalization Less LessOrEqual Not Or ReduceL1 ReduceProd Round Sign Sin Sinh Tan Where
    Xor
""")
_CV181X = _BM1684X.derive(
    "cv181x",
    platform="cv181x",
    add=CV181X_FAULTS,
    without=_CV181X_LACKS | _BM1684X.cpu_operators,
    operator_source=MEASURED,
    precisions=("bf16", "int8"),
    engine=ENGINES["cv181x"],
    integers=integers.CV181X,
)

TARGETS = (
    _BM1684,
    _BM1684X,
    _BM1688,
    _BM1688.derive("cv186x", platform="cv186x", cores=1),
    _CV181X,
)
