"""Optional rules that make a legal model faster on the targets that prefer them."""

from __future__ import annotations

from ...rewrite.rule import Pass, Rule, Stage
from . import (
    activations,
    attention,
    averages,
    branches,
    copies,
    heads,
    packing,
    phases,
    pools,
    projections,
    regions,
    rows,
    shuffles,
    siblings,
    stems,
    taps,
    tokens,
    wide_kernels,
)


def _pass(name: str, summary: str, *rules: Rule, stage: Stage = Stage.SPEED) -> Pass:
    return Pass(name, summary, rules, stage, optional=True)


# Passes of the earlier stages must meet a layer before it is folded, split or decomposed.
TRIM_KERNELS = _pass(
    "trim-kernels",
    "Drop the taps that only read padding, and the results that a Slice cuts off.",
    taps.drop_dead_taps,
    taps.crop_by_padding_less,
    stage=Stage.FUSE,
)
MERGE_BRANCHES = _pass(
    "merge-branches",
    "Merge summed branches, and Convs with no activation between them, into one Conv.",
    branches.merge_parallel_convs,
    branches.merge_conv_chain,
    stage=Stage.FUSE,
)
MERGE_SEPARABLE = _pass(
    "merge-separable",
    "Merge a narrow depthwise Conv, its 1x1 Conv and their shortcut into one dense Conv.",
    branches.merge_separable,
    stage=Stage.FUSE,
)
MERGE_SIBLINGS = _pass(
    "merge-siblings",
    "Merge Convs whose results are joined into one Conv.",
    siblings.merge_sibling_convs,
    stage=Stage.FUSE,
)
FOLD_THROUGH_CONCAT = _pass(
    "fold-through-concat",
    "Fold BatchNorm back through Concat, Split and Slice into the Convs before them.",
    siblings.fold_through_concat,
    siblings.fold_through_split,
    stage=Stage.FUSE,
)
RESTORE_HARDSWISH = _pass(
    "restore-hardswish",
    "Write a spelled-out HardSwish in the form that compilers fuse.",
    activations.restore_hard_swish,
    stage=Stage.FUSE,
)
GATHER_PIXELS = _pass(
    "gather-pixels",
    "Write stems, patch embeddings and Focus as a one-hot Conv and a Conv with fewer taps.",
    stems.gather_pixels,
    stems.focus_to_conv,
    stems.space_to_depth_to_conv,
    stage=Stage.LEGALIZE,
)
PICK_TOKEN_FIRST = _pass(
    "pick-token-first",
    "Compute only the token that is kept, in the layers that treat each token alone.",
    rows.pick_the_token_first,
    rows.attend_for_one_token,
    stage=Stage.LEGALIZE,
)
CHAIN_POOLS = _pass(
    "chain-pools",
    "Compute each of SPP's MaxPools from the one before.",
    pools.pool_the_smaller_pool,
    stage=Stage.LEGALIZE,
)
FOLD_INTO_PROJECTIONS = _pass(
    "fold-into-projections",
    "Fold attention's cuts and scales, and LayerNorm's weights, into the linear layers.",
    projections.split_projection,
    projections.scale_the_projection,
    projections.fold_norm_weights,
    projections.scale_after_transposing,
    stage=Stage.LEGALIZE,
)
PACK_WIDE_KERNELS = _pass(
    "pack-wide-kernels",
    "Write large depthwise kernels as dense groups on blocks of pixels.",
    wide_kernels.depthwise_on_blocks,
    stage=Stage.LEGALIZE,
)
SHORTEN_HEADS = _pass(
    "shorten-heads",
    "Decode a detector's boxes on each map, with one Conv for all that is linear.",
    heads.decode_each_map,
    heads.collapse_linear_layers,
    heads.join_maps_before_channels,
    heads.join_tables_as_maps,
)
SPLIT_DILATIONS = _pass(
    "split-dilations",
    "Write widely dilated Convs with neighbouring taps, or as a 1x1 Conv for each tap.",
    taps.fold_signal_into_rows,
    taps.shift_dilated_taps,
)
SELECT_CHANNELS = _pass(
    "select-channels",
    "Write ShuffleNet's shuffle and Split as one-hot Convs.",
    shuffles.select_halves_by_conv,
)
EXCHANGE_CHANNELS = _pass(
    "exchange-channels",
    "Write ShuffleNet's shuffle and Split as an exchange of channels between two maps.",
    shuffles.exchange_in_place,
)
ABSORB_SHUFFLES = _pass(
    "absorb-shuffles",
    "Fold a channel shuffle into the weights of the Convs that read it.",
    shuffles.absorb_shuffle,
)
WIDEN_GROUPS = _pass(
    "widen-groups", "Join narrow groups of a Conv into wider ones.", branches.widen_groups
)
SHORTEN_ELEMENTWISE = _pass(
    "shorten-elementwise",
    "Save passes over a map, by moving activations, shortcuts and scales to where they fuse.",
    siblings.activate_before_concat,
    activations.activate_before_moving,
    activations.add_one_to_the_gate,
    activations.scale_after_shifting,
    activations.scale_and_shift_at_once,
)
AVERAGE_BY_CONV = _pass(
    "average-by-conv",
    "Write a global average as Convs, the last of which is the layer that reads it.",
    averages.average_into_next_conv,
)
AVERAGE_IN_BLOCKS = _pass(
    "average-in-blocks",
    "Write a large global average as two pools.",
    averages.average_blocks_first,
)
SKIP_COPIES = _pass(
    "skip-copies",
    "Let Convs do without the Splits after them, and the sums that only a Concat reads.",
    copies.split_the_filters,
    copies.fold_shortcut_into_weights,
    stage=Stage.LEGALIZE,
)
ALIGN_CONCATS = _pass(
    "align-concats",
    "Pad the parts of a Concat with spare channels, so that it is a plain copy.",
    copies.pad_the_parts,
)
CONVOLVE_BEFORE_RESIZE = _pass(
    "convolve-before-resize",
    "Apply a 1x1 Conv to a small map before that is enlarged and joined to another.",
    copies.convolve_before_joining,
)
MOVE_BLOCKS_BY_CONV = _pass(
    "move-blocks-by-conv",
    "Unfold, merge and fold patches with one-hot Convs, and not with Transposes.",
    phases.move_blocks_by_conv,
)
MEAN_TO_POOL = _pass(
    "mean-to-pool", "Write a spatial mean as GlobalAveragePool.", pools.mean_to_global_pool
)
LEAVE_THE_CPU = _pass(
    "leave-the-cpu",
    "Write strided Slices, maxima, uneven averages and some Resizes as Convs and pools.",
    pools.strided_slice_to_conv,
    pools.maximum_to_pool,
    pools.uneven_average_to_conv,
    pools.align_corners_by_doubling,
)
TOKENS_TO_CONV = _pass(
    "tokens-to-conv",
    "Write linear layers on tokens as 1x1 Convs, and cancel the Transposes round them.",
    tokens.tokens_to_conv,
    tokens.merge_transposes_across_reshapes,
)
TURN_REGIONS = _pass(
    "turn-regions",
    "Choose the order of axes for all the nodes between Transposes at once.",
    regions.turn_the_region,
)
TRANSPOSE_ATTENTION = _pass(
    "transpose-attention",
    "Compute attention's products transposed, so that they have fewer rows.",
    attention.transpose_attention,
    attention.transpose_product,
)
STACK_HEADS = _pass(
    "stack-heads",
    "Give attention three axes, so that the casts round it use all the lanes.",
    attention.stack_the_heads,
)
WIDEN_HEADS = _pass(
    "widen-heads",
    "Pad attention's heads with zeros, so that no Reshape has to move them.",
    attention.widen_the_heads,
)
PACK_PIXELS = _pass(
    "pack-pixels",
    "Run narrow layers on blocks of pixels, so that they fill the lanes.",
    packing.pack_pixels,
)

# On one node, rules are tried in the order in which their passes stand above.
PASSES = tuple(each for each in tuple(globals().values()) if isinstance(each, Pass))
