"""Rules for what a compiler and its simulator take, and a board does not."""

from __future__ import annotations

from ...rewrite.rule import Pass, Stage, rules_in
from . import npu_forms, overflow, reported, small_tpus

RESCALE_OVERFLOW = Pass(
    "rescale-overflow",
    "Scale down the tensors that pass FP16's largest number on the samples, and undo that after.",
    [overflow.rescale_overflow],
    Stage.LEGALIZE,
)

PASSES = (
    Pass(
        "avoid-missing-layers",
        "Write what a compiler gives to the CPU in NPU layers, where the runtime would refuse it.",
        rules_in(npu_forms),
        Stage.LEGALIZE,
    ),
    Pass(
        "avoid-small-tpu-faults",
        "Write what a compiler gets wrong on its small chips in a form that it gets right.",
        rules_in(small_tpus),
        Stage.LEGALIZE,
    ),
    Pass(
        "avoid-board-faults",
        "Write the patterns that are reported wrong on a board in other layers.",
        rules_in(reported),
        Stage.LEGALIZE,
    ),
    RESCALE_OVERFLOW,
)
