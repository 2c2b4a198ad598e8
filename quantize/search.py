"""The quantiser: try each improvement, and keep it if samples that it did not see agree."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from ..irgraph.query import is_constant, is_op
from ..rewrite.target import Target
from ..tasks import Limits, Tasks
from ..verify.inputs import Sample
from ..verify.runtime import Data
from .equalise import equalise
from .fit import Fitter, round_to_nearest
from .gains import Gains
from .mixed import Timer, by_name, choose_lifts, float_tail, loss_shares
from .network import FusedLayer, Network, is_real
from .pins import Pins
from .ranges import Table
from .scales import choose_grids, families
from .scheme import Scheme
from .shifts import suit_shifts
from .statistics import histograms, observe
from .traps import Trap, find_traps

Progress = Callable[[str, float | None], None]

_MOST_FITTED = 40  # Samples whose tensors are held at once.
_HELD_NUMBERS = 1 << 25  # The largest tensor, times those samples.
_WORTH_A_STEP = 0.98  # Of the divergence before it.
_WORTH_TIME = 0.9
_NEAR_MISS = 1.25


@dataclass(frozen=True)
class Recipe:
    """The steps that make a scheme."""

    corrects_biases: bool = False
    compensates: bool = False
    equalises: bool = False
    clips: bool = False
    floats: frozenset[FusedLayer] = frozenset()


@dataclass(frozen=True)
class Attempt:
    """One step that was tried. Its divergence is with the steps that were kept before it."""

    step: str
    divergence: float
    kept: bool


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    scheme: Scheme
    results: Sequence[Sequence[Data]]
    divergences: Sequence[float]

    @property
    def divergence(self) -> float:
        """Answers change in proportion to the size of an error, and not to its square."""
        return float(np.nan_to_num(np.mean(np.sqrt(self.divergences or [0])) ** 2, nan=math.inf))


@dataclass(frozen=True)
class Proposal:
    """A recipe that a step asks to have tried."""

    name: str
    recipe: Recipe
    worth: float = _WORTH_A_STEP  # It is kept if it leaves less than this share of the divergence.
    may_be_retried: bool = False


@dataclass(frozen=True)
class Standing:
    """Where the search is, and what it is to reach."""

    best: Candidate
    limit: Limits
    most_slowdown: float
    near_miss: Proposal | None = None


class Quantiser:
    """Fits to `samples`, and chooses by `trials`. Both are read when they are needed."""

    def __init__(
        self,
        graph: ir.Graph,
        target: Target,
        tasks: Tasks,
        samples: Sequence[Sample],
        trials: Sequence[Sample],
        given: Table,
        progress: Progress,
    ) -> None:
        assert target.integers is not None
        self.tasks, self.progress = tasks, progress
        self.network = network = Network(graph, target.integers)
        self.statistics = observe(network, self._watched("Measuring ranges", samples))
        self.groups = families(network, self.statistics)
        self.pins = Pins(given, network, self.statistics, self.groups)
        largest = max((math.prod(each.shape) for each in self.statistics.values()), default=1)
        held = min(max(_HELD_NUMBERS // max(largest, 1), 4), _MOST_FITTED)
        self.fitted, self.trials = samples[:held], list(trials[:held])
        self.expected = Scheme(network, {}, {}, set()).finish(list(map(network.feeds, self.trials)))
        finite = {value for group in self.groups for value in group}
        self.able = {
            layer
            for layer in network.layers
            if layer.has_integer_form
            and all(v in finite for v in (*layer.inputs, *layer.outputs) if is_real(v))
            and not _has_mask(layer)
        }
        self.tails = {trap: float_tail(network, trap) for trap in find_traps(graph, samples[:4])}
        self.time = Timer(network, target)
        self.tried: list[Attempt] = []
        self.shares: dict[FusedLayer, float] = {}

    @cached_property
    def _fitter(self) -> Fitter:
        return Fitter(self.network, self.statistics, self.fitted)

    @cached_property
    def equalised(self) -> Gains:
        return equalise(self.network, self.statistics, self.groups)

    def _watched(self, doing: str, samples: Sequence[Sample]) -> Iterator[Sample]:
        for index, sample in enumerate(samples):
            self.progress(doing, index / len(samples))
            yield sample

    def search(self, limit: Limits, most_slowdown: float) -> Scheme:
        """The best scheme. Layers are lifted to floats only if the shortfall is near `limit`."""
        floats = self.pins.floats
        if floats is None:
            floats = frozenset(layer for tail in self.tails.values() for layer in tail)
        first = self._make("Rounding to nearest", Recipe(floats=floats))
        self.tried.append(Attempt("plain rounding", first.divergence, True))
        standing = Standing(first, limit, most_slowdown)
        for step in STEPS if self.trials else ():
            if proposal := step(self, standing):
                standing = self._try(proposal, standing)
        return standing.best.scheme

    def _try(self, proposal: Proposal, standing: Standing) -> Standing:
        new, best = self._make(f"Trying {proposal.name}", proposal.recipe), standing.best
        is_kept = new.divergence < proposal.worth * best.divergence
        self.tried.append(Attempt(proposal.name, new.divergence, is_kept))
        if is_kept:
            return replace(standing, best=new)
        # A near miss on a few samples is chance, and the later steps do best on fitted weights.
        if proposal.may_be_retried and new.divergence < _NEAR_MISS * best.divergence:
            return replace(standing, near_miss=proposal)
        return standing

    def _make(self, doing: str, recipe: Recipe) -> Candidate:
        network, statistics, pins = self.network, self.statistics, self.pins
        self.progress(doing, None)
        gains = self.equalised if recipe.equalises else pins.gains or {}
        counts = histograms(network, self.fitted, statistics, gains) if recipe.clips else None
        grids = choose_grids(network, self.groups, statistics, gains, counts) | pins.grids
        scheme = Scheme(network, gains, grids, self.able - recipe.floats)
        if network.chip.shift_only:
            suit_shifts(scheme, self.groups, statistics, pins.grids)
        if recipe.corrects_biases:
            self._fitter.fit(scheme, recipe.compensates, lambda done: self.progress(doing, done))
        else:
            round_to_nearest(scheme, statistics)
        results = scheme.finish(list(map(network.feeds, self.trials)))
        divergences = [self.tasks.divergence(*pair) for pair in self.pairs(results)]
        return Candidate(recipe, scheme, results, divergences)

    def pairs(self, results: Sequence[Sequence[Data]]) -> list[tuple[Sample, Sample]]:
        """The trials' outputs by name, in floats and in these results."""
        return [
            (by_name(self.network, trial, want), by_name(self.network, trial, got))
            for trial, want, got in zip(self.trials, self.expected, results)
        ]

    def mended_traps(self, scheme: Scheme) -> list[Trap]:
        """The traps that the scheme keeps in floats."""
        rounded = {node for layer in scheme.integer for node in layer.nodes}
        return [trap for trap, tail in self.tails.items() if tail and trap.node not in rounded]


