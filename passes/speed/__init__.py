"""Optional rules that make a legal model faster on the targets that prefer them."""

from __future__ import annotations

from ..api import Pass

PASSES: tuple[Pass, ...] = ()
