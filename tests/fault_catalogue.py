"""A small model for each fault of the vendors' compilers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from fault_models import (
    BORDER,
    CAP,
    GRU,
    SEQUENCE,
    after_concat,
    alternate_columns,
    anchor_heads,
    attention,
    bare_attention,
    beside,
    box_decoder,
    chain,
    channels_last,
    computed_statistics,
    conv,
    correlate,
    cubic_grid,
    deconv,
    dense_on_embedding,
    dense_on_one_step,
    gated_by,
    half_quantised,
    joined_windows,
    lone_choice,
    many_anchors,
    mask_to_int32,
    one,
    one_head,
    parallel_gathers,
    peak_of_all,
    pick_from_the_back,
    pool,
    recurrent,
    resample,
    resize,
    rms_norm,
    scaled_outer_product,
    scores_of_heads,
    shared_gate,
    shifted_copies,
    shuffle,
    shuffled_gelu,
    six_axes,
    stacked_gate,
    stored_query,
    tied_autoencoder,
    times_peak_token,
    two_embeddings,
    two_way_gru,
    volume,
    window_partition,
    written_norm,
)

from npuopt.irgraph.query import shape
from npuopt.testing import ModelBuilder

RK, BM = ("rk3588",), ("bm1684",)
LONG_LINE = (1, 4, 17010)
VOLUME = (1, 8, 3, 4, 8)


@dataclass(frozen=True)
class Fault:
    """`layers` break the limit of this name. A 4-D tensor has a Conv before and after them."""

    limit: str
    chips: tuple[str, ...]
    layers: Callable
    sizes: tuple[int, ...] = (1, 16, 10, 10)
    opset: int = 17
    precision: str | None = None  # The one that shows it, if not the chip's default.

    is_end: bool = False  # Whether it shows only with no Conv after it.

    def model(self):
        net = ModelBuilder(self.opset)
        x = net.input(self.sizes)
        x = conv(net, x, self.sizes[1]) if len(self.sizes) == 4 else x
        y = self.layers(net, net.op("LeakyRelu", x, alpha=0.5))
        return net.finish(conv(net, y) if len(shape(y)) == 4 and not self.is_end else y)

    def as_exported(self):
        """With its integers stored as exporters store them, and npuopt does not."""
        model = self.model()
        for tensor in model.graph.initializer:
            if tensor.int64_data:
                data = onnx.numpy_helper.to_array(tensor)
                tensor.CopyFrom(onnx.numpy_helper.from_array(data, tensor.name))
        return model


CEIL_AVERAGE = pool("AveragePool", 3, 2, 1, ceil_mode=1, count_include_pad=1)
FAULTS = {
    "layer norm without epsilon": Fault("stated_defaults", RK, one("LayerNormalization", (10,))),
    "hard sigmoid without alpha": Fault("stated_defaults", BM, one("HardSigmoid")),
    "pool without strides": Fault("stated_defaults", BM, one("MaxPool", kernel_shape=[2, 2])),
    "transpose without perm": Fault("stated_defaults", BM, one("Transpose"), (2, 3, 4)),
    "pad before conv": Fault("no_pad_before_conv", RK, chain(one("Pad", [0, 1] * 4), conv)),
    "pad before max pool": Fault(
        "no_pad_before_pool", RK + BM, chain(one("Sub", 2.0), BORDER, pool("MaxPool", 3, 2))
    ),
    "pad before average": Fault(
        "no_pad_before_pool", RK + BM, chain(BORDER, pool("AveragePool", 3, 2, 1))
    ),
    "wrapping pad": Fault("plain_pad", BM, one("Pad", [0, 0, 1, 2] * 2, mode="wrap"), opset=19),
    "dilated pool": Fault("undilated_pool", RK + BM, pool("MaxPool", 2, dilations=[2, 2])),
    "pool of a volume": Fault(
        "planar_max_pool",
        RK,
        one("MaxPool", kernel_shape=[2] * 3, strides=[2] * 3, ceil_mode=1),
        (1, 8, 5, 6, 6),
    ),
    "pool past its map": Fault("pool_within_map", RK, pool("MaxPool", 13, 1, 6)),
    "two pools past their map": Fault(
        "no_pool_pair_past_map", RK, chain(*[pool("MaxPool", 3, 1, 1)] * 2), (1, 16, 4, 4)
    ),
    "deep pool padding": Fault("max_pool_padding", BM, pool("MaxPool", 35, 1, 17), (1, 4, 36, 36)),
    "overhanging average": Fault("no_overhanging_average", RK + BM, CEIL_AVERAGE, opset=19),
    "average padded at the end": Fault(
        "evenly_padded_average", RK, pool("AveragePool", 3, 2, [0, 0, 1, 1], count_include_pad=1)
    ),
    "long pool stride": Fault("max_stride", RK, pool("AveragePool", 30, 30), (1, 8, 60, 60)),
    "prime conv stride": Fault(
        "max_stride", RK, one("Conv", (8, 8, 3, 3), strides=[11, 11]), (1, 8, 30, 30)
    ),
    "blank rows": Fault(
        "few_blank_rows", RK, one("Conv", (16, 16, 3, 3), (16,), pads=[12, 9, 0, 4])
    ),
    "long dilated kernel": Fault(
        "max_conv_kernel", RK, one("Conv", (8, 8, 35), dilations=[2]), (1, 8, 200)
    ),
    "long kernel on a waveform": Fault(
        "max_line_kernel", RK, one("Conv", (4, 1, 80), strides=[4]), (1, 1, 16000)
    ),
    "long stride on a waveform": Fault(
        "max_line_stride",
        BM,
        chain(
            one("Reshape", [1, 1, 1, -1]),
            one("Conv", (36, 1, 1, 256), strides=[1, 128]),
            one("Flatten"),
        ),
        (1, 22178),
    ),
    "deconv output shape": Fault(
        "explicit_transposed_padding",
        RK + BM,
        deconv(8, output_shape=[20, 20]),
    ),
    "grouped deconv": Fault("ungrouped_transposed_conv", BM, deconv(4, group=2)),
    "dilated deconv": Fault("undilated_transposed_conv", BM, deconv(8, dilations=[2, 2])),
    "cubic resize": Fault("plain_resize", RK + BM, resize(20, mode="cubic")),
    "rounding resize": Fault("exact_resize", BM, resize(15, mode="nearest")),
    "uneven resize": Fault(
        "whole_resize", BM, one("Resize", scales=[1, 1, 1.55, 1.55], mode="linear")
    ),
    "shared sigmoid input": Fault("unshared_curve_input", BM, beside("Add", one("Sigmoid"))),
    "curve of a twin": Fault(
        "unshared_curve_input",
        BM,
        lambda n, x: n.op("Mul", n.op("Tanh", n.op("Add", x, 1.0)), n.op("Add", x, 1.0)),
    ),
    "two curves of one input": Fault(
        "unshared_curve_input", BM, lambda n, x: n.op("Mul", n.op("Tanh", x), n.op("Sigmoid", x))
    ),
    "softsign": Fault("no_written_softsign", BM, beside("Div", chain(one("Abs"), one("Add", 1.0)))),
    "tied weights": Fault("untied_transposed_weights", BM, tied_autoencoder),
    "computed kernel": Fault("stored_conv_weights", BM, correlate(3, 2)),
    "computed kernel in INT8": Fault(
        "stored_conv_weights", BM, chain(correlate(16, 1), one("Relu")), precision="int8"
    ),
    "bare norm of a map": Fault(
        "no_bare_norm_of_maps",
        BM,
        channels_last(one("LayerNormalization", np.ones(16), axis=-1, epsilon=1e-5)),
        precision="int8",
    ),
    "bare written norm of a map": Fault(
        "no_bare_norm_of_maps", BM, channels_last(written_norm([-1])), precision="int8"
    ),
    "scaled outer product": Fault("no_outer_product", RK, scaled_outer_product, (5, 1)),
    "dense layer on a column": Fault("no_bare_column", RK, dense_on_embedding, (1, 10, 5)),
    "reshaped column": Fault(
        "no_bare_column", RK, chain(one("Reshape", [1, 10, 1, 1]), conv, one("Flatten")), (1, 10, 1)
    ),
    "repeated channels": Fault("no_seeming_selection", RK, after_concat(np.eye(32)[[0, 0, 1, 20]])),
    "averaged halves": Fault("no_seeming_selection", RK, after_concat(np.tile(np.eye(16), 2) / 2)),
    "strided pick": Fault("no_seeming_selection", RK, after_concat(np.eye(32)[::2], stride=2)),
    "patches of tokens": Fault(
        "shuffle_between_maps",
        BM,
        shuffle((1, 3, 2, 4, 2, 5), [0, 1, 3, 4, 2, 5], (1, 12, 20)),
        (1, 48, 5),
    ),
    "pixel shuffle of tokens": Fault(
        "shuffle_between_maps",
        BM,
        shuffle((1, 5, 2, 2, 3, 4), [0, 1, 4, 2, 5, 3], (1, 5, 6, 8)),
        (1, 20, 12),
    ),
    "rows picked from tokens": Fault(
        "max_flattened_gather",
        RK,
        chain(
            one("MatMul", (8, 8)),
            one("Reshape", [1, 30, 40, 8]),
            one("Transpose", perm=[0, 3, 1, 2]),
            one("Gather", np.arange(240) // 8, axis=2),
        ),
        (1, 1200, 8),
    ),
    "cubic grid": Fault("plain_grid_sample", BM, cubic_grid, (1, 4, 5, 5)),
    "computed negative indices": Fault("indices_from_the_front", BM, pick_from_the_back, (3, 8)),
    "reshaped bias": Fault("no_reshaped_bias", BM, dense_on_one_step, (1, 16)),
    "gelu in another order": Fault("erf_only_in_gelu", BM, shuffled_gelu),
    "where of one element": Fault("no_lone_where", RK, lone_choice, (1, 1)),
    "conv after computed conv": Fault("no_conv_beside_computed_conv", BM, correlate(16, 1)),
    "scaled computed conv": Fault(
        "unscaled_computed_conv", BM, chain(correlate(16, 1), one("Div", 4.0))
    ),
    "scaled cap": Fault("unscaled_cap", BM, chain(conv, CAP, one("Div", 0.25), one("Abs"))),
    "capped pool": Fault("cap_is_kept", BM, chain(pool("MaxPool", 2, 2), CAP)),
    "capped dense layer": Fault(
        "cap_is_kept", BM, chain(one("MatMul", (16, 8)), one("Add", (8,)), CAP), (2, 16)
    ),
    "weighted gathers": Fault("no_gather_resize", BM, resample),
    "partial reversal": Fault("plain_reversal", BM, one("Slice", [6, 9], [2, 0], [2, 3], [-1, -2])),
    "cut and flip": Fault(
        "plain_reversal",
        BM,
        chain(one("Slice", [1], [7], [3]), one("Slice", [-1], [-99], [2], [-1])),
    ),
    "column after matmul": Fault(
        "no_false_bias", BM, chain(one("MatMul", (16, 8)), one("Add", (8, 1))), (1, 8, 16)
    ),
    "transposed linear": Fault(
        "batched_transposed_product",
        BM,
        chain(one("Transpose", perm=[1, 0]), one("MatMul", (4, 8)), one("Add", (8,))),
        (4, 16),
    ),
    "shared silu gate": Fault("unshared_silu_gate", RK, shared_gate),
    "cube": Fault("small_integer_pow", BM, one("Pow", 3.0)),
    "many powers": Fault("scalar_whole_exponent", BM, one("Pow", [2.0, 3.0] * 5)),
    "elu alpha": Fault("unit_elu_alpha", BM, one("Elu", alpha=0.3)),
    "prelu by column": Fault("per_channel_prelu", BM, one("PRelu", (10,))),
    "cast and back": Fault("whole_before_cast", BM, chain(one("Cast", to=7), one("Cast", to=1))),
    "max of three": Fault("two_operands", BM, one("Max", (10,), (10, 1))),
    "negative indices": Fault("indices_from_the_front", BM, one("Gather", [-1, 2], axis=2)),
    "matrix of indices": Fault("flat_gather_indices", BM, two_embeddings, (1, 5, 8)),
    "gemm transA": Fault("plain_gemm", BM, one("Gemm", (4, 8), transA=1), (4, 16)),
    "gemm full bias": Fault("plain_gemm", BM, one("Gemm", (16, 8), (4, 8)), (4, 16)),
    "matrix on the left": Fault(
        "ranked_left_factor", BM, lambda net, x: net.op("MatMul", net.weight(6, 10), x)
    ),
    "twin products": Fault(
        "no_twin_products",
        RK,
        lambda net, x: net.op("Add", *(one("MatMul", (10, 4))(net, x) for _ in range(2))),
    ),
    "softmax of one": Fault(
        "softmax_has_choice", RK, beside("Add", one("Softmax", axis=-1)), (1, 16, 10, 1)
    ),
    "mean of everything": Fault("batch_reduced_alone", RK, one("ReduceMean")),
    "minus the channel sum": Fault(
        "no_channel_sum_in_sub", RK, beside("Sub", one("ReduceSum", axes=[1]))
    ),
    "layer norm of everything": Fault(
        "plain_layer_norm",
        RK + BM,
        one("LayerNormalization", (1, 16, 10, 10), (1, 16, 10, 10), axis=0, epsilon=1e-5),
    ),
    "channel norm": Fault("fusable_norm", BM, written_norm([1])),
    "one gain for a norm": Fault("fusable_norm", BM, written_norm([-1], (1,))),
    "channel gain for a norm": Fault("norm_gain_fits", RK, written_norm([1, 2, 3], (16, 1, 1))),
    "rms norm": Fault("rms_norm_divides", BM, rms_norm, (1, 20, 32)),
    "reset before linear": Fault("reset_after_linear", BM, recurrent("GRU"), SEQUENCE),
    "loud gru": Fault(
        "no_single_step_gru", BM, chain(one("Mul", 300.0), recurrent(**GRU)), (1, 1, 16)
    ),
    "loud gru of several steps": Fault(
        "max_gru_gate", BM, chain(one("Mul", 300.0), recurrent(**GRU)), SEQUENCE
    ),
    "batch both ways": Fault("single_two_way_gru_batch", BM, two_way_gru, (3, 2, 16)),
    "wide dense layer": Fault(
        "whole_last_lane", BM, one("MatMul", (8, 8190)), (1, 8), precision="int8"
    ),
    "norm of a large map": Fault(
        "max_aligned_norm_map",
        RK,
        one("InstanceNormalization", (16,), (16,)),
        (1, 16, 130, 144),
        precision="int8",
    ),
    "reverse gru": Fault("forward_recurrence", BM, recurrent(**GRU, direction="reverse"), SEQUENCE),
    "state without bias": Fault(
        "no_skipped_recurrent_inputs",
        RK + BM,
        recurrent(**GRU, bias=False, states=(True,)),
        SEQUENCE,
    ),
    "cell without state": Fault(
        "no_skipped_recurrent_inputs", BM, recurrent("LSTM", states=(False, True)), SEQUENCE
    ),
    "last state alone": Fault("gru_history_is_read", RK, recurrent(**GRU, output=1), SEQUENCE),
    "box decoder": Fault("four_axis_split", RK, box_decoder, (2, 16, 10, 10)),
    "many anchors": Fault("max_softmax_width", RK, many_anchors, (1, 8, 84, 80)),
    "long slice": Fault("max_cut_width", RK, one("Slice", [81], [17000], [2]), LONG_LINE),
    "long reflection": Fault(
        "max_padded_axis", RK, one("Pad", [0, 0, 3] * 2, mode="reflect"), LONG_LINE
    ),
    "long pool": Fault(
        "max_untiled_axis", RK, one("MaxPool", kernel_shape=[3], strides=[2]), LONG_LINE
    ),
    "long rectifier": Fault("max_rectifier_width", RK, one("Tanh"), (1, 4, 17011)),
    "flattened and strided": Fault(
        "unstrided_after_flatten",
        RK,
        chain(one("Reshape", [1, 16, 100]), one("Conv", (8, 16, 1), strides=[2])),
    ),
    "mean of a waveform": Fault(
        "max_mean_line",
        RK,
        chain(one("Conv", (8, 4, 3)), one("Relu"), one("ReduceMean", axes=[2])),
        LONG_LINE,
        precision="int8",
    ),
    "long gate": Fault("max_cpu_gate", RK, gated_by(one("Exp")), (1, 8, 96, 96)),
    "long broadcast": Fault("max_broadcast_channels", RK, times_peak_token, (1, 8400, 12)),
    "1-D auto_pad": Fault(
        "planar_auto_pad", RK + BM, one("Conv", (8, 4, 3), auto_pad="SAME_UPPER"), (1, 4, 20)
    ),
    "wide activation": Fault(
        "max_elementwise_channels", BM, one("Abs"), (1, 24080), precision="int8"
    ),
    "cut of a waveform": Fault(
        "max_elementwise_channels",
        BM,
        one("Slice", [1], [24080], [1]),
        (1, 24080),
        precision="int8",
    ),
    "wide product": Fault("max_odd_axis", BM, one("Mul", (4097,)), (1, 4097), 17, "int8"),
    "product of anchors": Fault(
        "max_odd_axis", BM, one("Mul", (1, 4097, 2)), (1, 4097, 2), precision="int8"
    ),
    "wide length": Fault(
        "max_norm_columns", BM, one("ReduceL2", axes=[1]), (1, 4096), precision="int8"
    ),
    "transposed with a bias": Fault(
        "no_transposed_bias",
        BM,
        one("ConvTranspose", (16, 8, 2, 2), (8,), kernel_shape=[2, 2], strides=[2, 2]),
        precision="int8",
    ),
    "oblong patches": Fault(
        "max_uneven_stride",
        BM,
        one("Conv", (8, 8, 16, 4), kernel_shape=[16, 4], strides=[16, 4]),
        (1, 8, 32, 8),
    ),
    "wide vector": Fault(
        "max_cast_columns",
        BM,
        chain(one("Softmax"), one("Gemm", (8, 10000), transB=1)),
        (1, 10000),
        precision="int8",
    ),
    "long depthwise": Fault(
        "max_depthwise_map", BM, one("Conv", (8, 1, 5), group=8, pads=[2, 2]), (1, 8, 2500)
    ),
    "hard swish with defaults": Fault(
        "stated_defaults", RK, lambda net, x: net.op("Mul", x, net.op("HardSigmoid", x))
    ),
    "tall batch": Fault(
        "max_one_channel_batch", RK, one("BatchNormalization", *[[0.5]] * 4), (1030, 1, 2)
    ),
    "computed statistics": Fault("stored_factors", RK + BM, computed_statistics),
    "mask to int32": Fault("int32_from_integers", RK, mask_to_int32, (1, 16)),
    "peak of all": Fault("stated_defaults", RK, peak_of_all),
    "one head without biases": Fault("no_bare_projections", RK, one_head(), (1, 100, 16)),
    "stored query": Fault("plain_attention", RK, stored_query, (1, 36, 32)),
    "transposed attention": Fault("plain_attention", RK, attention(transposed=True)),
    "attention on the right": Fault("plain_attention", RK, attention(transposed=False)),
    "window partition": Fault("window_partition_in_place", RK, window_partition),
    "parallel gathers": Fault("no_parallel_gathers", RK, parallel_gathers((6, 5), (6, 5)), (50, 8)),
    "uneven gathers": Fault("no_parallel_gathers", RK, parallel_gathers((4, 5), (4, 1)), (50, 8)),
    "scale on six axes": Fault("few_axes_with_constant", RK, six_axes("Mul"), (1, 30, 96)),
    "power on six axes": Fault("few_axes_with_constant", RK, six_axes("Pow"), (1, 30, 96)),
    "dense layer on windows": Fault("flat_windows", RK, joined_windows, (9, 49, 32)),
    "padded volume": Fault(
        "unpadded_volume", (*RK, "bm1684x"), volume(output_padding=[1] * 3), VOLUME
    ),
    "grouped volume": Fault("ungrouped_volume", RK, volume(group=2), VOLUME),
    "bare attention": Fault(
        "no_bare_attention_output", RK, bare_attention, (4, 16, 16), is_end=True
    ),
    "cost volume": Fault("max_unsqueezed_slices", RK, shifted_copies),
    "softmax of many anchors": Fault(
        "max_softmax_rows", ("rv1106",), one("Softmax"), (1, 8400, 2), precision="int8"
    ),
    "YOLOv5's head": Fault(
        "max_bare_anchors", ("rv1106",), anchor_heads, (1, 8, 80, 80), precision="int8"
    ),
    "alternate columns": Fault(
        "unstrided_after_product", ("bm1684x",), alternate_columns, (1, 6, 16), is_end=True
    ),
    "keys of one head": Fault(
        "unmoved_lone_head",
        ("bm1684x",),
        scores_of_heads(1),
        (1, 24, 16),
        precision="fp16",
        is_end=True,
    ),
    "stacked gate": Fault("max_cpu_gate", RK, stacked_gate, (1, 9, 32, 32)),
    "shared dequantiser": Fault(
        "own_dequantizer", RK, half_quantised, precision="int8", is_end=True
    ),
}
CASES = [(name, chip) for name, fault in FAULTS.items() for chip in fault.chips]
