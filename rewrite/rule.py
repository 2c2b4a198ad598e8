"""How a rule and a pass are written, by this project and by its users."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from types import ModuleType

import onnx_ir as ir

from ..irgraph.builder import GraphBuilder
from .constraint import Constraint, name_of
from .target import Target

# What stands for the node: its one output, each of its outputs, or any values of the graph.
Replacement = ir.Value | Sequence[ir.Value | None] | Mapping[ir.Value, ir.Value] | None
DEFAULT_MAX_UNROLL = 20_000


class Builder(GraphBuilder):
    """What a rule builds its replacement with. It also says which target that is for."""

    def __init__(self, opset: int, target: Target, max_unroll: int = DEFAULT_MAX_UNROLL) -> None:
        super().__init__(opset)
        self.target = target
        self.max_unroll = max_unroll  # The most nodes that one loop or recurrent layer may become.

    def breaks(self, node: ir.Node, *limits: Constraint | str) -> bool:
        """Whether the target has one of these limits, and the node breaks it."""
        names = set(map(name_of, limits))
        return any(found.constraint in names for found in self.target.violations(node))


@dataclass(frozen=True)
class Rule:
    """A function that proposes a replacement for a node."""

    name: str
    summary: str
    op_types: tuple[str, ...]  # Empty for every operator.
    mends: tuple[str, ...]
    propose: Callable[[ir.Node, Builder], Replacement]


def _summary(function: Callable[..., object]) -> str:
    return " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())


def rule(
    *op_types: str, mends: Constraint | str | Iterable[Constraint | str] = ()
) -> Callable[[Callable[[ir.Node, Builder], Replacement]], Rule]:
    """Make a rule of a function `(node, new)`, for nodes of these operators.

    With `mends`, it is tried only on a node that breaks that limit ("operator" for one
    that the target lacks). Without, it is tried everywhere, and its proposal is dropped if that
    would break a limit which the old nodes kept.
    """

    def define(function: Callable[[ir.Node, Builder], Replacement]) -> Rule:
        limits = tuple(map(name_of, [mends] if isinstance(mends, Constraint | str) else mends))
        return Rule(function.__name__, _summary(function), op_types, limits, function)

    return define


def rules_in(*modules: ModuleType) -> list[Rule]:
    """The rules that these files define, in the order in which they stand."""
    return [
        item
        for module in modules
        for item in vars(module).values()
        if isinstance(item, Rule) and item.propose.__module__ == module.__name__
    ]


class Stage(IntEnum):
    """When a pass joins in. From then on it runs with all the others, until nothing changes."""

    SIMPLIFY = 1  # Shapes become known, and plumbing goes.
    FUSE = 2  # Layers are merged while they are still whole.
    LEGALIZE = 3  # What the target refuses or gets wrong is replaced.
    SPEED = 4  # Legal layers are put in the form that runs best.
    FINISH = 5  # Workarounds for the layers that the speed passes have made.


@dataclass(frozen=True, eq=False)
class Pass:
    """Rules that are reported, skipped and tuned together."""

    name: str
    summary: str
    rules: Sequence[Rule]
    stage: Stage = Stage.FUSE
    optional: bool = False  # Runs only where the target prefers it, or the user asks for it.
    stays: bool = True  # False ends it with its stage, since it would undo later workarounds.


def preferring(evidence: Mapping[Pass, str]) -> dict[str, str]:
    """A target's `preferences`: optional passes, each with the measurement that shows it helps."""
    return {each.name: text for each, text in evidence.items()}
