"""Running whole models, and comparing one with another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from ..irgraph.names import origin
from ..irgraph.query import Array, is_random
from .interpreter import Disturb, interpret
from .metric import MODEL_TOLERANCE, difference, has_numbers
from .noise import jitter
from .region import Finding, Verdict, tolerance_for
from .runtime import CannotRun, Data, open_session, run_session

Results = dict[str, Data]


class Runnable:
    """A whole model: run from its file in onnxruntime if that works, and else node by node."""

    def __init__(
        self,
        load: Callable[[], ir.Model],
        file: Path | onnx.ModelProto | None = None,
        bound: Mapping[str, Array] | None = None,
    ) -> None:
        """`bound` holds inputs that the file still has but the loaded model has as constants."""
        self._load, self._file, self._bound = load, file, dict(bound or {})
        self._session: Any = None
        self.stood_in: set[ir.Node] = set()
        self.refusal = ""  # Why onnxruntime did not run the file as it is.

    @cached_property
    def model(self) -> ir.Model:
        """The model in the IR, loaded when first needed."""
        return self._load()

    def run(self, sample: Mapping[str, Data]) -> Results:
        """Every output by name. Raises CannotRun."""
        if self._file is not None:
            try:
                return self._run_file(sample)
            except CannotRun as error:
                self.refusal = str(error)
        results = self.interpret(sample)
        self._file = self._session = None
        return results

    def _run_file(self, sample: Mapping[str, Data]) -> Results:
        if self._session is None:
            file = self._file
            try:
                source = (
                    file.SerializeToString() if isinstance(file, onnx.ModelProto) else str(file)
                )
            except Exception as error:  # Protobuf's own error, past 2 GB.
                raise CannotRun(str(error)) from None
            self._session = open_session(source, threads=0)
        results = run_session(self._session, {**self._bound, **sample})
        return dict(zip((output.name for output in self._session.get_outputs()), results))

    def interpret(self, sample: Mapping[str, Data], disturb: Disturb | None = None) -> Results:
        """Every output by name, computed node by node with `disturb` applied to each tensor."""
        graph = self.model.graph
        feeds = {value: sample[str(value.name)] for value in graph.inputs}
        results = interpret(graph, feeds, graph.outputs, disturb=disturb, stood_in=self.stood_in)
        return dict(zip((str(value.name) for value in graph.outputs), results))

    def close(self) -> None:
        """Give back the memory of the session and the weights. A later run opens them again."""
        self._session = None
        self.__dict__.pop("model", None)


def draws_unseeded(graph: ir.Graph) -> bool:
    """Whether two fresh runs of the graph give different results."""
    return any(is_random(node) and "seed" not in node.attributes for node in graph)


def check_model(
    original: Runnable,
    result: Runnable,
    samples: Sequence[Mapping[str, Data]],
    expected: Sequence[Results],
    tolerance: float = MODEL_TOLERANCE,
) -> Finding:
    """Compare `result` with the `expected` outputs that `original` gave for the samples."""
    worst = Finding(Verdict.UNVERIFIED, 0.0, tolerance, "the original gives only NaN")
    for sample, want in zip(samples, expected):

        def rerun(seed: int, sample: Any = sample, want: Results = want) -> list[Data] | None:
            try:
                disturbed = original.interpret(sample, jitter(seed))
            except CannotRun:
                return None
            return [disturbed[name] for name in want]

        try:
            got = result.interpret(sample) if original.stood_in else result.run(sample)
        except CannotRun as error:
            return Finding(Verdict.REFUTED, float("inf"), tolerance, f"it does not run: {error}")
        outputs = list(want.values()), [got[name] for name in want]
        found = Finding.of(difference(*outputs, list(want), tolerance, rerun))
        if found.verdict is Verdict.REFUTED:
            return found
        if has_numbers(outputs[0]) and (
            worst.verdict is Verdict.UNVERIFIED or found.error > worst.error
        ):
            worst = found
    unknown = [node for node in original.stood_in if not is_random(node)]
    if unknown and worst.verdict is Verdict.VERIFIED:
        names = ", ".join(sorted({f"{origin(node)} ({node.op_type})" for node in unknown})[:3])
        detail = f"onnxruntime cannot run {names}; with a stand-in there, the results agree"
        return Finding(Verdict.UNVERIFIED, worst.error, worst.tolerance, detail)
    return worst


def model_tolerance(graph: ir.Graph) -> float:
    """The tolerance for the outputs of a whole model."""
    return tolerance_for(list(graph), MODEL_TOLERANCE)
