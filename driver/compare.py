"""`compare`: do two models compute the same, and if not, where do they part?"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from ..errors import unknown_name
from ..files import scratch_folder
from ..frontend.interface import describe
from ..frontend.source import ModelLike, Source
from ..irgraph.names import origin
from ..irgraph.query import Array, Shape, static_shape
from ..verify.interpreter import Disturb
from ..verify.models import Runnable
from ..verify.noise import jitter
from ..verify.runtime import CannotRun
from ..verify.tally import difference
from .baseline import Baseline, checked_samples, original_of
from .options import InputOptions
from .reading import BOUND_NAMES, open_model, preparation_of
from .rows import taking
from .sequences import find_state, read_samples, with_state


@dataclass(frozen=True)
class Comparison:
    """The answer of `compare`."""

    verdict: str  # "verified", "refuted" or "unverified".
    error: float | None  # The worst, as a fraction of its channel's scale.
    tolerance: float
    detail: str = ""
    parts_at: str = ""  # The first tensor that both models have, and that differs.
    node: str = ""  # The node of the second model that computes it.
    allowance: float = 0.0  # What rounding alone adds to the tolerance, where that was needed.
    ties: int = 0  # Elements that rounding alone decides. They are left out of `error`.
    notes: tuple[str, ...] = ()  # On the samples.

    @property
    def same(self) -> bool:
        """Whether the models were shown to agree."""
        return self.verdict == "verified"


@dataclass(frozen=True)
class _Compare(InputOptions):
    first: ModelLike
    second: ModelLike


@taking(_Compare)
def compare(options: _Compare) -> Comparison:
    """Run both models on the same inputs. It takes the input keywords of `optimize`."""
    for name in sorted(set(options.limits) - set(BOUND_NAMES)):
        raise unknown_name("limit, for a comparison,", name, BOUND_NAMES)
    models = options.first, options.second
    with scratch_folder() as scratch:
        folders = [scratch / name for name in "ab"]
        for folder in folders:
            folder.mkdir()
        sources = [open_model(model, options, folder) for model, folder in zip(models, folders)]
        old, new = _load_alike(*sources)
        if mismatch := _interface_mismatch(old.graph, new.graph):
            return Comparison("refuted", None, 0.0, mismatch)
        state = find_state(sources[0], old.graph, options)
        data = read_samples(state, sources[0], old.graph, options, preparation_of(options))
        data, _ = with_state(data, state, sources[0], old.graph, options, scratch)
        real = checked_samples(data.samples, old.graph, options)
        baseline = Baseline.of(original_of(sources[0], old.graph), old.graph, real)
        other = original_of(sources[1], new.graph)
        found = baseline.compare(other)
        tensor = _first_difference(baseline, other) if found.verdict == "refuted" else None
    node = None if tensor is None else tensor.producer()
    where = (
        ("", "")
        if tensor is None or node is None
        else (str(tensor.name), f"{origin(node)} ({node.op_type})")
    )
    return Comparison(
        found.verdict,
        found.error,
        found.tolerance,
        found.detail,
        *where,
        found.allowance,
        found.ties,
        tuple(data.notes),
    )


def _load_alike(*sources: Source) -> list[ir.Model]:
    """A rewritten model has fixed shapes and fewer inputs, so it lends those to its original."""
    from ..frontend.onnx_file import read_onnx

    declared = [
        {str(v.name): v for v in read_onnx(s.file, s.bounds).model.graph.inputs} for s in sources
    ]
    for source, own, others in zip(sources, declared, declared[::-1]):
        source.input_values = {
            k: v for k, v in source.input_values.items() if k in own or k not in others
        }
        shapes = [(k, v) for k, v in source.input_shapes if k in own or k not in others]
        if all(name is not None for name, _ in shapes):
            for name in own.keys() & others.keys() - dict(shapes).keys():
                sizes = static_shape(others[name])
                is_open = min(static_shape(own[name]) or (-1,)) < 0
                if sizes and min(sizes) > 0 and is_open and _fits(own[name].shape, sizes):
                    shapes.append((name, sizes))
        source.input_shapes = shapes
    return [source.load() for source in sources]


def _fits(declared: ir.Shape | None, sizes: Shape) -> bool:
    """Whether the sizes fill in the declared shape, and change none that it fixes."""
    if declared is None:
        return True
    fixed = [(a, b) for a, b in zip(declared.dims, sizes) if isinstance(a, int) and a >= 0]
    return len(declared) == len(sizes) and all(a == b for a, b in fixed)


def _interface_mismatch(old: ir.Graph, new: ir.Graph) -> str:
    ours, theirs = (sorted(f"{describe(v)} {v.dtype}" for v in g.inputs) for g in (old, new))
    if ours != theirs:
        return f"the inputs differ: {', '.join(ours)} against {', '.join(theirs)}"
    ours, theirs = (sorted(str(value.name) for value in g.outputs) for g in (old, new))
    if ours != theirs:
        return f"the outputs differ: {', '.join(ours)} against {', '.join(theirs)}"
    return ""


def _tensors(
    model: Runnable, sample: Mapping[str, Array], disturb: Disturb | None = None
) -> dict[str, tuple[ir.Value, Array]]:
    seen = {}

    def record(value: ir.Value, data: Array) -> Array:
        data = disturb(value, data) if disturb else data
        if value.producer() is not None:
            seen[str(value.name)] = value, data
        return data

    with suppress(CannotRun):
        model.interpret(sample, record)
    return seen


def _first_difference(baseline: Baseline, other: Runnable) -> ir.Value | None:
    for sample in baseline.samples:
        ours, theirs = _tensors(baseline.original, sample), _tensors(other, sample)
        noisy = [_tensors(baseline.original, sample, jitter(seed)) for seed in range(3)]
        for name, (value, data) in theirs.items():
            if name in ours and ours[name][1].shape == data.shape:
                runs = [[run[name][1]] for run in noisy if name in run]
                rerun = dict(enumerate(runs)).get
                if not difference(
                    [ours[name][1]], [data], [name], baseline.tolerance, rerun
                ).agrees:
                    return value
    return None
