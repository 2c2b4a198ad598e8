"""--quantize w8f16 and its like: round the weights of the NPU's parts, for the compiler to keep."""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import InputError
from ...frontend.samples import picked
from ...frontend.source import Source
from ...irgraph.names import origin
from ...irgraph.store import save
from ...quantize.weights_only import round_compensated, round_to_nearest, short_layers
from ...report.accuracy import LayerLoss, SearchStep
from ...report.data import finite
from ...verify.inputs import Sample
from ...verify.runtime import CannotRun
from ..chain import Part
from ..feeds import Feeds, feeds_of
from ..fitted import Fitted
from ..job import Job
from ..settings import Settings
from ..yardstick import Yardstick
from .drift import stand_in
from .quantizing import Quantizing, Scaled, Shortened

_NEAREST, _COMPENSATED = "plain rounding", "compensated rounding"


def shorten_weights(job: Job, fitted: Fitted, stick: Yardstick | None, asked: Settings) -> Scaled:
    """Round in both ways, and keep the one that is nearer to floats on the trial samples."""
    if stick is None:
        return Scaled()
    form = fitted.plan.target.short_weights[asked.precision]
    parts = [part for part in fitted.on_npu if short_layers(part.model.graph, form)]
    if not parts:
        raise InputError(
            f"{asked.precision} would change nothing: on {fitted.plan.target.name} it is for"
            f" {form.layers}, and the model has none. Give --quantize int8, or fp16."
        )

    def rounded(part: Part, way: str) -> Shortened:
        model = Source(fitted.draft_of(part), bounds=job.source.bounds).load()
        if way == _NEAREST:
            round_to_nearest(model.graph, form)
        else:
            seen = picked(feeds_of(job, fitted, part).normalized, stick.roles.fitted)
            round_compensated(model.graph, form, seen, job.options.progress)
        file = job.scratch / f"{part.name}.{asked.precision}.{way.split()[0]}.onnx"
        save(model, file)
        return Shortened(file)

    trials = picked(Feeds(job.samples, job.by_input).normalized, stick.roles.trials)
    try:
        ways = {way: {x: rounded(x, way) for x in parts} for way in (_NEAREST, _COMPENSATED)}
        scores = {way: _divergence(fitted, stick, made, trials) for way, made in ways.items()}
    except CannotRun as error:
        raise InputError(f"npuopt cannot round these weights ({error}). Check --data.") from None
    best = min(scores, key=scores.__getitem__)
    work = Quantizing(asked.accuracy, stick)
    work.accuracy.precision = asked.precision
    work.accuracy.steps = [SearchStep(way, finite(x), way == best) for way, x in scores.items()]
    work.accuracy.layers = [
        LayerLoss(origin(x.node), x.node.op_type, str(x.node.outputs[0].name), 0, False)
        for part in parts
        for x in short_layers(part.model.graph, form)
    ]
    return Scaled(work=work, shortened=ways[best])


def _divergence(
    fitted: Fitted, stick: Yardstick, made: dict[Part, Shortened], samples: Sequence[Sample]
) -> float:
    floats, other = stand_in(fitted, {}), stand_in(fitted, made)
    return sum(stick.tasks.divergence(floats(x), other(x)) for x in samples) / (len(samples) or 1)
