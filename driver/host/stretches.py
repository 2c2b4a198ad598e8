"""Giving the NPU more than one stretch of a model, where refused nodes lie in its middle."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ...rewrite.target import Target
from .cut import Cutter
from .work import Work

# Each more part on the NPU costs two crossings and a file to load.
_LEAST_SHARE = 0.005


@dataclass(frozen=True)
class Stretch:
    """Nodes that run in one go, in order."""

    nodes: list[ir.Node]
    on_npu: bool


def stretches(
    nodes: Sequence[ir.Node],
    banned: Collection[ir.Node],
    last: Collection[ir.Node],
    work: Work,
    target: Target,
) -> list[Stretch]:
    """The host's `nodes`, with every stretch that is worth it cut out for the NPU."""
    done: list[Stretch] = []
    pending = [Stretch(list(nodes), on_npu=False)]
    while pending:  # Not by recursion: a long model may have hundreds of refused nodes.
        first = pending.pop()
        is_open = not first.on_npu and work.share(first.nodes) >= _LEAST_SHARE
        cut = Cutter(first.nodes, work, target).cut(banned, last) if is_open else None
        if cut and work.share(cut.npu) >= _LEAST_SHARE:
            pending += [Stretch(cut.post, False), Stretch(cut.npu, True), Stretch(cut.pre, False)]
        elif first.nodes:
            done.append(first)
    return done
