"""Rules for what a compiler and its simulator take, and a board does not."""

from __future__ import annotations

from ...rewrite.rule import Pass, Stage, rules_in
from . import epsilons, npu_forms, overflow, reported, small_tpus, unsigned, written_norms

RESCALE_OVERFLOW = Pass(
    "rescale-overflow",
    "Keep tensors within FP16's range, by powers of two that are undone after.",
    [written_norms.rescale_norm, overflow.rescale_overflow],
    Stage.LEGALIZE,
)
PROTECT_EPSILONS = Pass(
    "protect-epsilons",
    "Keep a logarithm or a division finite where FP16 rounds its epsilon to 0.",
    [epsilons.floor_logarithm, epsilons.floor_divisor],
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
    Pass(
        "avoid-saturation",
        "Keep selecting Convs right in INT8 where a chip stops unsigned results at 127.",
        rules_in(unsigned),
        Stage.FINISH,
        stays=False,
    ),
    RESCALE_OVERFLOW,
    PROTECT_EPSILONS,
)
