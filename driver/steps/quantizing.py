"""--quantize int8: choose scales and weights for each of the NPU's parts."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ...errors import InputError, unknown_name
from ...frontend.folding import Fold, normalized_name
from ...frontend.samples import picked
from ...frontend.source import Source
from ...irgraph.edit import Splicer
from ...irgraph.names import origin
from ...irgraph.query import is_op
from ...quantize.edits import check_edits
from ...quantize.export import Quantized
from ...quantize.pins import table_of
from ...quantize.ranges import Table, collect_ranges, read_table, write_table
from ...quantize.search import Search, search_for_scheme
from ...quantize.workbench import Brief, Workbench
from ...report.accuracy import Accuracy, LayerLoss, SearchStep
from ...report.data import finite
from ...report.record import tidying, warning
from ...rewrite.target import Target
from ...tasks import Tasks, recognise
from ...verify.inputs import Sample
from ...verify.models import Runnable
from ...verify.runtime import CannotRun
from ..chain import Part
from ..feeds import Feeds, feeds_of
from ..fitted import Fitted
from ..job import Job
from ..options import QuantizeOptions
from ..settings import Settings
from ..yardstick import Yardstick
from .advice import Outlook, Prospect
from .kept_scales import KeptScales, Scales

_SEEN_OF_A_PART = 16


@dataclass
class Quantizing:
    """What the quantiser hands to the gate that measures it."""

    options: QuantizeOptions
    yardstick: Yardstick
    accuracy: Accuracy = field(default_factory=Accuracy)
    notes: list[str] = field(default_factory=list)
    outlook: Outlook = field(default_factory=Outlook)
    barred: Collection[str] = ()  # The results of layers that the compiler got wrong in integers.


@dataclass(frozen=True)
class Shortened:
    """A part in floats, whose weights have been rounded as the compiler will store them."""

    file: Path

    def runnable(self) -> Runnable:
        """What stands in for the compiled file."""
        return Runnable(Source(self.file).load, self.file)


StandIns = Mapping[Part, Quantized | Shortened]


@dataclass(frozen=True)
class Scaled:
    """What npuopt's quantiser made. It is empty if the scales are not npuopt's."""

    made: Mapping[Part, Quantized] = field(default_factory=dict)
    work: Quantizing | None = None
    files: Sequence[Path] = ()
    notes: Sequence[str] = ()
    shortened: Mapping[Part, Shortened] = field(default_factory=dict)

    @property
    def stand_ins(self) -> StandIns:
        """For each part that was changed, a model of what the chip will compute."""
        return {**self.made, **self.shortened}


def quantize_parts(
    job: Job, fitted: Fitted, stick: Yardstick | None, asked: Settings, barred: Collection[str] = ()
) -> Scaled:
    """Quantise each of the NPU's parts, and write its Q/DQ model and its ranges."""
    options = asked.accuracy
    if not fitted.report.legal:
        why = f"{fitted.report.target} refuses nodes of it"
        return Scaled(notes=[f"It was not quantised, since {why}."])
    table = Table() if options.ranges is None else read_table(Path(options.ranges))
    notes = _check_table(table, fitted)
    try:
        if stick is None:
            raise CannotRun("onnxruntime runs it on none of the samples")
        work = Quantizing(options, stick, notes=notes, barred=barred)
        kept = None if barred else KeptScales.of(job, fitted, stick, asked)
        made = _search(job, fitted, work, table, kept)
    except CannotRun as error:
        why = f"npuopt cannot quantise this model ({error})"
        if asked.build is None or options.steers:
            raise InputError(
                f"{why}. Check --data, or use --compile --calibration vendor."
            ) from None
        return Scaled(notes=[warning(f"the vendor calibrates, since {why}.")])
    return Scaled(made, work, _write(job, fitted, made), work.notes)


def _search(
    job: Job, fitted: Fitted, work: Quantizing, table: Table, kept: KeptScales | None
) -> Mapping[Part, Quantized]:
    if kept and (earlier := kept.load()):
        work.accuracy, work.outlook = earlier.accuracy, earlier.outlook
        work.notes = [*earlier.notes, *tidying(["The scales are those of an earlier, equal run."])]
        return earlier.made
    made = {part: _quantize(job, fitted, work, part, table) for part in fitted.on_npu}
    if kept:
        kept.keep(Scales(made, work.accuracy, work.outlook, work.notes))
    return made


def _check_table(table: Table, fitted: Fitted) -> list[str]:
    graphs, chip = [part.model.graph for part in fitted.on_npu], fitted.plan.target.integers
    assert chip is not None
    known = {str(v.name) for g in graphs for v in (*g.inputs, *(o for n in g for o in n.outputs))}
    known |= {normalized_name(str(value.name)) for each in graphs for value in each.inputs}
    for name in (*table.ranges, *table.gains, *(table.floats or ())):
        if name not in known:
            error = unknown_name("tensor", name, sorted(known))
            raise InputError(f"{error} Give --ranges a table written with these same flags.")
    return check_edits(table, chip)


def _tasks_of(part: Part, samples: Sequence[Sample]) -> Tasks:
    """What a part hands on to the next holds no answers yet."""
    return recognise(part.model, map(part.runnable().run, samples), "signal")


