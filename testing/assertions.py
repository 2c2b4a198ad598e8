"""What a test of a rule asserts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import onnx

from ..frontend.source import Source
from ..irgraph.query import Array, is_random
from ..rewrite.rule import Rule
from ..verify.models import Runnable, draws_unseeded
from .harness import Applied, apply
from .plain import Runner, Sample, assert_equal_results, in_onnxruntime, made_up


def op_types(model: onnx.ModelProto) -> list[str]:
    """The model's operators, in order."""
    return [node.op_type for node in model.graph.node]


def assert_same_interface(before: onnx.ModelProto, after: onnx.ModelProto) -> None:
    """Inputs and outputs have the same names, order and types, and the metadata is kept."""

    def interface(model: onnx.ModelProto) -> object:
        graph = model.graph
        weights = {tensor.name for tensor in graph.initializer}
        return (
            [(v.name, v.type.tensor_type.elem_type) for v in graph.input if v.name not in weights],
            [(v.name, v.type.tensor_type.elem_type) for v in graph.output],
            {entry.key: entry.value for entry in model.metadata_props},
        )

    if interface(before) != interface(after):
        raise AssertionError(
            f"The interface changed from {interface(before)} to {interface(after)}"
        )


def assert_same_outputs(
    before: onnx.ModelProto,
    after: onnx.ModelProto,
    samples: Sequence[Mapping[str, Array]] | None = None,
) -> None:
    """`after` is valid, and both models give the same outputs in onnxruntime.

    Without `samples`, float inputs are tried small, ordinary and large.
    """
    onnx.checker.check_model(after, full_check=_passes_full_check(before))
    is_plain = _runs_in_onnxruntime(before, samples) and not draws_unseeded(
        Source(before).load().graph
    )
    assert_equal_results(before, after, samples, in_onnxruntime if is_plain else _node_by_node)


def _runs_in_onnxruntime(model: onnx.ModelProto, samples: Sequence[Sample] | None) -> bool:
    for feeds in made_up(model) if samples is None else samples:
        with suppress(Exception):  # onnxruntime's exceptions share no narrower base.
            in_onnxruntime(model)(feeds)
            return True
    return False


def _node_by_node(model: onnx.ModelProto) -> Runner:
    """For random operators, and those that onnxruntime lacks. It only runs, and judges nothing."""
    runnable = Runnable(Source(model).load)

    def run(feeds: Sample) -> list[Any]:
        results = list(runnable.interpret(feeds).values())
        assert all(map(is_random, runnable.stood_in)), "nothing can run one of its operators"
        return results

    return run


def _passes_full_check(model: onnx.ModelProto) -> bool:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def assert_rewrites(
    rules: Rule | Sequence[Rule],
    model: onnx.ModelProto,
    samples: Sequence[Mapping[str, Array]] | None = None,
    **how: Any,
) -> Applied:
    """The first of the rules fires with the check off, and the model computes what it did.

    The keywords are those of `apply`. Returns the result, for the test to look at.
    """
    rules = [rules] if isinstance(rules, Rule) else list(rules)
    result = apply(rules, model, verify=False, **how)
    if all(rewrite.rule != rules[0].name for rewrite in result.rewrites):
        raise AssertionError(f"{rules[0].name} did not fire: {result.declined or 'no match'}")
    assert_same_interface(model, result.model)
    assert_same_outputs(model, result.model, samples)
    return result


def assert_declines(
    rule: Rule, model: onnx.ModelProto, reason: str | None = None, **how: Any
) -> None:
    """The rule leaves the model alone. If `reason` is given, the rule's own contains it."""
    result = apply([rule], model, verify=False, **how)
    if any(rewrite.rule == rule.name for rewrite in result.rewrites):
        raise AssertionError(f"{rule.name} fired, and left {op_types(result.model)}")
    reasons = [refusal.reason for refusal in result.declined]
    if reason is not None and not any(reason in given for given in reasons):
        raise AssertionError(f"{rule.name} did not say {reason!r}; its reasons were {reasons}")
