"""Rules that make shapes known and remove plumbing. They suit every target."""

from __future__ import annotations

from ...rewrite.rule import Pass, Stage
from . import (
    computed_slices,
    constants,
    control_flow,
    duplicates,
    layout,
    noops,
    precision,
    sequences,
)

NARROW_FLOAT64 = Pass(
    "narrow-float64",
    "Compute in float32 where the model uses float64 (--float32). Not exact.",
    [precision.narrow_float64],
    Stage.SIMPLIFY,
    optional=True,
)

# It is tried after every other rule, since one of those may do without the large constant.
STORE_REPEATS = Pass(
    "store-repeats",
    "Store a repeated constant in full, where the target has no way to compute it.",
    [constants.fold_refused_repeats],
    Stage.LEGALIZE,
)

PASSES = (
    Pass(
        "fold-constants",
        "Work out shape arithmetic and constants ahead of time, without swelling the file.",
        [constants.fold_shape, constants.drop_broadcast, constants.fold_constants],
        Stage.SIMPLIFY,
    ),
    Pass(
        "remove-noops",
        "Remove nodes that change nothing, and outputs and inputs that mean nothing.",
        [
            noops.drop_identity,
            noops.drop_neutral_operand,
            noops.drop_empty_parts,
            noops.drop_empty_splits,
            noops.drop_unused_outputs,
            noops.drop_default_inputs,
            noops.settle_ceil_mode,
            noops.merge_casts,
        ],
        Stage.SIMPLIFY,
    ),
    Pass(
        "merge-duplicates",
        "Compute a value once where several nodes compute it.",
        [duplicates.merge_duplicates],
        Stage.SIMPLIFY,
    ),
    Pass(
        "merge-layout",
        "Merge chains of Reshapes, Transposes and Slices.",
        [
            layout.merge_reshapes,
            layout.state_reshape,
            layout.merge_transposes,
            layout.merge_slices,
            layout.slice_of_concat,
            computed_slices.slice_by_gather,
        ],
        Stage.SIMPLIFY,
    ),
    Pass(
        "inline-control-flow",
        "Inline an If on a constant, and unroll a Loop or Scan with a constant trip count.",
        [control_flow.inline_if, control_flow.unroll_loop, control_flow.unroll_scan],
        Stage.SIMPLIFY,
    ),
    Pass(
        "remove-sequences",
        "Replace sequences of tensors by the tensors themselves.",
        [sequences.split_to_tensors, sequences.edit_sequence, sequences.read_sequence],
        Stage.SIMPLIFY,
    ),
    Pass(
        "widen-float16",
        "Compute in float32 where the model uses float16, keeping the input and output types.",
        [precision.widen_float16, precision.drop_round_trip],
        Stage.SIMPLIFY,
    ),
    NARROW_FLOAT64,
)
