"""The check of one proposal: the old and the new region must agree on every probe."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

import onnx_ir as ir

from ..irgraph.query import Array, require, static_shape
from ..irgraph.regions import Region
from ..irgraph.shapes import Provenance, source_of
from ..irgraph.steps import ROUNDING_MATTERS, rounding_matters
from .crop import NotLocal, crops, fit_to_crop
from .interpreter import Disturb, Fit, interpret
from .metric import HALF_TOLERANCE, REGION_TOLERANCE, Finding, Verdict
from .noise import jitter, resolutions
from .probe_sets import Probe, ProbeSet, ProbeShapes
from .probes import Trace, keep_excerpt
from .runtime import CannotRun, Data, NotImplementedHere, lacked_kernel
from .tally import Tally


def tolerance_for(nodes: Sequence[ir.Node], usual: float) -> float:
    """Nodes that compute in 16 bits are only that exact themselves."""
    kinds = {value.dtype for node in nodes for value in node.outputs}
    if ir.DataType.BFLOAT16 in kinds:
        return 8 * HALF_TOLERANCE
    return HALF_TOLERANCE if ir.DataType.FLOAT16 in kinds else usual


class _Comparer:
    """Both regions, run on probes of one size."""

    def __init__(self, old: Region, new: Region, has_inputs: bool, fit: Fit | None = None) -> None:
        self._old, self._new, self._fit = old, new, fit

        def may_be_blank(index: int, data: Array) -> bool:
            return not has_inputs or 0 in (static_shape(old.outputs[index]) or ())

        names = [str(value.name) for value in old.outputs]
        tolerance = tolerance_for(old.nodes, REGION_TOLERANCE)
        self.tally = Tally(
            names,
            tolerance,
            may_be_blank=may_be_blank,
            every_element=True,
            resolutions=resolutions(old.nodes, old.outputs),
        )

    def _run(self, region: Region, feeds: Probe, disturb: Disturb | None = None) -> list[Data]:
        return interpret(region.nodes, feeds, region.outputs, disturb=disturb, fit=self._fit)

    def add(self, feeds: Probe, watch: Disturb | None = None) -> None:
        """Run one probe. `watch` sees each tensor of the new region."""

        def rerun(seed: int) -> list[Data] | None:
            with suppress(CannotRun):
                return self._run(self._old, feeds, jitter(seed, in_region=True))
            return None

        try:
            expected = self._run(self._old, feeds)
        except CannotRun as error:
            return self.tally.skip(f"the old nodes do not run: {error}")
        try:
            self.tally.add(expected, self._run(self._new, feeds, watch), rerun)
        except NotImplementedHere as error:
            self.tally.skip(f"the new nodes do not run: {error}")
        except CannotRun as error:
            self.tally.fail(f"the new nodes fail: {error}")

    def run(self, probes: ProbeSet, shapes: ProbeShapes, more: Iterable[Probe] = ()) -> Tally:
        """Run the probes until one refutes, and then `more` while none has shown anything."""
        for feeds in probes.usual(shapes):
            self.add(feeds)
            if not self.tally.finding.agrees:
                return self.tally
        if (feeds_of_user := probes.users(shapes)) is not None:
            inexact = set(self.tally.inexact)  # Its numbers need not be whole, as those are.
            self.add(feeds_of_user, keep_excerpt)
            self.tally.inexact = inexact
        if self.tally.finding.verdict is Verdict.UNVERIFIED:
            for feeds in more:
                self.add(feeds)
                if not self.tally.finding.agrees:
                    break
        return self.tally


def check_region(old: Region, new: Region, trace: Trace) -> Finding:
    """Run both regions on the same probes, and judge them. Declines what must not be kept."""
    inputs = [v for v in dict.fromkeys(old.inputs() + new.inputs()) if v.const_value is None]
    nodes, exact = [*old.nodes, *new.nodes], _wanted_to_the_bit(old)
    probes = ProbeSet(inputs, nodes, trace, bool(exact))
    tally = _on_a_crop(old, new, probes) if probes.may_be_cropped else None
    tally = tally or _Comparer(old, new, bool(inputs)).run(
        probes, probes.shapes, probes.last_resorts()
    )
    if tally.finding.verdict is Verdict.VERIFIED:
        require(exact.isdisjoint(tally.inexact), ROUNDING_MATTERS)
        _require_runnable(old, new)
    return tally.finding


def _on_a_crop(old: Region, new: Region, probes: ProbeSet) -> Tally | None:
    """A crop can only verify. Whatever else it seems to show is tried again at full size."""
    for shapes in crops(probes.shapes, [*old.nodes, *new.nodes]):
        with suppress(NotLocal):
            tally = _Comparer(old, new, True, fit_to_crop).run(probes, shapes)
            is_shaped = all(
                static_shape(before) == static_shape(after) is not None
                for before, after in zip(old.outputs, new.outputs)
            )
            return tally if is_shaped and tally.finding.verdict is Verdict.VERIFIED else None
    return None


def _wanted_to_the_bit(old: Region) -> set[int]:
    """The outputs whose last digit matters. Other float types than float32 round as they move."""
    return {
        index
        for index, value in enumerate(old.outputs)
        if value.dtype is ir.DataType.FLOAT and rounding_matters(value)
        if tolerance_for(old.nodes, 0) == 0
    }


def _require_runnable(old: Region, new: Region) -> None:
    """A model that onnxruntime ran must not become one that it cannot load."""
    if not any(map(lacked_kernel, old.nodes)):
        for node in filter(lacked_kernel, new.nodes):
            is_folded = source_of(node.outputs[0]) is Provenance.CONSTANTS
            require(is_folded, f"onnxruntime has no {node.op_type} for its types")
