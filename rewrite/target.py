"""A chip as data: its operators, limits, compiler faults and preferences."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import onnx
import onnx_ir as ir

from ..errors import InputError, unknown_name
from .advice import advice_for
from .constraint import DEFINED, Constraint, Limit, Severity, Violation, name_of
from .cost import NO_COST_MODEL, CostModel
from .integers import Integers, ShortWeights

# The names under which a rule says that it mends a missing operator, or one left on the CPU.
OPERATOR = "operator"
CPU_OPERATOR = "cpu_operator"
_PREFERRED: set[str] = set()  # What any target prefers, by which a misspelt name is told.


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    """What one chip and its compiler accept, get wrong, and run slowly."""

    name: str
    description: str = ""
    toolchain: str = ""  # The name of a backend; empty if npuopt cannot compile for it.
    platform: str = ""  # The vendor's name for the chip. A derived target keeps it.
    precisions: tuple[str, ...] = ("fp32",)  # What --quantize takes. The first is the default.
    cores: int = 1  # How many can share one run of a model.
    min_opset: int = 11
    max_opset: int = 17
    operators: frozenset[str] | None = None  # None accepts every standard operator.
    cpu_operators: frozenset[str] = frozenset()  # Accepted, but not run on the NPU.
    # All that its runtime has on the CPU, by the compiler's names for layers. None is any layer.
    cpu_layers: frozenset[str] | None = None
    operator_source: str = ""
    limits: tuple[Limit, ...] = ()
    least_fp16: float = 2.0**-24  # The least number that its Log and Div take in FP16.
    # The optional passes that help here, each with the measurement that shows it.
    preferences: Mapping[str, str] = field(default_factory=dict)
    engine: CostModel = NO_COST_MODEL  # Tells those passes which form is faster.
    per_channel_scales: bool = True
    integers: Integers | None = None  # None leaves INT8 to the vendor's own calibration.
    # For each of `precisions` that shortens the weights alone.
    short_weights: Mapping[str, ShortWeights] = field(default_factory=dict)
    plain_names: bool = False  # Whether inner names must avoid most punctuation.
    numbers_copies: bool = False  # Whether its compiler calls its copies of a weight "w" "w_1".
    # Shown after a run in which the pass of that name rewrote something.
    remarks: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _PREFERRED.update(self.preferences)

    def supports(self, op_type: str) -> bool:
        """Whether the target takes this operator in some form."""
        return self.operators is None or op_type in self.operators or op_type in self.cpu_operators

    def runs_on_npu(self, op_type: str) -> bool:
        """Whether the target takes this operator, and not just on its CPU."""
        return self.supports(op_type) and op_type not in self.cpu_operators

    def has(self, name: Constraint | str) -> bool:
        """Whether the target has this limit."""
        return name_of(name) in self._by_name

    def limit(self, name: Constraint | str) -> int | None:
        """The number of a limit, or None if the target has no such limit."""
        found = self._by_name.get(name_of(name))
        return None if found is None else found.value

    def violations(self, node: ir.Node, *, proposed: bool = False) -> list[Violation]:
        """Every way in which the node does not suit this target.

        For a `proposed` node, which nothing reads yet, limits that look at readers are left out.
        """
        op_type = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        if not self.supports(op_type):
            reason = f"{self.name} has no {op_type}"
            return [Violation(OPERATOR, Severity.REFUSED, reason, advice_for(node))]
        limits = self._by_operator.get(op_type, self._by_operator[""])
        found = [
            violation
            for limit in limits
            if not (proposed and limit.constraint.reads_consumers)
            and (violation := limit.violation(node))
        ]
        if op_type in self.cpu_operators:
            found.append(Violation(CPU_OPERATOR, Severity.CPU, f"{op_type} has no NPU form"))
        return found

    def derive(
        self,
        name: str,
        *,
        add: Iterable[Limit] = (),
        without: Iterable[Constraint | str] = (),
        **fields: Any,
    ) -> Target:
        """Another target like this one. `without` names limits, operators or preferences."""
        added, dropped = tuple(add), frozenset(map(name_of, without))
        self._require_known(dropped)
        replaced = dropped | {limit.name for limit in added}
        changes: dict[str, Any] = {
            "limits": (*(limit for limit in self.limits if limit.name not in replaced), *added),
            "operators": None if self.operators is None else self.operators - dropped,
            "cpu_operators": self.cpu_operators - dropped,
            "preferences": {k: v for k, v in self.preferences.items() if k not in dropped},
        }
        return replace(self, name=name, **changes | fields)

    def _require_known(self, names: frozenset[str]) -> None:
        """A name that only other chips have drops nothing, but is no typing mistake."""
        known = {*DEFINED, *_PREFERRED, *self.cpu_operators, *(self.operators or ())}
        for name in sorted(name for name in names - known if not onnx.defs.has(name)):
            kind, listing = "limit, operator or preference", f"npuopt targets {self.name}"
            raise unknown_name(kind, name, sorted(known), listing)

    def with_limits(self, overrides: Mapping[str, int | None]) -> Target:
        """This target with some limits set to other numbers, or switched off by None."""
        limits = dict(self._by_name)
        for name, value in overrides.items():
            if name not in self._by_name:
                raise unknown_name("limit", name, self._by_name, f"npuopt targets {self.name}")
            if value is None:
                limits.pop(name, None)
            elif not limits[name].constraint.takes_value:
                raise InputError(f"The limit {name} has no number. Write {name}=off to drop it.")
            elif value < 1:
                raise InputError(f"The limit {name} must be at least 1, not {value}.")
            else:
                limits[name] = replace(limits[name], value=value, source="set with --limit")
        return replace(self, limits=tuple(limits.values()))

    @cached_property
    def _by_name(self) -> dict[str, Limit]:
        return {limit.name: limit for limit in self.limits}

    @cached_property
    def _by_operator(self) -> dict[str, list[Limit]]:
        op_types = {"", *(op for limit in self.limits for op in limit.constraint.op_types)}
        return {
            op: [x for x in self.limits if op in x.constraint.op_types or not x.constraint.op_types]
            for op in op_types
        }
