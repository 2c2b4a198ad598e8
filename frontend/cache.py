"""--cache-length: a key-value cache that grows at each step becomes one of fixed length.

The cache keeps its newest entries, with zeros before them. Whatever the model works out from the
step's number alone, such as positions, is looked up in a table by a new input, `past_length`. So is
a mask that hides the zeros from each Softmax. All of the state then starts as zeros.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..errors import CheckError, InputError
from ..irgraph.edit import Splicer
from ..irgraph.query import Array, Shape, dtype, is_op, operand, reads, shape, subgraphs
from ..irgraph.regions import ancestors
from ..irgraph.store import save
from ..rewrite.progress import Progress
from ..verify.inputs import Sample, made_up_samples, table_rows
from ..verify.interpreter import interpret
from ..verify.metric import MODEL_TOLERANCE
from ..verify.models import Runnable
from ..verify.noise import jitter
from ..verify.runtime import CannotRun
from ..verify.tally import difference
from .interface import bind_inputs, describe
from .onnx_file import read_onnx
from .source import Source
from .state import PAST_LENGTH, PRESENT_LENGTH, Pairs, cache_pairs

_MASK = re.compile(r"(decoder_)?attention_mask")
_POSITION = re.compile(r"(decoder_)?position_ids|cache_position")
_TOKEN = re.compile(r"(decoder_)?(input_ids|inputs_embeds|token_type_ids)")
_HIDDEN = -1e4  # Enough to hide a score, and within FP16.


@dataclass(frozen=True)
class _Growth:
    """The inputs of the original that depend on the step's number."""

    pairs: Pairs
    axes: dict[str, int]  # The one that grows, for each of the cache's inputs.
    counters: list[str]  # The mask and the positions.

    def at(self, step: int, last: Sample) -> Sample:
        """Those inputs at a step, from their shapes at the last one. The cache holds zeros."""
        made = {name: last[name].take(range(step), axis) * 0 for name, axis in self.axes.items()}
        for name in self.counters:
            is_mask = _MASK.fullmatch(name)
            like = last[name][..., : step + 1] if is_mask else last[name]
            made[name] = np.full_like(like, 1 if is_mask else step)
        return made


def fix_cache(source: Source, length: int, file: Path, progress: Progress) -> Source:
    """The model with room for `length` tokens, one at a step. It is written to `file`.

    Raises CheckError if it parts from the original at any of those steps.
    """
    declared = read_onnx(source.file, source.bounds).model.graph
    if any(value.name == PAST_LENGTH for value in declared.inputs):
        return source
    growth = _growth(declared)
    shapes = _last_shapes(declared, growth, length)
    if given := next((name for name, _ in source.input_shapes if name in shapes), None):
        raise InputError(f"--cache-length sets the shape of {given!r}. Give it no --input-shape.")
    sized = replace(source, input_shapes=[*shapes.items(), *source.input_shapes])
    model = sized.load()
    last = next(made_up_samples(model.graph))[0]
    last |= growth.at(length - 1, last)
    try:
        _rewrite(model, growth, last, length, progress)
        save(model, file, external=bool(sized.weight_files))
        original = Runnable(sized.load, None if sized.outputs else sized.file, sized.bound)
        _check(original, Runnable(lambda: model, file), growth, last, length, progress)
    except CannotRun as error:
        raise InputError(
            f"The model does not run for {length} steps from an empty cache: {error}. Give a"
            " --cache-length that it has positions for."
        ) from None
    note = (
        f"The cache holds {length} tokens, and matched the original's at every step. The new input"
        f" {PAST_LENGTH} counts them"
        + (f", in place of {' and '.join(growth.counters)}." if growth.counters else ".")
    )
    notes = [*sized.notes, note]
    return Source(file, bounds=sized.bounds, conversion_notes=notes, made_from=sized.weight_files)


def _is_counter(name: str) -> bool:
    """Whether the input follows from how many tokens the cache holds."""
    return bool(_MASK.fullmatch(name) or _POSITION.fullmatch(name))


