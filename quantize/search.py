"""The quantiser: try each improvement that the loss calls for, and keep it if the trials agree."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from .mixed import Lift, Noise, lifts, noises
from .network import FusedLayer
from .workbench import Candidate, Recipe, Rounding, Workbench

# Losses, as shares of the limit.
_NEGLIGIBLE = 0.1
_WELL_WITHIN = 1 / 3
NEAR_THE_LIMIT = 0.75  # From here, other samples may well show a loss over it.
_SAFE = 0.6
# What a step may leave of the divergence.
_WORTH_A_STEP = 0.98
_WORTH_TIME = 0.9
_NEAR_MISS = 1.25
_WORTH_A_DOUBT = 1.5
_LOUD, _FAIRLY_LOUD = 16, 2  # By how much a gain cuts its tensor's noise.
_CHEAP = 0.15  # Of the time. This much is spent on a safety margin, and more only to pass.
_SHORTEST = 100  # Microseconds. A quicker model is not worth a wrong answer to keep so quick.


@dataclass(frozen=True)
class Trial:
    """One step that was tried. Its divergence is with the steps that were kept before it."""

    step: str
    divergence: float
    kept: bool


@dataclass
class Search:
    """Where the search stands."""

    bench: Workbench
    best: Candidate
    recipe: Recipe  # What later steps build on. It may be ahead of the best candidate's.
    tried: list[Trial] = field(default_factory=list)
    shares: dict[FusedLayer, float] = field(default_factory=dict)  # Empty unless they were needed.
    noises: list[Noise] = field(default_factory=list)

    def promise(self, step: str, recipe: Recipe) -> float:
        """The share of the present recipe's divergence that a preview of this one leaves."""
        before, after = (self.bench.preview(step, each) for each in (self.recipe, recipe))
        return after / before if before else 1

    def plan(self, step: str, recipe: Recipe, worth: float = _WORTH_A_STEP) -> None:
        """Build on the recipe from now on, if it promises under `worth` of the divergence."""
        is_kept = self.promise(step, recipe) < worth
        self.tried.append(Trial(f"{step} (preview)", self.bench.preview(step, recipe), is_kept))
        if is_kept:
            self.recipe = recipe

    def attempt(self, step: str, recipe: Recipe, worth: float = _WORTH_A_STEP) -> Candidate:
        """Make the recipe's scheme, and keep it if it leaves under `worth` of the divergence."""
        new = self.bench.make(f"Trying {step}", recipe)
        is_kept = new.divergence < worth * self.best.divergence
        self.tried.append(Trial(step, new.divergence, is_kept))
        if is_kept:
            self.best, self.recipe = new, recipe
        return new

    def lifts(self) -> Iterator[Lift]:
        """The ways on from the best scheme, by ever more layers in floats."""
        return lifts(self.best.scheme, self.noises, self.bench.time)

    @property
    def may_use_gains(self) -> bool:
        """Whether there are weights to take them, and no table has settled them."""
        return self.has_weights and self.bench.pins.gains is None

    @property
    def has_weights(self) -> bool:
        """Whether a linear layer runs in integers."""
        return any(layer.linear for layer in self.best.scheme.integer)


def plan_equalisation(search: Search) -> None:
    if search.may_use_gains and search.bench.equalised:
        search.plan("equalisation", replace(search.recipe, equalises=True))


def plan_free_smoothing(search: Search) -> None:
    if recipe := _smoothed(search, math.inf):
        search.plan("smoothing in norms", recipe)


def plan_smoothing(search: Search) -> None:
    if recipe := _smoothed(search, _LOUD):
        search.plan("smoothing", recipe, _WORTH_TIME)


def plan_clipping(search: Search) -> None:
    if search.bench.pins.leaves_any:
        search.plan("ranges by error", replace(search.recipe, clips=True))


def _smoothed(search: Search, worth: float) -> Recipe | None:
    """The recipe with more gains, if there are any that cut noise `worth` times."""
    if not search.may_use_gains:
        return None
    gains, integer = search.bench.smoother.gains, search.best.scheme.integer
    is_more = len(gains(worth, integer)) > len(gains(search.recipe.smooths, integer))
    return replace(search.recipe, smooths=worth) if is_more else None


