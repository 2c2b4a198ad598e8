"""Rules that route round what a vendor compiler crashes on or computes wrongly."""

from __future__ import annotations

from ..api import Pass

PASSES: tuple[Pass, ...] = ()
