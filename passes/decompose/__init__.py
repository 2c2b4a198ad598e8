"""Exact decompositions, used only where the target lacks an operator or a form of it."""

from __future__ import annotations

from ..api import Pass, Rule, Stage
from . import (
    activations,
    arithmetic,
    convolutions,
    definitions,
    einsum,
    guards,
    kernels,
    masks,
    movement,
    norms,
    pool_chains,
    pools,
    recurrent,
    reductions,
    resize,
)


def _pass(name: str, summary: str, *rules: Rule) -> Pass:
    return Pass(name, summary, rules, Stage.LEGALIZE)


PASSES = (
    _pass(
        "lower-convolutions",
        "Write 3-D convolutions, unequal dilations and computed groups as plain Convs.",
        convolutions.convolve_by_planes,
        convolutions.drop_one_dilation,
        convolutions.separate_groups,
    ),
    _pass(
        "split-kernels",
        "Split a depthwise or dense kernel past the target's limit into tiles.",
        kernels.split_kernel,
    ),
    _pass(
        "lower-pools",
        "Write dilated, overhanging, wide, 1-D, 3-D and Lp pools in the forms that the target has.",
        pools.average_as_conv,
        pools.maximum_of_taps,
        pools.round_pool_down,
        pools.pool_by_planes,
        pools.expand_lp_pool,
        pool_chains.chain_pools,
    ),
    _pass(
        "lower-activations",
        "Write the activations that the target lacks with those that it has.",
        activations.expand_gelu,
        activations.restate_gelu,
        activations.scale_elu,
        activations.expand_selu,
        activations.expand_softplus,
        activations.respell_unary,
        activations.give_softmax_a_batch,
    ),
    _pass(
        "lower-arithmetic",
        "Write Sum, Mean, Max, Min, Div, Pow and Einsum in the forms that the target has.",
        arithmetic.sum_as_adds,
        arithmetic.extreme_as_reduction,
        arithmetic.extreme_in_pairs,
        arithmetic.clip_as_extremes,
        arithmetic.multiply_by_reciprocal,
        arithmetic.cast_exponent,
        arithmetic.power_by_multiplying,
        arithmetic.power_by_scalars,
        einsum.expand_einsum,
    ),
    _pass(
        "lower-norms",
        "Write normalisation layers and reductions with the reductions that the target has.",
        norms.expand_layer_norm,
        norms.group_norm_as_instance_norm,
        norms.expand_lp_norm,
        norms.flatten_for_norm,
        reductions.expand_log_sum_exp,
        reductions.product_by_halving,
        reductions.cumulate_by_doubling,
        reductions.plain_arg,
    ),
    _pass(
        "lower-data-movement",
        "Write scatters, gathers, Tile, Pad and Resize with Slice, Concat and Gather.",
        movement.route_by_constant_indices,
        movement.tile_as_concat,
        movement.expand_batch_as_concat,
        movement.pad_by_concat,
        movement.reorder_before_depth_to_space,
        movement.reorder_after_space_to_depth,
        resize.resize_line_as_plane,
        resize.resize_by_weights,
    ),
    _pass(
        "lower-masks",
        "Write Where, Trilu and the logic behind a mask in ways that stay right for infinities.",
        guards.drop_needless_nan_test,
        guards.zero_empty_rows,
        masks.drop_uniform_mask,
        masks.select_by_constant_mask,
        masks.select_by_computed_mask,
        masks.triangle_as_mask,
        masks.mask_as_arithmetic,
    ),
    _pass(
        "unroll-recurrence",
        "Write out the steps of a recurrent layer that the target cannot run.",
        recurrent.split_lstm_batch,
        recurrent.unroll_recurrence,
    ),
    _pass(
        "expand-definitions",
        "Replace any other missing operator by the standard's own definition of it.",
        definitions.expand_definition,
    ),
)
