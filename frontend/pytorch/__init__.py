"""PyTorch files to ONNX. Only the child process (worker.py and what it imports) needs torch."""

from .job import Conversion, TorchOptions
from .launch import convert

__all__ = ["Conversion", "TorchOptions", "convert"]