def _growth(graph: ir.Graph) -> _Growth:
    pairs, axes = cache_pairs(graph), {}
    if not pairs or any(map(subgraphs, graph)):
        raise InputError(
            "--cache-length needs inputs `past_key_values` with outputs `present`, and no If or"
            " Loop. Of optimum's files, give model.onnx or decoder_with_past_model.onnx."
        )
    for value in (each for each in graph.inputs if each.name in pairs):
        sizes = value.shape.dims if value.shape else ()
        open_axes = [axis for axis, size in enumerate(sizes) if axis and not isinstance(size, int)]
        if len(open_axes) != 1:
            raise InputError(
                f"The cache {describe(value)} has no one open axis to grow along. Export it with an"
                " open length, or leave --cache-length out."
            )
        axes[str(value.name)] = open_axes[0]
    return _Growth(pairs, axes, [str(x.name) for x in graph.inputs if _is_counter(str(x.name))])


def _last_shapes(graph: ir.Graph, growth: _Growth, length: int) -> dict[str, Shape]:
    """At the last step, for one sequence."""
    shapes = {}
    for value in graph.inputs:
        name = str(value.name)
        sizes = [x if isinstance(x, int) else 1 for x in (value.shape.dims if value.shape else ())]
        if name in growth.axes:
            sizes[growth.axes[name]] = length - 1
        elif _MASK.fullmatch(name) and sizes:
            sizes[-1] = length
        elif not (_POSITION.fullmatch(name) or _TOKEN.fullmatch(name)):
            continue
        shapes[name] = tuple(sizes)
    return shapes


def _counted(graph: ir.Graph, growth: _Growth) -> list[ir.Value]:
    """The numbers and flags that come of sizes and counters alone, where they meet the data."""
    data = {value for value in graph.inputs if value.name not in growth.counters}
    counted, meeting = set(graph.inputs) - data, []
    for node in graph:
        inputs = reads(node)
        if not data.isdisjoint(inputs) and not is_op(node, "Shape", "Size"):
            data.update(node.outputs)
            meeting += [value for value in inputs if value in counted]
        elif any(value in data or value in counted for value in inputs):
            counted.update(node.outputs)
    # Whole numbers are sizes and bounds, which are those of the last step from now on.
    return [x for x in dict.fromkeys(meeting) if x.producer() and dtype(x).kind not in "iu"]


def _rewrite(
    model: ir.Model, growth: _Growth, last: Sample, length: int, progress: Progress
) -> None:
    graph = model.graph

    def values_at(step: int, wanted: Sequence[ir.Value]) -> list[Array]:
        sample = last | growth.at(step, last)
        feeds = {value: sample[str(value.name)] for value in graph.inputs}
        return interpret(ancestors(wanted, lambda _: False), feeds, wanted)

    softmaxes = [node for node in graph if is_op(node, "Softmax")]
    early, late = (values_at(x, [node.outputs[0] for node in softmaxes]) for x in (0, length - 1))
    counted, steps = _counted(graph, growth), []
    for step in range(length):
        progress("Fixing the cache's length", step / length)
        steps.append(values_at(step, counted))

    new = Splicer(model)
    count = ir.Value(name=PAST_LENGTH, type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([1]))
    graph.inputs.append(count)
    new.anchor = graph[0]
    look_up = _tables(new, count)
    for value, rows in zip(counted, zip(*steps)):
        new.replace(value, look_up(np.stack([_padded(row, rows[-1].shape) for row in rows])))
    is_empty = np.add.outer(range(length), range(length)) < length - 1
    for node, first, scores in zip(softmaxes, early, late):
        if (first.shape[-1], scores.shape[-1]) == (1, length):
            new.anchor = node
            mask = np.where(is_empty, _HIDDEN, 0).astype(scores.dtype)
            hidden = look_up(mask.reshape(length, *[1] * (scores.ndim - 1), length))
            node.replace_input_with(0, new.op("Add", operand(node), hidden))
    _drop_oldest(new, graph, growth, length)
    graph.outputs.append(new.op("Add", count, [1]))
    graph.outputs[-1].name = PRESENT_LENGTH
    bind_inputs(graph, {name: last[name] for name in growth.counters}, ())
    new.remove_dead()
    graph.sort()


