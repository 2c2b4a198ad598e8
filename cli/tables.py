"""What is known of targets and passes, as tables for the terminal and the docs."""

from __future__ import annotations

from collections.abc import Iterable

from ..rewrite.rule import Pass
from ..rewrite.target import Target
from ..targets import BUILT_IN

Table = tuple[list[str], list[list[str]]]


def targets(known: Iterable[Target]) -> Table:
    """One row for each target."""
    rows = [
        [
            each.name,
            each.description,
            " to ".join(map(str, dict.fromkeys((each.min_opset, each.max_opset)))),
            ", ".join(each.precisions),
        ]
        for each in known
    ]
    return ["target", "family", "opset", "precisions"], rows


def operators(target: Target) -> Table:
    """The operators that the target takes."""
    accepted = target.operators
    on_npu = "all" if accepted is None else " ".join(sorted(accepted - target.cpu_operators))
    rows = [
        ["on the NPU", on_npu],
        ["on the CPU", " ".join(sorted(target.cpu_operators))],
        ["source", target.operator_source],
    ]
    return ["operators", ""], [row for row in rows if row[1]]


def limits(target: Target) -> Table:
    """The target's limits and known faults, each with its source."""
    rows = [
        [x.name + ("" if x.value is None else f"={x.value}"), x.severity.value, x.summary, x.source]
        for x in target.limits
    ]
    return ["limit", "if broken", "rule", "source"], rows


def preferences(target: Target) -> Table:
    """The optional passes that the target switches on."""
    return ["preferred pass", "evidence"], [list(item) for item in target.preferences.items()]


def when_it_runs(each: Pass) -> str:
    """Such as "always", or "for rk3566, rk3588"."""
    if not each.optional:
        return "where the target needs it" if all(rule.mends for rule in each.rules) else "always"
    names = [target.name for target in BUILT_IN if each.name in target.preferences]
    return f"for {', '.join(names)}" if names else "on request"
