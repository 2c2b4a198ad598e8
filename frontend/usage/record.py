"""How a model's makers prepare its pictures."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Usage:
    """In the terms of the flags. What the source does not say is empty."""

    source: str  # For the user, such as "Ultralytics' metadata".
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    channel_order: str | None = None
    size: tuple[int, int] | None = None  # The height and the width.
    resize: str | None = None
    interpolation: str | None = None
    crop_ratio: float = 1  # The shorter side before the crop, over that after it.
    doubt: str = ""  # What the flags cannot say of it, as a sentence.
    is_of_this_graph: bool = False  # And not of the network that somebody made the graph from.
