"""Choosing between forms of a computation by the target's model of time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import onnx_ir as ir

from ...irgraph.edit import detach
from ...irgraph.kinds import ARITHMETIC, UNARY
from ...irgraph.query import (
    NEARBY_READERS,
    Declined,
    operands,
    readers,
    require,
    subgraphs,
    use_count,
)
from ...irgraph.regions import ancestors, place_of
from ...rewrite.cost import Convolution
from ...rewrite.rule import Builder
from ...rewrite.target import Target
from ..following import Forms, carry

Results = Mapping[ir.Value, ir.Value]  # For each old tensor, the new one that replaces it.

NO_FASTER = "it would be no faster on this target"
CLEAR_GAIN = 0.03  # Of the time of what is replaced. Less is within the model's error.
# What a form may lose in one precision, as a part of what it gains in the other.
_INT8_LOSS, _FLOAT_LOSS = 0.1, 0.5
_WHOLE_LOSS = 0.025  # And as a part of the whole model's time.
_WHOLE_TIMES: WeakKeyDictionary[ir.Graph, dict[str, float]] = WeakKeyDictionary()
_MAY_BE_FUSED = UNARY | ARITHMETIC | {"Pow", "ReduceMean"}  # Parts of activations and norms.
_MOST_READERS = 12  # Of each result.


def precisions(target: Target) -> list[str]:
    """Those that a form has to suit: INT8, which people ship, and the chip's default."""
    return list(dict.fromkeys([*({"int8"} & set(target.precisions)), target.precisions[0]]))


def conv_time(conv: Convolution, target: Target) -> float:
    """A Conv's time in all those precisions, for ranking forms before any is built."""
    return sum(target.engine.conv(conv, precision) for precision in precisions(target))


def node_time(node: ir.Node, target: Target) -> float:
    """A node's time in all those precisions."""
    return sum(target.engine.node(node, precision) for precision in precisions(target))


def time_between(start: ir.Value, end: ir.Value, target: Target) -> float:
    """That of the nodes that compute `end` from `start`."""
    return sum(node_time(node, target) for node in ancestors([end], lambda value: value is start))


def faster(results: Results, new: Builder, than: Results | None = None) -> Results:
    """The results, if they clearly gain in one precision and hardly lose in the other.

    They are compared with what is in the graph, or with another replacement for it.
    """
    return fastest([results], new, than)


def fastest(
    candidates: Iterable[Results | None], new: Builder, than: Results | None = None
) -> Results:
    """The candidate that gains the most. Declines if none is `faster`."""
    best, most, rival = None, 0.0, _savings(than, new) if than else {}
    for results in filter(None, candidates):
        savings = _savings(results, new)
        gains = {x: savings[x].gain - (rival[x].gain if rival else 0) for x in savings}
        worst, largest = min(gains, key=gains.__getitem__), max(gains.values())
        is_clear = any(gains[x] > CLEAR_GAIN * savings[x].replaced for x in gains)
        is_tolerated = -gains[worst] <= (_INT8_LOSS if worst == "int8" else _FLOAT_LOSS) * largest
        is_best = is_clear and is_tolerated and sum(gains.values()) > most
        if is_best and not _slows_the_model(results, -gains[worst], worst, new.target):
            best, most = results, sum(gains.values())
    require(best, NO_FASTER)
    assert best is not None
    return best


def _slows_the_model(results: Results, loss: float, precision: str, target: Target) -> bool:
    """Whether losing so many microseconds would show in the time of the whole model."""
    graph = next(iter(results)).graph
    if loss <= 0 or not isinstance(graph, ir.Graph):
        return False
    totals = _WHOLE_TIMES.setdefault(graph, {})
    if precision not in totals:  # Once, as nothing may walk the graph for each rewrite.
        totals[precision] = target.engine.graph(graph, precision)
    return loss > _WHOLE_LOSS * totals[precision]


class _Saving(NamedTuple):
    """Microseconds, in one precision."""

    replaced: float
    gain: float


def _savings(results: Results, new: Builder) -> dict[str, _Saving]:
    results = {old: value for old, value in results.items() if _uses_in_graph(old)}
    built = ancestors(results.values(), lambda value: _is_in_graph(value.producer()))
    dying = _dying(results, built)
    engine, scratch = new.target.engine, Builder(new.opset, new.target)

    def saving(precision: str) -> _Saving:
        replaced = engine.nodes(dying, precision)
        gain = replaced + engine.nodes(later, precision)
        gain -= engine.nodes([*built, *scratch.nodes], precision)
        for old in (old for old in forms if old.is_graph_output()):
            gain += engine.output(old, precision) - engine.output(forms[old], precision)
        return _Saving(replaced, gain)

    try:
        # What a layer costs depends on what it reads, so the first readers count on both sides.
        forms, later = _with_readers(results, dying, scratch)
        return {precision: saving(precision) for precision in precisions(new.target)}
    finally:
        detach(scratch.nodes)


def _is_in_graph(node: ir.Node | None) -> bool:
    return node is None or node.graph is not None


def _uses_in_graph(value: ir.Value) -> bool:
    return value.is_graph_output() or any(map(_is_in_graph, readers(value)))


def _dying(results: Results, built: list[ir.Node]) -> list[ir.Node]:
    """The old nodes that nothing would read any more."""
    kept = {value for node in built for value in operands(node)} | set(results.values())
    dying: dict[ir.Node, None] = {}
    pending = {node for old in results if (node := old.producer()) is not None}

    def is_needed(value: ir.Value) -> bool:
        if value in kept or value in results:
            return value in kept
        others = [each for each in readers(value) if _is_in_graph(each) and each not in dying]
        return value.is_graph_output() or bool(others) or use_count(value) > NEARBY_READERS

    while pending:
        node = max(pending, key=place_of)
        pending.remove(node)
        if not any(map(is_needed, node.outputs)):
            dying[node] = None
            pending |= {source for value in operands(node) if (source := value.producer())}
    return list(dying)


def _with_readers(
    results: Results, dying: list[ir.Node], scratch: Builder
) -> tuple[dict[ir.Value, ir.Value], list[ir.Node]]:
    """Copy the results' readers onto the new tensors, and so on through element-wise nodes.

    Returns every tensor's new form, and the old nodes that were copied.
    """

    def copy(node: ir.Node, forms: Forms) -> Sequence[ir.Value] | None:
        if node in dying or subgraphs(node):
            return None
        try:
            outputs = scratch.like(
                node, {i: forms[x] for i, x in enumerate(node.inputs) if x and x in forms}
            )
        except Declined:
            return None
        for old, value in zip(node.outputs, outputs):
            value.shape = old.shape
        return [forms.get(old, value) for old, value in zip(node.outputs, outputs)]

    forms, first = dict(results), (node for old in results for node in readers(old))
    most = _MOST_READERS * len(results)
    return forms, carry(
        forms, copy, first, goes_past=lambda x: x.op_type in _MAY_BE_FUSED, most=most
    )
