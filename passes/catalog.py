"""Every built-in pass. On one node, rules are tried in this order."""

from __future__ import annotations

from . import board, contrib, decompose, faults, fuse, opset, restore, simplify, speed

PASSES = (
    *simplify.PASSES,
    contrib.PASS,
    restore.PASS,
    *fuse.PASSES,
    *speed.PASSES,
    *faults.PASSES,
    *board.PASSES,
    *decompose.PASSES,
    simplify.STORE_REPEATS,
    opset.PASS,
)
