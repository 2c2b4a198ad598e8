"""What a pickle would import, read from its opcodes. Nothing in it is run."""

from __future__ import annotations

import pickletools
import re
import warnings
from dataclasses import dataclass
from typing import IO, cast

# A model's pickle holds structure only and stays far below these; tensors are stored apart.
MAX_BYTES = 32 << 20
MAX_OPCODES = 3_000_000

UNKNOWN = "(a computed name)"
TOO_LONG = "(more than was read)"

# What a file of tensors and plain containers needs. torch.load(weights_only=True) takes these.
PLAIN = re.compile(
    r"collections\.(OrderedDict|Counter)|_codecs\.encode"
    r"|(builtins|__builtin__)\.(set|bytearray|complex)"
    r"|torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|qtensor|sparse_tensor"
    r"|meta_tensor_no_storage|device_tensor_from_cpu_tensor)"
    r"|torch\._tensor\._rebuild_from_type_v2|torch\.serialization\._get_layout"
    r"|torch\.nn\.parameter\.Parameter|torch\.storage\.(Typed|Untyped)Storage"
    r"|torch\.(cuda\.)?[A-Za-z0-9]+Storage|torch\.(Tensor|Size|device|bool)"
    r"|torch\.(b?float|q?u?int|complex)[0-9]\w*|torch\.per_(tensor|channel)_\w+"
)


@dataclass(frozen=True)
class Contents:
    names: tuple[str, ...]  # Every class and function that loading would import, in order.
    has_module: bool  # Whether the attributes of a torch.nn.Module appear.

    @property
    def code(self) -> tuple[str, ...]:
        """The names that are more than tensors and containers."""
        return tuple(name for name in self.names if not PLAIN.fullmatch(name))


class _TooLongError(Exception):
    pass


class _Budgeted:
    """A stream that refuses to read more than MAX_BYTES, whatever length an opcode claims."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.left = stream, MAX_BYTES

    def read(self, size: int) -> bytes:
        self.left -= size
        if self.left < 0:
            raise _TooLongError
        return self.stream.read(size)

    def readline(self) -> bytes:
        line = self.stream.readline(1 << 20)
        self.left -= len(line)
        if self.left < 0:
            raise _TooLongError
        return line


def scan(stream: IO[bytes]) -> Contents:
    """Read one pickle from the stream. Raises ValueError if it is cut short or is not one."""
    names: dict[str, None] = {}
    attributes = set()
    memo: dict[object, str | None] = {}
    # The two values last pushed, where they are strings: all that STACK_GLOBAL reads.
    below: str | None = None
    top: str | None = None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Bad escapes in what turns out not to be a pickle.
            opcodes = pickletools.genops(cast("IO[bytes]", _Budgeted(stream)))
            for count, (opcode, argument, _) in enumerate(opcodes):
                if count > MAX_OPCODES:
                    raise _TooLongError
                kind = opcode.name
                if kind == "MEMOIZE" or kind.endswith("PUT"):
                    memo[len(memo) if argument is None else argument] = top
                elif kind.endswith("GET"):
                    below, top = top, memo.get(argument)
                elif "UNICODE" in kind or "STRING" in kind:
                    below, top = top, str(argument)
                    if top in ("_modules", "_parameters"):
                        attributes.add(top)
                elif kind != "FRAME":
                    if kind in ("GLOBAL", "INST"):
                        names[str(argument).replace(" ", ".")] = None
                    elif kind == "STACK_GLOBAL" or kind.startswith("EXT"):
                        known = kind == "STACK_GLOBAL" and below and top
                        names[f"{below}.{top}" if known else UNKNOWN] = None
                    below = top = None
    except _TooLongError:
        names[TOO_LONG] = None
    return Contents(tuple(names), has_module=len(attributes) == 2)
