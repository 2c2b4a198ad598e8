"""Exact decompositions, used only where the target lacks an operator or a form of it."""

from __future__ import annotations

from ..api import Pass

PASSES: tuple[Pass, ...] = ()
