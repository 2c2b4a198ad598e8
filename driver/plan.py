"""From a target's name and the options to the target and the passes of one run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from ..codegen import Backend
from ..errors import InputError, unknown_name
from ..passes import opset
from ..passes.catalog import PASSES
from ..passes.simplify import NARROW_FLOAT64
from ..rewrite.constraint import DEFINED
from ..rewrite.rule import Pass
from ..rewrite.target import CPU_OPERATOR, OPERATOR, Target
from ..targets import get_backend, get_target
from ..tasks import UserTask
from .options import RewriteOptions
from .plugins import load_extensions
from .reading import BOUND_NAMES

SIMPLIFIER = "onnx-simplifier"


@dataclass(frozen=True)
class Plan:
    """What one run will do."""

    target: Target
    passes: tuple[Pass, ...]
    converts_opset: bool = True
    backends: tuple[Backend, ...] = ()  # Those that plugins brought.
    tasks: tuple[UserTask, ...] = ()  # Likewise.
    only_int8: bool = False  # The model will be quantised, so its time in float does not count.

    @cached_property
    def timed_target(self) -> Target:
        """The target with just the precisions that the rules must choose their forms for."""
        return replace(self.target, precisions=("int8",)) if self.only_int8 else self.target

    @property
    def backend(self) -> Backend:
        """The target's toolchain. Raises InputError if it has none."""
        return get_backend(self.target.toolchain, self.backends)


def spelled(name: str) -> str:
    """A pass's or a rule's name, however it was typed."""
    return name.strip().lower().replace("_", "-")


def make_plan(target: str | Target, options: RewriteOptions) -> Plan:
    """Resolve every name that the user gave, or say which is wrong."""
    extensions = load_extensions(options.plugins, options.rules)
    limits = {name: value for name, value in options.limits.items() if name not in BOUND_NAMES}
    chosen = get_target(target, extensions.targets).with_limits(limits)

    known = (*extensions.passes, *PASSES)
    pass_names = [spelled(each.name) for each in known]
    rule_names = [spelled(rule.name) for each in known for rule in each.rules]
    skip, enable = (
        {spelled(name) for name in options.skip},
        {spelled(name) for name in options.enable},
    )
    for name in sorted(skip - {SIMPLIFIER, *pass_names, *rule_names} | enable - set(pass_names)):
        raise unknown_name("pass", name, pass_names, "npuopt passes")
    for name in sorted(skip & enable):
        raise InputError(f"The pass {name} is both skipped and enabled. Choose one.")
    preferred = set(map(spelled, chosen.preferences))
    for name in sorted(preferred - set(pass_names)):
        raise unknown_name(f"pass, for {chosen.name} to prefer, called", name, pass_names)
    mendable = {*DEFINED, OPERATOR, CPU_OPERATOR}
    for rule in (rule for each in extensions.passes for rule in each.rules):
        for name in sorted(set(rule.mends) - mendable):
            raise unknown_name(f"limit, for {rule.name} to fix, called", name, sorted(mendable))
    enable |= {NARROW_FLOAT64.name} if options.float32 else set()
    passes = tuple(
        replace(each, rules=[rule for rule in each.rules if spelled(rule.name) not in skip])
        for each in known
        if spelled(each.name) not in skip
        and each is not opset.PASS
        and (not each.optional or spelled(each.name) in preferred | enable)
    )
    return Plan(
        chosen,
        passes,
        opset.PASS.name not in skip,
        tuple(extensions.backends),
        tuple(extensions.tasks),
    )
