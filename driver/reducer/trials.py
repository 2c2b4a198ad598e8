"""Asking the real compiler and its simulator whether a case fails, and how."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from ...codegen import Compiler, Request
from ...codegen.request import INTEGERS
from ...irgraph.store import to_proto
from ...verify import Runnable
from ...verify.agreement import NOT_CHECKED
from ...verify.runtime import CannotRun
from ..budget import Budget
from ..steps.agreement import LEAST_COSINE, disagreement, judge
from .cases import Case

WRONG_RESULT = "simulate: wrong result"
_OUT_OF_TIME = "compile: out of time"


@dataclass(frozen=True)
class Outcome:
    """One build of a case. It failed if there is a signature."""

    case: Case
    proto: onnx.ModelProto
    request: Request
    log: Path
    seconds: float
    signature: str | None = None
    cause: str = ""  # How it failed, or else why its results were not checked.


class Trials:
    """Builds cases with one warm compiler, within a budget."""

    def __init__(
        self,
        compiler: Compiler,
        budget: Budget,
        precision: str,
        min_cosine: float | None,
        timeout: float,
    ) -> None:
        self._compiler, self._budget = compiler, budget
        self._precision, self._timeout = precision, timeout
        self._min_cosine = LEAST_COSINE if min_cosine is None else min_cosine
        self.count = 0

    def run(self, case: Case, *, simulate: bool, reserve: float = 0) -> Outcome:
        """Raises OutOfTime, leaving `reserve` seconds of the budget, rather than guess."""
        start, proto = self._budget.spent, to_proto(case.model)
        limit = min(self._timeout, self._budget.left(reserve))
        calibration = [case.sample] if self._precision in INTEGERS else []
        request = Request(self._precision, calibration, timeout=limit, simulation_timeout=limit)
        reference, unchecked = Runnable(lambda: case.model, proto), ""
        if simulate:
            try:
                expected = [reference.run(case.sample)]
                if reference.stood_in:
                    raise CannotRun("it has custom or random operators")
                request = replace(request, feeds=[case.sample], expected=expected)
            except CannotRun as error:
                unchecked = f"onnxruntime gives no result to compare with: {error}"
        self.count += 1
        build = self._compiler.build(proto, request=request)
        if limit < self._timeout and (build.signature == _OUT_OF_TIME or build.not_simulated):
            self._budget.left(reserve)
        signature, cause = build.signature, build.cause or build.not_simulated or unchecked
        if build.outputs:
            names = list(request.expected[0])
            checks = judge(build, request, reference, names, {}, self._min_cosine)
            cause = next((x.detail for x in checks if x.verdict == NOT_CHECKED), "")
            if wrong := disagreement(checks):
                signature, cause = WRONG_RESULT, wrong
        seconds = self._budget.spent - start
        return Outcome(case, proto, request, build.log, seconds, signature, cause)
