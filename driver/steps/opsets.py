"""Settling the one opset that the saved model has, and bringing every node to it."""

from __future__ import annotations

import onnx_ir as ir

from ...errors import CheckError
from ...irgraph import facts
from ...irgraph.edit import detach
from ...irgraph.names import origin
from ...irgraph.query import Declined
from ...irgraph.regions import number_nodes
from ...irgraph.schemas import opset_of
from ...irgraph.store import ir_version_for
from ...passes.opset import PASS
from ...passes.opset.respell import is_spelled_alike, respell
from ...rewrite.loop import Rewriter
from ...rewrite.rule import Builder


def _obstacles(rewriter: Rewriter, opset: int) -> dict[ir.Node, str]:
    """The nodes that cannot be written at `opset`, each with the reason. Changes nothing."""
    found = {}
    for node in rewriter.graph:
        if not is_spelled_alike(node, opset):
            new = Builder(opset, rewriter.target)
            try:
                respell.propose(node, new)
            except Declined as reason:
                found[node] = str(reason)
            detach(new.nodes)
    return found


def _convert(rewriter: Rewriter, opset: int) -> dict[ir.Node, str]:
    """Rewrite every node for `opset`, up to the first whose rewrite the check refutes."""
    rewriter.opset = opset
    number_nodes(rewriter.graph)
    nodes = list(rewriter.graph)
    for index, node in enumerate(nodes):
        rewriter.progress(f"Writing opset {opset}", index / len(nodes))
        if node.graph is not None and not is_spelled_alike(node, opset):
            facts.REJECTED[node] = facts.REJECTED[node] - {respell.name}
            if not rewriter.attempt(PASS, respell, node, needed=True):
                return {
                    node: rewriter.ledger.reasons(node).get(respell.name, "it has no such form")
                }
    return {}


def settle_opset(model: ir.Model, rewriter: Rewriter, wanted: int) -> dict[ir.Node, str]:
    """Bring the model to `wanted`, or else to the lowest opset above it that holds every node.

    Returns the nodes that hold it away from `wanted`, each with the reason.
    """
    original = model.opset_imports.get("", wanted)
    stubborn: dict[ir.Node, str] = {}
    newest = max([wanted, original, *(opset_of(n) for n in model.graph if not n.domain)])
    for opset in (*range(wanted, newest + 1), *range(wanted - 1, original - 1, -1)):
        obstacles = _obstacles(rewriter, opset) or _convert(rewriter, opset)
        if not obstacles:
            label(model, opset)
            return stubborn
        stubborn = stubborn or obstacles
    node, reason = next(iter(stubborn.items()))
    raise CheckError(
        f"No opset holds all of the rewritten nodes: {origin(node)!r} cannot move, since {reason}."
        " Export the model at opset 11 to 17."
    )


def label(model: ir.Model, opset: int) -> None:
    """Say that the model and its nodes, which are all spelled alike there, have this opset."""
    domains = {node.domain for node in model.graph.all_nodes()}
    for domain in set(model.opset_imports) - domains:
        del model.opset_imports[domain]
    model.opset_imports[""] = opset
    model.ir_version = ir_version_for(opset)
    for node in model.graph.all_nodes():
        node.version = model.opset_imports[node.domain]
