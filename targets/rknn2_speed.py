"""The optional passes that help RKNN-Toolkit2's chips. Cycles are 2.5.0's estimates."""

from __future__ import annotations

_BOTH = {
    "gemm-to-conv": "the same cycles, and IResNet-18 loses its one CPU layer",
}

PREFERENCES = {"rk3566": _BOTH, "rk3588": _BOTH}
