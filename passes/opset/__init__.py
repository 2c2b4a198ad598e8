"""Moving nodes from one opset to another, up or down."""

from __future__ import annotations

from ...rewrite.rule import Pass, Stage
from .respell import respell

# The driver runs it once it has settled the model's opset, and not with the other passes.
PASS = Pass(
    "convert-opset", "Write every node as the target's opset spells it.", [respell], Stage.LEGALIZE
)
