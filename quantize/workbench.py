"""Making a scheme by a recipe, and measuring it on samples that it was not fitted to."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from ..irgraph.query import is_constant, is_op
from ..rewrite.target import Target
from ..tasks import Limits, Tasks
from ..verify.inputs import Sample
from ..verify.runtime import Data
from .equalise import equalise
from .fit import Fitter, round_as_if_fitted, round_to_nearest
from .gains import Gains
from .mixed import float_tail, islands, loss_shares
from .network import FusedLayer, Network, is_real
from .pins import Pins
from .ranges import Table
from .scales import choose_grids, families, needed_spans
from .scheme import Scheme
from .shifts import suit_shifts
from .smoothing import Smoother
from .statistics import Histogram, histograms, observe
from .timing import Timer
from .traps import find_traps

Progress = Callable[[str, float | None], None]
Outputs = Sequence[Data]  # Of one sample.

_MOST_FITTED = 40  # Samples whose tensors are held at once.
_HELD_NUMBERS = 1 << 25  # The largest tensor, times those samples.
_MOST_COUNTED = 16  # Samples that histograms are taken from.
_PROBED = 4  # Samples on which the layers' shares of the loss are measured.
_POINTS = 50  # About what a task loses, over the root of its divergence.


@dataclass(frozen=True)
class Brief:
    """What the quantiser is given. Samples are read when they are needed."""

    target: Target
    tasks: Tasks
    samples: Sequence[Sample]  # To take ranges from and fit weights to.
    trials: Sequence[Sample]  # To choose by.
    limits: Limits = field(default_factory=Limits)
    most_slowdown: float = 1.0  # The time that layers in floats may add, as a share.
    given: Table = field(default_factory=Table)
    pictures: Collection[str] = ()  # Inputs that stay 8-bit, whatever reads them.
    raw: Collection[str] = ()  # Inputs whose values are the bytes of a picture.
    barred: Collection[str] = ()  # Results of nodes that must not run in integers.
    progress: Progress = lambda doing, done: None


class Rounding(Enum):
    """How weights and biases get to their integers."""

    NEAREST = 1
    CORRECTED = 2  # The bias makes up for the mean effect of the weights' errors.
    COMPENSATED = 3


@dataclass(frozen=True)
class Recipe:
    """The choices that make a scheme."""

    rounding: Rounding = Rounding.NEAREST
    equalises: bool = False
    smooths: float | None = None  # By how much a gain must cut noise to be worth a Mul.
    clips: bool = False
    floats: frozenset[FusedLayer] = frozenset()


@dataclass(frozen=True)
class Candidate:
    """A scheme, and how it did on the trial samples."""

    recipe: Recipe
    scheme: Scheme
    divergences: Sequence[float]
    loss: float  # The worst task's, as a share of its limit.
    roughness: float  # The same, or more where a few answers survive large errors by chance.

    @property
    def divergence(self) -> float:
        """Of all the samples."""
        return _typical(self.divergences)


def _typical(divergences: Sequence[float]) -> float:
    """Answers change in proportion to the size of an error, and not to its square."""
    return float(np.nan_to_num(np.mean(np.sqrt(divergences or [0])) ** 2, nan=math.inf))


class Workbench:
    """All that is known of the float network. What only some recipes need is found when asked."""

    def __init__(self, graph: ir.Graph, brief: Brief) -> None:
        assert brief.target.integers is not None
        self.brief, samples = brief, brief.samples
        self.network = network = Network(graph, brief.target.integers)
        self.statistics = observe(network, self._watched("Measuring ranges", samples))
        self.groups = families(network, self.statistics)
        self.pins = Pins(brief.given, network, self.statistics, self.groups, brief.raw)
        self.needed = needed_spans(network, self.statistics, brief.tasks.needed)
        largest = max((math.prod(each.shape) for each in self.statistics.values()), default=1)
        held = min(max(_HELD_NUMBERS // max(largest, 1), 4), _MOST_FITTED)
        self.fitted, self.trials = samples[:held], list(brief.trials[:held])
        self.expected = self._on_trials(Scheme(network, {}, {}, set()))
        finite = {value for group in self.groups for value in group}
        self.able = {
            layer
            for layer in network.layers
            if layer.has_integer_form
            and all(v in finite for v in (*layer.inputs, *layer.outputs) if is_real(v))
            and not _has_mask(layer)
            and not any(v.name in brief.barred for node in layer.nodes for v in node.outputs)
        }
        self.time = Timer(network, brief.target)
        self.able -= islands(network, self.able, self.time)
        self.pictures = [
            value
            for value in graph.inputs
            if (value.name in brief.pictures or (network.chip.has_int16 and is_real(value)))
            and not self.able.isdisjoint(network.readers[value])
        ]
        self.tails = {
            trap: float_tail(network, trap)
            for trap in find_traps(graph, samples[:4])
            if trap.node.outputs[0].name not in brief.tasks.needed  # Clipping serves there.
        }
        self._previews: dict[Recipe, float] = {}
        self._counts: dict[tuple[bool, float | None], dict[ir.Value, Histogram]] = {}

    @cached_property
    def _fitter(self) -> Fitter:
        done = partial(self.brief.progress, "Running the float model")
        return Fitter(self.network, self.statistics, self.fitted, done)

    @cached_property
    def equalised(self) -> Gains:
        """The gains that pass from one linear layer to the next."""
        return equalise(self.network, self.statistics, self.groups)

    @cached_property
    def smoother(self) -> Smoother:
        """The gains at the edges of layers in floats."""
        return Smoother(self.network, self.statistics)

    def _watched(self, doing: str, samples: Sequence[Sample]) -> Iterator[Sample]:
        for index, sample in enumerate(samples):
            self.brief.progress(doing, index / len(samples))
            yield sample

    def _on_trials(self, scheme: Scheme) -> list[list[Data]]:
        return scheme.finish(list(map(self.network.feeds, self.trials)))

    def _named(self, sample: Sample, outputs: Outputs) -> dict[str, Data]:
        """As tasks read them. The inputs show which tokens are padding."""
        names = (str(value.name) for value in self.network.graph.outputs)
        return dict(sample) | dict(zip(names, outputs))

    def _divergence(self, sample: Sample, expected: Outputs, actual: Outputs) -> float:
        return self.brief.tasks.divergence(*(self._named(sample, x) for x in (expected, actual)))

    def _roughly(self, divergences: Sequence[float]) -> float:
        limit = min(map(self.brief.limits.of, self.brief.tasks.active))
        return _POINTS * math.sqrt(_typical(divergences)) / max(limit, 1e-6)

    def _loss(self, runs: Sequence[tuple[Sample, Outputs, Outputs]]) -> float:
        pairs = ((self._named(x, want), self._named(x, got)) for x, want, got in runs)
        losses = self.brief.tasks.measure(pairs, self.brief.limits)
        shares = [x.points / max(x.limit, 1e-6) for x in losses if x.points is not None]
        if len(shares) < len(losses):  # These samples hold no answers for some task.
            shares.append(self._roughly([self._divergence(*run) for run in runs]))
        return max(shares, default=0)

    def _unweighed(self, recipe: Recipe) -> Scheme:
        """The recipe's gains and grids."""
        network, statistics, pins = self.network, self.statistics, self.pins
        gains = self.equalised if recipe.equalises else pins.gains or {}
        key, counts, integer = (recipe.equalises, recipe.smooths), None, self.able - recipe.floats
        if recipe.smooths:
            gains = gains | self.smoother.gains(recipe.smooths, integer)
        if recipe.clips:
            if key not in self._counts:
                samples = self._watched("Taking histograms", self.fitted[:_MOST_COUNTED])
                self._counts[key] = histograms(network, samples, statistics, gains)
            counts = self._counts[key]
        grids = choose_grids(network, self.groups, statistics, gains, counts, self.needed)
        scheme = Scheme(network, gains, grids | pins.grids, integer, pictures=self.pictures)
        if network.chip.shift_only:
            suit_shifts(scheme, self.groups, statistics, pins.grids)
        return scheme

    def preview(self, step: str, recipe: Recipe) -> float:
        """A divergence that ranks recipes much as fitting them would, in a sixth of the time."""
        recipe = replace(recipe, rounding=Rounding.NEAREST)
        if recipe not in self._previews:
            self.brief.progress(f"Previewing {step}", None)
            scheme = self._unweighed(recipe)
            round_as_if_fitted(scheme, self.statistics)
            runs = zip(self.trials, self.expected, self._on_trials(scheme))
            self._previews[recipe] = _typical([self._divergence(*run) for run in runs])
        return self._previews[recipe]

    def make(self, doing: str, recipe: Recipe) -> Candidate:
        """The recipe's scheme."""
        self.brief.progress(doing, None)
        scheme, fitted = self._unweighed(recipe), []
        if recipe.rounding is Rounding.NEAREST:
            round_to_nearest(scheme, self.statistics)
        else:
            fitter, compensates = self._fitter, recipe.rounding is Rounding.COMPENSATED
            results = fitter.fit(scheme, compensates, partial(self.brief.progress, doing))
            fitted = list(zip(fitter.samples, fitter.expected, results))
        trials = list(zip(self.trials, self.expected, self._on_trials(scheme)))
        divergences = [self._divergence(*run) for run in trials]
        loss = self._loss(trials) if trials else 0
        if fitted:  # They are many, but the fit flatters them. The trials are fair, and few.
            of_all = self._loss([*trials, *fitted])
            flattered = _typical([self._divergence(*run) for run in fitted])
            fair = of_all * math.sqrt(_typical(divergences) / max(flattered, 1e-30))
            loss = max(of_all, (of_all + loss) / 2, min(loss, fair))
        return Candidate(recipe, scheme, divergences, loss, max(loss, self._roughly(divergences)))

    def shares(self, candidate: Candidate) -> dict[FusedLayer, float]:
        """Each integer layer's share of the loss, on the trials that lose most."""
        worst = np.argsort(np.negative(candidate.divergences), kind="stable")[:_PROBED]
        samples = [self.trials[index] for index in worst]
        scheme = replace(candidate.scheme, weights={})
        round_as_if_fitted(scheme, self.statistics)
        return loss_shares(
            scheme,
            list(map(self.network.feeds, samples)),
            lambda index, before, after: self._divergence(samples[index], before, after),
            partial(self.brief.progress, "Finding the layers that lose most"),
        )


def _has_mask(layer: FusedLayer) -> bool:
    """Whether the layer computes with a stored number that no grid can hold beside real ones."""
    stored = [v.const_value for v in layer.head.inputs if v and is_constant(v) and is_real(v)]
    is_elementwise = is_op(layer.head, "Add", "Concat", "Mul", "Sub")
    return is_elementwise and any(not (np.abs(x.numpy()) < 1e4).all() for x in stored if x)