def _tables(new: Splicer, count: ir.Value) -> Callable[[Array], ir.Value]:
    """Gives a table's row for the step. Layers that have equal tables share one."""
    made: dict[tuple[Shape, bytes], ir.Value] = {}

    def look_up(table: Array) -> ir.Value:
        key = table.shape, table.tobytes()
        if key not in made and (table == table[0]).all():
            made[key] = new.constant(np.asarray(table[0]))
        elif key not in made:
            row = new.op("Gather", new.constant(table.reshape(len(table), -1)), count)
            made[key] = new.reshape(row, table.shape[1:])
        return made[key]

    return look_up


def _padded(row: Array, sizes: Shape) -> Array:
    """What grows with the cache is aligned with its newest entry. The mask hides the rest."""
    if row.shape == sizes:
        return row
    widths = [(size - have, 0) for size, have in zip(sizes, row.shape)]
    return np.pad(row, widths, "edge") if row.size else np.zeros(sizes, row.dtype)


def _drop_oldest(new: Splicer, graph: ir.Graph, growth: _Growth, length: int) -> None:
    pasts = {growth.pairs.get(str(value.name)): value for value in graph.inputs}
    for index, present in enumerate(graph.outputs):
        if past := pasts.get(name := present.name):
            axis = growth.axes[str(past.name)]
            kept = new.op("Slice", present, starts=[1], ends=[length], axes=[axis])
            present.name, kept.name, kept.shape = f"{name}/whole", name, ir.Shape(shape(past))
            graph.outputs[index] = kept


def _check(
    original: Runnable,
    fixed: Runnable,
    growth: _Growth,
    last: Sample,
    length: int,
    progress: Progress,
) -> None:
    """Each reads its own cache, over a whole sequence of random tokens."""
    graph, random = fixed.model.graph, np.random.default_rng(0)
    pairs = growth.pairs | {PAST_LENGTH: PRESENT_LENGTH}
    names = [str(value.name) for value in graph.outputs if value.name not in pairs.values()]
    given = [value for value in graph.inputs if value.name not in pairs]
    grown = {name: x for name, x in growth.at(0, last).items() if name in pairs}
    kept = {str(x.name): np.zeros(shape(x), dtype(x)) for x in graph.inputs if x.name in pairs}
    for step in range(length):
        progress("Checking the cache against the original", step / length)
        sample = {str(value.name): _varied(value, last, random) for value in given}
        feeds = sample | growth.at(step, last) | grown
        want, got = original.run(feeds), fixed.run(sample | kept)
        # A longer Softmax sums in another order, which shows in a logit that is near zero.
        rerun = partial(_disturbed, original, feeds, names)
        found = difference(
            [want[x] for x in names], [got[x] for x in names], names, MODEL_TOLERANCE, rerun
        )
        if not found.agrees:
            raise CheckError(
                f"With a cache of fixed length, the model differs from the original at step {step}"
                f" ({found.detail}). Export it with a fixed cache and a mask, and give --state."
                " Nothing was written."
            )
        grown = {name: want[source] for name, source in growth.pairs.items()}
        kept = {name: got[source] for name, source in pairs.items()}


def _disturbed(original: Runnable, feeds: Sample, names: Sequence[str], seed: int) -> list[Array]:
    results = original.interpret(feeds, jitter(seed))
    return [results[name] for name in names]


def _varied(value: ir.Value, last: Sample, random: np.random.Generator) -> Array:
    """Another token at each step. What an encoder gave stays as it is."""
    usual, rows = last[str(value.name)], table_rows(value)
    if not _TOKEN.fullmatch(str(value.name)):
        return usual
    drawn = random.integers(0, rows, usual.shape) if rows else random.permutation(usual.ravel())
    return drawn.reshape(usual.shape).astype(usual.dtype)
