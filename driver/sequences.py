"""A model with state: its samples are steps, with the state that the original has there."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..errors import InputError
from ..frontend import state
from ..frontend.batching import in_batches, resized
from ..frontend.images import Preparation
from ..frontend.normalization import Array, InputSpec, Normalization, normalizations, normalize
from ..frontend.samples import Dataset, LazySamples, Sample, mapped
from ..frontend.source import Source
from ..irgraph.store import weight_bytes
from ..verify.inputs import made_up_samples, table_rows
from ..verify.models import Results, Runnable
from ..verify.runtime import CannotRun
from .baseline import input_specs, original_of, user_data
from .options import InputOptions
from .reading import first_sample, media_of

_FEWEST_STEPS, _MOST_STEPS = 1024, 20_000  # Between these, a larger model runs fewer steps.
_WEIGHTS_READ = 4e11  # Bytes, over all steps.
_FEWEST_KEPT, _MOST_KEPT, _KEPT_BYTES = 64, 384, 256 << 20
_SHOWN_PAIRS = 4


@dataclass(frozen=True)
class Stretch:
    """A recording or a line, and the step from which it counts."""

    steps: Sequence[Sample]  # Without the state, and after mean and std.
    start: int = 0


@dataclass(frozen=True)
class State:
    """What is carried from step to step. It is empty for most models."""

    pairs: Mapping[str, str] = field(default_factory=dict)
    zeros: Mapping[str, Array] = field(default_factory=dict)
    most_steps: int | None = None  # What a cache has room for.
    notes: Sequence[str] = ()
    rolls: bool = False  # Whether there are samples, and they lack the state. The rest needs that.
    sequences: Sequence[Stretch] = ()
    held_out: Sequence[Stretch] = ()
    held_samples: frozenset[int] = frozenset()  # Those of the job's samples that are in `held_out`.

    @property
    def entries(self) -> list[dict[str, object]]:
        """As a bundle's manifest lists it. A cache is full when its count has reached `most`."""
        limits = {state.PAST_LENGTH: {"most": self.most_steps}} if self.most_steps else {}
        return [{"input": k, "output": x, **limits.get(k, {})} for k, x in self.pairs.items()]

    def roll(self, run: Callable[[Sample], Results], steps: Iterable[Sample]) -> Iterator[Results]:
        """Each step's inputs and outputs, with `run` reading its own state from zeros on."""
        carried = dict(self.zeros)
        for step in steps:
            results = run(step | carried)
            yield step | carried | results
            carried = {k: results[x].reshape(carried[k].shape) for k, x in self.pairs.items()}


def find_state(source: Source, graph: ir.Graph, options: InputOptions) -> State:
    """What the model carries, before any sample is read."""
    specs, first = input_specs(graph), first_sample(options)
    pairs, notes = _pairs(graph, original_of(source, graph), options)
    zeros = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in specs if spec.name in pairs}
    counts = (
        table_rows(x) for x in graph.inputs if x.name == state.PAST_LENGTH and x.name in pairs
    )
    rolls = bool(pairs and first and not first.holds([spec.name for spec in specs]))
    return State(pairs, zeros, next(counts, None), notes, rolls)


def read_samples(
    carried: State, source: Source, graph: ir.Graph, options: InputOptions, how: Preparation
) -> Dataset:
    """What `data` holds, which may lack the state, in batches if --batch asks for them."""
    given = [x for x in input_specs(graph) if not (carried.rolls and x.name in carried.pairs)]
    axes = source.batch_axes
    given = [
        replace(x, shape=resized(x.shape, axes[x.name], 1)) if x.name in axes else x for x in given
    ]
    media = replace(media_of(options), is_stepwise=carried.rolls, most_steps=carried.most_steps)
    try:
        data = user_data(given, options, how, media)
    except InputError as error:
        hints = () if carried.pairs else carried.notes
        raise InputError(" ".join([str(error), *hints])) from None
    data = in_batches(data, axes, options.batch) if options.batch else data
    return replace(data, notes=[*carried.notes, *data.notes])


def with_state(
    data: Dataset,
    carried: State,
    source: Source,
    graph: ir.Graph,
    options: InputOptions,
    scratch: Path,
) -> tuple[Dataset, State]:
    """The samples with the state that the original has at each, and their sequences."""
    by_input = normalizations(input_specs(graph), options.mean, options.std)
    if scaled := sorted(by_input.keys() & carried.pairs.keys()):
        raise InputError(
            f"--mean and --std would change the state {scaled[0]!r} too. Leave them out, and give"
            " samples as the model takes them."
        )
    if not (carried.rolls and len(data.samples)):
        return data, carried
    most = int(np.clip(_WEIGHTS_READ / (weight_bytes(graph) + 1), _FEWEST_STEPS, _MOST_STEPS))
    rolling = _Rolling(carried, data, by_input, options, scratch)
    return rolling.through(_chosen(data, most, carried.most_steps), original_of(source, graph))


