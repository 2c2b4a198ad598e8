"""A constraint asks one question of a node; a limit binds it to a number and a source."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial, update_wrapper
from typing import NamedTuple

import onnx_ir as ir

from ..irgraph.query import Declined

DEFINED: set[str] = set()  # The name of every constraint, by which a misspelt one is told.
WRONG = "no message, and a wrong result"  # The worst thing that a fault shows.


class Severity(str, Enum):
    """What happens to a node that breaks a limit."""

    REFUSED = "refused"  # The toolchain or the chip does not take it.
    FAULT = "fault"  # The compiler crashes on it, or computes something else.
    CPU = "cpu"  # It works, but runs on the chip's CPU. Only a warning.
    BOARD = "board"  # A simulator passes it, but it is said to fail on a board. Only a warning.


@dataclass(frozen=True)
class Violation:
    """One way in which one node does not suit a target."""

    constraint: str
    severity: Severity
    reason: str
    advice: str = ""

    @property
    def blocks(self) -> bool:
        """Whether the model is illegal because of it."""
        return self.severity not in (Severity.CPU, Severity.BOARD)


@dataclass(frozen=True)
class Constraint:
    """A question about a node. The function's docstring is the rule as users read it."""

    name: str
    op_types: tuple[str, ...]  # Empty for every operator.
    summary: str
    test: Callable[..., str | None]
    takes_value: bool
    advice: str
    reads_consumers: bool

    def at(
        self, value: int | None = None, *, source: str, severity: Severity = Severity.REFUSED
    ) -> Limit:
        """This constraint for a target. `source` is a document, a measurement, or "assumed"."""
        if self.takes_value != (value is not None):
            raise TypeError(f"{self.name} takes {'a' if self.takes_value else 'no'} number")
        return Limit(self, value, source, severity)

    def given(self, *op_types: str, **facts: object) -> Constraint:
        """The same question for one compiler: of these operators, with its facts as keywords."""
        test = update_wrapper(partial(self.test, **facts), self.test)
        summary = self.summary
        for name, fact in facts.items():
            if isinstance(fact, tuple):
                summary = summary.replace(f"{{{name}}}", ", ".join(map(str, fact)) or "none")
        return replace(self, op_types=op_types or self.op_types, summary=summary, test=test)


def name_of(limit: Constraint | str) -> str:
    """Built-in code refers to a constraint as an object, and users may give its name."""
    return limit if isinstance(limit, str) else limit.name


@dataclass(frozen=True)
class Limit:
    """A constraint as one target has it."""

    constraint: Constraint
    value: int | None
    source: str
    severity: Severity
    shows: str = ""  # What the compiler prints or does when it is broken, in Markdown.
    seen_in: str = ""  # The kind of model that breaks it.

    @property
    def name(self) -> str:
        """What `--limit` and a rule's `mends` call it."""
        return self.constraint.name

    @property
    def summary(self) -> str:
        """The rule, with its number filled in."""
        return self.constraint.summary.replace("{limit}", str(self.value))

    def violation(self, node: ir.Node) -> Violation | None:
        """How the node breaks this limit. None if it does not, or if that cannot be told."""
        constraint = self.constraint
        try:
            found = constraint.test(node, *[self.value] * constraint.takes_value)
        except Declined:
            return None  # A shape or a setting is computed, which is a violation of its own.
        if found is None:
            return None
        reason = f"{found}. {self.summary.removesuffix('.')}"
        if (
            self.severity is Severity.BOARD
        ):  # Nothing here can show it, so the user gets the source.
            reason += f" ({self.source})"
        return Violation(self.name, self.severity, reason, constraint.advice)


@dataclass(frozen=True)
class Measured:
    """A release of a vendor's compiler, on which faults were seen."""

    release: str

    @property
    def source(self) -> str:
        """What its limits cite."""
        return f"measured with {self.release}"

    def fault(
        self, constraint: Constraint, value: int | None = None, *, shows: str, seen_in: str = ""
    ) -> Limit:
        """One row of the page of vendors' errors, which makes a node that breaks it illegal."""
        limit = constraint.at(value, source=self.source, severity=Severity.FAULT)
        return replace(limit, shows=shows, seen_in=seen_in)


class KnownError(NamedTuple):
    """A row of that page with no limit of its own, such as a missing operator."""

    shows: str
    cause: str
    workaround: str


def constraint(
    *op_types: str, advice: str = "", reads_consumers: bool = False
) -> Callable[[Callable[..., str | None]], Constraint]:
    """Make a constraint of a function `(node)` or `(node, limit)` that says what is wrong.

    `advice` tells the user what to do if no rule mends it. Set `reads_consumers` if the answer
    depends on what reads the node's outputs, so that it cannot be asked of a mere proposal.
    """

    def define(test: Callable[..., str | None]) -> Constraint:
        summary = " ".join((inspect.getdoc(test) or test.__name__).split("\n\n")[0].split())
        DEFINED.add(test.__name__)
        parameters = inspect.signature(test).parameters.values()
        takes_value = sum(each.kind is not each.KEYWORD_ONLY for each in parameters) > 1
        return Constraint(
            test.__name__, op_types, summary, test, takes_value, advice, reads_consumers
        )

    return define
