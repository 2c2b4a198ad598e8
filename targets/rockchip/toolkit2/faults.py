"""What RKNN-Toolkit2's compiler gets wrong. docs/vendor-errors.md is generated from these rows."""

from __future__ import annotations

from ....passes.decompose.blocks import max_line_kernel
from ....passes.decompose.kernels import max_conv_kernel
from ....passes.decompose.movement import max_padded_axis
from ....passes.decompose.pool_chains import pool_within_map
from ....passes.decompose.pools import (
    evenly_padded_average,
    no_overhanging_average,
    planar_max_pool,
)
from ....passes.faults.arithmetic import no_channel_sum_in_sub
from ....passes.faults.attention import no_bare_attention_output, plain_attention
from ....passes.faults.cuts import max_cut_width, max_flattened_gather
from ....passes.faults.gathers import no_parallel_gathers
from ....passes.faults.layer_norm import plain_layer_norm
from ....passes.faults.layers import (
    batch_reduced_alone,
    no_lone_where,
    softmax_has_choice,
    stated_defaults,
    unshared_silu_gate,
)
from ....passes.faults.layouts import four_axis_split, window_partition_in_place
from ....passes.faults.mixed import own_dequantizer
from ....passes.faults.norms import norm_gain_fits
from ....passes.faults.operands import int32_from_integers, stored_factors
from ....passes.faults.pieces import max_broadcast_channels, max_one_channel_batch, max_untiled_axis
from ....passes.faults.products import (
    no_bare_column,
    no_bare_projections,
    no_outer_product,
    no_seeming_selection,
    no_twin_products,
)
from ....passes.faults.ranks import (
    few_axes_with_constant,
    flat_windows,
    max_bare_anchors,
    max_unsqueezed_slices,
)
from ....passes.faults.recurrent import gru_history_is_read, no_skipped_recurrent_inputs
from ....passes.faults.rows import (
    max_aligned_norm_map,
    max_cpu_gate,
    max_mean_line,
    max_norm_line,
    max_rectifier_width,
    max_softmax_rows,
    max_softmax_width,
)
from ....passes.faults.transposed import (
    explicit_transposed_padding,
    ungrouped_volume,
    unpadded_volume,
)
from ....passes.faults.uncured import (
    max_deep_norm_map,
    max_normalised_together,
    max_reshaped_output,
    max_softmax_classes,
)
from ....passes.faults.windows import (
    few_blank_rows,
    max_stride,
    no_pad_before_conv,
    no_pad_before_pool,
    no_pool_pair_past_map,
    planar_auto_pad,
    unstrided_after_flatten,
)
from ....passes.limits.windows import undilated_pool
from ....rewrite.constraint import WRONG, KnownError, Measured, Severity

TOOLKIT2 = Measured("RKNN-Toolkit2 2.5.0")
MEASURED = TOOLKIT2.source
_DEFAULTS = {"HardSigmoid": "alpha beta", "LayerNormalization": "axis epsilon", "ReduceMax": "axes"}
_STATED = stated_defaults.given(*_DEFAULTS, settings=_DEFAULTS)
_REGTASK = "`REGTASK: The bit width of field value exceeds the limit`"
_FIELD = 8192  # The NPU's registers hold a size in 13 bits, on every chip.

