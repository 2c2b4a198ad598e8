"""Sophgo: its chips, and TPU-MLIR."""

from .chips import TARGETS
from .tpu_mlir import BACKEND

BACKENDS = (BACKEND,)

__all__ = ["BACKENDS", "TARGETS"]
