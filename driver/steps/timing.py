"""The predicted time of a model, for the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from ...passes.speed.costs import precisions
from ...report.data import PredictedTime
from ...rewrite.target import Target

_WORTH_SHARING = 1.2


def predict(graphs: Sequence[ir.Graph], target: Target) -> dict[str, float]:
    """The microseconds of the graphs together, in each precision that the rules choose for."""
    return {x: sum(target.engine.graph(graph, x) for graph in graphs) for x in precisions(target)}


def times_of(
    graphs: Sequence[ir.Graph], target: Target, before: Mapping[str, float | None]
) -> list[PredictedTime]:
    """The times of a result, beside those of the model that it was made from."""
    if not (chip := target.engine).source:
        return []
    return [
        PredictedTime(precision, before.get(precision), after, chip.error, chip.source)
        for precision, after in predict(graphs, target).items()
    ]


def advice_on_cores(graphs: Sequence[ir.Graph], target: Target, precision: str) -> list[str]:
    """Which use of several cores gives the least latency, and which the most frames."""
    if target.cores == 1 or not target.engine.core_gain:
        return []
    one, shared = (
        sum(replace(target.engine, cores=count).graph(graph, precision) for graph in graphs)
        for count in (1, target.cores)
    )
    if not shared:
        return []
    gain = f"an estimated {one / shared:.1f} times one core's speed"
    latency = f"--cores {target.cores} gives the least latency, at {gain}"
    if one < _WORTH_SHARING * shared:
        latency = "Most of its layers stay on one core, so --cores gains little"
    return [f"{latency}. One context on each core gives the most frames, as a bundle's pool does."]
