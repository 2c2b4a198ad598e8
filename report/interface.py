"""A compiled file's inputs and outputs, as a table for the terminal and for the page."""

from __future__ import annotations

from collections.abc import Sequence

from .compilation import Interface, Tensor

HEADS = ("on the board", "name", "type", "shape", "layout", "scale, zero point", "it applies")


def interface_rows(interface: Interface) -> list[list[str]]:
    """A row under `HEADS` for each input and each output."""
    sides = ("input", interface.inputs), ("output", interface.outputs)
    return [_row(side, tensor) for side, tensors in sides for tensor in tensors]


def _row(side: str, tensor: Tensor) -> list[str]:
    def listed(numbers: Sequence[float]) -> str:
        return ",".join(f"{number:g}" for number in numbers)

    stored, mean, std = tensor.stored, tensor.mean, tensor.std
    scale = "" if stored.scale is None else f"{stored.scale:.6g}, {stored.zero_point}"
    applied = f"(x - {listed(mean)}) / {listed(std)}" if mean else ""
    sizes = str(list(tensor.shape))
    return [side, stored.name, stored.dtype, sizes, tensor.layout, scale, applied]