def compensate_rounding(quantiser: Quantiser, standing: Standing) -> Proposal | None:
    if not _has_weights(standing):
        return None
    recipe = replace(standing.best.recipe, corrects_biases=True, compensates=True)
    return Proposal("compensated rounding", recipe, worth=1, may_be_retried=True)


def correct_biases(quantiser: Quantiser, standing: Standing) -> Proposal | None:
    recipe = standing.best.recipe
    if not _has_weights(standing) or recipe.compensates or standing.near_miss:
        return None
    return Proposal("bias correction", replace(recipe, corrects_biases=True))


def clip_ranges(quantiser: Quantiser, standing: Standing) -> Proposal | None:
    if not quantiser.pins.leaves_any:
        return None
    return _with_near_miss("ranges by error", replace(standing.best.recipe, clips=True), standing)


def equalise_channels(quantiser: Quantiser, standing: Standing) -> Proposal | None:
    if not _has_weights(standing) or quantiser.pins.gains is not None or not quantiser.equalised:
        return None
    return _with_near_miss("equalisation", replace(standing.best.recipe, equalises=True), standing)


def lift_layers(quantiser: Quantiser, standing: Standing) -> Proposal | None:
    best, task = standing.best, quantiser.tasks
    losses = task.measure(quantiser.pairs(best.results), standing.limit)
    is_wanted = quantiser.pins.floats is None and any(
        loss.points is None or loss.points > loss.limit / 3 for loss in losses
    )
    worst = np.argsort(np.negative(best.divergences), kind="stable")[: 4 if is_wanted else 2]
    samples = [quantiser.trials[index] for index in worst]
    quantiser.shares = shares = loss_shares(
        best.scheme, task, samples, partial(quantiser.progress, "Finding the layers that lose most")
    )
    most_time = quantiser.time(quantiser.able) * (1 + standing.most_slowdown)
    if is_wanted and (lifts := choose_lifts(best.scheme, shares, quantiser.time, most_time)):
        recipe = replace(best.recipe, floats=best.recipe.floats | lifts)
        return Proposal(f"{len(lifts)} more layers in floats", recipe, _WORTH_TIME)
    return None


STEPS = (compensate_rounding, correct_biases, clip_ranges, equalise_channels, lift_layers)


def _has_weights(standing: Standing) -> bool:
    return any(layer.linear for layer in standing.best.scheme.integer)


def _with_near_miss(name: str, recipe: Recipe, standing: Standing) -> Proposal:
    if standing.near_miss is None or recipe.compensates:
        return Proposal(name, recipe)
    fitted = replace(recipe, corrects_biases=True, compensates=True)
    return Proposal(f"{name} with {standing.near_miss.name}", fitted)


def _has_mask(layer: FusedLayer) -> bool:
    """Whether the layer computes with a stored number that no grid can hold beside real ones."""
    stored = [v.const_value for v in layer.head.inputs if v and is_constant(v) and is_real(v)]
    is_elementwise = is_op(layer.head, "Add", "Concat", "Mul", "Sub")
    return is_elementwise and any(not (np.abs(x.numpy()) < 1e4).all() for x in stored if x)
