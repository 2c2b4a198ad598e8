"""Targets with no limits, whose models of time make the speed rules choose in a known way."""

from dataclasses import dataclass, replace

from npuopt import Target, get_target
from npuopt.irgraph import facts
from npuopt.targets.rockchip.cost.nodes import RockchipCost

# Few lanes, and every map goes through memory.
NARROW = Target(name="narrow", precisions=("fp16", "int8"), engine=get_target("rk3588").engine)
# Many lanes and slow activations, and maps stay on the chip.
WIDE = Target(name="wide", precisions=("fp32", "int8"), engine=get_target("bm1684").engine)


def with_engine(target, **changes):
    return replace(target, engine=replace(target.engine, **changes))


@dataclass(frozen=True, kw_only=True)
class _Eager(RockchipCost):
    def _node(self, node, precision):
        return float(node.graph is not None and node not in facts.LINEAGE)

    def _output(self, value, precision):
        return 0


# Only the model's own nodes take time, so a rule fires once on the tiny maps of a test.
EAGER = replace(NARROW, engine=_Eager(**vars(NARROW.engine)))
# Nothing takes time, so nothing can be faster.
RELUCTANT = with_engine(NARROW, pace=0)
