"""Runs the ONNX standard's operator tests through npuopt.

    python bench/operator_tests.py [-t rk1808] [--every 10] [--only attention] [--list]

Each test keeps its first input, and its other inputs become constants. A test counts if that input
is float32 and onnxruntime passes the test as it is. The result is judged here, apart from npuopt's
own check: by onnx's checker, and by the test's own expected outputs and tolerances.
"""

from __future__ import annotations

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

import npuopt

LEAST_LEGAL_SHARE = 0.55


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feed: dict[str, np.ndarray]
    expected: list[Any]
    rtol: float
    atol: float

    def passes(self, model: onnx.ModelProto) -> bool:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        try:
            session = ort.InferenceSession(model.SerializeToString(), options)
            outputs = session.run(None, self.feed)
        except Exception:  # onnxruntime's exceptions share no narrower base.
            return False
        return self._match(outputs, self.expected)

    def _match(self, got: Any, want: Any) -> bool:
        if isinstance(want, list):
            return len(got) == len(want) and all(map(self._match, got, want))
        got, want = np.asarray(got), np.asarray(want)
        if got.shape != want.shape or got.dtype != want.dtype:
            return False
        if want.dtype.kind != "f":
            return np.array_equal(got, want)
        return np.allclose(got, want, self.rtol, self.atol, equal_nan=True)


def _as_array(data: Any) -> Any:
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data


def cases(only: str, every: int) -> Iterator[Case]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = sorted(collect_testcases(), key=lambda test: test.name)
    for test in [test for test in tests if only in test.name][::every]:
        inputs, expected = ([_as_array(item) for item in part] for part in test.data_sets[0])
        if not inputs or not all(isinstance(item, np.ndarray) for item in inputs):
            continue
        if inputs[0].dtype != np.float32:
            continue
        model = onnx.ModelProto()
        model.CopyFrom(test.model)
        graph = model.graph
        for info, data in zip(graph.input[1:], inputs[1:]):
            graph.initializer.append(onnx.numpy_helper.from_array(data, info.name))
        del graph.input[1:]
        model.ir_version = max(model.ir_version, 4)  # Before 4, weights must be inputs too.
        feed = {graph.input[0].name: inputs[0]}
        case = Case(test.name, model, feed, expected, test.rtol, test.atol)
        if case.passes(model):
            yield case


def judge(case: Case, target: str, keep: Path | None = None) -> tuple[str, str]:
    """The outcome (legal, illegal, wrong or raised), and why."""
    shapes = {name: data.shape for name, data in case.feed.items()}
    try:
        result = npuopt.optimize(case.model, target=target, input_shapes=shapes)
    except Exception as error:
        return "raised", repr(error)
    try:
        onnx.checker.check_model(result.model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return "wrong", f"it is not valid: {error}"
    if not case.passes(result.model):
        return "wrong", "it no longer gives the expected outputs"
    if result.report.legal:
        if keep:
            onnx.save(result.model, keep / f"{case.name}.onnx")
            np.savez(keep / f"{case.name}.npz", *case.feed.values(), *case.expected)
        return "legal", ""
    return "illegal", "; ".join(sorted({problem.reason for problem in result.report.blockers}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-t", "--target", default="rk1808")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run one test in N")
    parser.add_argument("--only", default="", metavar="TEXT", help="tests with TEXT in their name")
    parser.add_argument("--list", action="store_true", help="also name those that stay illegal")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="save the legal results here")
    args = parser.parse_args()
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)

    counts: Counter[str] = Counter()
    for case in cases(args.only, args.every):
        outcome, why = judge(case, args.target, args.keep)
        counts[outcome] += 1
        if outcome in ("wrong", "raised") or (args.list and outcome == "illegal"):
            print(f"{outcome} {case.name}: {' '.join(why.split())[:300]}", flush=True)
    share = counts["legal"] / max(1, counts.total())
    print(
        f"{counts.total()} tests of onnx {onnx.__version__} for {args.target}:"
        f" {counts['legal']} legal ({share:.1%}), {counts['illegal']} equivalent but illegal,"
        f" {counts['wrong']} wrong, {counts['raised']} raised"
    )
    return int(bool(counts["wrong"] or counts["raised"] or share < LEAST_LEGAL_SHARE))


if __name__ == "__main__":
    sys.exit(main())
