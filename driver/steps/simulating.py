"""What the simulator is given, and what its outputs make of the model's answers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...frontend.images import channel_axis
from ...frontend.normalization import Array, Sample, normalize
from ...report.losses import Loss
from ...report.verdict import GOOD, LOST, UNKNOWN
from ...verify import Runnable
from ...verify.agreement import NOISE_MARGIN, TELLING_BOUND, distance
from ...verify.inputs import made_up_pictures, made_up_samples
from ...verify.rounding import SHORT_FLOATS, RoundedRuns
from ...verify.runtime import CannotRun
from ..chain import Part
from ..feeds import Feeds
from ..fitted import Fitted
from ..job import Job
from ..yardstick import MOST_SEEN, Yardstick
from .quantizing import StandIns

_PIXELS = (0.0, 255.0)
# Ways in which models take pictures: in the unit range, centred, or as they are.
_PICTURE_RANGES = ((0.0, 1.0), (-1.0, 1.0), _PIXELS)


@dataclass(frozen=True)
class Tests:
    """Inputs for the simulator, and what the reference makes of them."""

    feeds: Sequence[Sample] = ()
    expected: Sequence[dict[str, Array]] = ()
    indices: Sequence[int] = ()  # Among the user's samples. Empty if the feeds are made up.
    lacking: str = ""  # Why there are none.


def riskiest(feeds: Feeds, stick: Yardstick, count: int) -> list[int]:
    """The loudest sample may overflow or be clipped, and the quietest underflow or be drowned."""
    samples, candidates = feeds.normalized, stick.roles.everything[:MOST_SEEN]

    def peak(index: int) -> float:
        floats = (x for x in samples[index].values() if x.dtype.kind == "f" and x.size)
        return max((float(np.abs(x).max()) for x in floats), default=0)

    by_peak = sorted(candidates, key=peak)
    return list(dict.fromkeys([by_peak[-1], *candidates[:1], by_peak[0], *candidates]))[:count]


def tests_on(feeds: Feeds, indices: Sequence[int], reference: Runnable) -> Tests:
    """Some of the user's samples."""
    return replace(
        _with_results([feeds.raw[x] for x in indices], feeds, reference), indices=indices
    )


def made_up_tests(feeds: Feeds, reference: Runnable, precision: str, count: int) -> Tests:
    """The first invented inputs on which rounding hides no fault, or else the first that run."""
    found = []
    for samples in _invented(feeds, reference):
        tests = _with_results(samples[:count], feeds, reference)
        if tests.feeds and _are_telling(tests, feeds, reference, precision):
            return tests
        found.append(tests)
    return max(found, key=lambda tests: bool(tests.feeds))


def _invented(feeds: Feeds, reference: Runnable) -> Iterator[Sequence[Sample]]:
    """As the compiled file takes them. A mean or std on a picture shows that it takes pixels."""
    if len(feeds.raw):  # Noise may not be what the host's part gives.
        yield list(feeds.raw)
        return
    by_input, graph = feeds.by_input, reference.model.graph
    noise, *plainer = (
        [
            {k: by_input[k].undo(x) if k in by_input else x for k, x in sample.items()}
            for sample in each
        ]
        for each in made_up_samples(graph)
    )
    axes = {k: channel_axis(x.shape) for k, x in noise[0].items() if x.dtype.kind == "f"}
    pictures = {name: axis for name, axis in axes.items() if axis is not None}
    if by_input.keys() & pictures.keys():
        yield made_up_pictures(noise, pictures, *_PIXELS)
    yield noise
    for low, high in _PICTURE_RANGES if pictures and not by_input else ():
        yield made_up_pictures(noise, pictures, low, high)
    yield from plainer


def _with_results(samples: Sequence[Sample], feeds: Feeds, reference: Runnable) -> Tests:
    try:
        expected = [reference.run(normalize(sample, feeds.by_input)) for sample in samples]
    except CannotRun as error:
        return Tests(lacking=f"onnxruntime cannot run the original: {error}")
    if reference.stood_in:
        ops = ", ".join(sorted({node.op_type for node in reference.stood_in}))
        return Tests(lacking=f"onnxruntime gives no fixed result for the original's {ops}")
    return Tests(samples, expected)


def _are_telling(tests: Tests, feeds: Feeds, reference: Runnable, precision: str) -> bool:
    """Whether the outputs are numbers, which the chip's rounding alone moves little."""
    floats = {k: x for k, x in tests.expected[0].items() if np.asarray(x).dtype.kind == "f"}
    if any(np.isnan(x).any() for x in floats.values()):
        return False
    if precision not in SHORT_FLOATS:
        return True
    runs = RoundedRuns(reference, [normalize(tests.feeds[0], feeds.by_input)], precision)
    for name, exact in floats.items():
        rounded = next(runs.of(name), [exact])
        is_alike = rounded[0].shape == exact.shape
        if is_alike and distance([exact], rounded).error * NOISE_MARGIN > TELLING_BOUND[precision]:
            return False
    return True


@dataclass(frozen=True)
class Answers:
    """Measures the whole model, with given outputs in place of one of its parts."""

    job: Job
    fitted: Fitted
    stick: Yardstick
    made: StandIns

    def losses(
        self, part: Part, tests: Tests, outputs: Sequence[Mapping[str, Array]], *, calibrated: bool
    ) -> list[Loss]:
        """Each task's loss on the tests that have `outputs`. Raises CannotRun."""
        job, stick, indices = self.job, self.stick, tests.indices[: len(outputs)]
        if indices:
            given = Feeds(job.samples, job.by_input).normalized
            samples = [given[index] for index in indices]
        elif self.fitted.parts[1:]:
            samples = list(job.baseline.samples)
        else:
            samples = [normalize(feed, job.by_input) for feed in tests.feeds]
        pairs = [
            (self._run(sample, part, exact, {}), self._run(sample, part, found, self.made))
            for sample, exact, found in zip(samples, tests.expected, outputs)
        ]
        labels = stick.labels and [stick.labels[index] for index in indices]
        losses = stick.tasks.measure(pairs, stick.limits, labels or None, calibrated)
        if not indices:  # A model may be right on real inputs, and wrong on invented ones.
            return [
                _doubted(x, LOST, "the inputs were made up. Give real ones with --data")
                for x in losses
            ]
        if calibrated and not stick.roles.held_out:
            return [
                _doubted(x, GOOD, "one distinct sample is too few. Give 64 with --data")
                for x in losses
            ]
        return losses

    def _run(
        self,
        sample: Sample,
        part: Part,
        outputs: Mapping[str, Array],
        made: StandIns,
    ) -> dict[str, Array]:
        known = dict(sample)
        for each in self.fitted.parts:
            if each is part:
                known |= outputs
            else:
                model = made[each].runnable() if each in made else each.runnable(self.fitted.path)
                known |= model.run(each.inputs(known))
        return known


def _doubted(loss: Loss, verdict: str, why: str) -> Loss:
    return replace(loss, verdict=UNKNOWN, why=why) if loss.verdict == verdict else loss
