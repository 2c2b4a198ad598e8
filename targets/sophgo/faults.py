"""What TPU-MLIR gets wrong. docs/vendor-errors.md is generated from these rows."""

from __future__ import annotations

from ...passes.board.npu_forms import whole_nearest_resize
from ...passes.board.small_tpus import max_long_stride_kernel, min_dilated_channels, recurrent_bias
from ...passes.decompose.arithmetic import scalar_whole_exponent, small_integer_pow, two_operands
from ...passes.decompose.blocks import max_line_stride
from ...passes.decompose.pool_chains import max_pool_padding
from ...passes.decompose.pools import no_overhanging_average
from ...passes.decompose.recurrent import (
    no_single_step_gru,
    reset_after_linear,
    single_two_way_gru_batch,
)
from ...passes.decompose.resize import exact_resize, no_gather_resize
from ...passes.decompose.sampling import plain_grid_sample
from ...passes.faults.arithmetic import no_written_softsign
from ...passes.faults.caps import cap_is_kept, unscaled_cap
from ...passes.faults.computed_weights import (
    no_conv_beside_computed_conv,
    stored_conv_weights,
    unscaled_computed_conv,
)
from ...passes.faults.gemms import plain_gemm, ranked_left_factor, whole_last_lane
from ...passes.faults.indices import (
    flat_gather_indices,
    indices_from_the_front,
    plain_reversal,
    unstrided_after_product,
)
from ...passes.faults.layer_norm import no_bare_norm_of_maps, plain_layer_norm
from ...passes.faults.layers import (
    per_channel_prelu,
    stated_defaults,
    unshared_curve_input,
    whole_before_cast,
)
from ...passes.faults.layouts import shuffle_between_maps
from ...passes.faults.norms import fusable_norm, rms_norm_divides
from ...passes.faults.operands import stored_factors
from ...passes.faults.pieces import max_depthwise_map, max_odd_axis
from ...passes.faults.products import (
    batched_transposed_product,
    no_false_bias,
    no_reshaped_bias,
    unmoved_lone_head,
)
from ...passes.faults.recurrent import forward_recurrence, max_gru_gate, no_skipped_recurrent_inputs
from ...passes.faults.rows import max_cast_columns, max_elementwise_channels, max_norm_columns
from ...passes.faults.transposed import (
    explicit_transposed_padding,
    no_transposed_bias,
    undilated_transposed_conv,
    ungrouped_transposed_conv,
    unpadded_volume,
    untied_transposed_weights,
)
from ...passes.faults.uncured import no_half_sine
from ...passes.faults.windows import max_uneven_stride, no_pad_before_pool, planar_auto_pad
from ...passes.limits.arithmetic import erf_only_in_gelu, scalar_pow, unit_elu_alpha
from ...passes.limits.placement import padding_counts, whole_linear_resize
from ...passes.limits.tensors import plain_pad, plain_resize, whole_resize
from ...passes.limits.windows import undilated_pool
from ...rewrite.constraint import WRONG, KnownError, Measured

TPU_MLIR = Measured("TPU-MLIR 1.30.2")
MEASURED = TPU_MLIR.source
_DEFAULTS = {
    "AveragePool": "strides",
    "ConvTranspose": "kernel_shape",
    "Elu": "alpha",
    "GridSample": "mode padding_mode align_corners",
    "HardSigmoid": "alpha",
    "LeakyRelu": "alpha",
    "MaxPool": "strides",
    "Split": "axis",
    "Transpose": "perm",
}
_STATED = stated_defaults.given(*_DEFAULTS, settings=_DEFAULTS)
_ON_CPU = "it runs on the CPU, and several such layers give a wrong result"

