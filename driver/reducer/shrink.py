"""Delta debugging: dropping ever smaller runs of a list while it still fails."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)


def shrink(items: Sequence[Item], fails: Callable[[list[Item]], bool]) -> list[Item]:
    """A part of `items`, in order, that fails and from which no single item can go.

    `fails` is asked about no list twice, and each list that fails lies within the one before.
    """
    kept, passed = list(items), set[tuple[Item, ...]]()
    size = len(kept)
    while len(kept) > 1:
        size, before = -(-min(size, len(kept)) // 2), len(kept)
        # From the end: a model without its tail keeps its own inputs, and is the likelier to fail.
        for start in reversed(range(0, len(kept), size)):
            rest = kept[:start] + kept[start + size :]
            if rest and tuple(rest) not in passed:
                if fails(rest):
                    kept = rest
                else:
                    passed.add(tuple(rest))
        if size == 1 and len(kept) == before:
            break
    return kept
