"""What a program on the board gives a compiled file, and what it gets back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .staging import Port, Staged

_CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True)
class Stored:
    """An input or output as the compiled file describes it. A value is (q - zero_point) * scale."""

    name: str
    dtype: str
    scale: float | None = None
    zero_point: int | None = None


@dataclass(frozen=True)
class Tensor:
    """An input or output of a compiled file."""

    name: str  # In the user's model.
    shape: tuple[int, ...]  # As the runtime takes or gives it.
    layout: str  # "NHWC" if that is the ONNX tensor's axes 0, 2, 3 and 1, or else "as in ONNX".
    stored: Stored
    mean: tuple[float, ...] = ()  # The file computes (x - mean) / std first.
    std: tuple[float, ...] = ()


@dataclass(frozen=True)
class Interface:
    """A compiled file's inputs and outputs, in its own order, and what can load it."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    runtime: str


def describe_interface(
    staged: Staged, stored: Sequence[Stored], runtime: str, *, channels_last: bool = False
) -> Interface | None:
    """`stored` has the inputs and then the outputs. None if it is not one for each."""
    count = len(staged.inputs)
    if len(stored) != count + len(staged.outputs):
        return None

    def taken(port: Port, form: Stored) -> Tensor:
        sizes, layout = port.shape or (1,), "as in ONNX"
        if channels_last and len(sizes) == 4:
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