# These arise in the importer, which knows no chip, or were seen on both bm1684 and bm1684x.
SHARED_FAULTS = (
    TPU_MLIR.fault(
        _STATED,
        shows="`KeyError: 'kernel_shape'`, `KeyError: 'axis'`, `Unsupported interpolation"
        " mode`, `Segmentation fault`, or a wrong result",
    ),
    TPU_MLIR.fault(
        stored_factors,
        shows="`Should addWeight first`; `No ... tensor in model`; an assertion in `Casting.h`",
    ),
    TPU_MLIR.fault(undilated_pool, shows=WRONG),
    TPU_MLIR.fault(plain_pad, shows="an assertion in `convert_pad_op`, or later"),
    TPU_MLIR.fault(plain_resize, shows=WRONG),
    TPU_MLIR.fault(whole_resize, shows=WRONG),
    TPU_MLIR.fault(no_pad_before_pool, shows="a wrong result, or a build that never ends"),
    TPU_MLIR.fault(max_pool_padding, 15, shows="`(pad_h_top) < (((int)1) << 4)`"),
    TPU_MLIR.fault(no_overhanging_average, shows=WRONG),
    TPU_MLIR.fault(planar_auto_pad, shows="`Now just support autopad 2d.`"),
    TPU_MLIR.fault(explicit_transposed_padding, shows=WRONG),
    TPU_MLIR.fault(
        exact_resize,
        shows="`BM1684 DO NOT Support Such Attribute` at `Interp.cpp`, or a wrong result",
    ),
    TPU_MLIR.fault(plain_grid_sample, shows="`Unsupported interpolation mode`"),
    TPU_MLIR.fault(two_operands, shows="`assert (len(onnx_node.inputs) == 2)`"),
    TPU_MLIR.fault(plain_gemm, shows="`assert (trans_a == 0)`, or a wrong result"),
    TPU_MLIR.fault(batched_transposed_product, shows="`shape is illegal` at `MatMul.cpp:328`"),
    TPU_MLIR.fault(no_false_bias, shows=WRONG),
    TPU_MLIR.fault(no_reshaped_bias, shows=WRONG, seen_in="a Keras Dense on one time step"),
    TPU_MLIR.fault(untied_transposed_weights, shows=WRONG),
    TPU_MLIR.fault(
        plain_reversal, shows="`stride_orig[i] > 0`, `cur_s > 0`, `The truth value of an array`"
    ),
    TPU_MLIR.fault(scalar_whole_exponent, shows=WRONG),
    TPU_MLIR.fault(indices_from_the_front, shows=WRONG),
    TPU_MLIR.fault(reset_after_linear, shows=WRONG),
    TPU_MLIR.fault(forward_recurrence, shows=WRONG),
    TPU_MLIR.fault(
        no_skipped_recurrent_inputs, shows="`Should addWeight first:!!!`, or a wrong result"
    ),
    TPU_MLIR.fault(per_channel_prelu, shows=WRONG),
    TPU_MLIR.fault(whole_before_cast, shows=WRONG),
    TPU_MLIR.fault(
        ranked_left_factor, shows="`ASSERT executed` in `MatMul.cpp:66`, or a wrong result"
    ),
    TPU_MLIR.fault(
        shuffle_between_maps, shows="an assertion in `nodechip_depth2space.c`, or a wrong result"
    ),
    TPU_MLIR.fault(
        fusable_norm,
        shows="`unimplemented tpu dialect for top.PixelNorm`; `ASSERT executed` in"
        " `Layernorm.cpp:43`; or a wrong result",
    ),
    TPU_MLIR.fault(cap_is_kept, shows=WRONG),
    TPU_MLIR.fault(unscaled_cap, shows=WRONG, seen_in="a hard sigmoid"),
    TPU_MLIR.fault(unscaled_computed_conv, shows=WRONG),
    TPU_MLIR.fault(no_conv_beside_computed_conv, shows="`Segmentation fault` in `--canonicalize`"),
)
BM1684_FAULTS = (
    TPU_MLIR.fault(
        max_elementwise_channels,
        8192,
        shows="in INT8, a build of minutes or more",
        seen_in="a waveform",
    ),
    TPU_MLIR.fault(max_norm_columns, 4095, shows="in INT8, `(input_c) < (((int)1) << 12)`"),
    TPU_MLIR.fault(
        max_odd_axis, 4095, shows="in INT8, `b0_merge_shape[1] % 2 == 0`", seen_in="57,960 anchors"
    ),
    TPU_MLIR.fault(max_cast_columns, 8192, shows="in INT8, a build of over five minutes"),
    TPU_MLIR.fault(no_transposed_bias, shows="in INT8, a wrong result"),
    TPU_MLIR.fault(max_depthwise_map, 2047, shows="`pad_h_top + pad_h_bottom < (1 << 11)`"),
    TPU_MLIR.fault(unit_elu_alpha, shows=WRONG),
    TPU_MLIR.fault(erf_only_in_gelu, shows="`unimplemented tpu dialect for top.Erf`"),
    TPU_MLIR.fault(ungrouped_transposed_conv, shows="`Segmentation fault`, or a wrong result"),
    TPU_MLIR.fault(max_line_stride, 15, shows="`Floating point exception`"),
    TPU_MLIR.fault(max_uneven_stride, 15, shows=WRONG),
    TPU_MLIR.fault(undilated_transposed_conv, shows="`Segmentation fault` in the simulator"),
    TPU_MLIR.fault(stored_conv_weights, shows=WRONG, seen_in="a tracker"),
    TPU_MLIR.fault(
        no_bare_norm_of_maps,
        shows="in INT8, `Only calibrated type can do quantize`",
        seen_in="ConvNeXt and Swin",
    ),
    TPU_MLIR.fault(no_single_step_gru, shows="NaN once a gate's input nears 100"),
    TPU_MLIR.fault(max_gru_gate, 85, shows="NaN, or a wrong result, on loud input"),
    TPU_MLIR.fault(single_two_way_gru_batch, shows=WRONG),
    TPU_MLIR.fault(whole_last_lane, 8192, shows="in INT8, wrong results in the last outputs"),
    TPU_MLIR.fault(small_integer_pow, shows=WRONG),
    TPU_MLIR.fault(unshared_curve_input, shows=WRONG),
    TPU_MLIR.fault(
        no_gather_resize,
        shows="`cloneTensor error`; `dynamic_ctrl_func.c: local_tensor_node_find`; or a wrong"
        " result",
    ),
    TPU_MLIR.fault(
        flat_gather_indices,
        shows="`ASSERT executed` in `GroupNorm.cpp:99`",
        seen_in="BERT's embeddings",
    ),
    TPU_MLIR.fault(plain_layer_norm, shows="`ASSERT executed` in `Layernorm.cpp:43`"),
    TPU_MLIR.fault(no_written_softsign, shows="`Not Implement such activate type`"),
    TPU_MLIR.fault(rms_norm_divides, shows="`to be implemented` at `RMSNorm.cpp:17`"),
)
BM1684X_FAULTS = (
    TPU_MLIR.fault(unmoved_lone_head, shows=f"{WRONG}, in FP16 and BF16"),
    TPU_MLIR.fault(unstrided_after_product, shows=WRONG, seen_in="interleaved rotary embeddings"),
    TPU_MLIR.fault(unpadded_volume, shows=WRONG, seen_in="a stereo network's hourglass"),
)
BM1688_FAULTS = (
    TPU_MLIR.fault(
        min_dilated_channels,
        32,
        shows="`use_3ic_optimize == 0`, `dh > 0 && dh < 16`, or a wrong result",
    ),
    TPU_MLIR.fault(
        max_long_stride_kernel,
        8,
        shows="NaN, an assertion, or a wrong result",
        seen_in="a patch embedding",
    ),
    TPU_MLIR.fault(no_half_sine, shows="NaN, or `dst_addr != work_addr`"),
)
CV181X_FAULTS = (
    TPU_MLIR.fault(erf_only_in_gelu, shows="it aborts"),
    TPU_MLIR.fault(scalar_pow, shows="it aborts"),
    TPU_MLIR.fault(no_gather_resize, shows="it aborts"),
    TPU_MLIR.fault(padding_counts, shows="`AvgPooling2d should be count_include_pad=true`"),
    TPU_MLIR.fault(whole_linear_resize, shows=_ON_CPU),
    TPU_MLIR.fault(whole_nearest_resize, shows=_ON_CPU),
    TPU_MLIR.fault(
        recurrent_bias, shows="`cast<Ty>() argument of incompatible type`, or `Segmentation fault`"
    ),
)
KNOWN_ERRORS = (
    KnownError("`Unsupport opset for ReduceMean`", "opset 18 or later", "opset 17"),
    KnownError(
        "`Op not support:{'Gelu'}`, or Mish, Selu, Celu and others",
        "the importer lacks it",
        "write it out",
    ),
    KnownError(
        "`unimplemented tpu dialect for top.Ceil`, or CumSum, Trilu",
        "the chip lacks it",
        "write it out",
    ),
    KnownError(
        '`operands.size() == 4u && "mismatched number of parameters"`',
        "Where, on bm1684",
        "arithmetic",
    ),
    KnownError(
        "in INT8, `ASSERT executed` in `RequantInt.cpp:16`",
        "an Equal on token ids",
        "`build.py` keeps such layers in FP32",
    ),
    KnownError(
        "in INT8 on bm1684, no message, and sums that stop short of their range",
        "a constant added to a tensor of under half the result's step, as in PP-OCR's gates",
        "`build.py` keeps such layers in FP32",
    ),
    KnownError(
        "in INT8 on bm1684, no message, and results that stop at half of their range",
        "a Conv, MatMul, Scale or Add with no Relu whose result is never negative, so is uint8",
        "`build.py` gives it a Relu, and `avoid-saturation` protects selecting Convs. For others"
        " in a script of your own, make the least value in the calibration table negative",
    ),
    KnownError(
        "`failed to clone tensor w_1, exist`",
        "a weight `w` with several readers, beside one named `w_1`",
        "rename the second",
    ),
    KnownError(
        "a wrong result", "Softmax over several axes, before opset 13", "reshape, at opset 13"
    ),
)