def fit_weights(search: Search) -> None:
    if not search.has_weights:
        return
    recipe = replace(search.recipe, rounding=Rounding.COMPENSATED)
    new = search.attempt("compensated rounding", recipe, worth=1)
    # A near miss on a few samples is chance, and the later steps do best on fitted weights.
    if new.divergence < _NEAR_MISS * search.best.divergence:
        search.recipe = recipe
    else:
        search.attempt("bias correction", replace(recipe, rounding=Rounding.CORRECTED))


def reconsider_equalisation(search: Search) -> None:
    """A preview can be wrong about what a fit makes of a recipe."""
    if search.may_use_gains and search.bench.equalised:
        wanted = not search.recipe.equalises
        step = "equalisation" if wanted else "no equalisation"
        _reconsider(search, step, replace(search.recipe, equalises=wanted))


def reconsider_clipping(search: Search) -> None:
    if search.bench.pins.leaves_any:
        wanted = not search.recipe.clips
        step = "ranges by error" if wanted else "ranges by peaks"
        _reconsider(search, step, replace(search.recipe, clips=wanted))


def _reconsider(search: Search, step: str, recipe: Recipe) -> None:
    if search.promise(step, recipe) < _WORTH_A_DOUBT:
        search.attempt(step, recipe)


def smooth_further(search: Search) -> None:
    recipe, step = _smoothed(search, _FAIRLY_LOUD), "more smoothing"
    if recipe and search.promise(step, recipe) < _WORTH_TIME:
        search.attempt(step, recipe, _WORTH_TIME)


def lift_layers(search: Search) -> None:
    bench, best = search.bench, search.best
    if not search.shares:
        search.shares = bench.shares(best)
        search.noises = noises(best.scheme, bench.statistics, search.shares)
    elif not search.tried[-1].kept:
        return
    if bench.pins.floats is None and (lift := _enough(search)):
        recipe = replace(best.recipe, floats=best.recipe.floats | lift.layers)
        step = f"{len(lift.layers)} more layers in {bench.network.chip.finer}"
        search.attempt(step, recipe, _WORTH_TIME)


def _enough(search: Search) -> Lift | None:
    """The least that makes the verdict safe, or else the most that is worth its time."""
    bench, loss, chosen = search.bench, search.best.loss, None
    if bench.network.chip.has_int16 and loss <= 1:
        return None  # A compiler follows such a build less closely, which a margin is not worth.
    least = bench.time(bench.able)
    cheap = least * (1 + _CHEAP)
    allowed = least + max(least, _SHORTEST) * bench.brief.most_slowdown
    most = min(allowed, max(cheap, bench.time.in_floats) if loss > 1 else cheap)
    for lift in search.lifts():
        left, is_cheap = loss * lift.loss_left, lift.microseconds <= cheap
        if lift.microseconds <= most and (is_cheap or left <= _NEAR_MISS):
            chosen = lift
            if left <= (_SAFE if is_cheap else NEAR_THE_LIMIT):
                break
    return chosen if chosen and chosen.loss_left**2 < _WORTH_TIME else None


@dataclass(frozen=True)
class Step:
    """A way to lose less. It is taken only while the loss is `above` this share of the limit."""

    take: Callable[[Search], None]
    above: float
    is_costly: bool = (
        False  # In fits, or on the chip. Lost answers justify that, and errors do not.
    )


STEPS = (
    Step(plan_equalisation, _NEGLIGIBLE),
    Step(plan_free_smoothing, _NEGLIGIBLE),
    Step(plan_smoothing, NEAR_THE_LIMIT, is_costly=True),
    Step(plan_clipping, _WELL_WITHIN),
    Step(fit_weights, _NEGLIGIBLE),
    Step(reconsider_equalisation, NEAR_THE_LIMIT, is_costly=True),
    Step(reconsider_clipping, NEAR_THE_LIMIT, is_costly=True),
    Step(smooth_further, NEAR_THE_LIMIT, is_costly=True),
    *[Step(lift_layers, NEAR_THE_LIMIT, is_costly=True)] * 3,
)


def search_for_scheme(bench: Workbench) -> Search:
    """Start from the nearest weights and the ranges seen, and take the steps in turn."""
    floats = bench.pins.floats
    if floats is None:
        floats = frozenset(layer for tail in bench.tails.values() for layer in tail)
    first = bench.make("Rounding to nearest", Recipe(floats=floats))
    search = Search(bench, first, first.recipe, [Trial("plain rounding", first.divergence, True)])
    for step in STEPS if bench.trials else ():
        if (search.best.loss if step.is_costly else search.best.roughness) > step.above:
            step.take(search)
    return search
