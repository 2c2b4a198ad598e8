"""Names that the vendors' tables, scripts and file formats can carry, and the way back."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

_LONGEST = 127  # RKNN-Toolkit2 cuts a longer name, and then cannot find its tensor.
# TPU-MLIR passes names to numpy.savez as keywords.
_RESERVED = ("file", "allow_pickle")


class Namer:
    """Hands out plain, unused names. One that is plain already stays as it is."""

    def __init__(self, taken: Iterable[str], odd_characters: str) -> None:
        self._taken = {*taken, *_RESERVED}
        self._odd = re.compile(odd_characters, re.ASCII)

    def is_plain(self, name: str) -> bool:
        return 0 < len(name) <= _LONGEST and name not in _RESERVED and not self._odd.search(name)

    def fresh(self, wish: str) -> str:
        stem = name = self._odd.sub("_", wish).lstrip("_")[: _LONGEST - 10]
        if not stem or self._odd.search(stem):
            stem = name = "t" + stem
        number = 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name


class Origins:
    """Finds the user's node behind a vendor's layer, whose name only starts with ours."""

    def __init__(self) -> None:
        self._nodes: dict[str, str] = {}

    def add(self, name: str, node: str) -> None:
        self._nodes.setdefault(name, node)

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def node(self, layer: str) -> str | None:
        ends = [len(layer), *reversed([m.start() for m in re.finditer(r"[_#-]", layer)])]
        return next((self._nodes[layer[:end]] for end in ends if layer[:end] in self._nodes), None)
