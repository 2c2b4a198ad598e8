"""A compiler's own estimate of a model's cost. None of it is measured on a board."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ..report.compilation import Layer
from ..rewrite.cost import CostModel


@dataclass(frozen=True)
class Estimate:
    """A compiler's estimate. It omits CPU layers, and may count only some kinds of layer."""

    total: int
    traffic_kb: float
    layers: tuple[Layer, ...]
    milliseconds: float | None = None  # If the compiler converts its cycles.
    dynamic_layers: tuple[Layer, ...] = ()  # Shaped at run time, so missing from the total.
    unit: str = "cycles"
    prices_cpu_layers: ClassVar[bool] = False  # Whether `microseconds` counts them.

    def microseconds(self, chip: CostModel) -> float | None:
        """The time of one inference, if it can be told."""
        return None if self.milliseconds is None else 1000 * self.milliseconds

    @property
    def cpu_layers(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if layer.on_cpu)
