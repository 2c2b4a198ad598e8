"""From a target's name and the options to the target and the passes of one run."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..errors import InputError, unknown_name
from ..passes import opset
from ..passes.api import Pass
from ..passes.catalog import PASSES
from ..passes.simplify import NARROW_FLOAT64
from ..targets import Target, get_target
from .options import BOUND_NAMES, Options
from .plugins import load_extensions

SIMPLIFIER = "onnx-simplifier"


@dataclass(frozen=True)
class Plan:
    """What one run will do."""

    target: Target
    passes: tuple[Pass, ...]
    converts_opset: bool = True


def _key(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def make_plan(target: str | Target, options: Options) -> Plan:
    """Resolve every name that the user gave, or say which is wrong."""
    extensions = load_extensions(options.plugins, options.rules)
    limits = {name: value for name, value in options.limits.items() if name not in BOUND_NAMES}
    chosen = get_target(target, extensions.targets).with_limits(limits)

    known = (*extensions.passes, *PASSES)
    pass_names = [_key(each.name) for each in known]
    rule_names = [_key(rule.name) for each in known for rule in each.rules]
    skip, enable = {_key(name) for name in options.skip}, {_key(name) for name in options.enable}
    for name in sorted(skip - {SIMPLIFIER, *pass_names, *rule_names} | enable - set(pass_names)):
        raise unknown_name("pass", name, pass_names, "npuopt passes")
    for name in sorted(skip & enable):
        raise InputError(f"The pass {name} is both skipped and enabled. Choose one.")
    enable |= {NARROW_FLOAT64.name} if options.float32 else set()
    passes = tuple(
        replace(each, rules=[rule for rule in each.rules if _key(rule.name) not in skip])
        for each in known
        if _key(each.name) not in skip
        and each is not opset.PASS
        and (not each.optional or each.name in chosen.preferences or _key(each.name) in enable)
    )
    return Plan(chosen, passes, converts_opset=opset.PASS.name not in skip)