FAULTS = (
    TOOLKIT2.fault(
        _STATED,
        shows="`KeyError: 'LayerNormalization'` in `convert_layernorm_to_exnorm`; `IndexError`"
        " in `reduce_tp_in_mesh_forward`; `TypeError: ufunc 'isfinite' not supported` in"
        " `fuse_hardsigmoid_mul_to_hardswish`",
        seen_in="no `epsilon`, `axis`, `axes`, `alpha` or `beta`",
    ),
    TOOLKIT2.fault(
        stored_factors.given("BatchNormalization", "PRelu"),
        shows="`Segmentation fault` in `RKNNBnQuant`; `TypeError` or `AttributeError` on"
        " `NoneType` in `correct_ops`",
        seen_in="Keras' LayerNorm",
    ),
    TOOLKIT2.fault(int32_from_integers, shows="`dataconvert type -1 is unsupport in current!`"),
    TOOLKIT2.fault(undilated_pool, shows="`only support dilations=1`"),
    TOOLKIT2.fault(
        no_pad_before_conv,
        shows="`ValueError: assignment destination is read-only` in `fuse_pad_into_conv`",
    ),
    TOOLKIT2.fault(
        no_pad_before_pool, shows="`ValueError` in `fuse_pad_into_avgpool`, or a wrong result"
    ),
    TOOLKIT2.fault(planar_max_pool, shows="`vector::_M_range_check`"),
    TOOLKIT2.fault(pool_within_map, shows=WRONG, seen_in="SPP on a small input"),
    TOOLKIT2.fault(no_pool_pair_past_map, shows=WRONG),
    TOOLKIT2.fault(
        no_overhanging_average, shows="a wrong result, if the toolkit has onnxruntime 1.26"
    ),
    TOOLKIT2.fault(evenly_padded_average, shows=WRONG),
    TOOLKIT2.fault(max_stride, 8, shows=_REGTASK, seen_in="a stride of 11, 17 or 30"),
    TOOLKIT2.fault(max_conv_kernel, 31, shows=_REGTASK),
    TOOLKIT2.fault(
        max_line_kernel, 31, shows="`REGTASK`, or a build of many minutes", seen_in="a filter bank"
    ),
    TOOLKIT2.fault(few_blank_rows, shows="`Failed to config layer: ..., Fatal Error`"),
    TOOLKIT2.fault(
        planar_auto_pad, shows="`RUNTIME_EXCEPTION` in `conv_attributes.h`, or a wrong result"
    ),
    TOOLKIT2.fault(
        explicit_transposed_padding,
        shows="`IndexError: list index out of range` in `correct_ops`, or a wrong result",
    ),
    TOOLKIT2.fault(
        batch_reduced_alone,
        shows="`[ShapeInferenceError] Input tensor must have at least 2 dimensions`, or a wrong"
        " result",
    ),
    TOOLKIT2.fault(
        plain_layer_norm, shows="`ValueError: cannot reshape array of size` in `swap_reshape_norm`"
    ),
    TOOLKIT2.fault(no_skipped_recurrent_inputs, shows="`Segmentation fault` in `OpEmit`"),
    TOOLKIT2.fault(gru_history_is_read, shows="`Could not find OrtValue with name ''`"),
    TOOLKIT2.fault(softmax_has_choice, shows="`Unsupport Expand type`"),
    TOOLKIT2.fault(max_softmax_width, _FIELD, shows=_REGTASK, seen_in="a detector's head"),
    TOOLKIT2.fault(
        max_cut_width, _FIELD, shows=_REGTASK, seen_in="a detector's head, or a waveform"
    ),
    TOOLKIT2.fault(max_flattened_gather, _FIELD, shows=_REGTASK),
    TOOLKIT2.fault(max_padded_axis, _FIELD, shows=_REGTASK),
    TOOLKIT2.fault(max_untiled_axis, _FIELD, shows=_REGTASK),
    TOOLKIT2.fault(max_rectifier_width, _FIELD, shows=_REGTASK),
    max_norm_line.at(
        _FIELD, source=f"{MEASURED}: its Transposes go to the CPU", severity=Severity.CPU
    ),
    TOOLKIT2.fault(
        unstrided_after_flatten,
        shows="`Got invalid dimensions for input`, after `swap_reshape_conv`",
    ),
    TOOLKIT2.fault(max_broadcast_channels, _FIELD, shows=_REGTASK),
    TOOLKIT2.fault(max_mean_line, 2 * _FIELD, shows="`REGTASK`, in INT8"),
    TOOLKIT2.fault(
        max_cpu_gate, _FIELD, shows=_REGTASK, seen_in="a gate made by Exp, Softmax or 1 / x"
    ),
    TOOLKIT2.fault(max_one_channel_batch, _FIELD // 16, shows=_REGTASK),
    TOOLKIT2.fault(no_lone_where, shows="`Segmentation fault` in `OpEmit`"),
    TOOLKIT2.fault(no_outer_product, shows=WRONG),
    TOOLKIT2.fault(no_bare_column, shows="the log repeats `fuse_rs_conv` for ever"),
    TOOLKIT2.fault(no_seeming_selection, shows="a wrong result from `fuse_align_conv_forward`"),
    TOOLKIT2.fault(
        no_twin_products, shows="`TypeError: 'NoneType' object` in `fuse_conv_conv_add`"
    ),
    TOOLKIT2.fault(
        four_axis_split,
        shows="`IndexError: list index out of range` in `seperate_conv_rs_split`",
        seen_in="YOLO's box decoder",
    ),
    TOOLKIT2.fault(
        plain_attention,
        shows="`IndexError` in `fuse_exmatmul_add_mul_exsoftmax13_exmatmul_to_sdpa`;"
        " `ValueError: inputs or 'outputs' must be set!` in"
        " `fuse_matmul_softmax_matmul_to_sdpa`; or a wrong result",
        seen_in="YOLO11",
    ),
    TOOLKIT2.fault(no_bare_projections, shows="`KeyError` in `remove_top_reshape`"),
    TOOLKIT2.fault(window_partition_in_place, shows=WRONG, seen_in="Swin"),
    TOOLKIT2.fault(
        unshared_silu_gate, shows="the build stops at `replace_exswish`, and never ends"
    ),
    TOOLKIT2.fault(no_channel_sum_in_sub, shows=WRONG),
    TOOLKIT2.fault(
        norm_gain_fits,
        shows="`operands could not be broadcast together` in `exNorm_infer`; `KeyError` in"
        " `unsqueeze_to_4d_conv`; `ValueError` in `swap_reshape_norm`",
    ),
    TOOLKIT2.fault(
        no_parallel_gathers,
        shows="a wrong result from `remove_parallel_gather`",
        seen_in="bilinear sampling, as in stereo networks",
    ),
    TOOLKIT2.fault(
        few_axes_with_constant,
        shows="`'IRGraph' object has no attribute 'node_use_target_const'` in `squeeze_nd_mul` or"
        " `squeeze_nd_add`; `Aborted` in `OpEmit`",
        seen_in="RT-DETR's deformable attention",
    ),
    TOOLKIT2.fault(
        flat_windows,
        shows="`ValueError: inputs or 'outputs' must be set!` in"
        " `convert_rs_add_rs_to_rs_gather_elements`, or a build that never ends",
        seen_in="SAM 2",
    ),
    TOOLKIT2.fault(
        unpadded_volume,
        shows="`Non-zero status code returned while running Reshape node`",
        seen_in="a stereo network's hourglass",
    ),
    TOOLKIT2.fault(
        no_bare_attention_output,
        shows="`IndexError` in `fuse_exmatmul_add_mul_exsoftmax13_exmatmul_to_sdpa`",
        seen_in="grouped-query attention",
    ),
    TOOLKIT2.fault(
        max_unsqueezed_slices,
        5,
        shows="`IndexError: list index out of range` in `fuse_focus_slice2`",
        seen_in="a stereo network's cost volume",
    ),
    TOOLKIT2.fault(ungrouped_volume, shows="`vector::_M_range_check`"),
    TOOLKIT2.fault(own_dequantizer, shows="`Invalid w_par['dtype'] = float16` in `cal_bias`"),
)
RK3588_FAULTS = (
    TOOLKIT2.fault(
        max_aligned_norm_map, 2 * _FIELD, shows="`REGTASK`, in INT8", seen_in="style transfer"
    ),
)
SMALL_FAULTS = (
    TOOLKIT2.fault(
        max_bare_anchors, _FIELD, shows="`Squeezed bytes overflow!`", seen_in="YOLOv5 at 640"
    ),
    TOOLKIT2.fault(max_softmax_classes, _FIELD, shows=_REGTASK),
    TOOLKIT2.fault(max_deep_norm_map, _FIELD, shows=_REGTASK),
    TOOLKIT2.fault(
        max_normalised_together, 2 * _FIELD, shows="`emitUnpack unsupport!`, or `REGTASK`"
    ),
    TOOLKIT2.fault(
        max_softmax_rows, _FIELD, shows=_REGTASK, seen_in="SSD's and RetinaFace's heads"
    ),
)
RK2118_FAULTS = (
    TOOLKIT2.fault(max_reshaped_output, 2**18 - 1, shows="`emitC1HWC2_CHW_16: surf_len overflow!`"),
)
KNOWN_ERRORS = (
    KnownError("`Unsupport onnx opset 20, need <= 19!`", "PyTorch's default export", "opset 17"),
    KnownError(
        "it runs out of memory",
        "a Tile of one element thousands of times, written as Concats",
        "Expand",
    ),
    KnownError("`Segmentation fault` in `OpEmit`", "any LSTM, for rv1103 or rv1106", "unroll it"),
    KnownError(
        "on the board, `unsupport cpu ... op`",
        "a layer that a small chip's runtime lacks",
        "an NPU form, or the host",
    ),
)