def _pictures(feeds: Feeds) -> list[str]:
    """The inputs whose samples are 8-bit pixels."""
    return [
        name
        for name, data in feeds.raw[0].items()
        if np.ndim(data) == 4 and data.size and (data == np.rint(data).clip(0, 255)).all()
    ]


def _with_statistics(part: Part, feeds: Feeds, given: Table, target: Target) -> ir.Model | None:
    """A copy of the part that takes pictures as they are, unless they were given a range."""
    chip, names = target.integers, feeds.by_input.keys()
    if not names or not names <= set(_pictures(feeds)) or chip is None or chip.always_signed:
        return None
    model = part.model.clone()
    inputs = [value for value in model.graph.inputs if value.name in names]
    folds = [fold for x in inputs if (fold := Fold.of(x, feeds.by_input[str(x.name)]))]
    if len(folds) < len(names) or any(v.name in given.ranges for x in folds for v in x.path):
        return None
    new = Splicer(model)
    for fold in folds:
        fold.apply(new)
    return model


def _quantize(job: Job, fitted: Fitted, work: Quantizing, part: Part, table: Table) -> Quantized:
    target, feeds, stick = fitted.plan.target, feeds_of(job, fitted, part), work.yardstick
    given = replace(table, ranges=collect_ranges(part.model.graph) | table.ranges)
    is_free = fitted.plan.backend.normalizes_images  # Its runtime applies the mean and std.
    folded = None if is_free else _with_statistics(part, feeds, given, target)
    model, samples = (part.model, feeds.normalized) if folded is None else (folded, feeds.raw)
    graph, by_input = model.graph, {} if folded is None else feeds.by_input
    is_last = [value.name for value in graph.outputs] == list(job.before.outputs)
    some = picked(feeds.normalized, stick.roles.fitted[:_SEEN_OF_A_PART])
    brief = Brief(
        target,
        stick.tasks if is_last else _tasks_of(part, some),
        picked(samples, stick.roles.fitted),
        picked(samples, stick.roles.trials),
        stick.limits,
        work.options.max_slowdown / 100,
        given,
        pictures=_pictures(feeds) if is_free else (),
        raw=by_input.keys(),
        barred=work.barred,
        progress=job.options.progress,
    )
    with np.errstate(all="ignore"):  # Masks are infinite, and stay in floats.
        bench = Workbench(graph, brief)
        if not bench.able:
            raise CannotRun("none of its layers has an integer form that npuopt knows")
        if bench.network.chip.only_integers and any(is_op(node, "MatMul") for node in graph):
            raise CannotRun("the compiler takes no scales for a MatMul, and the chip has no floats")
        search = search_for_scheme(bench)
    if unused := [name for name in bench.pins.unused if name in table.ranges]:
        work.notes.append(
            warning(f"{len(unused)} tensors of --ranges, such as {unused[0]}, are never rounded.")
        )
    scheme = search.best.scheme
    _record(work, search)
    rounded = {node for layer in scheme.integer for node in layer.nodes}
    spared = [trap for trap, tail in bench.tails.items() if tail and trap.node not in rounded]
    work.notes += [
        f"{origin(trap.node)} ({trap.node.op_type}) and the decoding around it stay in floats:"
        f" {trap.reason}."
        for trap in spared[-1:]
    ]
    groups = [group for group in bench.groups if group[0] not in bench.pins.bytes]
    barred = {layer for layer in scheme.network.layers if layer.name in work.barred}
    return Quantized.of(model, scheme, table_of(scheme, groups, bench.able | barred), by_input)


def _record(work: Quantizing, search: Search) -> None:
    accuracy, outlook, bench, scheme = work.accuracy, work.outlook, search.bench, search.best.scheme
    time, least = bench.time.of(scheme), bench.time(bench.able)
    accuracy.steps += [SearchStep(x.step, finite(x.divergence), x.kept) for x in search.tried]
    accuracy.microseconds += time
    accuracy.finer = scheme.network.chip.finer
    accuracy.all_int8_microseconds += least
    accuracy.layers += [
        LayerLoss(
            origin(layer.head),
            layer.head.op_type,
            layer.name,
            search.shares.get(layer, 0.0),
            layer not in scheme.integer,
        )
        for layer in scheme.network.layers
    ]
    accuracy.layers.sort(key=lambda layer: -layer.share)
    outlook.float_microseconds += bench.time.in_floats
    if search.best.loss >= outlook.calibration_loss:
        outlook.calibration_loss = search.best.loss
        outlook.prospects = [
            Prospect(len(x.layers), x.microseconds - time, x.microseconds / least - 1, x.loss_left)
            for x in (search.lifts() if least else ())
        ]


def _write(job: Job, fitted: Fitted, made: Mapping[Part, Quantized]) -> list[Path]:
    files, tables = [], [each.table for each in made.values()]
    for part, each in made.items():
        files.append(fitted.draft_of(part).with_suffix(".int8.onnx"))
        files[-1].write_bytes(each.model.SerializeToString())
    if not job.options.dequantize:  # Which has written the trained ranges there.
        files.append(fitted.draft_of(fitted.main).with_suffix(".ranges.json"))
        ranges = {name: entry for table in tables for name, entry in table.ranges.items()}
        gains = {name: entry for table in tables for name, entry in table.gains.items()}
        floats = [name for table in tables for name in table.floats or ()]
        write_table(Table(ranges, floats, gains), files[-1], sealed=True)
    return files
