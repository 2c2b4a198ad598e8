"""What vendors' compilers crash on or compute wrongly. Each predicate is followed by its cure.

A rule joins the pass of its file, and is tried in the order in which it stands there.
"""

from __future__ import annotations

from ...rewrite.rule import Pass, Stage, rules_in
from . import (
    arithmetic,
    attention,
    caps,
    computed_weights,
    cuts,
    gathers,
    gemms,
    indices,
    keras_norm,
    layer_norm,
    layers,
    layouts,
    mixed,
    norms,
    operands,
    pieces,
    products,
    ranks,
    recurrent,
    rows,
    transposed,
    windows,
)

PASSES = (
    Pass(
        "shorten-axes",
        "Compute on maps, rows or pieces where one axis is too long for the chip.",
        rules_in(rows, cuts, pieces),
        Stage.LEGALIZE,
    ),
    Pass(
        "avoid-misreadings",
        "Respell single nodes that the compiler's importer would misread or refuse.",
        rules_in(layers, indices, gemms, layer_norm, keras_norm, operands, recurrent),
        Stage.LEGALIZE,
    ),
    Pass(
        "avoid-bad-windows",
        "Respell the Pads, pools and convolutions that the compiler gets wrong.",
        rules_in(windows, transposed, computed_weights),
        Stage.LEGALIZE,
    ),
    Pass(
        "avoid-bad-fusions",
        "Respell chains of nodes that the compiler would fuse wrongly, or crash on.",
        rules_in(attention, layouts, caps, products, arithmetic, norms, gathers, ranks, mixed),
        Stage.LEGALIZE,
    ),
)
