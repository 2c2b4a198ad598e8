"""Running and comparing graphs with onnxruntime."""

from .models import Runnable

__all__ = ["Runnable"]
