"""The predicted time of a model, for the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ...passes.speed.costs import precisions
from ...report.data import PredictedTime
from ...rewrite.cost import NO_COST_MODEL
from ...rewrite.target import Target


def predict(graphs: Sequence[ir.Graph], target: Target) -> dict[str, float]:
    """The microseconds of the graphs together, in each precision that the rules choose for."""
    return {x: sum(target.engine.graph(graph, x) for graph in graphs) for x in precisions(target)}


def times_of(
    graphs: Sequence[ir.Graph], target: Target, before: Mapping[str, float | None]
) -> list[PredictedTime]:
    """The times of a result, beside those of the model that it was made from."""
    if (chip := target.engine) is NO_COST_MODEL:
        return []
    return [
        PredictedTime(precision, before.get(precision), after, chip.error, chip.source)
        for precision, after in predict(graphs, target).items()
    ]
