"""Rules that route round what a vendor compiler crashes on or computes wrongly."""

from __future__ import annotations

from ..api import Pass, Stage
from . import attention, splits

PASSES = (
    Pass(
        "avoid-bad-fusions",
        "Respell chains of nodes that the compiler would fuse wrongly, or crash on.",
        [attention.straighten_attention, splits.split_with_four_axes],
        Stage.LEGALIZE,
    ),
)
