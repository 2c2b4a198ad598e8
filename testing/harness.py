"""Running chosen rules, and no others, on a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from ..driver.steps.opsets import settle_opset
from ..frontend.interface import settle_output_shapes
from ..frontend.source import Source
from ..irgraph.store import to_proto
from ..passes.simplify.precision import require_no_float64
from ..report.data import Refusal, Rewrite
from ..rewrite.loop import Rewriter
from ..rewrite.rule import Pass, Rule
from ..rewrite.target import Target
from ..targets import get_target
from ..verify.inputs import made_up_samples
from ..verify.probes import Trace

_ANY_CHIP = Target(name="any chip")


@dataclass(frozen=True)
class Applied:
    """What `apply` did."""

    model: onnx.ModelProto
    rewrites: list[Rewrite]  # Those that are in the model.
    rejected: list[Rewrite]  # Those that the check turned down.
    declined: list[Refusal]


def apply(
    rules: Sequence[Rule],
    model: onnx.ModelProto,
    *,
    target: str | Target = _ANY_CHIP,
    opset: int | None = None,
    verify: bool = True,
) -> Applied:
    """Apply the rules until none matches. The model keeps its opset unless `opset` is given.

    With `verify=False` every proposal is committed, so that a rejected one cannot hide a bug.
    The default target has no limits: a rule with `mends` needs one that has.
    """
    loaded = Source(model).load()
    graph, wanted = loaded.graph, opset or loaded.opset_imports[""]
    trace = None
    if verify:
        sample = next(made_up_samples(graph))[0]
        trace = Trace({value: sample[str(value.name)] for value in graph.inputs})
    rewriter = Rewriter(
        graph, get_target(target), wanted, trace, strict=True, require_progress=require_no_float64
    )
    while rewriter.run([Pass("test", "", rules)]):
        pass
    settle_opset(loaded, rewriter, wanted)
    settle_output_shapes(graph)
    passes = rewriter.ledger.passes()
    judged = [rewrite for each in passes for rewrite in each.rewrites]
    return Applied(
        to_proto(loaded),
        rewrites=[rewrite for rewrite in judged if rewrite.kept],
        rejected=[rewrite for rewrite in judged if not rewrite.kept],
        declined=[refusal for each in passes for refusal in each.declined],
    )
