"""Keeping the record of a run while the graph changes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from ..irgraph.names import origin
from ..irgraph.query import is_constant, operands, static_shape
from ..irgraph.regions import Region
from ..irgraph.store import weight_bytes
from ..report.data import Example, Outline, PassReport, Problem, Refusal, Rewrite, Sketch, finite
from ..verify.metric import Finding
from .constraint import Violation
from .rule import Pass, Rule

_SKETCHED_NODES = 24


class Ledger:
    """Rewrites and refusals, by pass."""

    def __init__(self) -> None:
        self._passes: dict[str, PassReport] = {}
        self._refusals: dict[ir.Node, dict[tuple[str, str], str]] = {}
        self.notes: list[str] = []
        self.first_times: dict[str, float] = {}  # Microseconds, before any layer was rewritten.

    def of(self, owner: Pass) -> PassReport:
        """The record of one pass."""
        if owner.name not in self._passes:
            self._passes[owner.name] = PassReport(owner.name, owner.summary)
        return self._passes[owner.name]

    def declined(self, owner: Pass, rule: Rule, node: ir.Node, reason: str) -> None:
        """A rule saw its pattern and left it."""
        self.of(owner)
        self._refusals.setdefault(node, {})[owner.name, rule.name] = reason

    def judged(self, owner: Pass, rule: Rule, node: ir.Node, found: Finding, kept: bool) -> None:
        """A proposal reached the check."""
        error = finite(found.error)
        entry = Rewrite(
            rule.name,
            origin(node),
            found.verdict.value,
            kept,
            error,
            found.tolerance,
            found.detail,
            found.allowance,
            found.ties,
        )
        self.of(owner).rewrites.append(entry)

    def illustrate(self, owner: Pass, rule: Rule, node: ir.Node, old: Region, new: Region) -> None:
        """Keep a drawing of the first rewrite that each rule makes."""
        examples = self.of(owner).examples
        if all(example.rule != rule.name for example in examples):
            outside: dict[ir.Value, int] = {}
            before, after = _sketch(old, outside), _sketch(new, outside)
            examples.append(Example(rule.name, rule.summary, origin(node), before, after))

    def reasons(self, node: ir.Node) -> dict[str, str]:
        """Why each rule left this node, by rule."""
        return {rule: reason for (_, rule), reason in self._refusals.get(node, {}).items()}

    def passes(self) -> list[PassReport]:
        """The passes that did or declined anything. Only refusals of living nodes still matter."""
        for report in self._passes.values():
            report.declined.clear()
        for node, refusals in self._refusals.items():
            for (owner, rule), reason in refusals.items() if node.graph is not None else ():
                self._passes[owner].declined.append(Refusal(rule, origin(node), reason))
        return [each for each in self._passes.values() if each.rewrites or each.declined]


def _sketch(region: Region, outside: dict[ir.Value, int]) -> list[Sketch]:
    nodes = region.nodes[:_SKETCHED_NODES]
    position = {value: index for index, node in enumerate(nodes) for value in node.outputs}
    sketches = []
    for node in nodes:
        inputs = [
            position[value] if value in position else outside.setdefault(value, -1 - len(outside))
            for value in operands(node)
            if not is_constant(value)
        ]
        kernel = node.attributes.get_ints("kernel_shape") or ()
        sizes = static_shape(node.outputs[0])
        shape = None if sizes is None else list(sizes)
        sketches.append(Sketch(node.op_type, "x".join(map(str, kernel)), shape, inputs))
    if len(region.nodes) > len(nodes):
        sketches.append(
            Sketch("...", f"{len(region.nodes) - len(nodes)} more", None, [len(nodes) - 1])
        )
    return sketches


def problem(node: ir.Node, found: Violation, mended_by: str = "") -> Problem:
    """A violation, under the user's name for the node."""
    severity = found.severity.value
    return Problem(
        origin(node),
        node.op_type,
        found.constraint,
        severity,
        found.reason,
        found.advice,
        mended_by,
    )


def outline(model: ir.Model) -> Outline:
    """The model at a glance."""

    def shapes(values: Iterable[ir.Value]) -> dict[str, list[int] | None]:
        found = {str(value.name): static_shape(value) for value in values}
        return {name: None if sizes is None else list(sizes) for name, sizes in found.items()}

    graph = model.graph
    counts = Counter(node.op_type for node in graph.all_nodes())
    return Outline(
        opset=model.opset_imports.get("", 0),
        ir_version=model.ir_version,
        nodes=counts.total(),
        weight_bytes=weight_bytes(graph),
        operators=dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))),
        inputs=shapes(graph.inputs),
        outputs=shapes(graph.outputs),
    )
