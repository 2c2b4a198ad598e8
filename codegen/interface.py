"""What a program on the board gives a compiled file, and what it gets back."""

from __future__ import annotations

from collections.abc import Sequence

from ..report.compilation import Interface, Stored, Tensor
from .staging import Port, Staged

_CHANNELS_LAST = (0, 2, 3, 1)


def describe_interface(
    staged: Staged, stored: Sequence[Stored], runtime: str, *, channels_last: bool = False
) -> Interface | None:
    """`stored` has the inputs and then the outputs. None if it is not one for each."""
    count = len(staged.inputs)
    if len(stored) != count + len(staged.outputs):
        return None

    def taken(port: Port, form: Stored) -> Tensor:
        sizes, layout = port.shape or (1,), "as in ONNX"
        if channels_last and len(sizes) == 4 and not port.is_turned:
            sizes, layout = tuple(sizes[axis] for axis in _CHANNELS_LAST), "NHWC"
        by = staged.by_input.get(port.name)
        mean, std = (tuple(x.ravel().tolist()) for x in (by.mean, by.std)) if by else ((), ())
        return Tensor(port.name, sizes, layout, form, mean, std)

    outputs = zip(staged.outputs, stored[count:])
    return Interface(
        tuple(map(taken, staged.inputs, stored)),
        tuple(Tensor(port.name, port.shape or (), "as in ONNX", form) for port, form in outputs),
        runtime,
    )