def _pairs(
    graph: ir.Graph, original: Runnable, options: InputOptions
) -> tuple[state.Pairs, list[str]]:
    """Those that are asked for and those of a cache, with notes on them or on likely ones."""
    asked, cache = state.given_pairs(options.state), state.cache_pairs(graph)
    if asked == {} and (options.batch or min(len(graph.inputs), len(graph.outputs)) < 2):
        return {}, []
    state.require_names(asked or {}, graph)
    specs, results = {x.name: x for x in input_specs(graph)}, _some_results(graph, original)
    if results is None:
        return asked or {}, []
    for name, source in (asked or {}).items():
        if not state.can_feed(specs[name], results, source):
            found = InputSpec(source, np.shape(results[source]), np.asarray(results[source]).dtype)
            cure = "Give --cache-length in its place." if name in cache else "Check --state."
            raise InputError(f"The output {found} cannot feed the input {specs[name]}. {cure}")
    fixed = {name: x for name, x in cache.items() if state.can_feed(specs[name], results, x)}
    likely = state.likely_pairs(list(specs.values()), results)
    pairs = (fixed if fixed == cache else {}) | (likely if asked is None else asked)
    if asked is None and not pairs:
        raise InputError("--state auto finds no output that fits an input. Write --state IN=OUT.")
    if pairs:
        return pairs, [f"Carried from step to step, from zeros: {_listed(pairs)}."]
    if cache:
        return {}, ["The cache grows at each step, so it is not carried. --cache-length fixes it."]
    hint = f"If this model has state, add --state auto, which means {_listed(likely)}."
    return {}, [hint] if likely else []


def _listed(pairs: state.Pairs) -> str:
    shown = [f"{name}={source}" for name, source in pairs.items()][:_SHOWN_PAIRS]
    more = len(pairs) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")


def _some_results(graph: ir.Graph, original: Runnable) -> Results | None:
    for samples in made_up_samples(graph):
        with suppress(CannotRun):
            return original.run(samples[0])
    return None


def _chosen(data: Dataset, most: int, longest: int | None) -> list[range]:
    """Distinct sequences in a random order, of `most` steps in all, by their samples' indices."""
    ends = list(accumulate(data.lengths))
    spans = [range(end - length, end) for end, length in zip(ends, data.lengths)]
    if longest is not None and max(data.lengths) > longest:
        raise InputError(
            f"--data has a sequence of {max(data.lengths)} steps, and the cache holds {longest}."
            " Raise --cache-length, or give shorter ones."
        )
    share = most // min(len(spans), 4)  # One long recording must leave room for others.
    chosen: dict[bytes, range] = {}
    steps = 0
    for index in np.random.default_rng(0).permutation(len(spans)):
        if steps >= most:
            break
        span, digest = spans[index][:share], hashlib.sha256()
        for sample in data.samples[span.start : span.stop]:
            digest.update(b"".join(value.tobytes() for value in sample.values()))
        steps += 0 if digest.digest() in chosen else len(span)
        chosen.setdefault(digest.digest(), span)
    return list(chosen.values())


@dataclass(frozen=True)
class _Rolling:
    """Runs the original through the sequences, and keeps some of its steps on disk."""

    carried: State
    data: Dataset
    by_input: Mapping[str, Normalization]
    options: InputOptions
    scratch: Path

    def through(self, spans: Sequence[range], original: Runnable) -> tuple[Dataset, State]:
        data, steps = self.data, [index for span in spans for index in span]
        normalized = mapped(data.samples, partial(normalize, by_input=self.by_input))
        stretches = [Stretch(normalized[span.start : span.stop]) for span in spans]
        if spans[1:]:
            count = max(len(spans) // 4, 1)
            held_out, held = stretches[:count], {x for span in spans[:count] for x in span}
        else:
            start = len(steps) - len(steps) // 4
            held_out, held = [replace(stretches[0], start=start)], set(steps[start:])
        kept = self._kept(spans)
        rolled = (x for each in stretches for x in self.carried.roll(original.run, each.steps))
        self._store(steps, rolled, set(kept))
        unread = len(data.samples) - len(steps)
        note = f"The state was rolled through {len(steps)} steps of {len(spans)} sequences." + (
            f" The other {unread} steps are copies, or more than is needed." if unread else ""
        )
        found = replace(
            data,
            samples=LazySamples([partial(self._read, index) for index in kept]),
            sources=[data.sources[index] for index in kept] if data.sources else [],
            notes=[*data.notes, note],
        )
        held_samples = frozenset(place for place, index in enumerate(kept) if index in held)
        return found, replace(
            self.carried, sequences=stretches, held_out=held_out, held_samples=held_samples
        )

    def _kept(self, spans: Sequence[range]) -> list[int]:
        """First steps are unlike the rest, so up to an eighth are such. The order is random."""
        size = sum(value.nbytes for value in self.carried.zeros.values())
        count = int(np.clip(_KEPT_BYTES // (size + 1), _FEWEST_KEPT, _MOST_KEPT))
        random, firsts = np.random.default_rng(0), [span.start for span in spans[-count // 8 :]]
        others = random.permutation([index for span in spans for index in span]).tolist()
        return [int(x) for x in random.permutation(list(dict.fromkeys(firsts + others))[:count])]

    def _store(self, steps: Sequence[int], rolled: Iterator[Results], kept: set[int]) -> None:
        for done, index in enumerate(steps):
            self.options.progress("Rolling the state through the samples", done / len(steps))
            try:
                known = next(rolled)
            except CannotRun as error:
                raise InputError(f"The model fails on a step: {error}. Check --data.") from None
            arrays = [known[name] for name in self.carried.pairs]
            if any(x.dtype.kind == "f" and np.isnan(x).any() for x in arrays):
                raise InputError("The model's state turns to NaN. Check --state and --data.")
            if index in kept:
                np.savez(self._file(index), *arrays)

    def _file(self, index: int) -> Path:
        return self.scratch / f"state-{index}.npz"

    def _read(self, index: int) -> Sample:
        with np.load(self._file(index)) as stored:
            arrays = {name: stored[f"arr_{at}"] for at, name in enumerate(self.carried.pairs)}
        return self.data.samples[index] | arrays
