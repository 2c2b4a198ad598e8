"""The optional passes that help Sophgo's chips. Cycles are TPU-MLIR 1.30.2's estimates."""

from __future__ import annotations

PREFERENCES: dict[str, dict[str, str]] = {"bm1684": {}, "bm1684x": {}}
