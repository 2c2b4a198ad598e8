"""The order of work on one graph: simplify, fuse, legalise, speed up, and settle the opset."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from ...errors import CheckError
from ...frontend.interface import settle_output_shapes
from ...irgraph.kinds import QUANTISERS
from ...irgraph.names import free_numbered_names, make_names_plain, origin
from ...irgraph.query import static_shape
from ...irgraph.store import share_equal_constants
from ...passes.limits.tensors import static_shapes
from ...quantize.ranges import collect_ranges
from ...report.data import Problem
from ...rewrite.constraint import Severity, Violation
from ...rewrite.ledger import problem
from ...rewrite.loop import Rewriter
from ...rewrite.rule import Stage
from ...rewrite.target import Target
from ..plan import Plan
from .opsets import settle_opset
from .timing import predict

_STEPS = {
    Stage.SIMPLIFY: "Folding shapes and constants",
    Stage.FUSE: "Fusing layers",
    Stage.LEGALIZE: "Making it legal",
    Stage.SPEED: "Making it fast",
    Stage.FINISH: "Finishing",
}
_ROUNDS = 50


def wanted_opset(model: ir.Model, plan: Plan) -> int:
    """The model's own opset if the target reads it, and else the nearest that it does."""
    own, target = model.opset_imports.get("", plan.target.max_opset), plan.target
    return min(max(own, target.min_opset), target.max_opset) if plan.converts_opset else own


def is_quantised(graph: ir.Graph) -> bool:
    """Whether the graph has Q/DQ nodes."""
    return any(node.op_type in QUANTISERS for node in graph)


def rewrite(model: ir.Model, plan: Plan, rewriter: Rewriter) -> list[Problem]:
    """Run the plan's passes on the model, in place. Returns what still does not suit the target."""
    wanted = rewriter.opset
    # A new tensor between a DQ and a Q would have no scale, which no gain in speed is worth.
    # Nor would it have a trained range. Only the optional passes that fuse layers stay.
    passes = list(plan.passes)
    if collect_ranges(model.graph) or is_quantised(model.graph):
        passes = [p for p in passes if p.stage <= (Stage.FUSE if p.optional else Stage.LEGALIZE)]
    for stage in sorted({each.stage for each in passes}):
        rewriter.run([each for each in passes if each.stage <= stage], _STEPS[stage])
        passes = [each for each in passes if each.stays or each.stage > stage]
        if stage is Stage.SIMPLIFY:  # Any compiler gets this far, and now the shapes are known.
            rewriter.ledger.first_times = predict([model.graph], rewriter.target)
    for _ in range(_ROUNDS):
        stubborn = settle_opset(model, rewriter, wanted)
        # A compiler merges equal weights too, and may fail on the layers that this ties.
        if not rewriter.run(passes, "Tidying") and not share_equal_constants(model.graph):
            break
    else:
        raise CheckError("The rules loop: they never stop changing the model. Try --skip.")
    if plan.target.numbers_copies:
        free_numbered_names(model.graph)
    settle_output_shapes(model.graph)
    problems = _problems(model, plan, rewriter, stubborn)
    if plan.target.plain_names:
        make_names_plain(model.graph)
    return problems


def opset_violation(target: Target, opset: int, reason: str) -> Violation:
    """The violation of a node that keeps the model at another opset than the target reads."""
    reads = " to ".join(map(str, dict.fromkeys((target.min_opset, target.max_opset))))
    return Violation(
        "opset",
        Severity.REFUSED,
        f"it keeps the model at opset {opset}, and {target.name} reads opset {reads}: {reason}",
        "Replace it in the source model, or run it on the host.",
    )


def _problems(
    model: ir.Model, plan: Plan, rewriter: Rewriter, stubborn: dict[ir.Node, str]
) -> list[Problem]:
    target, opset = plan.target, model.opset_imports[""]
    menders = {rule.name for each in plan.passes for rule in each.rules if rule.mends}
    is_readable = target.min_opset <= opset <= target.max_opset
    if not is_readable:
        stubborn = _still_standing(stubborn, model.graph)
    problems = []
    for node in model.graph:
        found = target.violations(node)
        if node in stubborn and not is_readable:
            held = opset_violation(target, opset, stubborn[node])
            if found and found[0].blocks:
                found[0] = replace(
                    found[0], reason=f"{found[0].reason}; it keeps the model at opset {opset}"
                )
            else:
                found.insert(0, held)
        left = [f"{r}: {why}" for r, why in rewriter.ledger.reasons(node).items() if r in menders]
        for violation in found:
            reason = f"{violation.reason} ({'; '.join(left[:2])})" if left else violation.reason
            problems.append(problem(node, replace(violation, reason=reason)))
    if not any(each.blocks for each in problems) and target.has(static_shapes):
        problems += _unknown_shapes(model.graph)
    return list(dict.fromkeys(problems))


def _still_standing(stubborn: dict[ir.Node, str], graph: ir.Graph) -> dict[ir.Node, str]:
    """The stubborn nodes, or their heirs at the opset that was settled on. Never none."""
    reasons = {(origin(node), node.op_type): reason for node, reason in stubborn.items()}
    found = {n: reasons[key] for n in graph if (key := (origin(n), n.op_type)) in reasons}
    reason = next(iter(reasons.values()), "the pass convert-opset was skipped")
    return found or dict.fromkeys(list(graph)[:1], reason)


def _unknown_shapes(graph: ir.Graph) -> list[Problem]:
    """A shape can be unknown without any one node being at fault, as after a sequence."""
    for value in graph.outputs:
        if static_shape(value) is None and (node := value.producer()) is not None:
            reason = f"the shape of the output {value.name} is not fixed"
            advice = "Run it on the host."
            return [problem(node, Violation(static_shapes.name, Severity.REFUSED, reason, advice))]
    return []
