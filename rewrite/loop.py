"""The rewrite loop: the one place where a proposal is checked and committed."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ..errors import PACKAGE, CheckError, InputError, NpuoptError, describe_failure
from ..irgraph import facts
from ..irgraph.edit import Editor, detach, propose
from ..irgraph.fingerprint import first_edited, seal
from ..irgraph.names import origin
from ..irgraph.query import Declined, inner_nodes, is_constant, readers, require, use_count
from ..irgraph.regions import Place, Proposal, Region, number_nodes, place_of
from ..irgraph.shapes import refresh
from ..irgraph.steps import mark_steps
from ..verify.measure import measure_shapes
from ..verify.metric import Finding, Verdict
from ..verify.probes import Trace
from ..verify.region import check_region
from .bounds import Bounds
from .ledger import Ledger
from .progress import Progress, silent
from .rule import Builder, Pass, Replacement, Rule
from .target import Target

# A node that is the result of this many rewrites, one of the other's result, shows a loop.
_LONGEST_LINEAGE = 200


class Stop(Exception):
    """Raised by an observer to end the rewriting before a commit."""


@dataclass
class Rewriter:
    """Applies rules to one graph."""

    graph: ir.Graph
    target: Target
    opset: int  # The opset that new nodes are written in.
    trace: Trace | None  # None turns the check off, for a test that judges the result itself.
    bounds: Bounds = field(default_factory=Bounds)
    progress: Progress = silent
    strict: bool = False  # Let a rule's exception through.
    # Shown each accepted proposal, with its old and new region, just before it is committed.
    observer: Callable[[Pass, Rule, Region, Region], None] | None = None
    # Declines a legalising rule's new nodes if they would be no nearer to legal than the old one.
    require_progress: Callable[[ir.Node, Sequence[ir.Node], Target], None] | None = None
    ledger: Ledger = field(default_factory=Ledger)

    def __post_init__(self) -> None:
        self._editor = Editor(self.graph)
        self._queue: list[tuple[Place, int, ir.Node]] = []
        self._queued: set[ir.Node] = set()
        self._tie_break = itertools.count()
        self._is_sealed = False
        self._foreign_rules: dict[str, None] = {}  # The user's rules that have been called.

    def run(self, passes: Sequence[Pass], step: str = "Rewriting") -> int:
        """Visit every node, and again whatever a rewrite touches. Returns how many were made."""
        pairs = [(owner, rule) for owner in passes for rule in owner.rules]
        by_operator: dict[str, list[tuple[Pass, Rule]]] = {}
        number_nodes(self.graph)
        mark_steps(self.graph)
        self._enqueue(self.graph)
        ports = self._ports()
        seal(self.graph, (*self.graph.inputs, *self.graph.initializers.values()))
        self._is_sealed = True
        total, commits = len(self.graph), 0
        while self._queue:
            place, _, node = heapq.heappop(self._queue)
            self._queued.discard(node)
            if node.graph is not self.graph:
                continue
            self._require_unedited([node] if self._foreign_rules else [])
            self.progress(step, place[0] / total)
            op_type = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
            if op_type not in by_operator:
                by_operator[op_type] = [
                    pair for pair in pairs if op_type in pair[1].op_types or not pair[1].op_types
                ]
            commits += self._visit(node, by_operator[op_type])
        self._require_unedited(self.graph, (*self.graph.inputs, *self.graph.initializers.values()))
        if ports != self._ports():
            raise self._edited_in_place("the model's inputs or outputs")
        self._is_sealed = False
        if not self._editor.is_sorted:
            self.graph.sort()
            self._editor.is_sorted = True
        return commits

    def _ports(self) -> list[str | None]:
        return [value.name for value in (*self.graph.inputs, *self.graph.outputs)]

    def _require_unedited(
        self, nodes: Iterable[ir.Node], values: Iterable[ir.Value] = (), rule: Rule | None = None
    ) -> None:
        if self._is_sealed and (name := first_edited(nodes, values)) is not None:
            raise self._edited_in_place(repr(name), rule)

    def _edited_in_place(self, what: str, rule: Rule | None = None) -> NpuoptError:
        suspects = " or ".join([rule.name] if rule else self._foreign_rules)
        if not suspects:
            return CheckError(f"A built-in rule changed {what} unchecked. Nothing was written.")
        return InputError(
            f"The rule {suspects} changed {what} in place, where no check can see it."
            " Have it build new nodes with `new`, and return their values."
        )

    def _enqueue(self, nodes: Iterable[ir.Node | None]) -> None:
        for node in nodes:
            if node is not None and node.graph is self.graph and node not in self._queued:
                self._queued.add(node)
                heapq.heappush(self._queue, (place_of(node), next(self._tie_break), node))

    def _visit(self, node: ir.Node, pairs: list[tuple[Pass, Rule]]) -> bool:
        refresh(node)
        measure_shapes(node)
        for value in node.outputs:
            self.bounds.require_size(value)
        broken: set[str] | None = None
        for owner, rule in pairs:
            if rule.mends:
                if broken is None:
                    broken = {found.constraint for found in self.target.violations(node)}
                if broken.isdisjoint(rule.mends):
                    continue
            if self.attempt(owner, rule, node):
                return True
        return False

    def attempt(self, owner: Pass, rule: Rule, node: ir.Node, *, needed: bool = False) -> bool:
        """Try one rule on one node. `needed` says that legality hangs on it."""
        if rule.name in facts.REJECTED[node]:
            return False
        new = Builder(self.opset, self.target, self.bounds.max_unroll)
        try:
            proposal = self._propose(rule, node, new)
            if proposal is not None:
                old_region, new_region = proposal.regions()
                self._require_unedited(old_region.nodes, old_region.inputs())
                if rule.mends and self.require_progress:
                    self.require_progress(node, proposal.nodes, self.target)
                elif not rule.mends and not needed:
                    self._require_no_harm(old_region, proposal)
                if self._judge(owner, rule, proposal, (old_region, new_region), needed):
                    self._commit(rule, proposal, new_region)
                    return True
        except Declined as reason:
            self.ledger.declined(owner, rule, node, str(reason))
        except Stop:
            detach(new.nodes)
            raise
        detach(new.nodes)
        return False

    def _propose(self, rule: Rule, node: ir.Node, new: Builder) -> Proposal | None:
        is_foreign = not rule.propose.__module__.startswith(PACKAGE)
        try:
            if is_foreign:
                self._foreign_rules[rule.name] = None
            result = rule.propose(node, new)
            if is_foreign:  # Its own node is the likeliest, and here the rule can still be named.
                self._require_unedited([node], rule=rule)
            return None if result is None else propose(node, _as_mapping(node, result), new)
        except (Declined, NpuoptError, MemoryError):
            raise
        except Exception as error:
            if self.strict:
                raise
            if is_foreign:
                where = f"The rule {rule.name} failed on the node {origin(node)!r}"
                raise InputError(f"{where}: {describe_failure(error)}. Fix it.") from None
            # The graph is untouched, so one faulty rule need not cost the user the whole run.
            facts.REJECTED[node] = {rule.name, *facts.REJECTED[node]}
            reason = f"it hit a fault in npuopt ({type(error).__name__}: {error})"
            self.ledger.notes.append(f"The rule {rule.name} left {origin(node)}: {reason}.")
            raise Declined(reason) from None

    def _require_no_harm(self, old: Region, proposal: Proposal) -> None:
        found = [v for node in proposal.nodes for v in self.target.violations(node, proposed=True)]
        if found:
            before = {v.constraint for node in old.nodes for v in self.target.violations(node)}
            for violation in found:
                require(violation.constraint in before, f"in the result, {violation.reason}")

    def _judge(
        self, owner: Pass, rule: Rule, proposal: Proposal, pair: tuple[Region, Region], needed: bool
    ) -> bool:
        node = proposal.root
        if self.trace is None:
            found, keep = Finding(Verdict.UNVERIFIED, detail="the check was off"), True
        else:
            found = check_region(*pair, self.trace)
            keep = found.verdict is Verdict.VERIFIED or (
                found.verdict is Verdict.UNVERIFIED
                and (needed or any(v.blocks for v in self.target.violations(node)))
            )
        if keep and self.observer is not None:
            self.observer(owner, rule, *pair)
        self.ledger.judged(owner, rule, node, found, keep)
        if keep:
            self.ledger.illustrate(owner, rule, node, *pair)
        else:
            facts.REJECTED[node] = {rule.name, *facts.REJECTED[node]}
            self.ledger.declined(owner, rule, node, f"{found.verdict.value}: {found.detail}")
        return keep

    def _commit(self, rule: Rule, proposal: Proposal, new: Region) -> None:
        count, recent = facts.LINEAGE[proposal.root]
        lineage = (count + 1, (*recent[-9:], rule.name))
        if count >= _LONGEST_LINEAGE:
            raise CheckError(
                f"The rules loop at the node {origin(proposal.root)!r}:"
                f" {', '.join(dict.fromkeys(lineage[1]))} keep rewriting what was just written."
                " Leave one out with --skip, or make it decline its own result."
            )
        fresh = {each for node in proposal.nodes for each in (node, *inner_nodes(node))}
        users = [u.node for old in proposal.replacements for u in old.uses() if u.node not in fresh]
        self._require_unedited(users)
        inputs = new.inputs()
        touched = [value for value in inputs if not is_constant(value)]
        touched += self._editor.commit(proposal)
        seal(
            [*proposal.nodes, *(n for n in users if n.graph is not None)],
            filter(is_constant, inputs),
        )
        for node in (*proposal.nodes, proposal.root):
            facts.LINEAGE[node] = lineage
        self._enqueue(proposal.nodes)
        self._enqueue(users)
        # A tensor that lost a reader may now be foldable, and one that gained one illegal.
        for value in touched:
            self._enqueue([value.producer(), *(readers(value) if use_count(value) <= 4 else ())])


def _as_mapping(node: ir.Node, result: Replacement) -> dict[ir.Value, ir.Value]:
    if isinstance(result, Mapping):
        return dict(result)
    values = [result] if isinstance(result, ir.Value) else list(result or ())
    if not all(isinstance(value, ir.Value | None) for value in values):
        raise TypeError("a rule returns values from the builder, or None")
    mapping = {old: new for old, new in zip(node.outputs, values) if new is not None}
    for old in node.outputs:
        require(old in mapping or not use_count(old), f"its output {old.name} is also read")
    return mapping
